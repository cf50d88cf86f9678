"""Choosing a report's charts from what varies in its records."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from layerbench.reports import devices, flags, ladder, layers, lists
from layerbench.reports.baselines import Speedups
from layerbench.reports.charts import build, metrics
from layerbench.reports.charts.model import Chart, Section
from layerbench.reports.contests import Contest, grouped
from layerbench.reports.rows import Row
from layerbench.reports.slices import Slice, find_slices

T = TypeVar("T")

PANELS_A_CHART = 4
ROWS_A_PANEL = 16
CHARTS_A_KIND = 4
MAX_PANELS = 64
"""For the whole report. Drawing takes most of a large report's time, and this bounds it."""
LONGEST_LEAP = 16
"""Two lone sizes further apart than this factor are not joined: the lines would cross where nothing was measured."""
FUSIONS = ("none", "gates", "sequence", "full")

SECTIONS = {
    devices.TITLE: (
        "NumPy's median time on the CPU divided by the GPU's, for the same work: the only comparison that crosses "
        "devices. With pinned or pageable transfers, each step also copies its inputs to the GPU and its outputs back. "
        "Weights, and so a product's second matrix, stay on the GPU."
    ),
    flags.TITLE: (
        "cuDNN picks a plan for each pass of a convolution, among those whose workspace fits the limit: by its "
        "heuristic, or by timing them all. A search is paid for once, and its winner is then read from disk."
    ),
    ladder.TITLE: (
        "Our own kernels, from the simplest up. “naive” reads every operand from global memory, “tiled” reuses tiles "
        "from shared memory, and “tensor_core” multiplies them on the tensor cores."
    ),
    "Speedup": (
        "The baseline's median time divided by each implementation's, for the same device, workload, type, mode and "
        "kind of timing. A line has a gap where either could not run."
    ),
    "Time": "Wall-clock time for one call on the whole batch, after warm-up.",
    "Types": "The same network in each type, and its worst error against the float64 reference.",
    layers.TITLE: (
        "Each layer timed alone, forward and in training backward too. The loss and the update are in none, and the "
        "times need not add up to a step's. Layers that share a kernel, or only view its output, are shown as one."
    ),
    "Distance from the limit": (
        "The floor is the least time that this machine's measured matrix rate and bandwidth allow for a step's "
        "arithmetic, done directly, and its data. At 100% a step takes just that."
    ),
    "Memory": (
        "Peak memory is that of live allocations on a GPU (weights, activations and workspace), and the growth of "
        "resident memory on a CPU. Process memory is the driver's figure, which includes the libraries themselves."
    ),
    "cuDNN's algorithms": (
        "A persistent kernel keeps the recurrent weights on the chip from step to step, so it stops fitting as the "
        "hidden size grows. Grey markers above the lines show the sizes that an algorithm could not run."
    ),
    "The fusion ladder": (
        "scan runs the recurrence step by step, and each rung fuses more of its matrix products (GEMMs). “none” has a "
        "GEMM for each gate and step; in “gates” the gates share one; “sequence” has one input GEMM for all steps; "
        "“full” also fuses each step's pointwise work. “gates” is the most that a cell can have whose input depends "
        "on its own state, as in an attention decoder."
    ),
    "Compile time and samples per second": (
        "Compile time stands apart from the timed calls, and is that of the first process. Where it is marked warm "
        "cache, compiled code came from disk and a first run takes longer. A search of ours comes on top, while "
        "a framework's own tuning is inside. A sample is one item of the batch. Of a larger sweep, one central case "
        "is drawn."
    ),
}
DEVICES, FLAGS, KERNELS, SPEEDUP, TIME, TYPES, LAYERS, FLOOR, MEMORY, ALGORITHMS, LADDER, COMPILING = SECTIONS


@dataclass(frozen=True)
class _Kind:
    """Charts of one metric along one axis in one setting, the most telling first. They are built only if shown."""

    section: str
    makers: list[Callable[[], Chart | None]]


