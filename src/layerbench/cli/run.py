"""`layerbench run`."""

import argparse
import shlex
import signal
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from rich.console import Console

from layerbench.cli import INTERRUPTED
from layerbench.cli.progress import progress_bar
from layerbench.cli.run_help import run_help
from layerbench.cli.show_config import show_config
from layerbench.harness import contention
from layerbench.harness.case import Case
from layerbench.harness.cluster import launch
from layerbench.harness.compose import composer_for
from layerbench.harness.errors import UsageError
from layerbench.harness.expand import Plan, expand
from layerbench.harness.folders import claim_folder
from layerbench.harness.records import FAILURES, Record, read_records
from layerbench.harness.resume import finished_records
from layerbench.harness.schedule import run


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="layerbench run", add_help=False)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--config-dir", "-cd", action="append", default=[], metavar="DIR")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("--cfg", "-c", choices=("job", "hydra", "all"))
    parser.add_argument("--resolve", action="store_true")
    parser.add_argument("--package", "-p")
    parser.add_argument(
        "--info",
        "-i",
        nargs="?",
        const="all",
        choices=("all", "config", "defaults", "defaults-tree", "plugins", "searchpath"),
    )
    return parser.parse_intermixed_args(arguments)


def _pending(plan: Plan) -> list[Case]:
    kept = finished_records(plan.cases, plan.out) if plan.resume and plan.out else {}
    return [case for case in plan.cases if case.identity not in kept]


def _headline(plan: Plan, pending: Sequence[Case]) -> str:
    processes = sum(case.timing.processes for case in pending if not case.invalid)
    kept = f" ({len(plan.cases) - len(pending)} more already measured)" if plan.resume else ""
    cases = f"{len(pending)} case{'s' * (len(pending) != 1)}"
    return f"{cases}{kept}, in up to {processes} timed process{'es' * (processes != 1)}"


def _breakdown(cases: Sequence[Case]) -> list[str]:
    counts = Counter(f"{case.label} on the {case.device.upper()}" for case in cases if not case.invalid)
    counts += Counter(f"invalid: {case.invalid}" for case in cases if case.invalid)
    return [f"{count:6}  {what}" for what, count in counts.items()]


def _how_to_resume(folder: Path) -> str:
    return f"add resume=true {shlex.quote(f'out={folder}')} to the same command"


def _measure(plan: Plan, folder: Path, go_on: str) -> int | None:
    """An exit code, unless the run went to its end. A batch system's SIGTERM is taken as Ctrl-C."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    failures: list[str] = []
    try:
        with progress_bar(wanted=not plan.in_process) as progress:
            if plan.launcher:
                failures = launch(plan, folder, progress)
            else:
                run(plan.cases, folder, plan.resume, plan.in_process, progress)
    except KeyboardInterrupt:
        return INTERRUPTED
    except OSError as error:
        if plan.in_process:
            raise
        raise UsageError(f"The run stopped: {error}. Mend that, then {go_on}.") from None
    finally:
        signal.signal(signal.SIGTERM, previous)
    for line in failures:
        print(line, file=sys.stderr)
    return 1 if failures else None


def _conclude(plan: Plan, folder: Path) -> list[Record]:
    """Name the winners among the plan's cases, and write the report of all that the folder holds."""
    stored, asked = read_records(folder), {case.identity for case in plan.cases}
    records = [record for record in stored.records if record.case.identity in asked]
    for line in stored.skipped:
        print(line, file=sys.stderr)
    if records:
        from layerbench.reports.terminal import print_winners
        from layerbench.reports.write import write_report

        print_winners(records, Console(highlight=False))
        if disturbed := sum(contention.NOTE in record.notes for record in records):
            print(f"Other programs used the CPU while {disturbed} of the cases were timed. Rerun when it is idle.")
        write_report({folder.resolve().name: stored}, folder / "report.html")
        print(f"Report: {folder / 'report.html'}")
    return records


def exit_code(records: Sequence[Record]) -> int:
    statuses = {record.status for record in records}
    if statuses == {"invalid"}:
        return 2
    return 1 if statuses & set(FAILURES) else 0 if "ok" in statuses else 3


def carry_out(
    plan: Plan, how_to_resume: Callable[[Path], str] = _how_to_resume
) -> tuple[Path, list[Record], int | None]:
    """Measure and report. Gives the folder, the plan's records, and an exit code if the run did not go to its end."""
    with claim_folder(plan) as folder:
        jobs = f", through {plan.launcher.cluster} jobs" if plan.launcher else ""
        print(f"{_headline(plan, _pending(plan))}{jobs}. Records go to {folder}", flush=True)
        stopped = _measure(plan, folder, how_to_resume(folder))
        records = _conclude(plan, folder)
    if stopped:
        what = "Interrupted" if stopped == INTERRUPTED else "The run is unfinished"
        print(f"{what}. To go on, {how_to_resume(folder)}.", file=sys.stderr)
    return folder, records, stopped


def main(arguments: Sequence[str]) -> int:
    options = _parse(arguments)
    if options.help:
        print(run_help(composer_for(options.config_dir)))
        return 0
    if options.cfg or options.info:
        show_config(options)
        return 0
    plan = expand(options.overrides, options.config_dir, options.multirun)
    if options.dry_run:
        pending = _pending(plan)
        print(_headline(plan, pending), *_breakdown(pending), sep="\n")
        return 0
    if not plan.cases:
        print("This shard has no cases: there are more shards than problems. Use fewer shards.")
        return 3
    _, records, stopped = carry_out(plan)
    return stopped or exit_code(records)
