"""Putting candidates in order of speed, for a search."""

import gc
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from layerbench.impls.base import Implementation, Prepared, Problem, Unavailable, Unsupported
from layerbench.impls.sharing import alone
from layerbench.impls.timer import Sampling, sample

HOPELESS = 3.0
"""A candidate whose step takes this many times the quickest one's is not sampled."""

Key = TypeVar("Key")


@dataclass
class Ranking(Generic[Key]):
    seconds: dict[Key, float] = field(default_factory=dict)
    refusals: dict[Key, Exception] = field(default_factory=dict)

    def fastest_first(self) -> list[Key]:
        return sorted(self.seconds, key=self.seconds.__getitem__)


def prepare(implementation: Implementation, problem: Problem) -> Prepared:
    if reason := implementation.unsupported(problem):
        raise Unsupported(reason)
    return implementation.prepare(problem)


def _one_step(prepared: Prepared) -> float:
    started = time.perf_counter()
    prepared.step()
    prepared.wait()
    return time.perf_counter() - started


def rank(keys: Iterable[Key], make: Callable[[Key], Prepared], sampling: Sampling) -> Ranking[Key]:
    """`make` gives a loaded candidate. As many as fit in memory are made ready, and then timed in one sitting."""
    ranking: Ranking[Key] = Ranking()
    ready: dict[Key, Prepared] = {}

    def time_ready() -> None:
        with alone():
            glimpses = {key: min(_one_step(prepared), _one_step(prepared)) for key, prepared in ready.items()}
            for key, glimpse in glimpses.items():
                hopeless = glimpse > HOPELESS * min(glimpses.values())
                ranking.seconds[key] = glimpse if hopeless else statistics.median(sample(ready[key], sampling))
        ready.clear()
        gc.collect()

    def add(key: Key) -> bool:
        """False if it may yet fit once the others are gone."""
        try:
            prepared = make(key)
            _one_step(prepared)
            ready[key] = prepared
        except (Unsupported, Unavailable, MemoryError) as error:
            if ready and isinstance(error, MemoryError):
                return False
            # The traceback would keep the candidate's memory alive.
            ranking.refusals[key] = error.with_traceback(None)
        return True

    for key in keys:
        if not add(key):
            time_ready()
            add(key)
    time_ready()
    return ranking
