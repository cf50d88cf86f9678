"""What `run` and `replay` share: measuring a plan under a progress bar, naming the winners and writing the report."""

import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path

from layerbench.cli import INTERRUPTED
from layerbench.cli.inputs import name_skipped
from layerbench.cli.progress import progress_bar
from layerbench.cli.stopping import ShowTraceback
from layerbench.cli.terminal import Console, real_output
from layerbench.harness.compare.disturbance import busy_devices, is_disturbed
from layerbench.harness.config.expand import RunPlan
from layerbench.harness.device.turns import untimed_work
from layerbench.harness.errors import UsageError
from layerbench.harness.records.case import Case
from layerbench.harness.records.record import Record, read_records
from layerbench.harness.scheduler.cluster import launch
from layerbench.harness.scheduler.folders import claim_folder
from layerbench.harness.scheduler.resume import finished_records
from layerbench.harness.scheduler.schedule import run
from layerbench.harness.scratch import NoRoom
from layerbench.impls.tuning.device_lock import LockFolderError


@dataclass(frozen=True)
class RunResult:
    """The run's folder, and the records of the plan's cases. `stopped` is an exit code if it did not go to its end."""

    folder: Path
    records: list[Record]
    stopped: int | None


def pending_cases(plan: RunPlan) -> list[Case]:
    """Those that a resumed run still lacks, or else all."""
    kept = finished_records(plan.cases, plan.out) if plan.resume and plan.out else {}
    return [case for case in plan.cases if case.identity not in kept]


def headline(plan: RunPlan, pending: Sequence[Case]) -> str:
    processes = sum(case.timing.processes for case in pending if not case.invalid)
    kept = f" ({len(plan.cases) - len(pending)} more already measured)" if plan.resume else ""
    cases = f"{len(pending)} case{'s' * (len(pending) != 1)}"
    return f"{cases}{kept}, in up to {processes} timed process{'es' * (processes != 1)}"


def _import_charts(plan: RunPlan) -> None:
    """That takes about as long as drawing them, and can be done while the servers import their frameworks."""
    if len(plan.cases) > 1 and not plan.in_process:
        import_module("layerbench.reports.charts.draw")


def _measure(plan: RunPlan, folder: Path, how_to_resume: str) -> int | None:
    """An exit code, unless the run went to its end."""
    failures: list[str] = []
    try:
        with real_output() if plan.in_process else nullcontext(), progress_bar(wanted=not plan.in_process) as progress:
            if plan.launcher:
                failures = launch(plan, folder, progress)
            else:
                ahead = partial(_import_charts, plan)
                run(plan.cases, folder, plan.resume, plan.in_process, progress, while_starting=ahead)
    except KeyboardInterrupt:
        return INTERRUPTED
    except (LockFolderError, NoRoom) as error:
        raise UsageError(f"{error} Then {how_to_resume}.") from None
    except OSError as error:
        if plan.in_process:
            raise ShowTraceback from error
        raise UsageError(f"The run stopped: {error}. Fix that, then {how_to_resume}.") from None
    for line in failures:
        print(line, file=sys.stderr)
    return 1 if failures else None


def _conclude(plan: RunPlan, folder: Path) -> list[Record]:
    """Name the winners among the plan's cases, and write the report of all that the folder holds."""
    stored, asked = read_records(folder), {case.identity for case in plan.cases}
    records = [record for record in stored.records if record.case.identity in asked]
    name_skipped(stored)
    if records:
        from layerbench.reports.output.terminal import print_winners
        from layerbench.reports.output.write import write_report

        print_winners(records, Console())
        if disturbed := sum(map(is_disturbed, records)):
            busy = busy_devices(records)
            print(f"Other programs used the {busy} while {disturbed} of the cases were timed. Rerun when it is idle.")
        write_report({folder.resolve().name: stored}, folder / "report.html")
        print(f"Report: {folder / 'report.html'}")
    return records


def carry_out(plan: RunPlan, how_to_resume: Callable[[Path], str]) -> RunResult:
    """Measure and report. `how_to_resume` words, for the run's folder, what to add to the command to go on."""
    with claim_folder(plan) as folder:
        jobs = f", through {plan.launcher.cluster} jobs" if plan.launcher else ""
        print(f"{headline(plan, pending_cases(plan))}{jobs}. Records go to {folder}", flush=True)
        stopped = _measure(plan, folder, how_to_resume(folder))
        # Someone who has pressed Ctrl-C is not kept waiting for other runs.
        with untimed_work(case.device for case in plan.cases if stopped != INTERRUPTED):
            records = _conclude(plan, folder)
    if stopped:
        what = "Interrupted" if stopped == INTERRUPTED else "The run is unfinished"
        print(f"{what}. To go on, {how_to_resume(folder)}.", file=sys.stderr)
    return RunResult(folder, records, stopped)
