"""What the records show, in words."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from layerbench.harness import contention
from layerbench.reports import words
from layerbench.reports.baselines import Speedups, geometric_mean
from layerbench.reports.contests import Contest, grouped, overlap
from layerbench.reports.rows import Row
from layerbench.reports.slices import find_slices

TOLD_SINGLY = 4
MAX_WINNERS = 5
NARROW_LEAD = 1.01
MOSTLY_IDLE = 0.5
"""The share of a step, below which the GPU's work is not what its time measures."""


@dataclass(frozen=True)
class Finding:
    """`command` measures the case that is named first."""

    headline: str
    detail: str = ""
    command: str = ""


def findings(contests: Sequence[Contest], speedups: Speedups) -> list[Finding]:
    """For the contests of one setting."""
    measured = [contest for contest in contests if contest.ranked]
    if len(measured) <= TOLD_SINGLY:
        return [*(_single(contest, speedups) for contest in measured), *_limits(contests)]
    return [*_tallies(measured), *_means(measured, speedups), *_floor_shares(measured), *_limits(contests)]


def caveats(rows: Sequence[Row]) -> Iterator[str]:
    measured = [row for row in rows if row.summary]
    if single := sum(row.one_process for row in measured):
        which = "Each interval comes" if single == len(measured) else f"{single:,} of {len(measured):,} intervals come"
        yield (
            f"{which} from one process, and so cannot show how times vary from one process to the next. "
            "Confirm a narrow lead with timing.processes=3."
        )
    throttled = [
        reasons
        for row in measured
        if (reasons := [why for process in row.record.processes if process.gpu for why in process.gpu.throttling])
    ]
    if throttled:
        why = words.listing(reason for reasons in throttled for reason in reasons)
        yield f"The driver held the GPU's clocks down in {words.count(len(throttled), 'case')} ({why})."
    yield from _idle_gpu(measured)
    for note in (contention.NOTE, contention.FLOOR_NOTE, contention.GPU_NOTE, contention.COMPANY_NOTE):
        if disturbed := sum(note in row.record.notes for row in measured):
            yield f"In {words.count(disturbed, 'case')}: {note}"
    sources = grouped(rows, lambda row: row.source)
    if len(sources) > 1:
        yield "Runs that repeat a case, or differ in machine or libraries, are shown apart and never averaged."
    for own in sources.values():
        if len(runs := list(dict.fromkeys(row.run for row in own))) > 1:
            yield (
                f"Runs {words.listing(runs)} have the same machine and libraries and no case in common, so they are "
                "read as one. Rivals from different runs were not interleaved."
            )


def _idle_gpu(rows: Sequence[Row]) -> Iterator[str]:
    shares = {row: row.record.trace.busy_ms / row.figures.median_ms for row in rows if row.record.trace}
    if idle := sorted((row for row in shares if 0 < shares[row] < MOSTLY_IDLE), key=shares.__getitem__):
        yield (
            f"In {words.count(len(idle), 'case')} of {words.listing(row.label for row in idle)}, the GPU worked for "
            f"under half of a step (as little as {words.percent(shares[idle[0]])}). Such a time is mostly that of "
            "launching and waiting, and says little of the kernels: gpu_busy_ms has theirs."
        )


def _time(row: Row) -> str:
    return words.duration(row.figures.median_ms)


def _single(contest: Contest, speedups: Speedups) -> Finding:
    verdict, where = contest.verdict, words.describe(contest.telling)
    fastest, rival = verdict.fastest, verdict.rival
    span = f"{words.number(fastest.figures.ci_low_ms)} to {words.number(fastest.figures.ci_high_ms)} ms"
    interval = f"95% interval {span}{', one process' * fastest.one_process}"
    if rival is None:
        headline, detail = f"{fastest.label} takes {_time(fastest)}", f"for {where} ({interval}). It had no rival."
    elif verdict.tie:
        headline = f"{fastest.label} and {rival.label} tie"
        detail = f"for {where}: {_time(fastest)} ({interval}) against {_time(rival)}, and their intervals overlap."
    else:
        headline = f"{fastest.label} is fastest"
        detail = f"for {where}: {_time(fastest)} ({interval}), {words.times(verdict.margin)} as fast as {rival.label}"
        baseline = speedups.baselines.get(contest)
        base = baseline.row(contest) if baseline else None
        if base and base not in (fastest, rival) and not overlap(fastest, base):
            detail += f" and {words.times(speedups.of[fastest].value)} as fast as the baseline, {base.label}"
        detail += "."
        if twins := [row.label for row in contest.ranked[1:] if overlap(fastest, row)]:
            detail += f" It cannot be told apart from {words.listing(twins)}."
    if fastest.figures.floor_share:
        detail += f" {fastest.label} reaches {words.percent(fastest.figures.floor_share)} of this machine's limit."
    if fastest.record.choice:
        detail += f" Its search chose {words.describe(fastest.record.choice)}."
    notes = [note for note in fastest.record.notes if note != contention.COMPANY_NOTE]
    return Finding(headline, " ".join([detail, *notes]), fastest.case.command())


