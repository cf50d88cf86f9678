"""Links, and paths that cannot be read or written: nothing changes elsewhere, and the command says why in a line."""

import os
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from layerbench import Dense, Model
from layerbench.harness import scratch
from layerbench.harness.records.record import read_records, save_record
from layerbench.impls.tuning.device_lock import lock_folder_problem
from support.permissions import with_mode
from support.records import record
from support.runs import QUICKLY, SMALL

RUN = ("run", *SMALL, *QUICKLY, "impl=numpy")
TRAIN = ("train", "impl=numpy", "epochs=1")


@pytest.fixture(autouse=True)
def _a_run_and_a_model(_in_a_fresh_folder):
    for label in ("numpy", "jax"):
        save_record(Path("run"), record(label))
    Model([Dense(1)], input_shape=(2,), impl="numpy").save("m.safetensors")
    np.save("x.npy", np.ones((3, 2)))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_one_line(result, *words):
    assert (result.code, result.err.count("\n")) == (2, 1), result.err
    assert all(word in result.err for word in words), result.err


def test_a_report_neither_writes_nor_deletes_through_a_link_in_the_run(layerbench):
    assert layerbench("report", "run").code == 0
    shutil.move("run/charts", "mine")
    shutil.copy(min(Path("mine").iterdir()), "mine/99-older.png")
    min(Path("mine").iterdir()).write_text("my picture")
    Path("mine/table").write_text("my table")
    for name, target in {"charts": "../mine", "report.html": "../mine", "results.csv": "../mine/table"}.items():
        Path("run", name).unlink(missing_ok=True)
        Path("run", name).symlink_to(target)
    before = contents("mine")
    assert layerbench("report", "run").code == 0
    assert contents("mine") == before
    assert list(Path("run/charts").glob("*.png"))
    assert not [path for path in Path("run").iterdir() if path.is_symlink()]


@pytest.mark.parametrize(
    ("name", "target"), [("records", "mine"), ("environments", "mine"), ("jobs", "mine"), (".lock", "mine/new")]
)
def test_a_resumed_run_refuses_a_link_that_it_would_write_through(layerbench, name, target):
    shutil.copytree("run/records", "mine")
    Path("mine/.kept.partial").touch()
    shutil.rmtree(Path("run", name), ignore_errors=True)
    Path("run", name).symlink_to(Path("..", target))
    before = contents("mine")
    assert_one_line(layerbench(*RUN, "out=run", "resume=true"), f"run/{name} is a link")
    assert contents("mine") == before


def test_a_folder_that_the_user_names_may_be_a_link(layerbench):
    Path("latest").symlink_to("run")
    assert layerbench(*RUN, "out=latest", "resume=true").code == 0
    assert len(read_records(Path("run")).records) == 3


def test_a_pipe_or_device_is_not_replaced_by_a_file(layerbench):
    os.mkfifo("pipe")
    assert_one_line(layerbench("compare", "run", "run", "--markdown", "pipe"), "Cannot write pipe")
    assert Path("pipe").is_fifo()


@pytest.mark.parametrize(("folder", "mode"), [("run", 0o000), ("run/records", 0o000), ("run/records", 0o300)])
@pytest.mark.parametrize(
    "command",
    [
        ("report", "run"),
        ("compare", "run", "run"),
        ("replay", "run"),
        (*RUN, "out=run", "resume=true"),
        (*RUN, "out=run", "resume=true", "--dry-run"),
    ],
    ids=["report", "compare", "replay", "resume", "dry run"],
)
def test_a_run_that_cannot_be_read_is_named(layerbench, command, folder, mode):
    with with_mode(Path(folder), mode):
        assert_one_line(layerbench(*command), "run", "Permission denied")


