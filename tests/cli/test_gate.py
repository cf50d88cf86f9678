"""`layerbench gate` in a user's repository."""

import json
import os
import subprocess
import sys
import venv
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from layerbench.harness.records.record import load_run
from layerbench.harness.scratch import scratch_folder
from support.repositories import Repository
from support.runs import SMALL, eventually, is_running

QUICKLY = ["device=cpu", "timing.budget_s=0.01"]
OPS = """
import time
def work(x):
    time.sleep({pause})
    return x * {factor}
def fragile(x):
    return x / (1 // {divisor})
"""
HEAD = """
import layerbench, numpy as np
from helper import example
from mine import ops
"""
HELPER = "import numpy as np\nexample = lambda: (np.loadtxt('data/x.txt'),)"
IMPLEMENTATION = """
from layerbench.impls.numpy import Numpy
import dependency
class Mine(Numpy):
    pass
"""


def workloads(**subjects):
    return HEAD + "".join(f"@layerbench.workload\ndef {k}():\n    return {v}, example()\n" for k, v in subjects.items())


@pytest.fixture
def repository(tmp_path, monkeypatch):
    files = {"src/mine/__init__.py": "", "src/mine/ops.py": OPS.format(pause=0.001, factor=2, divisor=1)}
    repository = Repository(tmp_path / "my repo", files | {".gitignore": "data/\n", "data/x.txt": "1 2 3"}, "master")
    monkeypatch.chdir(repository.root)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("LAYERBENCH_CACHE", str(tmp_path / "cache"))
    return repository


def one_line(text):
    return " ".join(text.split())


def test_every_kind_of_change_is_told_apart_and_the_repository_is_left_alone(repository, layerbench, tmp_path):
    kept = {"work": "ops.work", "fragile": "ops.fragile"}
    base = repository.commit(
        {"perf/bench.py": workloads(**kept, gone="np.sin", unbuilt="np.cos"), "perf/helper.py": HELPER}
    )
    edited = workloads(**kept, added="np.tan", unbuilt="ops.missing", stillborn="{}['key']")
    repository.write({"perf/bench.py": edited, "src/mine/ops.py": OPS.format(pause=0.1, factor=3, divisor=0)})
    repository.make_index_stale()
    state = repository.state()
    result = layerbench("gate", "perf/bench.py", *QUICKLY, "timing.steps=3")
    assert result.code == 1, result
    printed = one_line(result.out)
    assert "Regression: 2 broken, 1 slower, 1 vanished, 1 failing, 1 new." in printed
    for text in (
        *("slower numpy, work", "broken numpy, fragile", "broken numpy, unbuilt", "vanished numpy, gone"),
        *("new numpy, added", "ZeroDivisionError", "bench.py::unbuilt raised AttributeError"),
        *("bench.py::stillborn raised KeyError", "Its outputs changed: y differs by a relative error of 0.5"),
        "Changed: perf/bench.py, src/mine/ops.py.",
    ):
        assert text in printed
    assert repository.state() == state

    (out,) = (tmp_path / "cache/gate").iterdir()
    assert "1 vanished" in (out / "changes.md").read_text() and "vanished" in (out / "changes.html").read_text()
    before, after = (load_run(out / side).records for side in ("before", "after"))
    assert {(one.machine.commit, bool(one.machine.uncommitted)) for one in before} == {(base, False)}
    assert {(one.machine.commit, bool(one.machine.uncommitted)) for one in after} == {(base, True)}
    (work,) = (one for one in after if one.case.workload.values["subject"] == "work")
    assert work.case.command().startswith("layerbench run perf/bench.py::work")
    assert len({process.server for process in work.processes}) == len(work.processes) >= 4
    hashes = json.loads((out / "imports.json").read_text())
    assert hashes["before"]["perf/helper.py"] == hashes["after"]["perf/helper.py"]
    assert hashes["before"]["src/mine/ops.py"] != hashes["after"]["src/mine/ops.py"]


def test_a_file_that_the_base_lacks_runs_on_its_code_and_what_cannot_is_new(repository, layerbench):
    ops = OPS.format(pause=0.001, factor=2, divisor=1) + "from built import added"
    repository.write({"bench.py": workloads(work="ops.work", added="ops.added"), "helper.py": HELPER})
    repository.write({"src/mine/ops.py": ops})
    result = layerbench("gate", *QUICKLY, "--smoke", "--build", "echo 'added = abs' > built.py")
    printed = one_line(result.out)
    assert result.code == 0 and "new numpy, added" in printed, result
    assert "taken from the working tree for both: bench.py, helper.py." in printed
    assert not Path("built.py").exists()


def test_the_base_runs_its_own_file_of_workloads_after_that_is_moved(repository, layerbench, monkeypatch):
    bench = workloads(work="lambda x: x * 2")
    repository.commit({"bench.py": bench, "helper.py": HELPER})
    moved = {"perf/speed.py": bench.replace("* 2", "* 3"), "perf/helper.py": HELPER.replace("data", "../data")}
    repository.write(moved | {"bench.py": None, "helper.py": None})
    monkeypatch.chdir("perf")
    result = layerbench("gate", "speed.py", *QUICKLY, "--smoke")
    assert result.code == 0 and "y differs by a relative error of 0.5" in one_line(result.out), result


def test_a_named_workload_that_the_base_lacks_is_new(repository, layerbench):
    repository.commit({"bench.py": workloads(first="np.sin"), "helper.py": HELPER})
    repository.write({"bench.py": workloads(first="np.sin", second="np.cos")})
    result = layerbench("gate", "bench.py::second", *QUICKLY)
    assert result.code == 0 and "No regression: 1 new." in result.out, result


