"""`layerbench compare`, from folders to its three outputs."""

from pathlib import Path

import pytest

from layerbench.harness.records import save_record
from support.records import HOSTILE, record


def save(name, *records):
    for one in records:
        save_record(Path(name), one)


def test_a_regression_is_told_in_every_form_with_what_to_rerun(layerbench):
    save("a", record(ms=10), record("jax", 5))
    save("b", record(ms=20), record("jax", 5))
    result = layerbench("compare", "a", "b", "--markdown", "c.md", "--html", "c.html")
    assert result.code == 1
    for text in (result.out, Path("c.md").read_text(), Path("c.html").read_text()):
        assert "Regression: 1 slower, 1 unchanged." in text
        assert "+100.0%" in text
        assert "timing.processes=12" in text
        assert "interleaved" in text
    assert layerbench("compare", "a", "a").code == 0


def test_users_text_stays_text(layerbench):
    save("a", record())
    save("b", record(status="crashed", reason=HOSTILE + " | cell"))
    result = layerbench("compare", "a", "b", "--markdown", "c.md", "--html", "c.html")
    assert "\x1b" not in result.out
    assert "[/red]" in result.out
    assert r"\<img" in Path("c.md").read_text()
    assert r"\| cell" in Path("c.md").read_text()
    assert "<img" not in Path("c.html").read_text()


def test_no_case_in_common_exits_with_3(layerbench):
    save("a", record(hidden_size=8))
    save("b", record(hidden_size=16))
    result = layerbench("compare", "a", "b")
    assert (result.code, "no measured case in common" in result.out) == (3, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a", "missing"], "does not exist"),
        (["a", "a", "--threshold", "0"], "out of range"),
        (["a", "a", "--html", "a"], "Cannot write"),
    ],
)
def test_bad_arguments_exit_with_2(layerbench, arguments, message):
    save("a", record())
    result = layerbench("compare", *arguments)
    assert (result.code, message in result.err) == (2, True)
