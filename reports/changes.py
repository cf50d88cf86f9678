"""A comparison of two runs, for the terminal, as Markdown and as HTML."""

import re
import shlex
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from typing import get_args

import jinja2
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from layerbench.harness.change import Change
from layerbench.harness.comparison import REGRESSIONS, Comparison, Design, Finding, Verdict
from layerbench.reports import words

MAX_ROWS = 200
MAX_TEXT = 400
MAX_RERUNS = 10
TABLE_WIDTH = 140
"""In a narrower terminal a table would cut the cases' names, so each gets a line of its own."""
DESIGNS: dict[Design, str] = {
    "paired": "The sides took turns, on fresh servers, so the 90% intervals come from the ratio within each round.",
    "paired, same servers": "The sides took turns, so the 90% intervals come from the ratio within each round. "
    "Each side kept one server, and they allow for that.",
    "apart": "The runs were not interleaved, so the 90% intervals allow for drift between them (see --drift).",
}
COLUMNS = ("verdict", "case", "before", "after", "time", "memory", "rounds")


@dataclass(frozen=True)
class Summary:
    """What all three forms show. Every string is plain text, and may be the user's."""

    headline: str
    columns: tuple[str, ...]
    rows: list[tuple[str, ...]]
    remarks: list[str]
    reruns: list[str]
    rerun_advice: str


def _percent(change: Change | None, with_interval: bool) -> str:
    if change is None:
        return ""
    interval = f" ({change.low - 1:+.0%} to {change.high - 1:+.0%})" if with_interval else ""
    return f"{change.ratio - 1:+.1%}{interval}"


def _name(finding: Finding) -> str:
    return words.full_name(finding.after.case)


def _row(finding: Finding) -> tuple[str, ...]:
    time, sides = finding.time, (finding.before, finding.after)
    figures = map(words.duration, (time.before, time.after)) if time else (side.status for side in sides)
    repeated = all(len(side.processes) > 1 for side in sides)
    changes = _percent(time, repeated), _percent(finding.memory, False)
    return (finding.verdict, _name(finding), *figures, *changes, str(finding.rounds or ""))


def _headline(comparison: Comparison, findings: list[Finding]) -> str:
    if not findings:
        return "Nothing could be judged: the runs have no measured case in common."
    counts = ", ".join(f"{count} {verdict}" for verdict, count in Counter(one.verdict for one in findings).items())
    opening = {0: "No regression", 1: "Regression", 3: "Nothing could be judged"}[comparison.exit_code]
    return f"{opening}: {counts}."


def _how_to_match(options: Mapping[str, tuple[str, str]]) -> list[str]:
    if not options:
        return []
    sides = enumerate(("--before", "--after"))
    flags = shlex.join(
        word for at, side in sides for key, texts in options.items() for word in (side, f"{key}={texts[at]}")
    )
    return [f"Some differ only in {words.listing(options)}. To judge them against each other, add {flags}"]


def summarise(comparison: Comparison) -> Summary:
    """The worst come first, and only they have remarks of their own."""
    findings = sorted(comparison.findings, key=lambda finding: get_args(Verdict).index(finding.verdict))
    shown, verdicts = findings[:MAX_ROWS], {finding.verdict for finding in findings}
    remarks = [f"{_name(one)}: {text}" for one in shown if one.verdict != "unchanged" for text in one.remarks()]
    remarks += [f"{name} was {before}, and is {after}." for name, (before, after) in comparison.differences.items()]
    if "other machine" in verdicts:
        remarks.append("Times from different hardware say nothing about the code. Measure both sides on one machine.")
    for count, side in ((comparison.only_before, "first"), (comparison.only_after, "second")):
        remarks += [f"Only the {side} run has {words.count(count, 'case')}."] * bool(count)
    remarks += _how_to_match(comparison.parted_by)
    remarks += [f"{len(findings) - MAX_ROWS:,} more cases are not listed."] * (len(findings) > MAX_ROWS)
    remarks += [
        f"Not judged, since they ran on neither side: {words.count(comparison.failing, 'failing case')}."
    ] * bool(comparison.failing)
    designs = Counter(finding.design for finding in findings if finding.time)
    remarks += [f"The threshold is {100 * comparison.threshold:g}%."] * bool(designs)
    remarks += [f"{words.count(n, 'case')}: " * (len(designs) > 1) + DESIGNS[design] for design, n in designs.items()]
    doubtful = [finding for finding in findings if finding.verdict in ("too noisy", *REGRESSIONS)]
    columns = COLUMNS if any(finding.rounds for finding in shown) else COLUMNS[:-1]
    return Summary(
        _headline(comparison, findings),
        columns,
        [tuple(words.one_line(cell, MAX_TEXT) for cell in _row(finding)[: len(columns)]) for finding in shown],
        [words.one_line(remark, MAX_TEXT) for remark in remarks],
        [words.one_line(finding.rerun(), 10 * MAX_TEXT) for finding in doubtful[:MAX_RERUNS]],
        "To look closer, run" + (":" if all(finding.options for finding in doubtful) else " on both sides:"),
    )


def _table(summary: Summary) -> Table:
    columns = (Column(name, overflow="fold", no_wrap=name != "case") for name in summary.columns)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in summary.rows:
        table.add_row(*map(Text, row))
    return table


def _list(summary: Summary) -> Table:
    table = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for verdict, case, before, after, *rest in summary.rows:
        figures = (f"{name} {text}" for name, text in zip(summary.columns[4:], rest, strict=True) if text)
        table.add_row(Text(verdict), Text(f"{case}\n{', '.join([f'{before} -> {after}', *figures])}"))
    return table


def print_summary(summary: Summary, console: Console) -> None:
    if summary.rows:
        console.print(_table(summary) if console.width >= TABLE_WIDTH else _list(summary), "")
    for remark in summary.remarks:
        console.print(Text(remark))
    if summary.reruns:
        console.print(summary.rerun_advice)
    for command in summary.reruns:
        console.print(Text(f"  {command}", "cyan"), soft_wrap=True)
    console.print(Text(summary.headline, "bold"))


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|~&#$!@]", r"\\\g<0>", text)


def as_markdown(summary: Summary) -> str:
    columns = summary.columns
    table = [columns, ["---"] * len(columns), *(map(_escaped, row) for row in summary.rows)] if summary.rows else []
    parts = [
        [f"**{summary.headline}**"],
        [f"| {' | '.join(row)} |" for row in table],
        [f"- {_escaped(remark)}" for remark in summary.remarks],
        [summary.rerun_advice] * bool(summary.reruns),
        # Indented, since a command could close a fence.
        [f"    {command}" for command in summary.reruns],
    ]
    return "\n\n".join("\n".join(lines) for lines in parts if lines) + "\n"


def as_html(summary: Summary) -> str:
    folder = resources.files("layerbench.reports") / "templates"
    template, style = ((folder / name).read_text(encoding="utf-8") for name in ("changes.html.j2", "report.css"))
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.from_string(template).render(style=style, summary=summary)
