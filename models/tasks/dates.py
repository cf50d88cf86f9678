"""Telling from a table's dates whether its newest row comes first."""

import re
import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from layerbench.impls.dtypes import HostArray
from layerbench.models.inputs.tables import CsvRow, Table, plain_name
from layerbench.models.inputs.tables.cells import readings

PARTS = ("year", "quarter", "month", "week", "day", "doy", "hour", "minute")
TIME_NAMES = ("date", "datetime", "time", "timestamp", "epoch", "period")
STAMP = re.compile(r"(.*\D)?(1[5-9]|20)\d\d(\D.*|\d{2,10})?|([12]\d{9}(\d{3})*|[2-5]\d{4})([.,]\d+)?")
"""A cell with a year in it, seconds since 1970 or their fractions, or a spreadsheet's day number."""
YEAR = re.compile(r"(?<!\d)(1[5-9]|20)\d\d(?!\d)")


def _direction(times: HostArray) -> float:
    """From 1 if every step goes forwards to -1 if every step goes back. It is 0 if most cells hold no time."""
    known = times[np.isfinite(times)]
    steps = np.sign(np.diff(known))
    return float(steps.sum() / abs(steps).sum()) if steps.any() and 2 * len(known) > len(times) else 0.0


def _numbers(cells: Sequence[str]) -> HostArray:
    return np.array([next(iter(readings(cell).values()), np.nan) for cell in cells])


def _as_dates(cells: Sequence[str]) -> float:
    """The direction under the order of day, month and year that is most consistent."""
    import pandas as pd

    directions = []
    for order in ({}, {"dayfirst": True}, {"yearfirst": True}):
        # pandas warns of each cell that does not fit the order.
        with warnings.catch_warnings(action="ignore"):
            dates = pd.to_datetime(list(cells), format="mixed", errors="coerce", utc=True, **order)
        directions.append(_direction(np.where(dates.isna(), np.nan, dates.asi8)))
    return max(directions, key=abs)


def _directions(names: Sequence[str], columns: dict[int, Sequence[str]]) -> Iterator[tuple[int, float]]:
    """Each column that may hold times, with its direction. The surest come first."""
    numbers = {index: _numbers(cells) for index, cells in columns.items()}
    named = {names[index]: index for index in columns if np.isfinite(numbers[index]).mean() > 0.5}
    for index, cells in columns.items():
        if np.isnan(numbers[index]).mean() >= 0.5:
            yield index, _as_dates(cells)
    if parts := [named[part] for part in PARTS if part in named]:
        yield parts[0], _direction(np.sum([numbers[part] / 100**place for place, part in enumerate(parts)], axis=0))
    yield from ((named[name], _direction(numbers[named[name]])) for name in TIME_NAMES if name in named)
    # These could be measurements too, so they count only if no step, and no other such column, goes the other way.
    stamps: dict[int, int] = {}
    for index, cells in columns.items():
        if all(map(STAMP.fullmatch, cells)):
            years = np.array([float(year[0]) if (year := YEAR.search(cell)) else np.nan for cell in cells])
            stamps[index] = int(_direction(numbers[index])) or int(_direction(years))
    if not {1, -1} <= set(stamps.values()):
        yield from stamps.items()


def time_order(table: Table, rows: Sequence[CsvRow], values: int) -> tuple[int, bool] | None:
    """The column, other than that of the `values`, that shows these rows' order, and whether the newest comes first."""
    columns: dict[int, Sequence[str]] = dict(enumerate(zip(*(row.cells for row in rows), strict=True)))
    del columns[values]
    for index, direction in _directions([plain_name(name) for name in table.columns], columns):
        if abs(direction) >= 0.5:
            return index, direction < 0
    return None