def _champion(contest: Contest) -> str:
    """What a win is credited to: the implementation if it beat another, else the variant."""
    verdict = contest.verdict
    return (
        verdict.fastest.impl if verdict.rival and verdict.rival.impl != verdict.fastest.impl else verdict.fastest.label
    )


def _tallies(contests: Sequence[Contest]) -> Iterator[Finding]:
    races = [contest for contest in contests if contest.verdict.rival]
    open_races = [contest for contest in races if len({row.impl for row in contest.ranked}) > 1]
    own_races = [contest for contest in races if len({row.impl for row in contest.ranked}) == 1]
    yield from _wins(open_races, "between implementations", "the next implementation")
    for impl, own in grouped(own_races, lambda contest: contest.verdict.fastest.impl).items():
        yield from _wins(own, f"among {impl}'s variants alone", "the next variant")
    if alone := [contest.verdict.fastest for contest in contests if not contest.verdict.rival]:
        quickest, *_, slowest = sorted(alone * 2, key=lambda row: row.figures.median_ms)
        span = _time(slowest) if quickest is slowest else f"from {_time(quickest)} to {_time(slowest)}"
        headline = f"{words.listing(row.label for row in alone)} ran without a rival"
        detail = f"in {words.count(len(alone), 'case')}, taking {span} (at {words.question(slowest.case)})."
        yield Finding(headline, detail, slowest.case.command())


def _wins(races: Sequence[Contest], among: str, runner_up: str) -> Iterator[Finding]:
    def share(part: Sequence[Contest]) -> str:
        if len(races) == 1:
            return f"the one comparison {among}"
        return f"{'all' if len(part) == len(races) else f'{len(part):,} of'} {len(races):,} comparisons {among}"

    won = grouped((contest for contest in races if not contest.verdict.tie), _champion)
    ranking = sorted(won.items(), key=lambda item: -len(item[1]))
    for name, own in ranking[:MAX_WINNERS]:
        narrowest, *_, widest = sorted(own * 2, key=lambda contest: contest.verdict.margin)
        verdict = widest.verdict
        lead = words.times(verdict.margin)
        if len(own) == 1:
            detail = f"by {lead}, at {_duel(widest)}."
        else:
            detail = f"by {words.times(narrowest.verdict.margin)} to {lead} over {runner_up}{_common(own, races)}. "
            if narrow := sum(contest.verdict.margin < NARROW_LEAD for contest in own):
                detail += f"In {narrow:,} of them it leads by under {NARROW_LEAD - 1:.0%}. "
            detail += f"Its widest lead is at {_duel(widest)}."
        yield Finding(f"{name} is fastest in {share(own)},", detail, verdict.fastest.case.command())
    if rest := ranking[MAX_WINNERS:]:
        yield Finding(
            f"Others win {sum(len(own) for _, own in rest):,}:", f"{words.listing(name for name, _ in rest)}."
        )
    if ties := [contest for contest in races if contest.verdict.tie]:
        tied = (row.label for contest in ties for row in (contest.verdict.fastest, contest.verdict.rival) if row)
        detail = f"the intervals overlap, among {words.listing(tied)}. "
        detail += f"{'It is' if len(ties) == 1 else 'One is'} at {_duel(ties[0])}."
        yield Finding(f"There is no winner in {share(ties)}:", detail, ties[0].verdict.fastest.case.command())


def _duel(contest: Contest) -> str:
    fastest, rival = contest.verdict.fastest, contest.verdict.rival
    assert rival
    return f"{words.question(contest.case)}: {fastest.label} takes {_time(fastest)} and {rival.label} {_time(rival)}"


