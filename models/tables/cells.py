"""Numbers as a spreadsheet writes them: with a decimal point or comma, and perhaps a mark between thousands."""

import math
import re
from collections import Counter
from collections.abc import Sequence

NUMBER = re.compile(r"[-+−]?(\d[\d.,'\s]*|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf|infinity)|#?n/?a", re.IGNORECASE)
"""What looks like a number, or like a missing one. It tells data from titles."""
GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}([,'\s]\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}([.'\s]\d{3})+(,\d*)?"),
}
"""A number with marks between its thousands, for each decimal mark."""
EITHER_MARK = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
"""Such as 1.760, whose mark may be decimal or for thousands."""


def parse_number(cell: str, decimal_mark: str) -> float | None:
    """None unless the cell holds a finite number."""
    cell = cell.replace("−", "-")
    if GROUPED[decimal_mark].fullmatch(cell):
        cell = re.sub(rf"[^-+\d{decimal_mark}]", "", cell)
    try:
        value = float(cell.replace(",", ".") if decimal_mark == "," else cell)
    except ValueError:
        return None
    return value if math.isfinite(value) and "_" not in cell else None


def find_decimal_mark(rows: Sequence[Sequence[str]], separator: str) -> str | None:
    """The mark that the unambiguous cells use. None if there are none, and the separator does not settle it."""
    cells = {cell for row in rows for cell in row[:1000] if not EITHER_MARK.fullmatch(cell)}
    votes = Counter(mark for cell in cells for mark in ".," if mark in cell and parse_number(cell, mark) is not None)
    if votes:
        return votes.most_common(1)[0][0]
    if separator == ",":
        return "."
    ambiguous = {cell for row in rows for cell in row if EITHER_MARK.fullmatch(cell)}
    marks = {mark for cell in ambiguous for mark in ".," if mark in cell}
    usual = "," if separator == ";" else "."
    return usual if marks == {usual} else None


def is_spaced(line: str) -> bool:
    """Whether it is several numbers between spaces, as `numpy.savetxt` writes them, and cannot be one such as 1 760."""
    cells = line.split()
    numbers = "," not in line and len(cells) > 1 and all(NUMBER.fullmatch(cell) for cell in cells)
    return numbers and not GROUPED["."].fullmatch(line.strip())
