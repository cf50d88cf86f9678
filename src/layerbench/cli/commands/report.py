"""`layerbench report`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from layerbench.cli import COMMANDS
from layerbench.cli.inputs import ASV_FOLDER, load_runs
from layerbench.harness.compare.asv_results import is_asv_results
from layerbench.harness.errors import UsageError
from layerbench.impls.files import write_atomically


def _beside_asv_results(results: Path) -> Path:
    """A folder for the report that git ignores, since asv runs in a checkout. It is in the `.asv` of the results."""
    home = next((folder for folder in (results, *results.parents) if folder.name == ASV_FOLDER), Path(ASV_FOLDER))
    folder = home / "report"
    # The results may be someone else's, and a link could lead anywhere.
    if folder.is_symlink():
        folder.unlink()
    write_atomically(folder / ".gitignore", b"*\n")
    return folder


def _default_folder(paths: Sequence[Path]) -> Path:
    if all(map(is_asv_results, paths)):
        return _beside_asv_results(paths[0])
    return paths[0] if len(paths) == 1 else Path()


def _page(text: str) -> Path:
    """`Path` would drop the slash that marks a folder that is not there yet."""
    return Path(text, "report.html") if text.endswith("/") else Path(text)


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="layerbench report", description=COMMANDS["report"])
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's folder, or asv's results")
    default = "default: report.html, in the folder of a lone run, or in .asv/report for asv's results"
    parser.add_argument("-o", "--output", type=_page, metavar="FILE", help=default)
    parser.add_argument("--baseline", metavar="IMPL", help="what speedups are against, such as jax or 'torch graph'")
    options = parser.parse_args(arguments)
    paths = list(dict.fromkeys(options.runs))
    runs = load_runs(paths)

    from layerbench.reports.output.write import write_report

    output = options.output
    try:
        if output is None or output.is_dir():
            output = (output or _default_folder(paths)) / "report.html"
        write_report(runs, output, options.baseline)
    except OSError as error:
        raise UsageError(
            f"Cannot write {output or 'the report'}: {error.strerror}. Choose another file with -o."
        ) from None
    print(f"Report: {output}")
    return 0
