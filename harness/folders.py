"""Choosing a run's folder, so that no earlier run is overwritten."""

import re
import tempfile
from datetime import datetime
from itertools import count
from pathlib import Path

from layerbench.harness.errors import UsageError
from layerbench.harness.expand import Plan
from layerbench.harness.records import record_files


def _new_folder(plan: Plan) -> Path:
    name = re.sub(r"\W+", "_", plan.cases[0].sweep or plan.cases[0].workload.name) if plan.cases else "empty"
    stem = f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{name}"
    Path("runs").mkdir(exist_ok=True)
    folder, attempts = Path("runs", stem), count(2)
    while True:
        try:
            # Making it is what claims it, so that two runs started together never share one.
            folder.mkdir()
        except FileExistsError:
            folder = Path("runs", f"{stem}_{next(attempts)}")
        else:
            return folder


def _refuse_overwriting(plan: Plan, folder: Path) -> None:
    stored = {path.stem for path in record_files(folder)}
    if plan.shards > 1 and stored:
        # Shards share a folder, and each adds only its own cases.
        taken = any(case.identity in stored for case in plan.cases)
    else:
        taken = bool(stored) or any((folder / name).exists() for name in ("results.csv", "report.html"))
    if taken and not (plan.resume and stored):
        advice = "Add resume=true to measure only what it lacks, or name" if stored else "Name"
        raise UsageError(f"{folder} already holds a run. {advice} another out.")


def claim_folder(plan: Plan) -> Path:
    """The folder to write to, made and found writable before anything is measured."""
    try:
        folder = plan.out or _new_folder(plan)
        _refuse_overwriting(plan, folder)
        (folder / "records").mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder / "records").close()
    except OSError as error:
        raise UsageError(f"Cannot write to {plan.out or 'runs'}: {error.strerror}. Name another out.") from None
    return folder
