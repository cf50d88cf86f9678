"""Reads a CSV as people and spreadsheets save it. Rows are streamed, so memory does not grow with the file.

Start with this file. rows.py splits the text, header.py finds the header, and cells.py reads the numbers.
"""

import difflib
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from layerbench.models.inputs.tables.cells import NUMBER, PLAIN, readings
from layerbench.models.inputs.tables.header import plain_name, split_head, usual_width
from layerbench.models.inputs.tables.rows import (
    HEAD_BYTES,
    CsvRow,
    TableError,
    find_encoding,
    find_separator,
    read_rows,
)

__all__ = ["AmbiguousError", "CsvOptions", "CsvRow", "Table", "TableError", "plain_name", "read_table"]

SEPARATORS = {"comma": ",", "semicolon": ";", "tab": "\t", "space": " ", "pipe": "|"}
DECIMAL_MARKS = {"point": ".", "comma": ","}
PANDAS_INDEX = (("",), ("Unnamed: 0",))
"""What `columns[:1]` is where pandas wrote its index."""
SUMMARIES = ("total", "totals", "grand total", "subtotal", "sum", "mean", "average")


class AmbiguousError(TableError):
    """A cell that can be read in two ways. The message names the option that settles it."""


@dataclass(frozen=True)
class CsvOptions:
    """What a user says of a CSV. `prefix` is how their command spells these options: `--`, `task.` or `sweep.`."""

    header: bool | None = None
    separator: str = "auto"
    decimal: str = "auto"
    prefix: str = ""


@dataclass(frozen=True)
class Table:
    """`columns` are as the header spells them, and empty if there is none. Only those `in_use` set the decimal mark."""

    path: Path
    columns: tuple[str, ...]
    width: int
    first_row: int
    encoding: str | None
    separator: str
    options: CsvOptions
    in_use: Sequence[int]

    def all_rows(self) -> Iterator[CsvRow]:
        """With the titles, the header and rows of bare separators. Each call reads the file again."""
        return read_rows(self.path, self.encoding, self.separator)

    def rows(self, limit: int | None = None) -> Iterator[CsvRow]:
        """The rows of data that are not blank, each of `width` cells."""
        for count, row in enumerate((row for row in self.all_rows() if row.cells and row.number >= self.first_row), 1):
            if limit is not None and count > limit:
                raise TableError(f"{self.path} has more than {limit:,} rows, which is the limit. Split it.")
            if len(row.cells) > self.width:
                raise TableError(
                    f"{self.path}, row {row.number} has {len(row.cells)} cells, but the table has {self.width} "
                    f"columns. Remove the extra cells, quote a cell that holds {self.separator!r}, or name another "
                    f"separator with {self.options.prefix}separator."
                )
            if row.cells[0].casefold().rstrip(":") in SUMMARIES:
                raise TableError(f"{self.path}, row {row.number} sums up the others ({row.cells[0]}). Remove it.")
            row.cells.extend([""] * (self.width - len(row.cells)))
            yield row

    def column(self, name: str) -> int:
        """The position of the column `name`, in any letter case, with spaces or hyphens for underscores."""
        found = [index for index, column in enumerate(self.columns) if column == name] or [
            index for index, column in enumerate(self.columns) if plain_name(column) == plain_name(name)
        ]
        if len(found) > 1:
            raise TableError(f"{self.path} has {len(found)} columns named {name}. Rename all but one.")
        if found:
            return found[0]
        if not self.columns:
            raise TableError(f"{self.path} has no header, so no column {name}. Add a row of names at its top.")
        close = difflib.get_close_matches(name, self.columns, n=1)
        advice = f"Did you mean {close[0]}?" if close else f"Its columns are {', '.join(self.columns[:30])}."
        if not close:
            advice += f" If they were split wrongly, set {self.options.prefix}separator."
            advice += "" if name.isascii() else " If their letters are wrong, save the file as UTF-8."
        raise TableError(f"{self.path} has no column {name}. {advice}")

    def where(self, row: CsvRow, column: int) -> str:
        """A cell's place, for the start of a message."""
        return f"{self.path}, row {row.number}, column {(self.columns and self.columns[column]) or column + 1}"

    @cached_property
    def evident_mark(self) -> str:
        """The decimal mark that the first cells with only one reading agree on. It is empty if there is none."""
        rows = (row.cells for row in self.all_rows() if row.number >= self.first_row)
        found = (readings(cells[column]) for cells in rows for column in self.in_use if column < len(cells))
        marks = set(islice((mark for one in found if len(one) == 1 for mark in one), 100))
        return marks.pop() if len(marks) == 1 else ""

    def number(self, row: CsvRow, column: int) -> float:
        """The finite number in a cell."""
        cell, prefix = row.cells[column], self.options.prefix
        marks = DECIMAL_MARKS.get(self.options.decimal) or (self.evident_mark if "." in cell or "," in cell else ".")
        if marks == "." and PLAIN.fullmatch(cell):
            return float(cell)
        # Programs that put commas or spaces between columns write decimal points.
        usual = self.width > 1 and (self.separator == "," or (self.separator == " " and "," not in cell))
        values = set(readings(cell, marks or ("." if usual else ".,")).values())
        if len(values) == 1:
            return values.pop()
        advice = f"Add {prefix}decimal=point or {prefix}decimal=comma, whichever marks decimals."
        if values:
            what = f"the mark in {cell} could be decimal or for thousands"
            raise AmbiguousError(f"{self.where(row, column)}: {what}. {advice}")
        if readings(cell):
            raise TableError(f"{self.where(row, column)}: {cell} has another decimal mark than the rest. {advice}")
        what = f"{cell[:40]!r} is not a finite number" if cell else "the cell is empty"
        raise TableError(f"{self.where(row, column)}: {what}. Put a number there, or remove the row.")


