from unittest.mock import patch

import pandas as pd
import pytest

from layerbench.harness.errors import UsageError
from layerbench.harness.records.record import Run
from layerbench.reports.output.write import write_report
from support.records import record

SWEEP = [record(seq_length=steps) for steps in (1, 2)]


@pytest.fixture(autouse=True)
def _only_the_first_chart(monkeypatch):
    monkeypatch.setattr("layerbench.reports.charts.plan.MAX_PANELS", 1)


def names_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("page", "table", "charts"),
    [
        ("report.html", "results.csv", "charts"),
        ("other.html", "other.csv", "other-charts"),
        ("results.html", "results.html.csv", "results.html-charts"),
        ("page.csv", "page.csv.csv", "page.csv-charts"),
    ],
)
def test_only_report_html_gets_a_run_s_own_file_names(tmp_path, page, table, charts):
    write_report({"run": Run(SWEEP)}, tmp_path / page)
    assert names_in(tmp_path) == {page, table, f"{charts}/01-time-by-sequence-length.png"}


def test_stale_charts_go_and_the_user_s_pictures_stay(tmp_path):
    write_report({"run": Run(SWEEP)}, tmp_path / "report.html")
    (tmp_path / "charts" / "01-mine.png").write_bytes(b"mine")
    write_report({"run": Run([record()])}, tmp_path / "report.html")
    assert names_in(tmp_path / "charts") == {"01-mine.png"}


@pytest.mark.parametrize(("page", "table"), [("shapes.html", "shapes.csv"), ("report.html", "results.csv")])
def test_a_report_s_table_is_replaced_and_the_user_s_own_is_not(tmp_path, page, table):
    for _ in range(2):
        write_report({"run": Run([])}, tmp_path / page)
    (tmp_path / table).write_text("batch_size\n8\n")
    with pytest.raises(UsageError, match=f"would replace .*{table}"):
        write_report({"run": Run([])}, tmp_path / page)
    assert (tmp_path / table).read_text() == "batch_size\n8\n"


@pytest.mark.parametrize("page", ["bench.py", "shapes.csv"])
def test_a_file_that_is_no_web_page_is_not_replaced(tmp_path, page):
    (tmp_path / page).write_text(text := "batch_size = 8")
    with pytest.raises(UsageError, match=f"would replace .*{page}"):
        write_report({"run": Run([])}, tmp_path / page)
    assert (tmp_path / page).read_text() == text and names_in(tmp_path) == {page}


def test_an_empty_file_and_any_web_page_are_replaced(tmp_path):
    for page, text in (("temporary", ""), ("report.html", "old"), ("page", "<!DOCTYPE html><html>")):
        (tmp_path / page).write_text(text)
        write_report({"run": Run([])}, tmp_path / page)
        assert "</html>" in (tmp_path / page).read_text()


def test_the_csv_is_written_even_if_the_page_is_not(tmp_path):
    with patch("layerbench.reports.output.write.plan_charts", side_effect=MemoryError), pytest.raises(MemoryError):
        write_report({"run": Run(SWEEP)}, tmp_path / "report.html")
    assert names_in(tmp_path) == {"results.csv"}


def test_a_baseline_that_did_not_run_changes_no_file(tmp_path):
    with pytest.raises(UsageError, match="numpy"):
        write_report({"run": Run(SWEEP)}, tmp_path / "report.html", baseline="theano")
    assert names_in(tmp_path) == set()


def test_the_csv_follows_the_chosen_baseline(tmp_path):
    write_report({"run": Run([record("torch", 4), record("jax", 1)])}, tmp_path / "report.html", baseline="jax")
    table = pd.read_csv(tmp_path / "results.csv")
    assert (list(table.baseline), list(table.speedup)) == (["jax", "jax"], [1, 0.25])


@pytest.mark.parametrize("name", [".", "file/report.html"])
def test_a_place_that_cannot_be_written_is_the_user_s_to_mend(tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError):
        write_report({"run": Run([record()])}, tmp_path / name)


def test_the_csv_keeps_rivals_together_fastest_first(tmp_path):
    records = [
        record("torch", status="unavailable"),
        record("scan full", status="wrong"),
        record(ms=2),
        record("jax", 1),
    ]
    write_report({"run": Run(records)}, tmp_path / "report.html")
    assert list(pd.read_csv(tmp_path / "results.csv")["impl"]) == ["jax", "numpy", "scan", "torch"]


def test_the_same_case_in_two_runs_keeps_both_times(tmp_path):
    write_report({"before": Run([record(ms=1)]), "after": Run([record(ms=3)])}, tmp_path / "report.html")
    assert pd.read_csv(tmp_path / "results.csv").set_index("run")["median_ms"].to_dict() == {"before": 1, "after": 3}
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert all(text in page for text in ("run before", "takes 1.00 ms", "run after", "takes 3.00 ms"))


@pytest.mark.parametrize("records", [[], [record(status="unavailable", reason="No driver.")]])
def test_a_run_with_nothing_measured_still_gets_a_page(tmp_path, records):
    write_report({"run": Run(records, ["a.json was skipped."])}, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Nothing was measured" in page
    assert "a.json was skipped." in page
