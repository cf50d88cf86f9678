"""`layerbench init`, and the asv project that it writes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from layerbench.cli.commands import init
from layerbench.harness.compare.asv_results import load_asv_results
from layerbench.harness.tracking.commits import list_cases, measure
from layerbench.reports.analysis.history import find_histories
from layerbench.reports.analysis.rows import make_rows
from support.repositories import Repository

WORKFLOW = Path(".github/workflows/layerbench.yml")
BENCH = """
import layerbench, numpy as np
from mine import work

@layerbench.workload
def step():
    return work, (np.arange(4.0),)
"""
ALONE = BENCH.replace("from mine import work", "work = np.sin")
WORK = "import time\ndef work(x):\n    time.sleep({})\n    return x * 2\n"
PLAIN = "def track_answer():\n    return 42\n"


@pytest.fixture
def repository(tmp_path, monkeypatch):
    repository = Repository(tmp_path / 'my "repo"')
    monkeypatch.chdir(repository.root)
    return repository


def steps(workflow=WORKFLOW):
    return {step.get("name"): step for step in yaml.safe_load(workflow.read_text())["jobs"]["gate"]["steps"]}


def test_the_first_file_runs_and_nothing_is_ever_overwritten(repository, layerbench):
    assert layerbench("init").code == 0
    assert "2 cases" in layerbench("run", "bench.py", "--dry-run").out
    repository.write({"bench.py": "mine", str(WORKFLOW): "mine too", "asv_benchmarks/workloads.py": None})
    state = repository.state()
    result = layerbench("init")
    assert [line for line in result.out.splitlines() if "Wrote" in line] == ["Wrote asv_benchmarks/workloads.py"]
    assert state.items() <= repository.state().items()


def test_asv_s_results_are_ignored_in_every_clone(repository, layerbench, tmp_path):
    layerbench("init")
    repository.commit({".asv/report/.gitignore": "*\n"})
    subprocess.run(["git", "clone", "--quiet", repository.root, clone := tmp_path / "clone"], check=True)
    assert not (clone / ".asv/report").exists()
    subprocess.run(["git", "check-ignore", "--quiet", ".asv/results/benchmarks.json"], cwd=clone, check=True)


def test_an_asv_project_of_the_user_s_own_gets_advice_and_no_second_configuration(repository, layerbench):
    repository.write({"asv.conf.jsonc": "{}"})
    assert '".layerbench.asv" to "plugins" in asv.conf.jsonc' in layerbench("init").out
    assert not Path("asv.conf.json").exists() and not Path("asv_benchmarks").exists()


def test_the_workflow_never_takes_layerbench_from_an_index_by_its_name(repository, layerbench):
    layerbench("init")
    install = steps()["Install layerbench"]
    assert install["env"] == {"REQUIREMENT": "${{ vars.LAYERBENCH_REQUIREMENT }}"}
    unset = subprocess.run(["bash", "-e", "-c", install["run"]], capture_output=True, text=True)
    assert unset.returncode == 1 and "LAYERBENCH_REQUIREMENT" in unset.stdout


@pytest.mark.parametrize(
    ("url", "source"),
    [
        ("https://example.invalid/a/layerbench", "git+https://example.invalid/a/layerbench@1a2b"),
        ("https://user:secret@example.invalid/a/layerbench", ""),
        ("file:///home/a/layerbench", ""),
    ],
)
def test_only_a_public_source_of_this_install_is_written_down(monkeypatch, url, source):
    origin = json.dumps({"url": url, "vcs_info": {"vcs": "git", "commit_id": "1a2b"}})
    monkeypatch.setattr(init.metadata.PathDistribution, "read_text", lambda self, name: origin)
    monkeypatch.setattr(init.metadata, "distribution", lambda name: init.metadata.PathDistribution(Path()))
    assert init._source() == source


def test_in_a_subfolder_the_workflow_is_at_the_top_and_installs_the_project(repository, layerbench, monkeypatch):
    repository.write({"pyproject.toml": "[project]", "requirements.txt": "", "perf tests/README": ""})
    monkeypatch.chdir("perf tests")
    monkeypatch.setattr(init, "_source", lambda: "git+https://example.invalid/a/layerbench@1a2b")
    layerbench("init")
    assert json.loads(Path("asv.conf.json").read_text())["repo"] == ".."
    command = steps(repository.root / WORKFLOW)["Install this project"]["run"]
    assert command == "python -m pip install --requirement ../requirements.txt --editable .."
    if shutil.which("actionlint"):
        subprocess.run(["actionlint"], cwd=repository.root, check=True)


def test_asv_tracks_the_user_s_commits_and_the_step_is_at_the_right_one(repository, layerbench, tmp_path, monkeypatch):
    """The first commit is from before `init`, and all three have one date, as a script's or a rebase's may."""
    for name in ("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"):
        monkeypatch.setenv(name, "2024-01-01T00:00:00Z")
    commits = [repository.commit({"src/mine/__init__.py": WORK.format(0.01)})]
    layerbench("init")
    suite = Path("asv_benchmarks/workloads.py").read_text().replace('"bench.py")', '"bench.py", "timing.steps=3")')
    commits += [repository.commit({"bench.py": BENCH, "asv_benchmarks/workloads.py": suite + PLAIN})]
    commits += [repository.commit({"src/mine/__init__.py": WORK.format(0.1)})]
    command = [sys.executable, "-m", "asv", "run", "ALL", "--show-stderr", "--bench=track_time|track_answer"]
    finished = subprocess.run(command, env=os.environ | {"HOME": str(tmp_path)}, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout
    runs = load_asv_results(Path(".asv"))
    (history,) = find_histories(make_rows({name: run.records for name, run in runs.items()}))
    assert list(history.commits.values()) == [commit[:8] for commit in commits]
    assert [(step.figure, step.first.record.machine.commit) for step in history.steps] == [("time", commits[2])]
    results = [json.loads(path.read_text())["results"] for path in Path(".asv").glob("results/*/*layerbench*.json")]
    assert [one["workloads.track_answer"][0] for one in results] == [[42]] * 3


@pytest.mark.parametrize(
    ("files", "edit", "is_measured"),
    [
        ({"mine.py": WORK.format(0), "bench.py": BENCH}, {}, False),
        ({"bench.py": ALONE}, {"bench.py": ALONE.replace("np.sin", "np.sort")}, False),
        ({"bench.py": ALONE}, {}, True),
    ],
)
def test_a_commit_is_not_given_the_time_of_later_code(repository, monkeypatch, files, edit, is_measured):
    """The history would have a step where the code first appears."""
    early = repository.commit({"notes.txt": ""})
    repository.commit(files)
    repository.commit(edit | {"notes.txt": "more"})
    monkeypatch.setenv("ASV_CONF_DIR", str(repository.root))
    cases = list_cases(asked := {"arguments": ["bench.py", "device=cpu", "timing.steps=3", "timing.processes=1"]})
    monkeypatch.setenv("ASV_COMMIT", early)
    assert bool(measure(asked, cases)) == is_measured