def plan_charts(contests: Sequence[Contest], speedups: Speedups) -> list[Section]:
    crossings = devices.find_crossings(contests)
    settings = grouped(devices.apart_from(crossings, contests), lambda contest: contest.setting).values()
    kinds = [kind for group in devices.by_setting(crossings).values() for kind in _across_devices(group)]
    kinds += [kind for group in settings for kind in (*_topics(group), *_kinds(group, speedups))]
    if not any(row.record.floor_ms for contest in contests for row in contest.ranked):
        kinds = [kind for kind in kinds if kind.section != FLOOR]
    charts: list[list[Chart]] = [[] for _ in kinds]
    cut: set[str] = set()
    room = MAX_PANELS
    # In turns, so that a large sweep's first kind of chart does not crowd out the others.
    for turn in range(CHARTS_A_KIND + 1):
        for kind, made in zip(kinds, charts, strict=True):
            if turn >= len(kind.makers):
                continue
            if turn == CHARTS_A_KIND or room <= 0:
                cut.add(kind.section)
            elif chart := kind.makers[turn]():
                made.append(chart)
                room -= len(chart.panels)
    advice = "These records hold more than is drawn here. All cases are in the table; a narrower run draws the rest."
    sections = []
    for title, text in SECTIONS.items():
        own = [chart for kind, made in zip(kinds, charts, strict=True) if kind.section == title for chart in made]
        own.sort(key=lambda chart: chart.form == "bars")
        if own or title in cut:
            sections.append(Section(title, text, own, advice * (title in cut)))
    return sections


def _across_devices(crossings: Sequence[Contest]) -> Iterator[_Kind]:
    speedup = metrics.speedup(devices.speedups(crossings), devices.BASELINE)
    slices = find_slices(crossings)
    for along in grouped(slices, lambda line: line.key).values():
        for metric in (speedup, metrics.TIME):
            yield _kind(DEVICES, partial(build.lines, metric=metric), along)
    on_lines = {contest for line in slices for contest in line.contests}
    yield _kind(DEVICES, partial(build.bars, metric=metrics.TIME), [c for c in crossings if c not in on_lines])


def _topics(contests: Sequence[Contest]) -> Iterator[_Kind]:
    """The charts that compare variants or layers within a contest."""
    yield _kind(FLAGS, build.workspace, [contest for contest in contests if flags.along_limits(contest)])
    flagged = [contest for contest in contests if flags.compared(contest)]
    shown = {row for contest in flagged for row in flags.compared(contest)}
    costs = partial(build.bars, keep=shown.__contains__, order=flags.order)
    yield _kind(FLAGS, partial(costs, metric=metrics.TIME, title="Time with each flag"), flagged)
    yield _kind(FLAGS, partial(build.bars, metric=metrics.SETUP_TIME, keep=shown.__contains__), flagged)
    rungs = partial(build.bars, metric=metrics.TIME, title=ladder.TITLE, keep=ladder.is_rung, order=ladder.height)
    yield _kind(KERNELS, rungs, [contest for contest in contests if ladder.rungs(contest)])
    yield _kind(LAYERS, build.layer_bars, layers.shown(contests))


def _long_lists(groups: Sequence[Sequence[Contest]], speedups: Speedups) -> Iterator[_Kind]:
    for baseline, own in grouped(
        groups, lambda group: next(filter(None, map(speedups.baselines.get, group)), None)
    ).items():
        if baseline:
            yield _kind(SPEEDUP, partial(build.scatter, metric=metrics.speedup(speedups, baseline)), own)
    for section, metric in ((TIME, metrics.TIME), (FLOOR, metrics.FLOOR_SHARE), (MEMORY, metrics.PEAK_MEMORY)):
        yield _kind(section, partial(build.scatter, metric=metric), groups)


