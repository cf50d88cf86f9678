"""Telling a table's header from the titles above it, and from its data."""

import re
from collections import Counter
from collections.abc import Collection, Iterable

from layerbench.models.tables.cells import NUMBER
from layerbench.models.tables.rows import Row


def plain_name(name: str) -> str:
    """`Hidden Size` and `hidden-size` as `hidden_size`."""
    return re.sub(r"[\s_-]+", "_", name.strip("# ").casefold())


def find_header(head: list[Row], names: Collection[str]) -> Row | None:
    """The row with most of these names, or else the one that looks like a header."""
    return _named_header(head, names) or _likely_header(head)


def _has_number(row: Row) -> bool:
    return any(NUMBER.fullmatch(cell) for cell in row.cells)


def usual_width(rows: Iterable[Row]) -> int:
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def first_data(head: list[Row]) -> int | None:
    """The position of the first row with a number in it, but for a title such as `Exported,2024`."""
    width = usual_width(filter(_has_number, head))
    for index, row in enumerate(head):
        if NUMBER.fullmatch(row.cells[0]) or (len(row.cells) >= width and _has_number(row)):
            return index
    return None


def _named_header(head: list[Row], names: Collection[str]) -> Row | None:
    wanted = set(map(plain_name, names))

    def matches(row: Row) -> tuple[int, int]:
        return len(wanted.intersection(map(plain_name, row.cells))), len(row.cells)

    best = max(head, key=matches, default=None) if wanted else None
    return best if best and matches(best)[0] else None


def _likely_header(head: list[Row]) -> Row | None:
    first = first_data(head)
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
