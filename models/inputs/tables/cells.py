"""Numbers as a spreadsheet writes them: with a decimal point or comma, and perhaps a mark between thousands."""

import math
import re

NUMBER = re.compile(r"[-+−]?(\d[\d.,'’\s]*|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf|infinity)|#?n/?a", re.IGNORECASE)
"""What looks like a number, or like a missing one. It tells data from titles."""
PLAIN = re.compile(r"-?\d{1,99}(\.\d+)?(e[-+]\d\d)?")
GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}([,'’\s])\d{3}(\1\d{3})*(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}([.'’\s])\d{3}(\1\d{3})*(,\d*)?"),
}
"""A number with marks between its thousands, for each decimal mark."""


def readings(cell: str, marks: str = ".,") -> dict[str, float]:
    """The cell's finite value under each of these decimal marks that gives it one."""
    found, cell = {}, cell.replace("−", "-")
    for mark in marks:
        bare = re.sub(rf"[^-+\d{mark}]", "", cell) if GROUPED[mark].fullmatch(cell) else cell
        try:
            value = float(bare.replace(mark, "."))
        except ValueError:
            continue
        if math.isfinite(value) and "_" not in bare and (mark == "." or "." not in bare):
            found[mark] = value
    return found