@pytest.mark.parametrize("place", ["closed", "loop", "m.safetensors", "n" * 300], ids=lambda place: place[:8])
@pytest.mark.parametrize(
    "command",
    [
        "report {}/run",
        "report run -o {}/a.html",
        "compare run {}/run",
        "compare run run --html {}/a.html",
        "replay {}/run",
        "replay run --trust -o {}/new",
        "replay run --config-dir {}/conf",
        "predict {}/m.safetensors x.npy",
        "predict m.safetensors {}/x.npy",
        "predict m.safetensors x.npy -o {}/y.csv",
        "export {}/m.safetensors -o text",
        "export m.safetensors -o {}/text",
        "export m.safetensors -o {}/n.safetensors",
        " ".join([*TRAIN, "out={}/new"]),
        " ".join([*TRAIN, "task=forecast", "task.path={}/a.csv"]),
        " ".join([*RUN, "out={}/new"]),
        " ".join([*RUN, "--config-dir", "{}/conf"]),
        "run workload=file workload.path={}/m.safetensors impl=numpy",
    ],
)
def test_a_path_that_cannot_be_used_ends_with_2_and_no_traceback(layerbench, command, place):
    Path("closed").mkdir()
    Path("loop").symlink_to("loop")
    with with_mode(Path("closed"), 0o000):
        result = layerbench(*command.format(place).split())
    assert result.code == 2
    assert "Traceback" not in result.err + result.out


def test_an_oserror_of_a_users_own_code_keeps_its_traceback_in_process(layerbench):
    with pytest.raises(FileNotFoundError):
        layerbench("run", *SMALL, *QUICKLY, "impl._target_=support.unruly.OpensNothing", "in_process=true")


@pytest.mark.parametrize("keys", [(), ("in_process=true",)], ids=["worker", "in process"])
def test_a_missing_lock_folder_is_named_and_is_not_held_against_the_case(layerbench, monkeypatch, keys):
    locks = Path("locks").absolute()
    monkeypatch.setenv("LAYERBENCH_LOCKS", str(locks))
    assert_one_line(layerbench(*RUN, *keys, "out=new"), str(locks), "LAYERBENCH_LOCKS", "resume=true")
    assert not read_records(Path("new")).records
    locks.mkdir()
    with with_mode(locks, 0o555):
        assert f"{locks} cannot be used (Permission denied)" in lock_folder_problem()
    assert lock_folder_problem() is None
    assert layerbench(*RUN, *keys, "out=new", "resume=true").code == 0


def test_a_case_with_no_room_for_its_data_is_left_for_a_resumed_run(layerbench, monkeypatch):
    command = ("run", "-m", "workload=dense", "workload.units=8,4096", "workload.input_size=512", *QUICKLY)
    command += ("impl=numpy", "out=new")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=8 << 20))
        assert_one_line(layerbench(*command), tempfile.gettempdir(), "TMPDIR", "resume=true")
    assert [one.status for one in read_records(Path("new")).records] == ["ok"]
    assert layerbench(*command, "resume=true").code == 0
    assert [one.status for one in read_records(Path("new")).records] == ["ok", "ok"]


def test_a_write_that_numpy_cut_short_is_blamed_on_the_disk(tmp_path):
    with pytest.raises(OSError, match="No space") as raised, scratch.naming_the_cause():
        raise OSError("4096 requested and 1008 written")
    with pytest.raises(scratch.NoRoom):
        scratch.blame_the_disk(tmp_path, scratch.disk_failure(raised.value))


def test_a_report_goes_into_a_new_folder_that_is_named_with_a_slash(layerbench):
    assert layerbench("report", "run", "-o", "pages/").out == "Report: pages/report.html\n"


def test_a_folder_of_init_s_or_the_gate_s_that_is_no_run_gets_its_own_advice(layerbench):
    Path(".asv").mkdir()
    assert_one_line(layerbench("report", ".asv"), "Run `asv run`")
    for side in ("before", "after"):
        shutil.copytree("run", f"gated/{side}")
    assert_one_line(layerbench("report", "gated"), "gated/before", "gated/after")
