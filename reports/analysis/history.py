"""Follows each case's time and memory from commit to commit, and finds the change points, which are called steps."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from layerbench.harness.compare.statistics import Change, judge
from layerbench.harness.compare.verdicts import MEMORY_DRIFT, MEMORY_FLOOR_MB, hardware, time_drift
from layerbench.harness.records.summary import process_medians
from layerbench.reports import words
from layerbench.reports.analysis.contests import Contest, grouped
from layerbench.reports.analysis.grids import Grid
from layerbench.reports.analysis.rows import Row

THRESHOLD = 0.05
SETTLED = 4
"""With this many runs on each side of a step, their own variance includes the drift, so none is added."""
RECENT = 2
MAX_CHARTS = 60
MAX_STEPS = 200
TIME, MEMORY = "time", "peak memory"


@dataclass(frozen=True)
class ChangePoint:
    """`first` is the first row at the new level, and `last` the last at the old one."""

    figure: str
    last: Row
    first: Row
    change: Change


@dataclass(frozen=True)
class Line:
    """One case on one kind of hardware, with a row for each run that tried it."""

    rows: list[Row]
    steps: list[ChangePoint]


@dataclass(frozen=True)
class CommitHistory:
    """The lines of one problem on one device. `commits` maps each run to its commit, in order."""

    title: str
    device: str
    commits: dict[str, str]
    lines: list[Line]

    @property
    def steps(self) -> list[ChangePoint]:
        return [step for line in self.lines for step in line.steps]


def commit(row: Row) -> str:
    return (row.record.machine.commit or "unknown")[:8]


def value(row: Row, figure: str) -> float | None:
    found = row.summary and (row.summary.median_ms if figure == TIME else row.summary.peak_memory_mb)
    return found if found and found > 0 else None


def _process_noise(rows: Sequence[Row]) -> float:
    """The variance that its processes give a run's log time, on average. Zero if no run has several."""
    logs = [[math.log(ms) for ms in process_medians(row.record)] for row in rows]
    return statistics.fmean([statistics.variance(one) / len(one) for one in logs if len(one) > 1] or [0.0])


def _change(before: Sequence[Row], after: Sequence[Row], figure: str, chances: int) -> Change | None:
    """The change between two segments of a line, if it is significant after correcting for `chances` tests."""
    record = after[0].record
    drift = time_drift(record) if figure == TIME else MEMORY_DRIFT
    first, second = ([value(row, figure) or 0.0 for row in side] for side in (before, after))
    if figure == TIME and len(before) == len(after) == 1:
        first, second = (process_medians(side[0].record) for side in (before, after))
    elif figure == TIME and max(len(before), len(after)) < SETTLED and (noise := _process_noise([*before, *after])):
        # The variance of two or three runs is so uncertain that it could hide a step of any size.
        first, second = ([statistics.geometric_mean(side)] for side in (first, second))
        drift = math.sqrt(drift**2 + 2 * noise)
    settled = min(len(before), len(after)) >= SETTLED
    drift = 0.0 if settled else drift * math.sqrt((1 / len(before) + 1 / len(after)) / 2)
    change = judge(first, second, THRESHOLD, drift, chances)
    negligible = figure == MEMORY and abs(change.after - change.before) < MEMORY_FLOOR_MB[record.case.device]
    return change if change.direction in ("up", "down") and not negligible else None


def _candidates(values: Sequence[float]) -> list[int]:
    """The indices at which a step may occur."""
    # asv's step detection misses steps in a short series, and at the newest point of a long one.
    if len(values) <= 2 * SETTLED:
        return list(range(1, len(values)))
    from asv.step_detect import detect_steps

    return sorted({start for start, *_ in detect_steps(list(values))[1:]} | {len(values) - 1})


