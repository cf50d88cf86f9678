"""Where we win and where we lose, contest by contest."""

import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from layerbench.harness.compare.disturbance import is_disturbed
from layerbench.harness.compare.verdicts import MEMORY_FLOOR_MB
from layerbench.reports import words
from layerbench.reports.analysis.baselines import Estimate, ratio
from layerbench.reports.analysis.contests import Contest, grouped
from layerbench.reports.analysis.grids import Grid
from layerbench.reports.analysis.rows import Row

from .manifest import has_failed
from .parts import FIGURES, Figure, StudyPart

KERNELS, FRAMEWORKS = ("cuda", "auto"), ("tensorflow", "torch", "jax", "keras")
AGAINST_CUDNN = "our kernels against cuDNN"
KERNELS_AGAINST_FRAMEWORKS, BEST_AGAINST_FRAMEWORKS = (
    f"our {side} against the frameworks" for side in ("kernels", "best")
)
SIDES = {
    AGAINST_CUDNN: (KERNELS, ("cudnn",)),
    KERNELS_AGAINST_FRAMEWORKS: (KERNELS, FRAMEWORKS),
    BEST_AGAINST_FRAMEWORKS: ((*KERNELS, "cudnn", "scan", "numpy"), FRAMEWORKS),
}
OUTCOMES = LOST, CANNOT, TIED, WON, UNJUDGED = "lost", "we cannot run", "tied", "won", "not judged"
NOTES = {
    "time": "A lead is their time over ours, so below 1× we are behind, and its mean is geometric. Times tie where "
    "their 95% intervals meet. A contest is not judged if other programs disturbed it, or if a rival that might have "
    "won has no time.",
    "memory": "A lead is their peak memory over ours, with each side at its smallest. Memory ties within "
    f"{MEMORY_FLOOR_MB['gpu']:g} MiB on a GPU, or {MEMORY_FLOOR_MB['cpu']:g} MiB on a CPU, where it includes library "
    "pages. Our kernels are not judged against cuDNN where auto did not choose them.",
}


@dataclass(frozen=True)
class Match:
    """Our best row and theirs in one contest. `lead` is their figure over ours. `why` explains a loss that it hides."""

    figure: Figure
    sides: str
    outcome: str
    ours: Row
    theirs: Row
    lead: float | None = None
    why: str = ""

    @property
    def rows(self) -> tuple[Row, Row]:
        return self.ours, self.theirs


def _amount(row: Row, figure: Figure) -> float | None:
    if not row.summary:
        return None
    return row.figures.median_ms if figure == "time" else row.figures.peak_memory_mb


def _lead(ours: Row, theirs: Row, figure: Figure) -> Estimate:
    if figure == "time":
        return ratio(theirs, ours)
    mine, other = (_amount(row, figure) or 0 for row in (ours, theirs))
    tolerance = MEMORY_FLOOR_MB[ours.case.device]
    return Estimate(other / mine, (other - tolerance) / mine, (other + tolerance) / mine)


def _match(figure: Figure, sides: str, ours: Sequence[Row], theirs: Sequence[Row]) -> Match:
    def by_amount(rows: Sequence[Row]) -> list[Row]:
        return sorted((row for row in rows if _amount(row, figure)), key=lambda row: _amount(row, figure) or 0)

    def without_lead(outcome: str, why: str) -> Match:
        return Match(figure, sides, outcome, (mine or ours)[0], (rivals or theirs)[0], why=why)

    mine, rivals = by_amount(ours), by_amount(theirs)
    if rivals and not any(row.summary for row in ours):
        return without_lead(CANNOT, f"{ours[0].record.status}: {ours[0].record.reason}")
    if not (mine and rivals) or (figure == "time" and any(is_disturbed(row.record) for row in (*mine, *rivals))):
        return without_lead(UNJUDGED, "")
    leads = [_lead(mine[0], rival, figure) for rival in rivals]
    paths = mine[0].record.choice.get("paths", ["cuda"])
    if sides == AGAINST_CUDNN and not any(path.startswith("cuda") for path in paths):
        if figure == "memory":
            # Nothing says what our kernels would have taken.
            return without_lead(UNJUDGED, "")
        # auto's time is then cuDNN's or scan's, and would pass for a tie. It still counts towards the mean.
        why = f"auto chose {words.listing(paths)} over our kernels, which were slower than the time shown."
        return Match(figure, sides, LOST, mine[0], rivals[0], leads[0].value, why)
    outcome = LOST if any(one.high < 1 for one in leads) else WON if all(one.low > 1 for one in leads) else TIED
    if outcome != LOST and any(has_failed(row.record) for row in theirs):
        # The rival that failed might have been the best.
        return without_lead(UNJUDGED, "")
    return Match(figure, sides, outcome, mine[0], rivals[0], leads[0].value)


