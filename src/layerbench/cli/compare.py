"""`layerbench compare`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from layerbench.cli import COMMANDS
from layerbench.cli.inputs import load_runs
from layerbench.harness.comparison import compare_runs
from layerbench.harness.errors import UsageError
from layerbench.harness.records import Record
from layerbench.impls.files import write_atomically
from layerbench.reports import changes


def _records(path: Path) -> list[Record]:
    runs = list(load_runs([path]).values())
    if len(runs) != 1:
        raise UsageError(f"{path} holds {len(runs)} runs. Name the result file of one commit.")
    return runs[0].records


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="layerbench compare", description=COMMANDS["compare"])
    for side in ("before", "after"):
        parser.add_argument(side, type=Path, metavar=side.upper(), help="a run's folder, or asv's results for a commit")
    parser.add_argument(
        "--threshold", type=float, default=5, metavar="PERCENT", help="the least change that counts (5)"
    )
    parser.add_argument("--drift", type=float, metavar="PERCENT", help="how far two runs of the same code differ here")
    parser.add_argument("--markdown", type=Path, metavar="FILE")
    parser.add_argument("--html", type=Path, metavar="FILE")
    options = parser.parse_args(arguments)
    for name, percent in (("threshold", options.threshold), ("drift", options.drift)):
        if percent is not None and not 0.01 <= percent <= 100:
            raise UsageError(f"--{name} {percent:g} is out of range. Give a percentage from 0.01 to 100.")
    before, after = _records(options.before), _records(options.after)
    comparison = compare_runs(before, after, options.threshold / 100, options.drift and options.drift / 100)
    summary = changes.summarise(comparison)
    changes.print_summary(summary, Console(highlight=False))
    for path, draw in ((options.markdown, changes.as_markdown), (options.html, changes.as_html)):
        try:
            if path:
                write_atomically(path, draw(summary).encode())
        except OSError as error:
            raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another file.") from None
    return comparison.exit_code
