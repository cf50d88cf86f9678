import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@dataclass
class Project:
    """A git repository with the project's asv set-up, a user's own configs in `mine/`, and an empty home folder."""

    root: Path
    environment: dict[str, str] = field(default_factory=dict)

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def call(self, *command, **variables):
        environment = self.environment | variables
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.run(command, cwd=self.root, env=environment, text=True, timeout=600, **pipes)

    def asv(self, *arguments, **variables):
        return self.call(sys.executable, "-m", "asv", *arguments, **variables)

    def run(self, sweep, *arguments, **variables):
        saving = ("--python=same", "--set-commit-hash", "HEAD", "--show-stderr")
        return self.asv("run", *saving, *arguments, LAYERBENCH_ASV_SWEEPS=sweep, **variables)

    def stored(self, benchmark, column="result"):
        """One of asv's own columns, by parameter value."""
        (path,) = self.root.glob(".asv/results/*/*-existing*.json")
        data = json.loads(path.read_text())
        columns = dict(zip(data["result_columns"], data["results"][f"sweeps.{benchmark}"], strict=False))
        return {name.strip("'"): value for name, value in zip(columns["params"][0], columns[column], strict=True)}


@pytest.fixture(scope="session")
def new_project(tmp_path_factory):
    def make():
        root = tmp_path_factory.mktemp("a project")
        environment = {name: value for name, value in os.environ.items() if not name.startswith("LAYERBENCH_ASV_")}
        home = str(tmp_path_factory.mktemp("home"))
        project = Project(root, environment | {"HOME": home, "LAYERBENCH_ASV_CONFIG_DIR": "mine"})
        shutil.copytree(ROOT / "benchmarks", root / "benchmarks")
        shutil.copy(ROOT / "asv.conf.json", root)
        (root / "mine").mkdir()
        author = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid")
        for arguments in (("init",), ("add", "."), (*author, "commit", "-m", "Start")):
            project.call("git", *arguments).check_returncode()
        return project

    return make
