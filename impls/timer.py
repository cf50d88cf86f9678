"""The sampling loop: warm up, then take samples until their median is stable or the budget is spent."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from layerbench.impls.base import Prepared

Kind = Literal["latency", "throughput"]

WARM_UP_PARTS = 10
"""Warming up takes one part in this many of the budget."""
EARLY_STOP_PARTS = 5
"""However stable the median is, sampling takes at least one part in this many of the budget."""
MIN_SAMPLES = 5
MAX_SAMPLES = 2000
STABLE_SAMPLES = 20
STABLE_WIDTH = 0.01
"""A median is stable when its 95% interval reaches no further than this share of it."""
THROUGHPUT_RUN = 20
SLOW_RUN_S = 0.1
"""A throughput sample is `THROUGHPUT_RUN` steps, or just enough to last this long."""


@dataclass(frozen=True)
class Sampling:
    """How to time a step. `latency` waits after each one, and `throughput` after a run of them.

    `steps`, if set, times exactly that many steps, however long they take.
    `flush` is called before each sample, outside its time.
    """

    kind: Kind = "latency"
    budget_s: float = 0.5
    steps: int | None = None
    flush: Callable[[], None] | None = None


def median_interval(samples: Sequence[float]) -> tuple[float, float]:
    """A 95% interval for the median, from order statistics."""
    ordered = sorted(samples)
    # How many samples lie below the median is binomial, with a deviation of sqrt(n) / 2. 0.98 is 1.96 / 2.
    rank = max(0, math.floor(len(ordered) / 2 - 0.98 * math.sqrt(len(ordered))) - 1)
    return ordered[rank], ordered[-1 - rank]


def _is_stable(samples: Sequence[float]) -> bool:
    low, high = median_interval(samples)
    return high - low <= 2 * STABLE_WIDTH * statistics.median(samples)


def sample(prepared: Prepared, sampling: Sampling, clock: Callable[[], float] = time.perf_counter) -> list[float]:
    """Seconds a step, one value for each sample."""
    step, wait = prepared.step, prepared.wait

    def timed(steps: int) -> float:
        if sampling.flush:
            sampling.flush()
        start = clock()
        for _ in range(steps):
            step()
        wait()
        return (clock() - start) / steps

    # Warming up by time, not only by count, lets an idle device's clocks rise.
    warm_until = clock() + sampling.budget_s / WARM_UP_PARTS
    estimate = min(timed(1), timed(1))
    while clock() < warm_until:
        estimate = min(estimate, timed(1))

    run = 1
    if sampling.kind == "throughput":
        run = max(1, min(THROUGHPUT_RUN, math.ceil(SLOW_RUN_S / max(estimate, 1e-9))))
    if sampling.steps is not None:
        return [timed(min(run, sampling.steps - done)) for done in range(0, sampling.steps, run)]

    start = clock()
    samples = [timed(run) for _ in range(MIN_SAMPLES)]
    next_look = STABLE_SAMPLES
    while len(samples) < MAX_SAMPLES and (spent := clock() - start) < sampling.budget_s:
        if len(samples) >= next_look:
            if spent >= sampling.budget_s / EARLY_STOP_PARTS and _is_stable(samples):
                break
            next_look += next_look // 2
        samples.append(timed(run))
    return samples