def _matches(figure: Figure, sides: str, contests: Sequence[Contest]) -> Iterator[Match]:
    for contest in contests:
        ours, theirs = ([row for row in contest.rows if row.impl in side] for side in SIDES[sides])
        if ours and theirs:
            yield _match(figure, sides, ours, theirs)


def find_matches(part: StudyPart, contests: Sequence[Contest]) -> Iterator[Match]:
    for figure in part.scored:
        found = {sides: list(_matches(figure, sides, contests)) for sides in SIDES}
        # Our kernels are listed apart only if our best would otherwise hide them behind our calls to cuDNN.
        if all(match.ours.impl in KERNELS for match in found[BEST_AGAINST_FRAMEWORKS]):
            del found[KERNELS_AGAINST_FRAMEWORKS]
        for matches in found.values():
            yield from matches


def count(matches: Mapping[StudyPart, Sequence[Match]], figures: Sequence[Figure], outcomes: Sequence[str]) -> int:
    """How many contests have one of the outcomes. One that is lost to two rivals counts once."""
    found = ((part, match) for part, own in matches.items() for match in own)
    return len({(part, m.ours.case.contest) for part, m in found if m.figure in figures and m.outcome in outcomes})


def totals(matches: Mapping[StudyPart, Sequence[Match]]) -> Iterator[str]:
    """For each figure, how many contests we lose."""
    for figure in FIGURES:
        if judged := count(matches, [figure], [LOST, TIED, WON]):
            yield f"{count(matches, [figure], [LOST]):,} of {words.count(judged, 'contest')} in {figure}"


def _tally(matches: Sequence[Match]) -> list[str]:
    counts, leads = Counter(match.outcome for match in matches), [match.lead for match in matches if match.lead]
    mean = words.times(statistics.geometric_mean(leads)) if leads else ""
    mean += f"\nonly {len(leads)} of {len(matches)}" * (0 < len(leads) < len(matches))
    return [*(str(counts[name]) for name in OUTCOMES), mean, words.times(min(leads)) if leads else ""]


def _by_sides(matches: Mapping[StudyPart, Sequence[Match]], figure: Figure) -> Iterator[tuple[StudyPart, list[Match]]]:
    for part, found in matches.items():
        for own in grouped((match for match in found if match.figure == figure), lambda match: match.sides).values():
            yield part, own


def scoreboard(matches: Mapping[StudyPart, Sequence[Match]], figure: Figure) -> Grid:
    """A line for each part and pair of sides."""
    groups = list(_by_sides(matches, figure))
    lines = [[f"{part.title}\n{own[0].sides}", *_tally(own)] for part, own in groups]
    header = ["part", *(name.replace(" ", "\n", 1) for name in OUTCOMES), "mean\nlead", "least\nlead"]
    evidence = [[row for match in own for row in match.rows] for _, own in groups]
    return Grid(figure.capitalize(), header, lines, NOTES[figure], evidence=evidence)


def _cell(row: Row, figure: Figure) -> str:
    amount = _amount(row, figure)
    text = amount and (words.duration(amount) if figure == "time" else words.memory(amount))
    return f"{text or row.record.status}\n{row.label}"


def _loss(match: Match) -> list[str]:
    case = match.ours.case
    gap = f"{words.times(1 / match.lead)}\nthe {match.figure}" if match.lead and not match.why else "see below"
    return [f"{words.shape(case)}\n{case.dtype}, {case.mode}", gap, *(_cell(row, match.figure) for row in match.rows)]


def losses(matches: Mapping[StudyPart, Sequence[Match]], figure: Figure) -> Iterator[Grid]:
    """For each line of the scoreboard: every loss, the worst first, and then what we cannot run."""
    for part, own in _by_sides(matches, figure):
        # What we cannot run is listed only once for a part.
        wanted = (LOST, CANNOT) if figure == part.scored[0] else (LOST,)
        listed = sorted((m for m in own if m.outcome in wanted), key=lambda m: (m.outcome != LOST, m.lead or 1))
        if listed:
            counts = Counter(match.outcome for match in listed)
            title = f"{part.title}, {own[0].sides}: {words.listing(f'{n} {name}' for name, n in counts.items())}"
            reasons = list(dict.fromkeys(match.why for match in listed if match.why))
            note = " ".join([words.shape_keys(match.ours.case for match in listed), *reasons[:2]])
            header, evidence = ["case", "we take", "ours", "theirs"], [match.rows for match in listed]
            yield Grid(title, header, list(map(_loss, listed)), note, evidence=evidence)
