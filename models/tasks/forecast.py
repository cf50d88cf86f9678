"""Forecasting a series one step ahead, from a window of the values before.

The network sees each value less the window's last, over the training part's usual step, and gives the next step in the
same units. So a series may drift far from anything that training saw.
"""

import math
import warnings
from array import array
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from layerbench.impls.dtypes import HostArray
from layerbench.impls.files import expand_home, write_atomically
from layerbench.impls.layers import RNN, Cell, Dense, LastStep
from layerbench.models.history import save_figure
from layerbench.models.inputs.table_notes import doubts
from layerbench.models.inputs.tables import CsvOptions, CsvRow, Table, read_table
from layerbench.models.model import Model
from layerbench.models.tasks import TrainingTask
from layerbench.models.tasks.dates import time_order

MIN_VALUES, MAX_VALUES = 30, 2_000_000
MAX_WINDOW_VALUES = 1 << 28
LARGEST_VALUE = 1e100
"""Squares of far larger values would overflow."""
DEFAULT_WINDOW = 48
DATED_ROWS = 200
"""This many rows from the top, and the last, show which way the dates run."""
TOTAL_TOLERANCE = 0.01
"""A spreadsheet adds up its values before it rounds them."""


def _check_order(table: Table, rows: Sequence[CsvRow], values: int) -> None:
    """Raises ValueError if the newest row comes first, and warns if the other columns do not show which does."""
    if order := time_order(table, rows, values):
        dates, backward = order
        if backward:
            raise ValueError(
                f"{table.where(rows[0], dates)}: the latest date ({rows[0].cells[dates][:40]}) comes first, so this "
                "would forecast the past. Sort the rows, oldest first."
            )
    elif table.width > 1:
        first, last = (", ".join(row.cells)[:40] for row in (rows[0], rows[-1]))
        warnings.warn(
            f"{table.path}: no dates could be read, so row {rows[0].number} ({first}) is taken as the oldest, and row "
            f"{rows[-1].number} ({last}) as the newest. If that is wrong, sort the rows, oldest first.",
            stacklevel=3,
        )


def read_series(
    path: str, column: str | None, header: bool | None = None, separator: str = "auto", decimal: str = "auto"
) -> tuple[str, HostArray]:
    """The column's name and its values. A table of one column need not name it."""
    table = read_table(expand_home(path), [column] if column else (), CsvOptions(header, separator, decimal, "task."))
    if not column and table.width > 1:
        advice = f"Name one with task.column: {', '.join(table.columns[:30])}" if table.columns else "Add a header"
        alone = "" if table.columns else " If it is one column, add task.separator=semicolon."
        raise ValueError(f"{path} has {table.width} columns. {advice}.{alone}")
    index = table.column(column) if column else 0
    table = replace(table, in_use=[index])
    head = list(islice(table.rows(), DATED_ROWS))
    last = head[-1]
    numbers = array("d")
    for last in table.rows(MAX_VALUES):
        numbers.append(table.number(last, index))
    values = np.array(numbers)
    if len(values) < MIN_VALUES:
        raise ValueError(f"{path} has {len(values)} values, too few to train and test on. Give at least {MIN_VALUES}.")
    if (largest := abs(values).max()) > LARGEST_VALUE:
        raise ValueError(f"{path} has a value of {largest:g}. Scale the series, or fill that in if it marks a gap.")
    _check_order(table, [*head, last], index)
    if values[-1] and math.isclose(values[-1], values[:-1].sum(), rel_tol=TOTAL_TOLERANCE):
        total = f"{table.where(last, index)}: {last.cells[index]} is the sum of the values above it."
        warnings.warn(f"{total} If that row is a total, remove it.", stacklevel=2)
    for note in doubts(table, [index]):
        warnings.warn(note, stacklevel=2)
    return table.columns[index] if table.columns else "value", values


class Forecast(TrainingTask):
    loss = "mae"

    def __init__(
        self,
        seed: int,
        path: str | None,
        column: str | None,
        window: int | None,
        cell: Cell,
        hidden_size: int,
        **csv: Any,
    ) -> None:
        if not path:
            raise ValueError("task=forecast needs a series. Add task.path=FILE.csv task.column=NAME.")
        self._name, self._values = read_series(path, column, **csv)
        self._split = split = len(self._values) * 4 // 5
        self._window = window = window or min(DEFAULT_WINDOW, split // 4)
        if window > (most := min(split // 2, MAX_WINDOW_VALUES // len(self._values))):
            raise ValueError(f"task.window={window} is too long for {len(self._values):,} values. Use at most {most}.")
        steps = np.diff(self._values[:split])
        self._scale = 2 * float(np.sqrt(np.mean(steps**2)))
        if not self._scale:
            raise ValueError(f"{self._name} never changes in the first 80% of {path}. Choose another column.")
        self.x, self.y = self._windows(self._values[: split - 1]), steps[window - 1 :] / self._scale
        self.layers = (RNN(cell, hidden_size), LastStep(), Dense(1))

    def _windows(self, values: HostArray) -> HostArray:
        """(windows, window, 1): every run of that many values, as the network sees it."""
        windows = sliding_window_view(values, self._window)
        return np.asarray((windows - windows[:, -1:]) / self._scale, np.float32)[:, :, None]

    def test(self, model: Model, folder: Path) -> dict[str, float]:
        """Each forecast is from the true values before it. The last is of the value after the file's end."""
        split, values = self._split, self._values
        steps = model.predict(self._windows(values[split - self._window :]))[:, 0].astype(np.float64)
        actual, last = values[split:], values[split - 1 :]
        forecast = last + self._scale * steps
        rows = zip(range(split + 1, len(values) + 2), [*actual.tolist(), ""], forecast.tolist(), strict=True)
        lines = ["position,actual,forecast", *(f"{place},{value},{guess:.10g}" for place, value, guess in rows), ""]
        write_atomically(folder / "forecast.csv", "\n".join(lines).encode())
        figures = {
            "test_mae": float(abs(forecast[:-1] - actual).mean()),
            "baseline_mae": float(abs(last[:-1] - actual).mean()),
            "next_value": float(forecast[-1]),
        }
        self._plot(forecast[:-1], figures, folder / "forecast.png")
        return figures | {"window": self._window, "scale": self._scale}

    def _plot(self, forecast: HostArray, figures: dict[str, float], path: Path) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(10, 4), layout="constrained")
        axes, positions = figure.subplots(), np.arange(self._split, len(self._values)) + 1
        axes.plot(positions, self._values[self._split :], label="actual", color="0.6", linewidth=1)
        axes.plot(positions, forecast, label="forecast, one step ahead", linewidth=1)
        axes.set_title(
            f"The last 20%: mean absolute error {figures['test_mae']:.4g}, "
            f"against {figures['baseline_mae']:.4g} for repeating the last value"
        )
        axes.set_xlabel("Position in the series")
        axes.set_ylabel(self._name, parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
        save_figure(figure, path)
