"""Writing a report: the CSV, the charts and the page."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from layerbench.harness.errors import UsageError
from layerbench.harness.records.record import TRACES, Run
from layerbench.impls.files import write_atomically
from layerbench.reports.analysis.history import MAX_CHARTS, CommitHistory
from layerbench.reports.analysis.rows import Row
from layerbench.reports.charts.compact import with_fewer_colours
from layerbench.reports.charts.model import SIGNATURE, Chart
from layerbench.reports.charts.plan import plan_charts
from layerbench.reports.charts.styles import styles
from layerbench.reports.output.page import Contents, FrontMatter, Image, render
from layerbench.reports.output.spreadsheet import csv_bytes
from layerbench.reports.topics import breakdown

MAX_HEADER_BYTES = 1 << 20


def write_report(
    runs: Mapping[str, Run],
    path: Path,
    baseline: str | None = None,
    compact: bool = False,
    front: FrontMatter | None = None,
) -> None:
    """Write the page to `path`, with the CSV and a folder of PNGs beside it.

    `runs` are by name. `baseline` is an implementation, which stands for its fastest variant in each comparison, or an
    implementation and a variant (`torch graph`, `torch plain`). A `compact` page links to its charts, which have
    fewer colours, in place of holding a copy of each.
    """
    if path.is_dir() and not path.is_symlink():
        raise UsageError(f"{path} is a folder. Name a file, such as {path / 'report.html'}.")
    csv_path, chart_folder = _companions(path)
    if _is_the_users_page(path):
        raise UsageError(f"The report would replace {path}, which is no web page. Name a file that ends in .html.")
    if _is_the_users_table(csv_path):
        raise UsageError(f"The report would replace {csv_path}, which is no report's table. Name another page.")
    contents = Contents(runs, baseline)
    # The CSV is written first, so that the results are on disk even if drawing fails.
    _write(csv_path, csv_bytes(contents.table))

    sections = plan_charts(contents.recent, contents.speedups)
    charts = [chart for section in sections for chart in section.charts]
    images = list(draw_images([*charts, *contents.histories[:MAX_CHARTS]], contents.rows, chart_folder.name))
    if chart_folder.is_symlink():
        # The run may be someone else's, and the link could lead anywhere. Links to files are replaced likewise.
        chart_folder.unlink()
    for image in images:
        _write(path.parent / image.name, with_fewer_colours(image.png) if compact else image.png)
    traces = dict(_copy_traces(contents, chart_folder.with_name(chart_folder.name.removesuffix("charts") + TRACES)))
    _write(path, render(contents, sections, images, csv_path.name, compact, front, traces))
    _remove_stale(chart_folder, {path.parent / image.name for image in images})


def _companions(path: Path) -> tuple[Path, Path]:
    """The CSV and the charts' folder. Only `report.html` gets the names that a run's own files have."""
    if path.name == "report.html":
        return path.with_name("results.csv"), path.with_name("charts")
    stem = path.name if path.stem in ("results", "") or path.suffix == ".csv" else path.stem
    return path.with_name(f"{stem}.csv"), path.with_name(f"{stem}-charts")


def _is_the_users_page(page: Path) -> bool:
    """A slip such as `-o bench.py` must not cost a file. Any web page may be replaced."""
    if page.suffix.lower() in (".html", ".htm") or page.is_symlink() or not page.is_file():
        return False
    with page.open("rb") as file:
        return not b"<!doctype html>".startswith(file.read(15).lower())


def _is_the_users_table(table: Path) -> bool:
    """The user names only the page, and may have a CSV of that name too, such as a table of shapes."""
    is_a_runs = table.name == "results.csv" and table.with_name("records").is_dir()
    if is_a_runs or table.is_symlink() or not table.is_file():
        return False
    with table.open("rb") as file:
        return b"median_ms" not in file.readline(MAX_HEADER_BYTES)


def _write(path: Path, content: bytes) -> None:
    try:
        write_atomically(path, content)
    except OSError as error:
        raise UsageError(
            f"{path} cannot be written ({error.strerror}). Choose another place for the report."
        ) from error


def _copy_traces(contents: Contents, folder: Path) -> Iterator[tuple[Row, str]]:
    """Each row that the page breaks down, with the path from the page to its trace. In its own run it is in place."""
    for row, _ in breakdown.shown(contents.recent):
        if (read := contents.runs[row.run].traces.get(row.case.identity)) and not folder.is_symlink():
            run = f"-{list(contents.runs).index(row.run) + 1}" * (len(contents.runs) > 1)
            _write(file := folder / f"{row.case.identity}{run}.json.gz", read())
            yield row, f"{folder.name}/{file.name}"


def draw_images(charts: Sequence[Chart | CommitHistory], rows: Sequence[Row], folder: str) -> Iterator[Image]:
    if not charts:
        return
    # Importing seaborn takes longer than all the rest of a report without charts.
    from layerbench.reports.charts import draw, history_chart, theme

    looks = styles(rows)
    for number, chart in enumerate(charts, 1):
        with theme.themed():
            if isinstance(chart, Chart):
                slug, figure = "-".join(re.findall(r"[a-z0-9]+", chart.title.lower())), draw.figure(chart, looks)
            else:
                slug, figure = "history", history_chart.figure(chart, looks)
            png = theme.encode(figure)
        size = int(figure.bbox.width), int(figure.bbox.height)
        yield Image(number, f"{folder}/{number:02}-{slug[:70]}.png", png, size, figure.points())


def _remove_stale(folder: Path, fresh: set[Path]) -> None:
    for path in set(folder.glob("[0-9][0-9]*-*.png")) - fresh:
        if path.is_file() and SIGNATURE.encode() in path.read_bytes()[:256]:
            path.unlink()