def test_a_file_that_no_longer_loads_is_not_said_to_have_lost_its_libraries(repository, layerbench):
    repository.commit({"bench.py": workloads(first="np.sin"), "helper.py": HELPER})
    repository.write({"helper.py": "def ("})
    result = layerbench("gate", *QUICKLY, "--smoke")
    assert result.code == 1 and "SyntaxError" in result.out and "is none" not in result.out, result


def test_a_sweep_of_a_custom_implementation_runs_under_an_interpreter_for_each_side(
    repository, layerbench, tmp_path, monkeypatch
):
    """The base's environment has NumPy and nothing else, and each has its own version of a dependency."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    for name, text in (("old", ""), ("new", "raise ValueError('the upgrade')")):
        venv.create(tmp_path / name, symlinks=True)
        packages = next((tmp_path / name).glob("lib/*/site-packages"))
        (packages / "dependency.py").write_text(text)
        for source in Path(np.__file__).parents[1].glob("numpy*"):
            (packages / source.name).symlink_to(source)
    configs = {"conf/sweep/tiny.yaml": "impls: [mine]", "conf/impl/mine.yaml": "_target_: fast.Mine"}
    repository.commit(configs | {"conf/fast.py": IMPLEMENTATION})
    pythons = "--base-python", "../old/bin/python", "--python", tmp_path / "new/bin/python"
    result = layerbench("gate", "sweep=tiny", "--config-dir=conf", *SMALL, *QUICKLY, *pythons, "--out=../out")
    assert result.code == 1 and "Regression: 1 broken." in result.out and "the upgrade" in one_line(result.out), result
    (before,) = load_run(tmp_path / "out/before").records
    assert (before.status, before.case.config_dirs) == ("ok", (str(repository.root / "conf"),))


@pytest.mark.parametrize("numpy", ["raise ImportError", "__version__ = '1.26.4'"])
def test_an_interpreter_without_numpy_2_does_not_make_every_case_new(repository, layerbench, monkeypatch, numpy):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create("../old", symlinks=True)
    (next(Path("../old").glob("lib/*/site-packages")) / "numpy.py").write_text(numpy)
    repository.write({"bench.py": workloads(work="ops.work"), "helper.py": HELPER})
    result = layerbench("gate", *QUICKLY, "--base-python=../old/bin/python")
    assert result.code == 2 and "--base-python=../old/bin/python cannot import NumPy 2" in result.err, result


def test_a_default_base_that_was_only_guessed_is_said_to_be(repository, layerbench):
    """A clone of one branch does not know its remote's default, and the fetch of main may fail."""
    subprocess.run(["git", "branch", "--move", "feature"], check=True)
    subprocess.run(["git", "remote", "add", "origin", "../origin"], check=True)
    assert "If the default branch is not main, name it with --base." in layerbench("gate", "bench.py").err
    assert "default branch" not in layerbench("gate", "bench.py", "--base=main").err


def test_a_vanished_benchmark_passes_if_that_is_allowed(repository, layerbench):
    repository.commit({"bench.py": workloads(first="np.sin"), "helper.py": HELPER})
    repository.write({"bench.py": workloads(renamed="np.sin", undefined="lambda x: x * np.nan")})
    result = layerbench("gate", *QUICKLY, "--allow-vanished")
    assert result.code == 0 and "No regression: 1 vanished, 1 new, 1 skipped." in result.out, result
    assert "It gives NaN" in one_line(result.out)


def test_kill_9_leaves_no_process_and_the_repository_as_it_was(repository, tmp_path):
    def family():
        return psutil.Process(gate.pid).children(recursive=True)

    def serving():
        with suppress(psutil.Error):
            return any("layerbench.harness.worker.fork_server" in child.cmdline() for child in family())

    repository.commit({"bench.py": workloads(work="ops.work"), "helper.py": HELPER})
    repository.write({"notes.txt": "uncommitted"})
    state, temporary = repository.state(), tmp_path / "tmp"
    temporary.mkdir()
    command = [sys.executable, "-m", "layerbench", "gate", "timing.processes=100"]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(temporary)}) as gate:
        assert eventually(serving, 120)
        started = [child.pid for child in family()]
        gate.kill()
    assert eventually(lambda: not any(map(is_running, started)))
    assert repository.state() == state
    with pytest.MonkeyPatch.context() as scope:
        scope.setattr("tempfile.tempdir", str(temporary))
        with scratch_folder():
            assert not list(temporary.glob("*/*/copy")), "the next run removes the copies"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "layerbench init"),
        (["bench.py", "--base=main"], "Did you mean --base master?"),
        (["a.py", "b.py"], "are two files"),
        (["bench.py", "out=here"], "Use --out"),
        (["bench.py", "--base-python=nowhere"], "--base-python=nowhere is not a program"),
        (["bench.py", "--build=false"], "The build exited with code 1"),
        (["impl=numpy", "--case=0123"], "No case has the id 0123"),
    ],
)
def test_bad_arguments_exit_with_2(repository, layerbench, arguments, message):
    result = layerbench("gate", *arguments)
    assert (result.code, message in result.err) == (2, True), result


def test_a_run_s_record_has_the_commit_of_the_repository_that_holds_the_file(repository, layerbench, monkeypatch):
    bench = "import layerbench, numpy as np\n@layerbench.workload\ndef work():\n    return np.sin, (np.arange(3.0),)"
    commit = repository.commit({"perf/bench.py": bench})
    repository.write({"runs/report.html": "untracked, and no code"})
    monkeypatch.chdir("..")
    monkeypatch.setattr("layerbench.reports.output.write.write_report", lambda *_: None)
    assert layerbench("run", "my repo/perf/bench.py", *QUICKLY, "timing.processes=1", "out=run").code == 0
    (record,) = load_run(Path("run")).records
    assert (record.machine.commit, record.machine.uncommitted) == (commit, None)
