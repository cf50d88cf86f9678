"""`layerbench run`."""

import argparse
import signal
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from layerbench.cli import INTERRUPTED
from layerbench.cli.show_config import show_config
from layerbench.harness.errors import UsageError
from layerbench.harness.expand import Plan, expand
from layerbench.harness.folders import claim_folder
from layerbench.harness.records import FAILURES, Record, read_records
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


def _describe(plan: Plan) -> str:
    valid = [case for case in plan.cases if not case.invalid]
    processes = sum(case.timing.processes for case in valid)
    lines = [f"{len(plan.cases)} case{'s' * (len(plan.cases) != 1)}, in up to {processes} timed processes"]
    counts = Counter(f"{case.label} on the {case.device.upper()}" for case in valid)
    counts += Counter(f"invalid: {case.invalid}" for case in plan.cases if case.invalid)
    return "\n".join(lines + [f"{count:6}  {what}" for what, count in counts.items()])


def _measure(plan: Plan, folder: Path) -> None:
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description:28}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
    )
    # Drawn only between processes: a thread that refreshed it would take CPU time from the case being timed.
    bar = Progress(
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        speed_estimate_period=3600,
        disable=plan.in_process or not console.is_terminal,
    )
    with bar:
        task = bar.add_task("")
        run(
            plan.cases,
            folder,
            plan.resume,
            plan.in_process,
            lambda done, total, label: bar.update(task, completed=done, total=total, description=label, refresh=True),
        )


def exit_code(records: Sequence[Record]) -> int:
    statuses = {record.status for record in records}
    if statuses == {"invalid"}:
        return 2
    return 1 if statuses & set(FAILURES) else 0 if "ok" in statuses else 3


def main(arguments: Sequence[str]) -> int:
    options = _parse(arguments)
    if options.help or options.cfg or options.info:
        show_config(options)
        return 0
    plan = expand(options.overrides, options.config_dir, options.multirun)
    if options.dry_run:
        print(_describe(plan))
        return 0
    if not plan.cases:
        print("This shard has no cases: there are more shards than problems. Use fewer shards.")
        return 3
    folder = claim_folder(plan)
    print(f"{_describe(plan).partition(chr(10))[0]}. Records go to {folder}", flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    interrupted = False
    try:
        _measure(plan, folder)
    except KeyboardInterrupt:
        interrupted = True
    except OSError as error:
        if plan.in_process:
            raise
        raise UsageError(f"The run stopped: {error}. Mend that, then add resume=true out={folder}.") from None

    stored, asked = read_records(folder), {case.identity for case in plan.cases}
    records = [record for record in stored.records if record.case.identity in asked]
    if records:
        from layerbench.reports.terminal import print_winners
        from layerbench.reports.write import write_report

        print_winners(records, Console(highlight=False))
        write_report({folder.resolve().name: stored}, folder / "report.html")
        print(f"Report: {folder / 'report.html'}")
    if interrupted:
        print(f"Interrupted. To go on, add resume=true out={folder} to the same command.", file=sys.stderr)
        return INTERRUPTED
    return exit_code(records)
