"""Reads a CSV as people and spreadsheets save it. Rows are streamed, so memory does not grow with the file."""

import codecs
import csv
import difflib
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

MAX_LINE_CHARACTERS = 2**24
# The separator, the header and the decimal mark are judged from the start of the file.
_HEAD_ROWS = 200
_HEAD_CHARACTERS = 2**20

_NUMBER = re.compile(r"[-+−]?(\d[\d.,'\s]*|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf|infinity)|#?n/?a", re.IGNORECASE)
_SUMMARIES = ("total", "totals", "grand total", "subtotal", "sum", "mean", "average")
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}([,'\s]\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}([.'\s]\d{3})+(,\d*)?"),
}
_EITHER_MARK = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


class TableError(ValueError):
    """A table that cannot be used. The message names the file, and the row and column where there is one."""


class Row(NamedTuple):
    """`number` counts from 1 at the top of the file, as a spreadsheet does. `cells` have no padding."""

    number: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    """What the start of a file says of it. `columns` are as the header spells them, and empty if there is none."""

    path: Path
    columns: tuple[str, ...]
    width: int
    first_row: int
    encoding: str
    separator: str
    decimal_mark: str | None

    def rows(self, limit: int | None = None) -> Iterator[Row]:
        """The rows that are not blank, each of `width` cells. Each call reads the file again."""
        rows = (row for row in _rows(self.path, self.encoding, self.separator) if row.number >= self.first_row)
        for count, row in enumerate(rows, 1):
            if limit is not None and count > limit:
                raise TableError(f"{self.path} has more than {limit:,} rows, which is the limit. Split it.")
            if len(row.cells) > self.width:
                raise TableError(
                    f"{self.path}, row {row.number} has {len(row.cells)} cells, but the table has {self.width} "
                    f"columns. Remove the extra cells, or quote a cell that holds {self.separator!r}."
                )
            if row.cells[0].casefold().rstrip(":") in _SUMMARIES:
                raise TableError(f"{self.path}, row {row.number} sums up the others ({row.cells[0]}). Remove it.")
            row.cells.extend([""] * (self.width - len(row.cells)))
            yield row

    def find(self, name: str) -> int | None:
        """The position of the column `name`, in any letter case, with spaces or hyphens for underscores."""
        found = [index for index, column in enumerate(self.columns) if column == name] or [
            index for index, column in enumerate(self.columns) if plain_name(column) == plain_name(name)
        ]
        if len(found) > 1:
            raise TableError(f"{self.path} has {len(found)} columns named {name}. Rename all but one.")
        return found[0] if found else None

    def column(self, name: str) -> int:
        """As `find`, for a column that must be there."""
        found = self.find(name)
        if found is not None:
            return found
        if not self.columns:
            raise TableError(f"{self.path} has no header, so no column {name}. Add a row of names at its top.")
        close = difflib.get_close_matches(name, self.columns, n=1)
        advice = f"Did you mean {close[0]}?" if close else f"Its columns are {', '.join(self.columns[:30])}."
        raise TableError(f"{self.path} has no column {name}. {advice}")

    def where(self, row: Row, column: int) -> str:
        """A cell's place, for the start of a message."""
        name = self.columns[column] if self.columns else ""
        return f"{self.path}, row {row.number}, column {name or column + 1}"

    def number(self, row: Row, column: int) -> float:
        """The finite number in a cell."""
        cell = row.cells[column]
        if self.decimal_mark is None and _EITHER_MARK.fullmatch(cell):
            raise TableError(
                f"{self.where(row, column)}: the mark in {cell} could be decimal or for thousands. Write it without "
                "the mark, or with a fourth decimal."
            )
        value = _parse(cell, self.decimal_mark or ("," if "," in cell else "."))
        if value is None:
            what = f"{cell[:40]!r} is not a finite number" if cell else "the cell is empty"
            raise TableError(f"{self.where(row, column)}: {what}. Put a number there, or remove the row.")
        return value

    def blocks(self, size: int, columns: Sequence[int] | None = None) -> Iterator[list[list[float]]]:
        """The numbers of `columns` (by default all), at most `size` rows at a time."""
        chosen = range(self.width) if columns is None else columns
        rows = self.rows()
        while block := [[self.number(row, column) for column in chosen] for row in islice(rows, size)]:
            yield block


def read_table(path: str | Path, names: Collection[str] = ()) -> Table:
    """Looks at the start of a CSV. `names` are columns that the caller expects, which help to find the header."""
    path = Path(path)
    encoding = _encoding(path)
    separator, head = _separate(path, encoding)
    header = _named_header(head, names) or _likely_header(head)
    if header and len(header.cells) == 1 and separator == ",":
        # One column has no separator, so its commas are decimal marks.
        alone = _head(path, encoding, ";")
        if all(_NUMBER.fullmatch(row.cells[0]) for row in alone if row.number > header.number):
            separator, head = ";", alone
    body = [row for row in head if row.number > header.number] if header else head[_first_data(head) or 0 :]
    if not body:
        raise TableError(f"{path} has no rows of data. Add some" + (" below its header." if header else "."))
    columns = tuple(header.cells) if header else ()
    width = len(columns) or _usual_width(body)
    return Table(path, columns, width, body[0].number, encoding, separator, _decimal_mark(body, separator))


