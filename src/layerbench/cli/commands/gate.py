"""`layerbench gate`."""

import argparse
import os
import shlex
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from layerbench.cli import COMMANDS
from layerbench.cli.inputs import check_percentage
from layerbench.cli.terminal import Console
from layerbench.harness.compare.statistics import INTERIM_TESTS
from layerbench.harness.compare.verdicts import Comparison
from layerbench.harness.errors import UsageError
from layerbench.harness.gate.base import commit_named, default_branch, find_repository, resolve_base
from layerbench.harness.gate.benchmarks import DEFAULT_FILE, Benchmarks
from layerbench.harness.gate.gate import SIDES, SMOKE_ROUNDS, Base, gate
from layerbench.harness.gate.verdict import Rules
from layerbench.harness.scheduler.folders import own_folder
from layerbench.harness.scheduler.interpreters import find_python
from layerbench.impls.base import Unavailable
from layerbench.impls.files import cache_folder, write_atomically
from layerbench.reports.output import comparison as changes
from layerbench.reports.output.gate_text import gate_text

HAS_NUMPY_2 = "import sys, numpy; sys.exit(int(numpy.__version__.partition('.')[0]) < 2)"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="layerbench gate", description=COMMANDS["gate"])
    add = parser.add_argument
    add("overrides", nargs="*", metavar="FILE | KEY=VALUE", help=f"as for layerbench run; default: {DEFAULT_FILE}")
    add("--base", metavar="COMMIT", help="what the working tree is compared with; default: the main branch")
    add("--config-dir", action="append", default=[], metavar="DIR", help="also look for sweep/ and impl/ in DIR")
    add("--threshold", type=float, default=5, metavar="PERCENT", help="the least change that counts (5)")
    add("--max-rounds", type=int, choices=INTERIM_TESTS, default=INTERIM_TESTS[-1], help="for a noisy case (32)")
    add("--python", metavar="PATH", help="the working tree's interpreter; default: this one")
    add("--base-python", metavar="PATH", help="the base's interpreter; default: the working tree's")
    add("--build", default="", metavar="COMMAND", help="a shell command that compiles each side's copy in place")
    add("--case", action="append", default=[], metavar="ID", help="measure only the cases with these ids")
    add("--allow-vanished", action="store_true", help="pass even if a benchmark of the base is gone")
    add("--smoke", action="store_true", help=f"take {SMOKE_ROUNDS} rounds, and fail only if a case is broken")
    add("--out", type=Path, metavar="FOLDER", help="for the records and tables; default: a new folder in the cache")
    return parser


def _python(given: str | None, option: str, default: str) -> str:
    if not given:
        return default
    try:
        python = str(Path(find_python(given, option)).absolute())
    except Unavailable as error:
        raise UsageError(str(error)) from None
    # A side that could run nothing would have its cases judged as new, mended or broken.
    if subprocess.run([python, "-P", "-c", HAS_NUMPY_2], stdin=subprocess.DEVNULL, capture_output=True).returncode:
        install = shlex.join([python, "-m", "pip", "install", "numpy>=2"])
        raise UsageError(f"{option}={given} cannot import NumPy 2, which the gate needs. Install it: {install}")
    return python


def _base(root: Path, given: str | None) -> Base:
    name = given or default_branch(root)
    try:
        return Base(root, name, resolve_base(root, name))
    except UsageError as error:
        if given or not commit_named(root, "HEAD"):
            raise
        raise UsageError(f"{error}\nIf the default branch is not {name}, name it with --base.") from None


def _print_round(number: int, comparison: Comparison) -> None:
    verdicts = Counter(finding.verdict for finding in comparison.findings if number in INTERIM_TESTS)
    standing = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())
    print(f"Round {number}{': ' * bool(standing)}{standing}", flush=True)


def main(arguments: Sequence[str]) -> int:
    options = _parser().parse_intermixed_args(arguments)
    check_percentage("--threshold", options.threshold)
    benchmarks = Benchmarks.read(options.overrides, options.config_dir, options.build, options.case)
    root = find_repository(benchmarks.path)
    base = _base(root, options.base)
    python = _python(options.python, "--python", sys.executable)
    pythons = _python(options.base_python, "--base-python", python), python
    rules = Rules(options.threshold / 100, options.max_rounds, options.smoke, options.allow_vanished)
    # By default outside the repository, which the gate leaves as it found it.
    with own_folder(options.out, root.name, cache_folder() / "gate") as out:
        if any(os.path.lexists(out / side) for side in SIDES):
            raise UsageError(f"{out} already holds a comparison. Name another with --out.")
        print(
            f"Measuring {base.name} ({base.commit[:8]}) and the working tree in turns. Records go to {out}", flush=True
        )
        verdict = gate(base, benchmarks, pythons, rules, out, _print_round)
        summary = gate_text(verdict)
        changes.print_summary(summary, Console())
        write_atomically(out / "changes.md", changes.as_markdown(summary).encode())
        write_atomically(out / "changes.html", changes.as_html(summary).encode())
    return verdict.exit_code
