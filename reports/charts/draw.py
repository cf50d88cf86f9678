"""A chart as a PNG, at the width of a paper's page.

The layout is worked out here, in inches from the top left. Matplotlib's own layout engines draw each figure twice.
"""

import io
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import matplotlib.style
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path
from matplotlib.transforms import Affine2D

from layerbench.reports import words
from layerbench.reports.baselines import Estimate
from layerbench.reports.charts import panels
from layerbench.reports.charts.axes import Scale, linear_scale, place_scale, tick_label, value_scale
from layerbench.reports.charts.model import SIGNATURE, Chart, Panel
from layerbench.reports.charts.styles import Style

WIDTH, MARGIN, GAP = 7.0, 0.12, 0.25
LINE = 0.155
"""The height of a line of text."""
FOOT = 0.46
"""The room below a panel for its ticks and their label."""
DPI = 200
FONT, SIZE = "DejaVu Sans", 8
LONGEST_NAME = 48

THEME: dict[Any, Any] = {
    **sns.axes_style("ticks"),
    "font.family": FONT,
    **dict.fromkeys(["font.size", "axes.labelsize", "legend.fontsize"], SIZE),
    **dict.fromkeys(["xtick.labelsize", "ytick.labelsize"], SIZE),
    **dict.fromkeys(["xtick.major.size", "ytick.major.size"], 2.5),
    **dict.fromkeys(["axes.linewidth", "xtick.major.width", "ytick.major.width", "grid.linewidth"], 0.6),
    **dict.fromkeys(["axes.spines.top", "axes.spines.right"], False),
    "grid.color": "#e2e2e2",
    "text.color": panels.INK,
    # A user's `$` is a dollar.
    "text.parse_math": False,
}


