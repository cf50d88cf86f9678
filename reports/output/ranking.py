"""All of a race's rows in order of speed, as text and as HTML for a notebook."""

from collections.abc import Sequence

from layerbench.harness.records.record import Record
from layerbench.reports import words
from layerbench.reports.analysis.contests import doubt, overlap
from layerbench.reports.analysis.rows import Row, make_rows
from layerbench.reports.output.breakdown import bar_table, breakdown_html, breakdown_lines, row_name, tags

HEADER = ("", "time", "speedup", "memory", "compiling", "error", "stock error")


def _ranked(rows: Sequence[Row]) -> list[Row]:
    return sorted((row for row in rows if row.summary), key=lambda row: row.figures.median_ms)


def fastest_first(records: Sequence[Record]) -> list[Record]:
    """Those that were verified."""
    return [row.record for row in _ranked(make_rows({"": records}))]


def winner_name(records: Sequence[Record]) -> str | None:
    rows = make_rows({"": records})
    return next((row_name(row, rows) for row in _ranked(rows)), None)


def by_name(records: Sequence[Record]) -> dict[str, Record]:
    rows = make_rows({"": records})
    return {row_name(row, rows): row.record for row in rows}


def _summary(records: Sequence[Record]) -> tuple[str, list[tuple[str, ...]], list[str]]:
    """A headline, the cells of each verified row, and a line for each other row and for each note."""
    rows = make_rows({"": records})
    ranked = _ranked(rows)
    remarks = [f"{row_name(row, rows)} is {row.record.status}: {row.record.reason}" for row in rows if not row.summary]
    for note in dict.fromkeys(note for row in ranked for note in row.record.notes):
        holders = [row_name(row, rows) for row in ranked if note in row.record.notes]
        remarks.append(note if len(holders) == len(ranked) else f"{words.listing(holders)}: {note}")
    if not ranked:
        return "Nothing was verified.", [], remarks
    # The stock variant, or the first rival, comes first in a race.
    fastest, stock = ranked[0], next(row for row in rows if row.summary)
    level = [row for row in ranked[1:] if overlap(fastest, row)]
    speedups = {row: stock.figures.median_ms / row.figures.median_ms for row in ranked}
    verb = "appears" if level else "is"
    headline = (
        f"{row_name(fastest, rows)} {verb} fastest for {words.shape(fastest.case)} on {fastest.record.device_name}"
    )
    headline += "." if fastest is stock else f", {words.times(speedups[fastest])} as fast as {row_name(stock, rows)}."
    if level:
        names = words.listing(row_name(row, rows) for row in level)
        headline += f" But its confidence interval overlaps with that of {names}."
    cells: list[tuple[str, ...]] = [
        (
            words.one_line(row_name(row, rows), 60),
            words.duration(row.figures.median_ms),
            words.times(speedups[row]),
            "" if row.figures.peak_memory_mb is None else f"{words.number(row.figures.peak_memory_mb)} MiB",
            f"{row.figures.compile_s:.2f} s",
            f"{row.figures.error:.1e}",
            "" if row.figures.stock_error is None else f"{row.figures.stock_error:.1e}",
        )
        for row in ranked
    ]
    return headline + doubt(ranked[1:]), cells, remarks


def ranking_text(records: Sequence[Record]) -> str:
    headline, cells, remarks = _summary(records)
    widths = [max(map(len, column)) for column in zip(HEADER, *cells, strict=True)]
    table = [
        "  ".join([name.ljust(widths[0]), *(cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True))])
        for name, *rest in ([HEADER, *cells] if cells else [])
    ]
    remarks += breakdown_lines(make_rows({"": records}))
    return "\n".join([words.one_line(headline, 1000), *table, *(words.one_line(remark, 1000) for remark in remarks)])


def ranking_html(records: Sequence[Record]) -> str:
    headline, cells, remarks = _summary(records)
    rows = make_rows({"": records})
    times = [row.figures.median_ms for row in _ranked(rows)]
    table = bar_table(HEADER, cells, [time / times[-1] for time in times]) if cells else ""
    return f"{tags('p', [headline])}{table}<ul>{tags('li', remarks)}</ul>{breakdown_html(rows)}"