def _steps(rows: Sequence[Row], figure: str, lines: int) -> list[ChangePoint]:
    """The significant steps. The smallest insignificant candidate is dropped, repeatedly, until none is left."""
    rows = [row for row in rows if value(row, figure)]
    values = [value(row, figure) or 0.0 for row in rows]
    # A step could have been found between any two runs, in either direction, in either figure of any line.
    chances = 4 * lines * (len(rows) - 1)
    starts = [start for start in _candidates(values) if commit(rows[start - 1]) != commit(rows[start])]
    while starts:
        changes, sizes = {}, {}
        for (left, start), (_, right) in pairwise(pairwise([0, *starts, len(rows)])):
            changes[start] = _change(rows[left:start], rows[start:right], figure, chances)
            sizes[start] = abs(math.log(statistics.median(values[start:right]) / statistics.median(values[left:start])))
        if unproven := [start for start in starts if not changes[start]]:
            starts.remove(min(unproven, key=sizes.__getitem__))
        else:
            return [ChangePoint(figure, rows[at - 1], rows[at], change) for at, change in changes.items() if change]
    return []


def _device(row: Row) -> str:
    machine = row.record.machine
    host = f"{machine.cpu}, {words.count(machine.cores, 'core')}"
    return host if row.case.device == "cpu" else f"{row.record.device_name} beside {host}"


def find_histories(rows: Sequence[Row]) -> list[CommitHistory]:
    """The history of each problem, those with steps first. `rows` must be in the order of their runs."""
    tried = (row for row in rows if row.record.machine.commit and row.record.status != "invalid")
    cases = grouped(tried, lambda row: (row.case.identity, hardware(row.record)))
    kept = [own for own in cases.values() if len({row.record.machine.commit for row in own if row.summary}) > 1]
    lines = [Line(own, [step for figure in (TIME, MEMORY) for step in _steps(own, figure, len(kept))]) for own in kept]
    order = {run: index for index, run in enumerate(dict.fromkeys(row.run for row in rows))}
    histories = []
    for own in grouped(lines, lambda line: (line.rows[-1].case.contest, _device(line.rows[-1]))).values():
        points = sorted((row for line in own for row in line.rows), key=lambda row: order[row.run])
        case = own[0].rows[-1].case
        title = f"{words.question(case)}, {case.timing.name}"
        histories.append(CommitHistory(title, _device(own[0].rows[-1]), {row.run: commit(row) for row in points}, own))
    return sorted(histories, key=lambda history: not history.steps)


def without_superseded(contests: Sequence[Contest], histories: Sequence[CommitHistory]) -> list[Contest]:
    """Drop the contests whose cases have all been run `RECENT` more times since. The history already shows them."""
    old = {row for history in histories for line in history.lines for row in line.rows[:-RECENT]}
    return [contest for contest in contests if not old.issuperset(contest.rows)]


def _step_row(history: CommitHistory, step: ChangePoint) -> list[str]:
    change = step.change
    amount = words.duration if step.figure == TIME else lambda mb: f"{words.number(mb)} MiB"
    was, now = ({"driver": row.record.machine.driver, **row.record.libraries} for row in (step.last, step.first))
    others = [f"{name} {was.get(name)} → {version}" for name, version in now.items() if was.get(name) != version]
    return [
        f"{commit(step.first)}\nafter {commit(step.last)}",
        f"{step.first.label}, {history.title}\n{step.first.record.device_name}",
        "\n".join([step.figure, ", ".join(others)]) if others else step.figure,
        amount(change.before),
        amount(change.after),
        f"{change.ratio - 1:+.0%}",
    ]


def steps_grid(histories: Sequence[CommitHistory]) -> Grid:
    """The table of steps, largest first. It names any driver or library that changed at the same time."""
    steps = [(history, step) for history in histories for step in history.steps]
    steps.sort(key=lambda pair: -abs(math.log(pair[1].change.ratio)))
    return Grid(
        title="Steps",
        header=["commit", "case", "figure", "before", "after", "change"],
        rows=[_step_row(*pair) for pair in steps[:MAX_STEPS]],
        text_columns=3,
        evidence=[[step.last, step.first] for _, step in steps[:MAX_STEPS]],
        note=f"{len(steps) - MAX_STEPS:,} smaller steps are not listed." if len(steps) > MAX_STEPS else "",
    )
