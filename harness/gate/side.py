"""One copy of the user's repository, and the process that measures it round by round."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from layerbench.harness.decode import decode
from layerbench.harness.device.machine import describe_machine
from layerbench.harness.errors import UsageError
from layerbench.harness.gate.benchmarks import Benchmarks
from layerbench.harness.gate.trees import Tree
from layerbench.harness.records.provenance import Checkout, users_checkout
from layerbench.harness.records.record import Machine, Record
from layerbench.harness.scheduler.interpreters import lend
from layerbench.harness.subjects.workload_file import Unbuilt
from layerbench.impls.notes import as_note

LENT = ("antlr4", "cloudpickle", "hydra", "omegaconf", "packaging", "platformdirs", "psutil", "pynvml", "yaml")
"""What scheduling needs. Another interpreter borrows those that it does not have, and nothing that is measured."""
PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
CONFIG_GROUPS = ("sweep", "impl", "workload")
STOP_TIMEOUT_S = 10


@dataclass
class Side:
    """`name` is for messages. `error` says why nothing could be planned, and `unbuilt` why some workloads could not.

    `cases` has each planned case's JSON by its identity, and `data` the folder of its test data, where that is kept.
    `borrows` says that the commit does not have the benchmarks, and so runs what it can of the working tree's.
    """

    name: str
    tree: Tree
    benchmarks: Benchmarks
    python: str = sys.executable
    borrows: bool = False
    error: str = ""
    cases: dict[str, Any] = field(default_factory=dict)
    unbuilt: list[Unbuilt] = field(default_factory=list)
    data: dict[str, str] = field(default_factory=dict)
    checkout: Checkout = field(default_factory=Checkout)
    _process: "subprocess.Popen[str] | None" = None

    @property
    def folder(self) -> Path:
        """Holds the copy, and all else that is this side's."""
        return self.tree.path.parents[1]

    @property
    def import_log(self) -> Path:
        return self.folder / "imports.jsonl"

    def _follow_renaming(self) -> Path:
        """Take the commit's own file of workloads, if it had another name. Returns the folder to start in."""
        path = self.benchmarks.path
        if not path or not (old := self.tree.before_renaming(path)):
            return Path.cwd()
        _, separator, only = self.benchmarks.file.partition("::")
        self.benchmarks = replace(self.benchmarks, file=f"{os.path.relpath(old)}{separator}{only}")
        return old.parent if path.resolve().parent == Path.cwd() else Path.cwd()

    def _lacks_workload(self) -> bool:
        """Whether the commit has the file, but no mention of the one workload that is asked for."""
        path, only = self.benchmarks.path, self.benchmarks.file.partition("::")[2]
        if not (self.tree.commit and path and only and self.tree.own(path).is_file()):
            return False
        return only not in re.findall(r"\w+", self.tree.own(path).read_text("utf-8", "replace"))

    def _borrow(self) -> None:
        tree, asked = self.tree, self.benchmarks
        wanted = {asked.path.resolve().parent: [asked.path]} if asked.path else {}
        for folder in map(Path, asked.config_dirs):
            named = (folder / group / f"{name}.yaml" for group in CONFIG_GROUPS for name in asked.values(group))
            wanted[folder.resolve()] = [folder, *named]
        for folder, paths in wanted.items():
            if any(path.exists() and not tree.own(path).exists() for path in paths):
                tree.borrow(folder)
                self.borrows = True

    def _import_roots(self) -> list[str]:
        """Where the packages of the repository are, and those of any project in it that holds the benchmarks."""
        inner = [self.tree.own(Path.cwd()), *map(self.tree.own, filter(None, [self.benchmarks.path]))]
        above = [one for path in inner for one in (path, *path.parents) if one.is_relative_to(self.tree.path)]
        projects = [folder for folder in above if any((folder / name).is_file() for name in PROJECT_FILES)]
        roots = [one for folder in dict.fromkeys([*projects, self.tree.path]) for one in (folder / "src", folder)]
        return [str(root) for root in roots if root.name != "src" or not (root / "__init__.py").exists()]

    def _environment(self) -> dict[str, str]:
        hook, lent = self.folder / "hook", self.folder / "lent"
        lend(["layerbench"], hook)
        lend(LENT, lent)
        shutil.copy(Path(__file__).with_name("import_hook.py"), hook / "sitecustomize.py")
        places = {"repository": self.tree.root, "copy": self.tree.path, "log": self.import_log, "lent": lent}
        (hook / "side.json").write_text(json.dumps(places | {"roots": self._import_roots()}, default=str))
        inherited = [str(Path(one).absolute()) for one in os.environ.get("PYTHONPATH", "").split(os.pathsep) if one]
        return os.environ | {
            "PYTHONPATH": os.pathsep.join([str(hook), *inherited]),
            # PyTorch keeps an extension that it compiles under its name alone.
            "TORCH_EXTENSIONS_DIR": str(self.folder / "torch_extensions"),
            # Threads that wait for each other vary severalfold on a shared machine.
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
        }

    def _build(self, here: Path) -> None:
        path = os.pathsep.join([str(Path(self.python).parent), os.environ.get("PATH", os.defpath)])
        built = subprocess.run(
            self.benchmarks.build,
            shell=True,
            cwd=here,
            env=os.environ | {"PATH": path},
            stdin=subprocess.DEVNULL,
            stdout=2,
        )
        if built.returncode:
            raise UsageError(f"The build exited with code {built.returncode}. Its output is above.")

    def _plan(self) -> None:
        here, run = self.tree.own(self._follow_renaming()), self.folder / "run"
        tree, asked = self.tree, self.benchmarks
        if tree.commit:
            self._borrow()
        for folder in (here, run):
            folder.mkdir(parents=True, exist_ok=True)
        if asked.build:
            self._build(here if here.is_relative_to(tree.path) else tree.path)
        tree.share()
        # In a session of its own, so that Ctrl-C reaches only this process, which then stops it.
        self._process = subprocess.Popen(
            [self.python, "-P", str(Path(__file__).with_name("side_process.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=here,
            env=self._environment(),
            text=True,
            start_new_session=True,
        )
        _, separator, only = asked.file.partition("::")
        file = f"{os.path.relpath(tree.own(asked.path), here)}{separator}{only}" if asked.path else ""
        folders = [str(tree.own(folder)) for folder in asked.config_dirs]
        self._send("plan", file=file, overrides=asked.overrides, config_dirs=folders, folder=str(run))
        planned = self._receive()
        self.cases = {key: case for key, case in planned["cases"].items() if key in (asked.cases or [key])}
        self.unbuilt = [decode(Unbuilt, one) for one in planned["unbuilt"]]

    def _send(self, request: str, **arguments: Any) -> None:
        assert self._process and self._process.stdin
        with suppress(BrokenPipeError):
            print(json.dumps([request, arguments]), file=self._process.stdin, flush=True)

    def _receive(self) -> Any:
        assert self._process and self._process.stdout
        if not (line := self._process.stdout.readline()):
            code = self._process.wait()
            raise UsageError(f"The process that measures {self.name} ended with code {code}. Its output is above.")
        reply = json.loads(line)
        if "error" in reply:
            raise UsageError(self._users_paths(reply["error"]))
        return reply["answer"]

    def _users_paths(self, text: str) -> str:
        return text.replace(str(self.tree.path), str(self.tree.root))

    def stamped(self, machine: Machine) -> Machine:
        """With this side's commit. The copy has no repository to ask, and layerbench may be only borrowed there."""
        version = describe_machine().layerbench
        return replace(machine, commit=self.checkout.commit, uncommitted=self.checkout.uncommitted, layerbench=version)

    def _record(self, stored: Any) -> Record:
        """With the user's commit, and with the user's paths in the place of the copy's."""
        record = Record.from_json(stored)
        case = replace(record.case, config_dirs=tuple(map(self._users_paths, record.case.config_dirs)))
        if case.source and self.benchmarks.path:
            _, separator, function = case.source.origin.partition("::")
            case = replace(case, source=replace(case.source, origin=f"{self.benchmarks.path}{separator}{function}"))
        machine = self.stamped(record.machine)
        reason = as_note(record.reason, record.status).reworded(self._users_paths)
        return replace(record, case=case, machine=machine, reason=reason, log=self._users_paths(record.log))

    def _chosen(self, identities: Collection[str] | None) -> list[str]:
        return [identity for identity in self.cases if identities is None or identity in identities]

    def measure(self, identities: Collection[str] | None = None) -> list[Record]:
        """One round of these cases, or of all. `start_round` must come first."""
        if not (chosen := self._chosen(identities)):
            return []
        self._send("measure", identities=chosen)
        answer = self._receive()
        self.data = answer["data"]
        return list(map(self._record, answer["records"]))

    def profile(self, identities: Collection[str]) -> list[Record]:
        """The records of those of the cases whose time can be broken down, each with its `profile`."""
        self._send("profile", identities=self._chosen(identities))
        return list(map(self._record, self._receive()))

    def _stop(self) -> None:
        if not self._process:
            return
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGTERM)
        try:
            self._process.communicate(timeout=STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def start_round(sides: Collection[Side], identities: Collection[str] | None = None) -> None:
    """Give the sides new fork servers. They start side by side, and are all idle before anything is timed."""
    busy = [side for side in sides if side._chosen(identities)]
    for side in busy:
        side._send("start", identities=side._chosen(identities))
    for side in busy:
        side._receive()


@contextmanager
def open_side(
    name: str, root: Path, commit: str | None, benchmarks: Benchmarks, folder: Path, python: str = sys.executable
) -> Iterator[Side]:
    """The commit, or the working tree if that is None, copied into `folder` and with its cases planned."""
    checkout = Checkout(commit) if commit else users_checkout(root)
    tree = Tree(root, folder.resolve() / "copy" / root.name, commit, builds=bool(benchmarks.build))
    side = Side(name, tree, benchmarks, python, checkout=checkout)
    try:
        try:
            side._plan()
        except UsageError as error:
            side.error = str(error)
            side.borrows |= side._lacks_workload()
        yield side
    finally:
        side._stop()
