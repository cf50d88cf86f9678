"""Reads the manual's pages: their examples in order, their links and their headings."""

import re
import shlex
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in (ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
SUFFIXES = {"python": "py", "yaml": "yaml", "csv": "csv"}


@dataclass(frozen=True)
class Block:
    """`path` is the file that the paragraph before it says to put it in, if any."""

    language: str
    text: str
    path: str | None


def read(page):
    return (ROOT / page).read_text()


def blocks(page):
    text = read(page)
    for found in FENCE.finditer(text):
        paragraph = text[: found.start()].rstrip().rpartition("\n\n")[2]
        names = re.findall(rf"`([\w/]+\.{SUFFIXES.get(found[1])})`", paragraph)
        yield Block(found[1], found[2], names[-1] if names else None)


def commands(script):
    """Each command of a shell block, as the variables that it sets and its words."""
    for line in script.replace("\\\n", "").splitlines():
        words = shlex.split(line.replace("; ", " ; "), comments=True)
        for between, group in groupby(words, lambda word: word in ("&", "&&", ";")):
            if not between:
                command, variables = list(group), {}
                while command and re.match(r"\w+=", command[0]):
                    variables.update([command.pop(0).split("=", 1)])
                yield variables, command


def links(page):
    return [link for link in re.findall(r"\]\((.*?)\)", FENCE.sub("", read(page))) if "://" not in link]


def anchors(path):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", path.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
