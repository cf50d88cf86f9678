"""Settling an implementation's open choices, once a case, before any process measures it."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from layerbench.harness.case import Case
from layerbench.harness.cold_cache import cache_flush
from layerbench.harness.tasks import Outcome, load_example
from layerbench.impls.base import Implementation, Prepared, Problem
from layerbench.impls.check import verify
from layerbench.impls.examples import for_timing
from layerbench.impls.ranking import prepare, rank
from layerbench.impls.timer import Sampling

BUDGET_S = 0.04
"""The sampling budget of one candidate."""


def search(
    build: Callable[[Mapping[str, Any]], Implementation], case: Case, problem: Problem, data: Path
) -> Outcome | None:
    """Choose the fastest candidate that verifies. None if the implementation has nothing to choose."""
    started = time.perf_counter()
    candidates = build({}).candidates(problem)
    if len(candidates) < 2:
        return Outcome(choice=dict(candidates[0]), search_s=time.perf_counter() - started) if candidates else None
    example, checked = load_example(data, 0), problem.without_dropout()

    def make(index: int) -> Prepared:
        prepared = prepare(build(candidates[index]), problem)
        prepared.load(example.weights, for_timing(example.inputs))
        return prepared

    flush = cache_flush(case.device) if case.timing.cold_cache else None
    ranking = rank(range(len(candidates)), make, Sampling(case.timing.kind, BUDGET_S, None, flush))
    wrong: list[str] = []
    for options in (candidates[index] for index in ranking.fastest_first()):
        if not (failure := verify(build(options).prepare(checked), checked, example).failure):
            return Outcome(choice=dict(options), search_s=time.perf_counter() - started, notes=wrong)
        wrong.append(f"The search left out {'+'.join(map(str, options.values()))}, which was wrong: {failure}.")
    if wrong:
        return Outcome("wrong", wrong[0])
    raise ranking.refusals[0]
