"""The least that a step can take: a time below it means that the step did not do the work."""

import math
import os

from layerbench.impls.base import Problem
from layerbench.impls.dtypes import ITEM_BYTES

CORE_FLOP_S = {8: 1e12, 4: 1e12, 2: 2e13}
"""By a value's bytes, over twice what any CPU core does. Matrix units make the 16-bit types the faster."""


def least_flop(problem: Problem) -> float:
    """The arithmetic that no implementation can avoid. A first step, whose state may be zero, is left out."""
    network = problem.network
    steps = sum(network.lengths) if network.lengths else math.prod(network.input_shape[:2])
    weights = sum(math.prod(shape) for shape in network.weight_shapes().values() if len(shape) > 1)
    return 2.0 * (steps - network.batch_size) * weights * (2 if problem.training else 1)


def least_cpu_ms(problem: Problem) -> float:
    cores = len(os.sched_getaffinity(0))
    return 1e3 * least_flop(problem) / (cores * CORE_FLOP_S[ITEM_BYTES[problem.dtype]])