def read_table(path: str | Path, names: Collection[str] = (), options: CsvOptions | None = None) -> Table:
    """Looks at the start of a CSV. `names` are the columns to be read, which also help to find the header."""
    path, options, wanted = Path(path), options or CsvOptions(), set(map(plain_name, names))
    encoding = find_encoding(path)

    def split_at(separator: str) -> tuple[tuple[str, ...], list[CsvRow]]:
        head: list[CsvRow] = []
        size = 0
        for row in islice((row for row in read_rows(path, encoding, separator) if row.cells), 200):
            head.append(row)
            if (size := size + sum(map(len, row.cells))) > HEAD_BYTES and len(head) > 3:
                break
        header, body = split_head(head, names, options.header)
        return tuple(header.cells) if header else (), body

    separator = SEPARATORS.get(options.separator) or find_separator(path, encoding)
    columns, body = split_at(separator)
    if options.separator == "auto" and separator in ", ":
        # A lone column has no separator, so its commas and spaces are inside its numbers.
        title, lines = split_at(";")
        named = len(columns) == 1 or not wanted.isdisjoint(map(plain_name, title))
        if separator == ",":
            alone = (named or options.decimal == "comma") and all(NUMBER.fullmatch(row.cells[0]) for row in lines)
        else:
            ragged = len({*(len(row.cells) for row in body), *([len(columns)] if title else [])}) > 1
            grouped = ragged or any(re.search(r" 0\d\d", row.cells[0]) for row in lines)
            alone = named or (grouped and all(readings(row.cells[0]) for row in lines))
        if alone:
            separator, columns, body = ";", title, lines
    if not body:
        raise TableError(f"{path} has no rows of data. Add some" + (" below its header." if columns else "."))
    width = len(columns) or usual_width(body)
    in_use = [index for index, column in enumerate(columns) if plain_name(column) in wanted] or range(width)
    return Table(path, columns, width, body[0].number, encoding, separator, options, in_use)
