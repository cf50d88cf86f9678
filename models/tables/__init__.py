"""Reads a CSV as people and spreadsheets save it. Rows are streamed, so memory does not grow with the file."""

import difflib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from layerbench.models.tables.cells import EITHER_MARK, NUMBER, find_decimal_mark, parse_number
from layerbench.models.tables.header import find_header, first_data, plain_name, usual_width
from layerbench.models.tables.rows import Row, TableError, find_encoding, find_separator, read_head, read_rows

__all__ = ["Row", "Table", "TableError", "plain_name", "read_table"]

SUMMARIES = ("total", "totals", "grand total", "subtotal", "sum", "mean", "average")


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
        rows = (row for row in read_rows(self.path, self.encoding, self.separator) if row.number >= self.first_row)
        for count, row in enumerate(rows, 1):
            if limit is not None and count > limit:
                raise TableError(f"{self.path} has more than {limit:,} rows, which is the limit. Split it.")
            if len(row.cells) > self.width:
                raise TableError(
                    f"{self.path}, row {row.number} has {len(row.cells)} cells, but the table has {self.width} "
                    f"columns. Remove the extra cells, or quote a cell that holds {self.separator!r}."
                )
            if row.cells[0].casefold().rstrip(":") in SUMMARIES:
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
        if self.decimal_mark is None and EITHER_MARK.fullmatch(cell):
            raise TableError(
                f"{self.where(row, column)}: the mark in {cell} could be decimal or for thousands. Write it without "
                "the mark, or with a fourth decimal."
            )
        value = parse_number(cell, self.decimal_mark or ("," if "," in cell else "."))
        if value is None:
            what = f"{cell[:40]!r} is not a finite number" if cell else "the cell is empty"
            raise TableError(f"{self.where(row, column)}: {what}. Put a number there, or remove the row.")
        return value


def read_table(path: str | Path, names: Collection[str] = ()) -> Table:
    """Looks at the start of a CSV. `names` are columns that the caller expects, which help to find the header."""
    path = Path(path)
    encoding = find_encoding(path)
    separator, head = find_separator(path, encoding)
    header = find_header(head, names)
    if header and len(header.cells) == 1 and separator == ",":
        # One column has no separator, so its commas are decimal marks.
        alone = read_head(path, encoding, ";")
        if all(NUMBER.fullmatch(row.cells[0]) for row in alone if row.number > header.number):
            separator, head = ";", alone
    body = [row for row in head if row.number > header.number] if header else head[first_data(head) or 0 :]
    if not body:
        raise TableError(f"{path} has no rows of data. Add some" + (" below its header." if header else "."))
    columns = tuple(header.cells) if header else ()
    width = len(columns) or usual_width(body)
    decimal_mark = find_decimal_mark([row.cells for row in body], separator)
    return Table(path, columns, width, body[0].number, encoding, separator, decimal_mark)