def plain_name(name: str) -> str:
    """`Hidden Size` and `hidden-size` as `hidden_size`."""
    return re.sub(r"[\s_-]+", "_", name.strip("# ").casefold())


def _encoding(path: Path) -> str:
    try:
        if path.exists() and not path.is_file():
            raise TableError(f"{path} is not a plain file. Give the path of a CSV file.")
        with path.open("rb") as file:
            start = file.read(_HEAD_CHARACTERS)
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
                raise TableError(f"{path} has a line of more than {MAX_LINE_CHARACTERS:,} characters. Is it a CSV?")
            yield line


def _rows(path: Path, encoding: str, separator: str) -> Iterator[Row]:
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


def _head(path: Path, encoding: str, separator: str) -> list[Row]:
    head: list[Row] = []
    characters = 0
    for row in islice(_rows(path, encoding, separator), _HEAD_ROWS):
        head.append(row)
        characters += sum(map(len, row.cells))
        if characters > _HEAD_CHARACTERS and len(head) > 3:
            break
    return head


def _separate(path: Path, encoding: str) -> tuple[str, list[Row]]:
    """The separator, and the first rows as it splits them."""
    lines = [line for line in islice(_lines(path, encoding), 20) if line.strip()]
    if lines and (stated := re.match(r'"?sep=([^\r\n"])', lines[0], re.IGNORECASE)):
        return stated[1], _head(path, encoding, stated[1])
    # The later lines are past any title. A comma comes last, because it may be a decimal mark.
    unquoted = [re.sub(r'"[^"]*"', "", line) for line in lines[len(lines) // 2 :]]
    separator = next((mark for mark in ";\t|" if unquoted and all(mark in line for line in unquoted[:2])), ",")
    if separator == "," and unquoted and all(map(_is_spaced, unquoted)):
        separator = " "
    return separator, _head(path, encoding, separator)


def _is_spaced(line: str) -> bool:
    """Whether it is several numbers between spaces, as `numpy.savetxt` writes them, and cannot be one such as 1 760."""
    cells = line.split()
    numbers = "," not in line and len(cells) > 1 and all(_NUMBER.fullmatch(cell) for cell in cells)
    return numbers and not _GROUPED["."].fullmatch(line.strip())


def _has_number(row: Row) -> bool:
    return any(_NUMBER.fullmatch(cell) for cell in row.cells)


def _usual_width(rows: Iterable[Row]) -> int:
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _first_data(head: list[Row]) -> int | None:
    """The position of the first row with a number in it, but for a title such as `Exported,2024`."""
    width = _usual_width(filter(_has_number, head))
    for index, row in enumerate(head):
        if _NUMBER.fullmatch(row.cells[0]) or (len(row.cells) >= width and _has_number(row)):
            return index
    return None


def _named_header(head: list[Row], names: Collection[str]) -> Row | None:
    wanted = set(map(plain_name, names))

    def matches(row: Row) -> tuple[int, int]:
        return len(wanted.intersection(map(plain_name, row.cells))), len(row.cells)

    best = max(head, key=matches, default=None) if wanted else None
    return best if best and matches(best)[0] else None


def _likely_header(head: list[Row]) -> Row | None:
    first = _first_data(head)
    if first is None:
        return max(head, key=lambda row: len(row.cells), default=None)
    if _counts_columns(head[first:]):
        return head[first]
    # A lone cell above a wider table is a title.
    above = [row for row in head[:first] if len(row.cells) > 1 or len(head[first].cells) == 1]
    fitting = [row for row in above if len(row.cells) >= len(head[first].cells)]
    return max(reversed(fitting), key=lambda row: len(row.cells), default=None)


def _counts_columns(rows: list[Row]) -> bool:
    """Whether the first row is the `0,1,2` that pandas writes above an array, and cannot be a row of whole numbers."""
    first, *rest = rows
    names = first.cells[1:] if not first.cells[0] else first.cells
    if not rest or names != [str(index) for index in range(len(names))]:
        return False
    return not first.cells[0] or (len(names) > 1 and not any(cell.isdigit() for row in rest for cell in row.cells))


def _decimal_mark(body: list[Row], separator: str) -> str | None:
    """The mark that the unambiguous cells use. None if there are none, and the separator does not settle it."""
    cells = {cell for row in body for cell in row.cells[:1000] if not _EITHER_MARK.fullmatch(cell)}
    votes = Counter(mark for cell in cells for mark in ".," if mark in cell and _parse(cell, mark) is not None)
    if votes:
        return votes.most_common(1)[0][0]
    if separator == ",":
        return "."
    marks = {
        mark for row in body for cell in row.cells if _EITHER_MARK.fullmatch(cell) for mark in ".," if mark in cell
    }
    usual = "," if separator == ";" else "."
    return usual if marks == {usual} else None


def _parse(cell: str, decimal_mark: str) -> float | None:
    cell = cell.replace("−", "-")
    if _GROUPED[decimal_mark].fullmatch(cell):
        cell = re.sub(rf"[^-+\d{decimal_mark}]", "", cell)
    try:
        value = float(cell.replace(",", ".") if decimal_mark == "," else cell)
    except ValueError:
        return None
    return value if math.isfinite(value) and "_" not in cell else None
