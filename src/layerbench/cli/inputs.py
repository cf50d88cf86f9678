"""Reading the runs that a command names."""

import sys
from collections.abc import Sequence
from pathlib import Path

from layerbench.harness.asv_results import is_asv_results, load_asv_results
from layerbench.harness.errors import UsageError
from layerbench.harness.records import Run, load_run


def load_runs(paths: Sequence[Path]) -> dict[str, Run]:
    """Each run by name. Files that had to be skipped are named on the way."""
    runs: dict[str, Run] = {}
    for path in paths:
        if not path.exists():
            raise UsageError(f"{path} does not exist. Name a folder that `layerbench run` or asv wrote.")
        found = load_asv_results(path) if is_asv_results(path) else {path.resolve().name: load_run(path)}
        for name, run in found.items():
            runs[f"{name} ({path})" if name in runs else name] = run
            for line in run.skipped:
                print(line, file=sys.stderr)
    return runs