def _common(wins: Sequence[Contest], races: Sequence[Contest]) -> str:
    """What the wins have in common and the other comparisons do not."""
    traits = []
    for key in wins[0].telling:
        own, every = ({contest.point.get(key) for contest in group} for group in (wins, races))
        if len(own) == 1 and len(every) > 1:
            traits.append(words.describe({key: wins[0].point[key]}))
        elif own != every and key in words.LETTERS and key != "input_size":
            sizes, all_sizes = (sorted(size for size in group if isinstance(size, int)) for group in (own, every))
            if sizes and (sizes[0], sizes[-1]) != (all_sizes[0], all_sizes[-1]):
                traits.append(words.describe({key: f"{sizes[0]} to {sizes[-1]}"}))
    return f", all with {', '.join(traits)}" if traits else ""


def _means(contests: Sequence[Contest], speedups: Speedups) -> Iterator[Finding]:
    for baseline, own in grouped(contests, speedups.baselines.get).items():
        if baseline is None:
            continue
        rows = (
            row for c in own for row in c.ranked if row.impl != baseline.impl or baseline.label not in (None, row.label)
        )
        # Only those that ran everything: one that skipped the hard cases would have the better mean.
        complete = {label: ran for label, ran in grouped(rows, lambda row: row.label).items() if len(ran) == len(own)}
        if len(own) < 2 or not complete:
            continue
        means = {label: geometric_mean([speedups.of[row] for row in ran]) for label, ran in complete.items()}
        label = max(means, key=lambda label: (means[label].low > 1, means[label].value))
        mean = means[label]
        basis = f"by geometric mean over {words.count(len(own), 'case')} "
        basis += f"(interval {words.number(mean.low)} to {words.times(mean.high)})"
        if mean.low > 1:
            yield Finding(f"{label} is {words.times(mean.value)} as fast as {baseline},", f"{basis}.")
        else:
            detail = (
                f"among those that ran every case: the nearest, {label}, is {words.times(mean.value)} as fast {basis}."
            )
            yield Finding(f"Nothing is clearly faster than {baseline} overall,", detail)


def _floor_shares(contests: Sequence[Contest]) -> Iterator[Finding]:
    shares = {contest.ranked[0]: share for contest in contests if (share := contest.ranked[0].figures.floor_share)}
    if len(shares) > 1:
        least, *_, most = sorted(shares, key=shares.__getitem__)
        span = f"from {words.percent(shares[least])} to {words.percent(shares[most])}"
        yield Finding(
            f"The fastest reach {span} of this machine's limit.",
            f"The furthest from it is {least.label} at {words.question(least.case)}, and the nearest {most.label} at "
            f"{words.question(most.case)}.",
            least.case.command(),
        )


def _limits(contests: Sequence[Contest]) -> Iterator[Finding]:
    """Where each persistent kernel stops fitting."""
    if not any(row.record.status == "unsupported" and _persistent(row) for c in contests for row in c.rows):
        return
    slices = [line for line in find_slices(contests) if line.key == "hidden_size"]
    firsts = [line.contests[0] for line in slices]
    varying = {key for c in firsts for key in c.point if len({other.point.get(key) for other in firsts}) > 1}
    sentences = []
    for line in slices[:TOLD_SINGLY]:
        rows = (row for contest in line.contests for row in contest.rows if _persistent(row))
        limits = {}
        for algo, own in sorted(grouped(rows, lambda row: str(row.case.impl.values["algo"])).items()):
            largest = max((row.case.workload.values["hidden_size"] for row in own if row.summary), default=0)
            beyond = [row for row in own if row.case.workload.values["hidden_size"] > largest]
            if largest and beyond and all(row.record.status == "unsupported" for row in beyond):
                limits[algo] = f"{largest:,} for {algo}"
        where = {key: v for key, v in line.contests[0].telling.items() if key in varying and key not in line.keys}
        if limits:
            sentences.append(words.listing(limits.values()) + f" ({words.describe(where)})" * bool(where))
    if sentences:
        detail = f"The largest hidden size that ran is {'; '.join(sentences)}."
        yield Finding("cuDNN's persistent kernels stop fitting.", detail)


def _persistent(row: Row) -> bool:
    return row.impl == "cudnn" and str(row.case.impl.values.get("algo")).startswith("persist")
