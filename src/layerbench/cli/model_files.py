"""What `predict` and `export` share: the model that they name, and care for the files that they read."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from layerbench.harness.errors import UsageError


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", type=Path, metavar="MODEL", help="a .keras or .h5 file, Keras's JSON, or a layerbench model"
    )
    parser.add_argument(
        "--weights", type=Path, metavar="PATH", help="an .h5 file or a folder of text weights; JSON needs one"
    )


def need_apart(output: Path, inputs: Iterable[Path | None]) -> None:
    """Links count: they are followed."""
    if output.exists() and (same := next((one for one in inputs if one and _is_same(one, output)), None)):
        raise UsageError(f"{output} would replace {same}, which this command reads. Choose another name.")


def _is_same(path: Path, output: Path) -> bool:
    return path.exists() and path.samefile(output)
