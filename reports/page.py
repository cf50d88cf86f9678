"""The report as one HTML page that needs no other file."""

import base64
import hashlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any
from urllib.parse import quote

import jinja2
import pandas as pd

from layerbench.reports import devices, findings, grids, history, lists, topics, words
from layerbench.reports.baselines import Baseline, Speedups
from layerbench.reports.charts.model import Section
from layerbench.reports.charts.plan import COMPILING, SPEEDUP
from layerbench.reports.charts.styles import colours
from layerbench.reports.contests import Contest, grouped
from layerbench.reports.failures import find_causes
from layerbench.reports.glossary import glossary
from layerbench.reports.rows import Row

MAX_SETTINGS = 12
MAX_LOGS = 200
MAX_LOG_CHARACTERS = 8000
_FILTERS = ("run", "impl", "dtype", "mode", "device_name", "status")
_FIGURES = (
    *("median_ms", "ci_low_ms", "ci_high_ms", "speedup", "baseline", "p99_ms", "us_per_step", "samples_per_s"),
    *("floor_share", "compile_s", "workspace_mb", "peak_memory_mb", "error"),
)


@dataclass(frozen=True)
class Image:
    """`name` is the PNG's path from the page's folder."""

    name: str
    png: bytes


@dataclass(frozen=True)
class Contents:
    """`table` has the `rows` in order, and `images` the sections' charts in order, embedded unless `linked`."""

    rows: Sequence[Row]
    table: pd.DataFrame
    contests: Sequence[Contest]
    wanted: Baseline | None
    speedups: Speedups
    sections: Sequence[Section]
    images: Sequence[Image]
    skipped: Mapping[str, Sequence[str]]
    csv_name: str
    histories: Sequence[history.History] = ()
    history_images: Sequence[Image] = ()
    linked: bool = False


def templates() -> jinja2.Environment:
    folder = files("layerbench.reports") / "templates"
    loader = jinja2.FunctionLoader(lambda name: (folder / name).read_text(encoding="utf-8"))
    return jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )


def render(contents: Contents) -> bytes:
    folder = files("layerbench.reports") / "templates"
    style, script = ((folder / name).read_text(encoding="utf-8") for name in ("report.css", "table.js"))
    environment = templates()
    source = _link if contents.linked else _embed
    environment.filters |= {"count_of": words.count, "question": words.question, "source": source}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    html = environment.get_template("report.html.j2").render(
        style=style, script=script, script_hash=_base64(hashlib.sha256(script.encode()).digest()), **_context(contents)
    )
    return html.encode(errors="backslashreplace")


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _embed(image: Image) -> str:
    return f"data:image/png;base64,{_base64(image.png)}"


def _link(image: Image) -> str:
    return quote(image.name)


def _context(contents: Contents) -> dict[str, Any]:
    rows, speedups = contents.rows, contents.speedups
    crossings = devices.find_crossings(contents.contests)
    by_setting = grouped(devices.apart_from(crossings, contents.contests), lambda contest: contest.setting)
    measured = [(setting, own) for setting, own in by_setting.items() if any(contest.ranked for contest in own)]
    told = measured[:MAX_SETTINGS]
    caveats = list(findings.caveats(rows))
    if len(measured) > len(told):
        caveats.append(f"Findings are given for {len(told)} of {len(measured)} devices and runs; the table has all.")
    if (wanted := contents.wanted) and any(
        used.impl != wanted.impl or wanted.label not in (None, used.label) for used in speedups.baselines.values()
    ):
        caveats.append(f"Where {wanted.label or wanted.impl} did not run, speedups name another baseline.")
    causes = find_causes(rows)
    failed = [row for cause in causes if cause.failed for row in cause.rows]
    # Each cause's first logs before any cause's later ones.
    turns = {row: turn for cause in causes for turn, row in enumerate(cause.rows)}
    logged = sorted((row for row in failed if row.record.log), key=turns.__getitem__)[:MAX_LOGS]
    images = iter(contents.images)
    return {
        "runs": words.listing(contents.skipped),
        "several_runs": len(contents.skipped) > 1,
        "skipped": [line for lines in contents.skipped.values() for line in lines],
        "statuses": Counter(row.record.status for row in rows).most_common(),
        "total": len(rows),
        "histories": contents.histories,
        "history_charts": list(zip(contents.histories, contents.history_images, strict=False)),
        "steps": history.steps_grid(contents.histories),
        "findings": [
            *((setting, list(devices.findings(own)), None) for setting, own in devices.by_setting(crossings).items()),
            *((s, [*findings.findings(own, speedups), *topics.findings(own)], grids.winners(own)) for s, own in told),
        ],
        "caveats": caveats,
        "letters": words.shape_keys(row.case for row in rows),
        "sections": [(section, [(chart, next(images)) for chart in section.charts]) for section in contents.sections],
        "grids": {
            **topics.grids([own for _, own in told]),
            SPEEDUP: [
                grid
                for _, own in told
                for grid in (*grids.mean_speedups(own, speedups), *lists.extremes(own, speedups))
            ],
            COMPILING: [grid for _, own in told for grid in grids.compile_and_rate(own)],
        },
        "table": _table_data(contents),
        "csv_name": contents.csv_name,
        "linked": contents.linked,
        "causes": causes,
        "failed": len(failed),
        "logs": {row: row.record.log[-MAX_LOG_CHARACTERS:] for row in logged},
        "glossary": glossary(rows),
        "machines": list(grids.machines(rows)),
    }


def _table_data(contents: Contents) -> dict[str, Any]:
    """What table.js needs. Columns that are not `shown` appear when a row is opened."""
    speedups = contents.speedups
    bases = {row: base for c, baseline in speedups.baselines.items() if (base := baseline.row(c)) for row in c.ranked}
    table = contents.table.copy()
    table["speedup"] = [speedups.of[row].value if row in speedups.of else None for row in contents.rows]
    table["baseline"] = [bases[row].label if row in bases else None for row in contents.rows]
    names = list(table.columns)
    keys = names[: names.index("impl")]
    varying = [name for name in [*keys, "dtype", "mode", "device_name", "timing_kind"] if table[name].nunique() > 1]
    figures = [name for name in _FIGURES if table[name].notna().any()]
    remarks = [name for name in ("chosen", "notes") if table[name].ne("").any()]
    cells = [[_cell(value) for value in row] for row in table.astype(object).where(table.notna(), None).to_numpy()]
    return {
        "columns": names,
        "exact": keys,
        "shown": ["impl", "variant", *varying, "status", *figures, *remarks],
        "filters": [name for name in _FILTERS if name in names and table[name].nunique() > 1],
        "colours": list(
            colours(row.impl for row in contents.rows if row.record.status in ("ok", "unsupported")).items()
        ),
        "rows": cells,
    }


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else str(value)
    return value if value is None or isinstance(value, int | str) else str(value)
