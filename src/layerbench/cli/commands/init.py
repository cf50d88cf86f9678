"""`layerbench init`."""

import argparse
import json
import os
import re
import sys
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from layerbench.cli import COMMANDS
from layerbench.harness.gate.base import commit_named, find_repository

SUITES = "asv_benchmarks"
PUBLIC_URL = re.compile(r"https://[\w.-]+(/[\w.+-]+)+", re.ASCII)
"""One with no user, password or query, any of which might be a secret."""


def _source() -> str:
    """Where pip got this layerbench, if a runner could get it there too."""
    with suppress(metadata.PackageNotFoundError):
        origin = json.loads(metadata.distribution("layerbench").read_text("direct_url.json") or "{}")
        if PUBLIC_URL.fullmatch(origin.get("url", "")):
            vcs = origin.get("vcs_info")
            return f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}" if vcs else str(origin["url"])
    return ""


def _is_package(folder: Path) -> bool:
    """A pyproject.toml may hold only the settings of tools."""
    with suppress(OSError, ValueError):
        if {"project", "build-system"} & tomllib.loads((folder / "pyproject.toml").read_text("utf-8-sig")).keys():
            return True
    return (folder / "setup.py").is_file()


def _installs(root: Path, here: Path) -> str:
    """pip's arguments for the nearest project, from the current folder."""
    for folder in (folder for folder in (here, *here.parents) if folder.is_relative_to(root)):
        path = os.path.relpath(folder, here)
        words = [f"--requirement {Path(path, 'requirements.txt')}"] * (folder / "requirements.txt").is_file()
        if words := words + [f"--editable {path}"] * _is_package(folder):
            return " ".join(words)
    return ""


def _files(root: Path, here: Path) -> dict[Path, str]:
    attributes = root / ".gitattributes"
    values = {
        "project": root.name,
        "repo": os.path.relpath(root, here),
        "here": os.path.relpath(here, root),
        "suites": SUITES,
        "python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "lfs": attributes.is_file() and b"filter=lfs" in attributes.read_bytes(),
        "source": _source(),
        "installs": _installs(root, here),
    }
    # GitHub's expressions use Jinja's usual brackets.
    starters = Environment(
        "<%",
        "%>",
        "<<",
        ">>",
        loader=PackageLoader("layerbench.cli", "starters"),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    workflow = Path(os.path.relpath(root, here), ".github/workflows/layerbench.yml")
    paths = Path("bench.py"), Path("asv.conf.json"), Path(SUITES, "workloads.py"), workflow
    files = {path: starters.get_template(f"{path.name}.j2").render(values) for path in paths}
    # If it ignored itself too, no other clone would get it.
    return files | {Path(SUITES, "__init__.py"): "", Path(".asv/.gitignore"): "*\n!/.gitignore\n"}


def _create(path: Path, text: str) -> bool:
    """False if there is such a file already."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        return False
    return True


def main(arguments: Sequence[str]) -> int:
    argparse.ArgumentParser(prog="layerbench init", description=COMMANDS["init"]).parse_args(arguments)
    root = find_repository(None)
    files = _files(root, Path.cwd().resolve())
    configs = [path for path in map(Path, ("asv.conf.json", "asv.conf.jsonc")) if path.is_file()]
    foreign = [path for path in configs if b".layerbench.asv" not in path.read_bytes()]
    if configs:
        # asv refuses a folder that has both.
        files[configs[0]] = files.pop(Path("asv.conf.json"))
    if foreign:
        # The suite would be found only in the folder that the user's own configuration names.
        files = {path: text for path, text in files.items() if path.parts[0] not in (SUITES, ".asv")}
    for path, text in sorted(files.items()):
        print(f"Wrote {path}" if _create(path, text) else f"Kept {path}, which exists")
    if foreign:
        print(
            f'\nTo track bench.py in your asv project, add ".layerbench.asv" to "plugins" in {foreign[0]}, and put '
            'this in a file among its benchmarks:\n  from layerbench.asv import suite\n  bench = suite("bench.py")'
        )
    if not _source():
        print("\nThe workflow must be told where to get layerbench. The comment at its top says how.")
    first = "" if commit_named(root, "HEAD") else ", make a first commit"
    print(f"\nPut your own workloads in bench.py{first}, and then run:")
    print("  layerbench gate bench.py\n  asv run && layerbench report .asv")
    return 0
