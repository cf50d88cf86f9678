"""`layerbench report`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from layerbench.cli import COMMANDS
from layerbench.harness.asv_results import is_asv_results, load_asv_results
from layerbench.harness.errors import UsageError
from layerbench.harness.records import Run, load_run


def _load(paths: Sequence[Path]) -> dict[str, Run]:
    runs: dict[str, Run] = {}
    for path in paths:
        if not path.exists():
            raise UsageError(f"{path} does not exist. Name a folder that `layerbench run` or asv wrote.")
        found = load_asv_results(path) if is_asv_results(path) else {path.resolve().name: load_run(path)}
        for name, run in found.items():
            runs[f"{name} ({path})" if name in runs else name] = run
    return runs


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="layerbench report", description=COMMANDS["report"])
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's folder, or asv's results")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="default: report.html, in the folder of a lone run"
    )
    parser.add_argument("--baseline", metavar="IMPL", help="what speedups are against, such as jax or 'torch graph'")
    options = parser.parse_args(arguments)
    paths = list(dict.fromkeys(options.runs))
    runs = _load(paths)
    for run in runs.values():
        print(*run.skipped, sep="\n", end="\n" if run.skipped else "", file=sys.stderr)
    lone = len(paths) == 1 and not is_asv_results(paths[0])
    output = options.output or (paths[0] if lone else Path()) / "report.html"
    if output.is_dir():
        output /= "report.html"

    from layerbench.reports.write import write_report

    try:
        write_report(runs, output, options.baseline)
    except OSError as error:
        raise UsageError(f"Cannot write {output}: {error.strerror}. Choose another file with -o.") from None
    print(f"Report: {output}")
    return 0
