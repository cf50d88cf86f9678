"""The report's main findings, as sentences: who is fastest, where, and by how much."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from layerbench.harness.device import contention
from layerbench.impls.notes import as_note
from layerbench.reports import words
from layerbench.reports.analysis.baselines import Speedups, geometric_mean
from layerbench.reports.analysis.contests import Contest, doubt, grouped, overlap, timed_rows
from layerbench.reports.analysis.losses import challengers, compared_rows
from layerbench.reports.analysis.rows import Row

TOLD_SINGLY = 4
"""With up to this many contests, each gets a finding of its own. More are summarised."""
MAX_WINNERS = 5
NARROW_LEAD = 1.01


@dataclass(frozen=True)
class Finding:
    """A statement that opens with `headline`, in bold.

    `command` measures the case that is named first. `rows` are the evidence, to which the page links.
    """

    headline: str
    detail: str = ""
    command: str = ""
    rows: Sequence[Row] = ()


def findings(contests: Sequence[Contest], speedups: Speedups) -> list[Finding]:
    """Who is fastest, in the contests of one setting."""
    measured = [contest for contest in contests if contest.ranked]
    if len(measured) <= TOLD_SINGLY:
        return [_single(contest, speedups) for contest in measured]
    return [*_tallies(measured), *_means(measured, speedups), *_losses(measured, speedups), *_floor_shares(measured)]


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
        headline = f"{fastest.label} {'appears' if verdict.disturbed else 'is'} fastest"
        detail = f"for {where}: {_time(fastest)} ({interval}), {words.times(verdict.margin)} as fast as {rival.label}"
        base = speedups.base_row(contest)
        if base and base not in (fastest, rival) and not overlap(fastest, base):
            detail += f" and {words.times(speedups.of[fastest].value)} as fast as the baseline, {base.label}"
        detail += "."
        if twins := [row.label for row in contest.ranked[1:] if overlap(fastest, row)]:
            detail += f" It cannot be told apart from {words.listing(twins)}."
    detail += doubt(verdict.disturbed)
    if fastest.figures.floor_share:
        detail += f" {fastest.label} reaches {words.percent(fastest.figures.floor_share)} of this machine's limit."
        detail += _past_the_limit(fastest.figures.floor_share)
    if fastest.record.choice:
        detail += f" Its search chose {words.describe(fastest.record.choice)}."
    notes = [note for note in fastest.record.notes if as_note(note).code != contention.SHARED_GPU_NOTE.code]
    return Finding(headline, " ".join([detail, *notes]), fastest.case.command(), contest.rows)


def _past_the_limit(share: float) -> str:
    cause = "the machine was busy while its limit was measured, or the algorithm saves arithmetic"
    return f" Over 100% means that {cause}." if share > 1 else ""


def _champion(contest: Contest) -> str:
    """The winner's name: its implementation if it beat another implementation, and otherwise its variant."""
    fastest, rival = contest.verdict.fastest, contest.verdict.rival
    return fastest.impl if rival and rival.impl != fastest.impl else fastest.label


def _tallies(contests: Sequence[Contest]) -> Iterator[Finding]:
    races = [contest for contest in contests if contest.verdict.rival]
    open_races = [contest for contest in races if len({row.impl for row in contest.ranked}) > 1]
    own_races = [contest for contest in races if len({row.impl for row in contest.ranked}) == 1]
    yield from _wins(open_races, "between implementations", "the next implementation")
    for impl, own in grouped(own_races, lambda contest: contest.verdict.fastest.impl).items():
        yield from _wins(own, f"among {impl}'s variants alone", "the next variant")
    if alone := [contest.verdict.fastest for contest in contests if not contest.verdict.rival]:
        by_time = sorted(alone, key=lambda row: row.figures.median_ms)
        quickest, slowest = by_time[0], by_time[-1]
        span = _time(slowest) if quickest is slowest else f"from {_time(quickest)} to {_time(slowest)}"
        headline = f"{words.listing(row.label for row in alone)} ran without a rival"
        detail = f"in {words.count(len(alone), 'case')}, taking {span} (at {words.question(slowest.case)})."
        yield Finding(headline, detail, slowest.case.command(), alone)