def _kinds(contests: Sequence[Contest], speedups: Speedups) -> Iterator[_Kind]:
    """For the contests of one setting."""
    long_lists = lists.long_lists(contests)
    yield from _long_lists(long_lists, speedups)
    listed = {contest for group in long_lists for contest in group}
    contests = [contest for contest in contests if contest not in listed]
    measured = [contest for contest in contests if contest.ranked]
    slices = [line for line in find_slices(contests) if not _is_leap(line)]
    ladders = _ladders(measured)
    on_lines = {contest for line in slices for contest in line.contests}
    only_ladders = {contest for contest in ladders if all(map(_is_rung, contest.ranked))} - on_lines
    others = [contest for contest in measured if contest not in only_ladders]
    if strays := [contest for contest in others if contest not in on_lines]:
        # A list of shapes is best read whole, even where some of them happen to line up.
        groups = [group for group in _by_type_and_mode(others) if not on_lines.issuperset(group)]
        short = max(map(len, groups)) <= 2 * ROWS_A_PANEL
        by_name = [contest for group in groups for contest in group] if short else strays
        yield from _case_by_case(by_name, speedups)
        slices = [line for line in slices if len(line.contests) > 2 or not set(by_name).issuperset(line.contests)]
    yield from _along_axes(slices, speedups)
    fusions = partial(build.bars, metric=metrics.TIME, title="The fusion ladder", keep=_is_rung, order=_rung)
    yield _kind(LADDER, fusions, ladders)
    for metric in (metrics.COMPILE_TIME, metrics.RATE):
        yield _kind(COMPILING, partial(build.bars, metric=metric), _typical(measured, slices))


def _is_leap(line: Slice) -> bool:
    first, *between, last = (contest.point[line.key] for contest in line.contests)
    return not between and 0 < LONGEST_LEAP * first < last and not _compares_algorithms(line)