def png(chart: Chart, styles: Mapping[str, Style]) -> bytes:
    buffer = io.BytesIO()
    # From the defaults, so that a user's matplotlibrc (TeX, a dark background) changes nothing.
    with matplotlib.style.context(["default", THEME]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure(chart, styles).savefig(buffer, format="png", dpi=DPI, metadata={"Software": SIGNATURE})
    return buffer.getvalue()


def figure(chart: Chart, styles: Mapping[str, Style]) -> Figure:
    used = {mark.label for panel in chart.panels for mark in panel.marks}
    used |= {label for panel in chart.panels for label, _ in panel.refused}
    styles = {label: style for label, style in styles.items() if label in used}
    sheet = _Sheet()
    sheet.write(chart.title, size=10, weight="bold")
    sheet.write(chart.subtitle, colour=panels.FAINT)
    sheet.top += 0.08
    {"lines": _lines, "scatter": _lines, "bars": _bars, "dots": _dots}[chart.form](sheet, chart, styles)
    if chart.form != "bars":
        _legend(sheet, styles, joined=chart.form == "lines")
    logarithmic = any(
        ax.get_xscale() == "log" if chart.form == "dots" else ax.get_yscale() == "log" for ax in sheet.figure.axes
    )
    sheet.write("Logarithmic scale. " * logarithmic + chart.footnote, size=7, colour=panels.FAINT)
    return sheet.finish()


@lru_cache(maxsize=4096)
def _width(text: str, size: float = SIZE, weight: str = "normal") -> float:
    font = FontProperties(family=[FONT], size=size, weight=weight)
    return text_to_path.get_text_width_height_descent(text, font, ismath=False)[0] / 72


def _wrap(text: str, room: float, size: float = SIZE, weight: str = "normal") -> list[str]:
    lines: list[str] = []
    for word in words.one_line(text, 500).split():
        word = words.one_line(word, 36)
        if lines and _width(f"{lines[-1]} {word}", size, weight) <= room:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines


def _name(text: str) -> str:
    return words.one_line(text, LONGEST_NAME)


class _Sheet:
    """A figure that is filled from the top down, and learns its height last."""

    def __init__(self) -> None:
        self.figure = Figure(dpi=DPI)
        self.top = MARGIN
        self._boxes: dict[Axes, tuple[float, float, float, float]] = {}
        self._down = Affine2D().scale(1, -1)
        self.inches = self._down + self.figure.dpi_scale_trans

    def text(self, left: float, top: float, text: str, **options: Any) -> None:
        self.figure.text(left, top, text, transform=self.inches, va="center_baseline", **options)

    def write(self, text: str, size: float = SIZE, weight: str = "normal", colour: str = panels.INK) -> None:
        for line in _wrap(text, WIDTH - 2 * MARGIN, size, weight):
            height = LINE * size / SIZE
            self.text(MARGIN, self.top + height / 2, line, size=size, weight=weight, color=colour)
            self.top += height

    def titles(self, row: Sequence[Panel], lefts: Sequence[float], room: float) -> None:
        wrapped = [_wrap(panel.title, room, weight="bold") for panel in row]
        self.top += LINE * max(map(len, wrapped)) + 0.03
        for lines, left in zip(wrapped, lefts, strict=False):
            for index, line in enumerate(reversed(lines)):
                self.text(left, self.top - 0.03 - LINE * (index + 0.5), line, weight="bold")

    def axes(self, left: float, top: float, width: float, height: float) -> Axes:
        ax = self.figure.add_axes((0, 0, 1, 1))
        self._boxes[ax] = left, top, width, height
        return ax

    def finish(self) -> Figure:
        total = self.top + MARGIN
        self.figure.set_size_inches(WIDTH, total)
        self._down.translate(0, total)
        for ax, (left, top, width, height) in self._boxes.items():
            ax.set_position((left / WIDTH, 1 - (top + height) / total, width / WIDTH, height / total))
        return self.figure


def _rows(chart: Chart, columns: int) -> list[list[Panel]]:
    return [chart.panels[start : start + columns] for start in range(0, len(chart.panels), columns)]


def _shared_scale(chart: Chart, most_ticks: int) -> Scale:
    return value_scale([mark.estimate for panel in chart.panels for mark in panel.marks], chart.ratios, most_ticks)


def _lines(sheet: _Sheet, chart: Chart, styles: Mapping[str, Style]) -> None:
    scale = _shared_scale(chart, 8)
    refusers = [label for label in styles if any(label == name for p in chart.panels for name, _ in p.refused)]
    strip = panels.REFUSAL_ROW_IN * (len(refusers) + 0.4) if refusers else 0
    columns = min(2, len(chart.panels))
    left = MARGIN + 0.27 + max(_width(tick_label(tick)) for tick in scale.ticks)
    width = (WIDTH - MARGIN - 0.05 - left - GAP * (columns - 1)) / columns
    lefts, height = [left, left + width + GAP], 2.0 if columns == 2 else 2.3
    for row in _rows(chart, columns):
        sheet.titles(row, lefts, width)
        for column, panel in enumerate(row):
            if chart.form == "scatter":
                along = value_scale([Estimate(x, x, x) for x in panel.places], False, int(width / 0.55))
            else:
                along = place_scale(panel.places, int(width / _width("0")))
            if refusers:
                above = sheet.axes(lefts[column], sheet.top, width, strip)
                panels.apply_scale(above, above.xaxis, along)
                panels.draw_refusals(above, panel, styles, refusers)
            ax = sheet.axes(lefts[column], sheet.top + strip, width, height)
            (panels.draw_scatter if chart.form == "scatter" else panels.draw_lines)(ax, panel, styles)
            panels.apply_scale(ax, ax.xaxis, along)
            if panel.names:
                ax.set_xticks(panel.places, panel.names)
            panels.apply_scale(ax, ax.yaxis, scale)
            ax.set(xlabel=_name(chart.place_label), ylabel="" if column else chart.value_label)
            ax.tick_params(labelleft=not column)
            ax.grid(axis="y")
            if chart.ratios:
                ax.axhline(1, color=panels.FAINT, linewidth=0.7, zorder=1)
        if refusers:
            sheet.text(left - 0.05, sheet.top + strip / 2, "cannot\nrun", size=7, color=panels.FAINT, ha="right")
        sheet.top += strip + height + FOOT


def _name_rows(ax: Axes, panel: Panel, shown: bool = True) -> None:
    ax.set_yticks(range(len(panel.names) * shown), [_name(name) for name in panel.names] * shown)
    ax.set_ylim(len(panel.names) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)


def _names_width(chart: Chart) -> float:
    return 0.08 + max(_width(_name(name)) for panel in chart.panels for name in panel.names)


def _bars(sheet: _Sheet, chart: Chart, styles: Mapping[str, Style]) -> None:
    names = _names_width(chart)
    figures = 0.1 + max(_width(panels.bar_text(mark), 7) for panel in chart.panels for mark in panel.marks)
    columns = 2 if len(chart.panels) > 1 and names + figures < 2.3 else 1
    pitch = (WIDTH - 2 * MARGIN + 0.1) / columns
    width = pitch - 0.1 - names
    lefts = [MARGIN, MARGIN + pitch]
    for row in _rows(chart, columns):
        sheet.titles(row, lefts, pitch - 0.1)
        for left, panel in zip(lefts, row, strict=False):
            longest = max(mark.estimate.value for mark in panel.marks)
            reach = min(max(mark.estimate.high for mark in panel.marks), 1.5 * longest)
            ax = sheet.axes(left + names, sheet.top, width, 0.2 * len(panel.names))
            panels.draw_bars(ax, panel, styles, reach)
            most_ticks = max(2, min(6, int(width / (_width(tick_label(float(f"{2 * reach:.2g}"))) + 0.2))))
            scale = linear_scale(reach * width / (width - figures), most_ticks)
            ticks = [tick for tick in scale.ticks if (1 - scale.share(tick)) * width > _width(tick_label(tick)) / 2]
            panels.apply_scale(ax, ax.xaxis, replace(scale, ticks=ticks))
            _name_rows(ax, panel)
            ax.set_xlabel(chart.value_label)
        sheet.top += 0.2 * max(len(panel.names) for panel in row) + FOOT


def _dots(sheet: _Sheet, chart: Chart, styles: Mapping[str, Style]) -> None:
    left = MARGIN + _names_width(chart)
    columns = min(2, len(chart.panels))
    width = (WIDTH - MARGIN - 0.15 - left - GAP * (columns - 1)) / columns
    scale = _shared_scale(chart, max(3, min(8, int(width / 0.38))))
    lefts, height = [left, left + width + GAP], len(chart.panels[0].names) * max(0.22, 0.055 * len(styles))
    for row in _rows(chart, columns):
        sheet.titles(row, lefts, width)
        for column, panel in enumerate(row):
            ax = sheet.axes(lefts[column], sheet.top, width, height)
            panels.draw_dots(ax, panel, styles)
            panels.apply_scale(ax, ax.xaxis, scale)
            _name_rows(ax, panel, shown=not column)
            ax.set_xlabel(chart.value_label)
            ax.grid(axis="x")
            if chart.ratios:
                ax.axvline(1, color=panels.FAINT, linewidth=0.7, zorder=1)
                ax.axhline(len(panel.names) - 1.5, color=panels.FAINT, linewidth=0.5)
        sheet.top += height + FOOT


def _legend(sheet: _Sheet, styles: Mapping[str, Style], joined: bool) -> None:
    sample = 0.36 if joined else 0.14
    pitch = sample + 0.28 + max(_width(_name(label)) for label in styles)
    depth = math.ceil(len(styles) / max(1, int((WIDTH - 2 * MARGIN + 0.2) / pitch)))
    for index, (label, style) in enumerate(styles.items()):
        left, top = MARGIN + pitch * (index // depth), sheet.top + LINE * (index % depth + 0.5)
        look = panels.look(style, joined)
        xs = [left, left + sample / 2, left + sample]
        sheet.figure.add_artist(Line2D(xs, [top] * 3, markevery=[1], transform=sheet.inches, **look))
        sheet.text(left + sample + 0.07, top, _name(label))
    sheet.top += LINE * depth + 0.06
