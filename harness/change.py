"""Whether a figure changed between two runs, judged from its repeats across processes, as docs/compare.md says."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import stdtrit

Direction = Literal["up", "down", "same", "unclear"]

FALSE_ALARMS = 0.02
"""The chance, in one comparison of identical code, of any figure being called worse."""
BLIND_SPOT = 5
"""A figure counts as unchanged if a change of this many thresholds is ruled out, or if it is within the drift."""


@dataclass(frozen=True)
class Change:
    """`ratio` is after over before, and `low` and `high` its 90% interval."""

    before: float
    after: float
    ratio: float
    low: float
    high: float
    direction: Direction


def judge(before: Sequence[float], after: Sequence[float], threshold: float, drift: float, figures: int) -> Change:
    """Welch's test on logarithms. `drift` is how far two runs differ for no reason, and `figures` how many are judged.

    A side with one value has no spread of its own, which is right only for a figure that repeats.
    """
    sides = [np.log(side) for side in (before, after)]
    shift = float(sides[1].mean() - sides[0].mean())
    spreads = [(float(side.var(ddof=1)) / len(side), len(side) - 1) for side in sides if len(side) > 1]
    variance = sum(spread for spread, _ in spreads) + drift**2
    degrees = variance**2 / max(sum(spread**2 / count for spread, count in spreads), 1e-6 * variance**2)
    strict, usual = (math.sqrt(variance) * float(stdtrit(degrees, 1 - risk)) for risk in (FALSE_ALARMS / figures, 0.05))
    direction: Direction = "unclear"
    if abs(shift) > max(strict, math.log1p(threshold)):
        direction = "up" if shift > 0 else "down"
    elif abs(shift) + usual < math.log1p(BLIND_SPOT * threshold) or (abs(shift) < drift and usual < 2.5 * drift):
        direction = "same"
    values = (sides[0].mean(), sides[1].mean(), shift, shift - usual, shift + usual)
    first, second, ratio, low, high = (math.exp(min(value, 700)) for value in values)
    return Change(first, second, ratio, low, high, direction)
