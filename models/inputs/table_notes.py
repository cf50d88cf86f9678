"""Notes on the rows of a table whose order matters, where a row that is lost or gained shifts all that follow."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from layerbench.impls.dtypes import HostArray
from layerbench.models.inputs.tables import CsvRow, Table
from layerbench.models.inputs.tables.cells import readings

FAILED_CELL = re.compile(r"#\S*[!?]|#\w/\w+|#NV|Err:\d+|null|none|<NA>|\\N|true|false|\d*\W[\W\d]*", re.IGNORECASE)
"""What a spreadsheet or a database writes in place of a number, and what has no letter in it, such as `$1.50`."""


def _looks_like_names(first: HostArray, rest: HostArray) -> bool:
    """Whether a row of numbers is unlike those below it, as years, positions or wavelengths are."""
    if len(set(first)) < len(first):
        return False
    counts = len(first) > 1 and (np.diff(first) == 1).all() and not (first % 1).any()
    if counts or not len(rest):
        return bool(counts)
    alone_whole = not (first % 1).any() and (rest % 1).any(axis=1).all()
    far = (abs(first - rest.mean(axis=0)) > 2 * np.ptp(rest, axis=0)).all()
    steps = np.diff([first, *rest])
    alone_sorted = len(first) > 3 and np.flatnonzero((steps > 0).all(axis=1)).tolist() == [0]
    return bool(alone_whole or far or alone_sorted)


def _assumed_mark(table: Table, columns: Sequence[int]) -> Iterator[str]:
    """Google Sheets separates columns by commas whatever the decimal mark is, so a decimal point is only likely."""
    cells = ((row, column, row.cells[column]) for row in table.rows() for column in columns)
    for row, column, cell in cells:
        if "," in cell or "." in cell:
            if table.evident_mark:
                return
            if len(set((values := readings(cell)).values())) > 1:
                yield (
                    f"{table.where(row, column)}: {cell} was read as {values['.']:g}. Add {table.options.prefix}"
                    f"decimal=comma if it is {values[',']:g}, or {table.options.prefix}decimal=point if that is right."
                )
                return


def swallowed_rows(table: Table, row: CsvRow) -> str:
    """A warning if an unclosed quote may have made one of this row's cells of the rows that follow, or else nothing."""
    if table.separator not in "".join(row.cells).replace("\r", "\n").partition("\n")[2]:
        return ""
    where = f"{table.path}, row {row.number}"
    return f"{where} has a quoted cell of several lines. If those are rows, remove the quote mark."


def doubts(table: Table, columns: Sequence[int]) -> Iterator[str]:
    """How the first row was read if that is open, and which rows were left out. `columns` are those being read."""
    path, option = table.path, f"{table.options.prefix}header"
    if table.options.header is None and not table.columns:
        head = islice(table.rows(), 20)
        first, *rest = np.array([[table.number(row, column) for column in columns[:1000]] for row in head])
        if _looks_like_names(first, np.array(rest)):
            shown = ", ".join(next(table.rows()).cells[:3])
            yield (
                f"{path}, row {table.first_row} ({shown}) was read as data, though it could be years or pandas' "
                f"header. Add {option}=true if it is a header, or {option}=false if it is not."
            )
    if table.options.header is None and (failed := next(filter(FAILED_CELL.fullmatch, table.columns), None)):
        yield f"{path} has {failed} in the row that was read as its header. If that row is data, put a number there."
    if table.options.decimal == "auto" and table.separator == ",":
        yield from _assumed_mark(table, columns)
    left_out: list[int] = []
    count, last, swallowed = 0, 0, ""
    for row in table.all_rows():
        swallowed = swallowed or swallowed_rows(table, row)
        kept = bool(row.cells) and (row.number >= table.first_row or tuple(row.cells) == table.columns)
        numbers = range(last + 1, row.number + (not kept))
        left_out += numbers[: 5 - len(left_out)]
        count, last = count + len(numbers), row.number
    if swallowed:
        yield swallowed
    if count:
        where = ", ".join(map(str, left_out)) + (", …" if count > len(left_out) else "")
        yield f"{path}: {count:,} blank rows or titles were left out (row {where}). Check that none of them is data."
