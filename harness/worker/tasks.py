"""What the scheduler and its workers say to each other: JSON for tasks and answers, `.npy` for data."""

import hashlib
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from layerbench.harness.decode import decode, encode
from layerbench.harness.device.roofline import Roofline
from layerbench.harness.records.case import Case
from layerbench.harness.records.profile import Profile
from layerbench.harness.records.record import Process, Status, Trace
from layerbench.harness.scratch import naming_the_cause
from layerbench.impls.base import Device, Plan
from layerbench.impls.notes import Note, as_note
from layerbench.impls.verify.check import VerificationData

TaskKind = Literal["probe", "screen", "reference", "roofline", "measure", "profile"]
NAME_MAX = 255
DATA_SETS = 2
"""Each contest has one set of test data to be timed on, and another to be checked on afterwards."""
PARTS = ("weights", "inputs", "expected", "row_tolerance", "tolerance")
TRACE_FILE = "trace.json.gz"
"""Where a `profile` task leaves its Chrome trace, in the folder of the test data."""


@dataclass(frozen=True)
class Task:
    """One worker's job. Only a `probe` has no `case`.

    `data` is the folder of the contest's test data. `choice` is None until any autotuning is done. `python` is
    another interpreter to run under, and `gpu` the name of the GPU's lock. A `thorough` task also
    looks for work that is kept off the clock. `steps` is how many a `profile` task records. `caller_on_gpu` says that
    the process that started the run has the GPU open, as one that races its own model does.
    """

    kind: TaskKind
    framework: str
    device: Device
    case: Case | None = None
    data: str = ""
    choice: dict[str, Any] | None = None
    trace: bool = False
    thorough: bool = False
    python: str = ""
    gpu: str = ""
    steps: int = 1
    caller_on_gpu: bool = False


@dataclass(eq=False)
class TaskFailed(Exception):
    """Any task's answer when it ends without a result. It is raised in the worker, and again in the scheduler."""

    status: Status
    reason: Note
    trace: Trace | None = None
    log: str = ""


def failed(status: Status, cause: str | BaseException, code: str = "") -> TaskFailed:
    """A cause that has no code of its own gets `code`, or else the status."""
    return TaskFailed(status, as_note(cause, code or status))


@dataclass(frozen=True)
class Done:
    """The answer to a `screen` that found nothing against the case, or to a `reference`, whose result is on disk."""


@dataclass(frozen=True)
class Probe:
    """The answer to a `probe`: the versions that a server has, or the `reason` why its framework cannot run."""

    reason: Note | None = None
    libraries: dict[str, str] = field(default_factory=dict)
    python: str = ""
    packages: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class PeakRates:
    """The answer to a `roofline`."""

    roofline: Roofline | None
    notes: list[Note]


@dataclass(frozen=True)
class Tuned:
    """The answer to a `measure` that had options to autotune. It is asked again, with this `choice`."""

    choice: dict[str, Any]
    search_s: float
    notes: list[Note]


@dataclass(frozen=True)
class Measured:
    """The answer to a `measure`. `needs_control` says that the work may be hidden outside the timed step."""

    process: Process
    notes: list[Note]
    plans: list[Plan]
    layer_ms: list[float]
    trace: Trace | None
    needs_control: bool
    profile: Profile | None = None


@dataclass(frozen=True)
class Profiled:
    """The answer to a `profile`. Only a peer on one of our networks has `layer_ms`."""

    profile: Profile
    layer_ms: list[float]


Answer = Done | Probe | PeakRates | Tuned | Measured | Profiled


def write_answer(path: Path, answer: Answer | TaskFailed) -> None:
    path.write_text(json.dumps([type(answer).__name__, encode(answer)]))


def read_answer(path: Path) -> Answer | TaskFailed:
    """Raises ValueError for a value of the wrong type, which a user's class may have returned."""
    name, content = json.loads(path.read_text())
    answer: Answer | TaskFailed = decode(
        {kind.__name__: kind for kind in (*get_args(Answer), TaskFailed)}[name], content
    )
    return answer


def _array_file(folder: Path, index: int, part: str, name: str) -> Path:
    """A name that fits stays as it is, since the gate reads the test data of earlier versions."""
    file = os.fsencode(f"{index}.{part}.{name}.npy")
    return folder / (os.fsdecode(file) if len(file) <= NAME_MAX else f"{hashlib.sha256(file).hexdigest()}.npy")


def save_test_data(folder: Path, index: int, test_data: VerificationData) -> None:
    names = {part: list(getattr(test_data, part)) for part in PARTS}
    with naming_the_cause():
        for part in PARTS:
            for name, values in getattr(test_data, part).items():
                np.save(_array_file(folder, index, part, name), values)
        facts = {"notes": encode(test_data.notes), "stock_error": test_data.stock_error}
        (folder / f"{index}.json").write_text(json.dumps(names | facts))


def load_test_data(folder: Path, index: int) -> VerificationData:
    """The answers are mapped, not read, so that they take no memory until after it has been measured."""
    names = json.loads((folder / f"{index}.json").read_text())

    def load(part: str, name: str) -> Any:
        mapped = part in ("expected", "row_tolerance")
        values = np.asarray(np.load(_array_file(folder, index, part, name), mmap_mode="r" if mapped else None))
        values.flags.writeable = False
        return values

    parts: dict[str, Any] = {part: {name: load(part, name) for name in names[part]} for part in PARTS}
    return VerificationData(**parts, notes=[Note(*note) for note in names["notes"]], stock_error=names["stock_error"])