def _wins(races: Sequence[Contest], among: str, runner_up: str) -> Iterator[Finding]:
    def share(part: Sequence[Contest]) -> str:
        if len(races) == 1:
            return f"the one comparison {among}"
        some = "all" if len(part) == len(races) else f"{len(part):,} of"
        return f"{some} {len(races):,} comparisons {among}"

    won = grouped((contest for contest in races if not contest.verdict.tie), _champion)
    ranking = sorted(won.items(), key=lambda item: -len(item[1]))
    for name, own in ranking[:MAX_WINNERS]:
        by_margin = sorted(own, key=lambda contest: contest.verdict.margin)
        narrowest, widest = by_margin[0], by_margin[-1]
        verdict = widest.verdict
        lead = words.times(verdict.margin)
        if len(own) == 1:
            detail = f"by {lead}, at {_duel(widest)}."
        else:
            detail = f"by {words.times(narrowest.verdict.margin)} to {lead} over {runner_up}{_common(own, races)}. "
            if narrow := sum(contest.verdict.margin < NARROW_LEAD for contest in own):
                detail += f"In {narrow:,} of them it leads by under {NARROW_LEAD - 1:.0%}. "
            detail += f"Its widest lead is at {_duel(widest)}."
        verb = "appears" if any(contest.verdict.disturbed for contest in own) else "is"
        headline = f"{name} {verb} fastest in {share(own)},"
        yield Finding(headline, detail + _doubts(own), verdict.fastest.case.command(), timed_rows(own))
    if rest := ranking[MAX_WINNERS:]:
        others = [contest for _, own in rest for contest in own]
        detail = f"{words.listing(name for name, _ in rest)}.{_doubts(others)}"
        yield Finding(f"Others win {len(others):,}:", detail, rows=timed_rows(others))
    if ties := [contest for contest in races if contest.verdict.tie]:
        tied = (row.label for contest in ties for row in (contest.verdict.fastest, contest.verdict.rival) if row)
        detail = f"the intervals overlap, among {words.listing(tied)}. "
        detail += f"{'It is' if len(ties) == 1 else 'One is'} at {_duel(ties[0])}.{_doubts(ties)}"
        command = ties[0].verdict.fastest.case.command()
        yield Finding(f"There is no winner in {share(ties)}:", detail, command, timed_rows(ties))


def _doubts(contests: Sequence[Contest]) -> str:
    doubtful = [contest for contest in contests if contest.verdict.disturbed]
    sentence = doubt(row for contest in doubtful for row in contest.verdict.disturbed)
    return f"{sentence} That affects {len(doubtful):,} of them." if 0 < len(doubtful) < len(contests) else sentence


def _duel(contest: Contest) -> str:
    fastest, rival = contest.verdict.fastest, contest.verdict.rival
    assert rival
    return f"{words.question(contest.case)}: {fastest.label} takes {_time(fastest)} and {rival.label} {_time(rival)}"


def _common(some: Sequence[Contest], among: Sequence[Contest]) -> str:
    """What some contests have in common and the others do not."""
    traits = []
    for key in some[0].telling:
        own, every = ({contest.point.get(key) for contest in group} for group in (some, among))
        if len(own) == 1 and len(every) > 1:
            traits.append(words.describe({key: some[0].point[key]}))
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
        # Only variants that ran every case are compared, since skipping the hard cases would improve a mean.
        complete = {label: ran for label, ran in grouped(rows, lambda row: row.label).items() if len(ran) == len(own)}
        if len(own) < 2 or not complete:
            continue
        means = {label: geometric_mean([speedups.of[row] for row in ran]) for label, ran in complete.items()}
        label = max(means, key=lambda label: (means[label].low > 1, means[label].value))
        mean = means[label]
        basis = f"by geometric mean over {words.count(len(own), 'case')}{_common(own, contests)} "
        basis += f"(interval {words.number(mean.low)} to {words.times(mean.high)})"
        compared = [*complete[label], *(speedups.bases[row] for row in complete[label])]
        doubts = doubt(compared)
        if mean.low > 1:
            headline = f"{label} is {words.times(mean.value)} as fast as {baseline},"
            yield Finding(headline, f"{basis}.{doubts}", rows=compared)
        else:
            detail = (
                f"among those that ran every case: the nearest, {label}, is {words.times(mean.value)} as fast {basis}."
            )
            yield Finding(f"Nothing is clearly faster than {baseline} overall,", detail + doubts, rows=compared)


def _losses(contests: Sequence[Contest], speedups: Speedups) -> Iterator[Finding]:
    """A finding for each implementation that is ever slower than the baseline, whoever wins there."""
    for one in challengers(contests, speedups):
        if lost := one.lost:
            worst = lost[0]
            some = "all" if len(lost) == len(one.duels) > 1 else f"{len(lost):,} of"
            detail = f"taking {'up to ' * (len(lost) > 1)}{words.times(1 / worst.speedup.value)} the time, at "
            detail += f"{words.question(worst.row.case)}: {_time(worst.row)} against {_time(worst.base)}."
            yield Finding(
                f"{one.name} is slower than {one.baseline} in {some} {words.count(len(one.duels), 'comparison')},",
                detail + doubt(duel.row for duel in lost),
                rows=compared_rows(lost),
            )


def _floor_shares(contests: Sequence[Contest]) -> Iterator[Finding]:
    shares = {contest.ranked[0]: share for contest in contests if (share := contest.ranked[0].figures.floor_share)}
    if len(shares) > 1:
        least, *_, most = sorted(shares, key=shares.__getitem__)
        span = f"from {words.percent(shares[least])} to {words.percent(shares[most])}"
        yield Finding(
            f"The fastest reach {span} of this machine's limit.",
            f"The furthest from it is {least.label} at {words.question(least.case)}, and the nearest {most.label} at "
            f"{words.question(most.case)}.{_past_the_limit(shares[most])}",
            least.case.command(),
            list(shares),
        )
