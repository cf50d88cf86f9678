"""What several commands are given: runs to read, and percentages."""

import sys
from collections.abc import Sequence
from pathlib import Path

from layerbench.harness.compare.asv_results import is_asv_results, load_asv_results
from layerbench.harness.errors import UsageError
from layerbench.harness.records.record import Run, load_run
from layerbench.harness.scheduler.folders import need_readable

ASV_FOLDER = ".asv"


def check_percentage(option: str, percent: float | None, most: int = 100) -> None:
    if percent is not None and not 0.01 <= percent <= most:
        raise UsageError(f"{option} {percent:g} is out of range. Give a percentage from 0.01 to {most}.")


def name_skipped(run: Run) -> None:
    """Say which of the run's files could not be read."""
    for line in run.skipped:
        print(line, file=sys.stderr)


def load_runs(paths: Sequence[Path]) -> dict[str, Run]:
    """Each run by name. Files that had to be skipped are named on the way."""
    runs: dict[str, Run] = {}
    for path in paths:
        if not path.exists():
            raise UsageError(f"{path} does not exist. Name a folder that `layerbench run` or asv wrote.")
        need_readable(path)
        before, after = path / "before", path / "after"
        if (before / "records").is_dir() and (after / "records").is_dir() and not (path / "records").is_dir():
            raise UsageError(f"{path} holds two runs. Name {before}, {after} or both.")
        # `init` makes the folder before asv has put anything in it.
        is_asv = is_asv_results(path) or (path.name == ASV_FOLDER and not (path / "records").is_dir())
        found = load_asv_results(path) if is_asv else {path.resolve().name: load_run(path)}
        for name, run in found.items():
            runs[f"{name} ({path})" if name in runs else name] = run
            name_skipped(run)
    return runs
