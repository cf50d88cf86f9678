"""`layerbench doctor`."""

import argparse
from collections.abc import Sequence

from rich.console import Console

from layerbench.cli import COMMANDS
from layerbench.harness.doctor import diagnose, print_diagnosis


def main(arguments: Sequence[str]) -> int:
    argparse.ArgumentParser(prog="layerbench doctor", description=COMMANDS["doctor"]).parse_args(arguments)
    print_diagnosis(diagnose(), Console(highlight=False))
    return 0