def _chunks(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _kind(section: str, make: Callable[[Sequence[T]], Chart | None], panels: Sequence[T]) -> _Kind:
    return _Kind(section, [partial(make, chunk) for chunk in _chunks(panels, PANELS_A_CHART)])


def _along_axes(slices: Sequence[Slice], speedups: Speedups) -> Iterator[_Kind]:
    by_key = grouped(slices, lambda line: line.key)
    for key in sorted(by_key, key=lambda key: (key != "seq_length", key != "hidden_size", key)):
        along = by_key[key]
        by_baseline = grouped(along, lambda line: next(filter(None, map(speedups.baselines.get, line.contests)), None))
        for baseline, own in by_baseline.items():
            if baseline:
                yield _kind(SPEEDUP, partial(build.lines, metric=metrics.speedup(speedups, baseline)), own)

        algorithms = [line for line in along if key == "hidden_size" and _compares_algorithms(line)]
        title = "Time by hidden size for each cuDNN algorithm"
        chart = partial(build.lines, metric=metrics.TIME, title=title, keep=_is_algorithm, refusals=True)
        yield _kind(ALGORITHMS, chart, algorithms)
        drawn = {line for line in algorithms if all(_is_algorithm(row) for c in line.contests for row in c.ranked)}
        yield _kind(TIME, partial(build.lines, metric=metrics.TIME), [line for line in along if line not in drawn])
        yield _kind(FLOOR, partial(build.lines, metric=metrics.FLOOR_SHARE), along)
        if key == "batch_size":
            yield _kind(TIME, partial(build.lines, metric=metrics.RATE), along)

        if key == "hidden_size" or "hidden_size" not in by_key:
            yield _kind(MEMORY, partial(build.lines, metric=metrics.PEAK_MEMORY), along)
            if along[0].contests[0].setting.device == "gpu":
                yield _kind(MEMORY, partial(build.lines, metric=metrics.PROCESS_MEMORY), along)


def _case_by_case(contests: Sequence[Contest], speedups: Speedups) -> Iterator[_Kind]:
    """For contests that do not all lie on lines: bars for a few races, else a row of dots for each."""
    in_types = list(grouped(contests, lambda c: frozenset((c.point | {"dtype": ""}).items())).values())
    if len(in_types) <= PANELS_A_CHART and min(map(len, in_types)) > 2:
        if len(baselines := set(map(speedups.baselines.get, contests))) == 1 and (baseline := baselines.pop()):
            yield _kind(SPEEDUP, partial(build.dots, metric=metrics.speedup(speedups, baseline), by="type"), in_types)
        for section, metric in (
            (TYPES, metrics.TIME),
            (TYPES, metrics.ERROR),
            (FLOOR, metrics.FLOOR_SHARE),
            (MEMORY, metrics.PEAK_MEMORY),
        ):
            yield _kind(section, partial(build.dots, metric=metric, by="type"), in_types)
        return
    for baseline, own in grouped(contests, speedups.baselines.get).items():
        if baseline:
            yield _kind(SPEEDUP, partial(build.dots, metric=metrics.speedup(speedups, baseline)), _dot_panels(own))
    if len(contests) <= PANELS_A_CHART and all(len(contest.ranked) > 1 for contest in contests):
        # A ladder's own chart has the times of all its rungs.
        untold = [c for c in contests if not (ladder.rungs(c) and all(map(ladder.is_rung, c.ranked)))]
        yield _kind(TIME, partial(build.bars, metric=metrics.TIME), untold)
        yield _kind(FLOOR, partial(build.bars, metric=metrics.FLOOR_SHARE), contests)
        yield _kind(MEMORY, partial(build.bars, metric=metrics.PEAK_MEMORY), contests)
        if contests[0].setting.device == "gpu":
            yield _kind(MEMORY, partial(build.bars, metric=metrics.PROCESS_MEMORY), contests)
        return
    yield _kind(TIME, partial(build.dots, metric=metrics.TIME), _dot_panels(contests))
    yield _kind(FLOOR, partial(build.dots, metric=metrics.FLOOR_SHARE), _dot_panels(contests))


def _by_type_and_mode(contests: Sequence[Contest]) -> list[list[Contest]]:
    return list(grouped(contests, lambda contest: (contest.case.dtype, contest.case.mode)).values())


def _dot_panels(contests: Sequence[Contest]) -> list[Sequence[Contest]]:
    groups = _by_type_and_mode(contests)
    if max(map(len, groups)) < 3:
        return _chunks(contests, ROWS_A_PANEL)
    turns = itertools.zip_longest(*(_chunks(group, ROWS_A_PANEL) for group in groups))
    return [chunk for turn in turns for chunk in turn if chunk]


def _is_algorithm(row: Row) -> bool:
    options = row.case.impl.values
    return row.impl == "cudnn" and options.get("algo") not in (None, "best") and not options.get("stepwise")


def _compares_algorithms(line: Slice) -> bool:
    rows = (row for contest in line.contests for row in contest.rows if _is_algorithm(row))
    return any(str(row.case.impl.values["algo"]).startswith("persist") for row in rows)


def _is_rung(row: Row) -> bool:
    return row.impl == "scan" and row.case.impl.values.get("fusion") in FUSIONS


def _rung(row: Row) -> tuple[bool, int]:
    return bool(row.case.impl.values.get("graph")), FUSIONS.index(row.case.impl.values["fusion"])


def _ladders(contests: Sequence[Contest]) -> list[Contest]:
    """The contests with the most levels of fusion, if that is more than one."""
    by_height = grouped(contests, lambda contest: len({_rung(row)[1] for row in contest.ranked if _is_rung(row)}))
    tallest = max(by_height, default=0)
    return by_height[tallest] if tallest > 1 else []


def _typical(contests: Sequence[Contest], slices: Sequence[Slice]) -> Sequence[Contest]:
    """All of a few contests; of many, the one with the most rivals that is nearest the sweep's centre."""
    if len(contests) <= PANELS_A_CHART:
        return contests
    depth = dict.fromkeys(contests, 0)
    for line in slices:
        for index, contest in enumerate(line.contests):
            if contest in depth:
                depth[contest] += 1 + min(index, len(line.contests) - 1 - index)
    return [max(contests, key=lambda c: (len({row.impl for row in c.ranked}), len(c.ranked), depth[c]))]
