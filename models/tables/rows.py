"""From a file's bytes to rows of cells: its encoding, and its separator."""

import codecs
import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from layerbench.models.tables.cells import is_spaced

MAX_LINE_CHARACTERS = 2**24
# The separator, the header and the decimal mark are judged from the start of the file.
HEAD_ROWS = 200
HEAD_CHARACTERS = 2**20


class TableError(ValueError):
    """A table that cannot be used. The message names the file, and the row and column where there is one."""


class Row(NamedTuple):
    """`number` counts from 1 at the top of the file, as a spreadsheet does. `cells` have no padding."""

    number: int
    cells: list[str]


def find_encoding(path: Path) -> str:
    """Raises TableError for a file that is no CSV at all."""
    try:
        if path.exists() and not path.is_file():
            raise TableError(f"{path} is not a plain file. Give the path of a CSV file.")
        with path.open("rb") as file:
            start = file.read(HEAD_CHARACTERS)
    except OSError as error:
        raise TableError(f"{path} cannot be read ({error.strerror}). Check the path.") from None
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in start:
        raise TableError(f"{path} is not text. If it is a workbook, save the sheet as CSV.")
    if start.startswith(b"version https://git-lfs"):
        raise TableError(f"{path} is a Git LFS pointer. Fetch the real one with `git lfs pull`.")
    if re.match(rb"\s*<(!doctype html|html)", start, re.IGNORECASE):
        raise TableError(f"{path} is a web page. Download the raw file that it shows.")
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8-sig"


def _lines(path: Path, encoding: str) -> Iterator[str]:
    with path.open(encoding=encoding, errors="replace", newline="") as file:
        while line := file.readline(MAX_LINE_CHARACTERS + 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise TableError(f"{path} has a line of more than {MAX_LINE_CHARACTERS:,} characters. Give a CSV.")
            yield line


def read_rows(path: Path, encoding: str, separator: str) -> Iterator[Row]:
    """The rows that are not blank, without their trailing empty cells."""
    number = 0
    try:
        for number, raw in enumerate(csv.reader(_lines(path, encoding), delimiter=separator, skipinitialspace=True), 1):
            cells = [cell.strip() for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            # numpy.savetxt starts its header so.
            if separator == " " and cells[:1] == ["#"]:
                del cells[0]
            if cells and not (number == 1 and cells[0].lower().startswith("sep=")):
                yield Row(number, cells)
    except csv.Error as error:
        raise TableError(f"{path}, row {number + 1} cannot be read ({error}). Look for an unclosed quote.") from None


def read_head(path: Path, encoding: str, separator: str) -> list[Row]:
    """The first rows."""
    head: list[Row] = []
    characters = 0
    for row in islice(read_rows(path, encoding, separator), HEAD_ROWS):
        head.append(row)
        characters += sum(map(len, row.cells))
        if characters > HEAD_CHARACTERS and len(head) > 3:
            break
    return head


def find_separator(path: Path, encoding: str) -> tuple[str, list[Row]]:
    """The separator, and the first rows as it splits them."""
    lines = [line for line in islice(_lines(path, encoding), 20) if line.strip()]
    if lines and (stated := re.match(r'"?sep=([^\r\n"])', lines[0], re.IGNORECASE)):
        return stated[1], read_head(path, encoding, stated[1])
    # The later lines are past any title. A comma comes last, because it may be a decimal mark.
    unquoted = [re.sub(r'"[^"]*"', "", line) for line in lines[len(lines) // 2 :]]
    separator = next((mark for mark in ";\t|" if unquoted and all(mark in line for line in unquoted[:2])), ",")
    if separator == "," and unquoted and all(map(is_spaced, unquoted)):
        separator = " "
    return separator, read_head(path, encoding, separator)
