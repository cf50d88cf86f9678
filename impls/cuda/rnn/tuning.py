"""Choosing a tiling: time the planner's shortlist on this GPU, and remember the winner."""

import os
import statistics
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path

from layerbench.impls.base import refusal
from layerbench.impls.cuda.rnn.launch import SOURCE, Buffers, PassKernel, PersistentKernel, defines, trial_buffers
from layerbench.impls.cuda.rnn.planner import shortlist
from layerbench.impls.cuda.rnn.tiling import Geometry, Limits, Recurrence, Tiling
from layerbench.impls.engine.backend import Call
from layerbench.impls.engine.gpu import GpuBackend, gpu_identity
from layerbench.impls.failures import warn_left_out
from layerbench.impls.layers import GATES
from layerbench.impls.runtime import driver
from layerbench.impls.runtime.nvrtc import Defines, read_source
from layerbench.impls.tuning.autotune_cache import AutotuneCache
from layerbench.impls.tuning.device_lock import alone
from layerbench.impls.tuning.ranking import Key, Ranking

CANDIDATES = 7
TRIAL_STEPS = 96
TRIAL_ROUNDS = 3
POLL_DELAYS = (0, 100, 200, 350)
TRIAL_BYTES = 256 << 20
MAX_CLUSTER = 16


@cache
def _cluster_counts() -> dict[int, int]:
    kernel = GpuBackend("fp32", 0).module(SOURCE.with_name("empty.cu"), {})["empty"]
    # Asking for all of the shared memory leaves room for one block a multiprocessor, as our kernels' registers do.
    options = {size: driver.Options(driver.attribute("shared_bytes"), size) for size in range(2, MAX_CLUSTER + 1)}
    kernel.allow(options[MAX_CLUSTER])
    return {size: count for size in options if (count := kernel.resident_clusters(options[size]))}


def device_limits(clusters: bool = True) -> Limits:
    counts = _cluster_counts() if clusters and driver.attribute("clusters") else {}
    hopper = clusters and driver.attribute("major") == 9
    return Limits({1: driver.attribute("multiprocessors"), **counts}, driver.attribute("shared_bytes"), hopper)


def compile_all(backend: GpuBackend, source: Path, builds: list[Defines]) -> None:
    """Side by side, into the cache on disk."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(lambda macros: backend.compile(source, macros), builds))


def with_scratch(backend: GpuBackend, buffers: Buffers, kernel: PassKernel) -> Buffers:
    partials = backend.zeros(kernel.bias_partials, "wide") if kernel.work.backward else None
    return replace(buffers, ring_buffer=backend.zeros((kernel.ring_bytes,), "byte"), dbias_partials=partials)


def trial_steps(work: Recurrence, inputs: int = 0) -> int:
    values = work.batch * ((GATES[work.cell] + 3) * work.directions * work.hidden + inputs)
    return max(2, min(TRIAL_STEPS, TRIAL_BYTES // (4 * values)))


def seconds_a_step(backend: GpuBackend, trials: Mapping[Key, list[Call]], steps: int) -> dict[Key, float]:
    """Each trial runs a sequence of `steps`. They are timed in turns."""
    with alone():
        rounds = [[backend.device_seconds(2 * calls) for calls in trials.values()] for _ in range(TRIAL_ROUNDS)]
    medians = [statistics.median(times) / (2 * steps) for times in zip(*rounds, strict=True)]
    return dict(zip(trials, medians, strict=True))


def time_tilings(work: Recurrence, tilings: list[Tiling], limits: Limits) -> dict[Tiling, float]:
    """Seconds for a step of each, at each poll delay that applies. No branch in the kernels depends on the data."""
    backend = GpuBackend(work.dtype, 0)
    compile_all(backend, SOURCE, [defines(Geometry(work, tiling, limits)) for tiling in tilings])
    steps = trial_steps(work)
    buffers = trial_buffers(backend, work, steps)
    trials: dict[Tiling, list[Call]] = {}
    ranking: Ranking[Tiling] = Ranking()
    for tiling in tilings:
        delayed = [
            replace(tiling, poll_delay=delay)
            for delay in POLL_DELAYS
            if tiling.route == "global" and tiling.chunks <= 2
        ]
        # A GPU may refuse a launch that its stated limits allow, as when MPS gives this process only a part of it.
        with ranking.trying(tiling):
            kernels = [PersistentKernel(backend, Geometry(work, one, limits)) for one in (tiling, *delayed)]
            own = with_scratch(backend, buffers, kernels[0])
            bound = {kernel.tiling: list(kernel.run(steps, own)) for kernel in kernels}
            backend.device_seconds(2 * bound[tiling])
            trials |= bound
    if not trials:
        raise next(iter(ranking.refusals.values()))
    for note in ranking.failure_notes(lambda tiling: f"the RNN kernel's {tiling}"):
        warn_left_out(note)
    return seconds_a_step(backend, trials, steps)


def choose_tiling(work: Recurrence, limits: Limits) -> Tiling:
    """Raises Unsupported if the recurrent matrix cannot stay on the chip."""
    autotune_cache = AutotuneCache("tilings", [asdict(work), asdict(limits), gpu_identity(), read_source(SOURCE)])
    if (known := autotune_cache.recall(lambda stored: Tiling(**stored))) and Geometry(work, known, limits).fits():
        return known
    tilings = shortlist(work, limits, CANDIDATES)
    if not tilings:
        raise refusal(
            "size",
            f"A {work.cell} of hidden size {work.hidden} in {work.dtype} does not fit on this GPU.",
            "Try impl=auto.",
        )
    times = time_tilings(work, tilings, limits)
    best = min(times, key=times.__getitem__)
    autotune_cache.remember(asdict(best))
    return best


def tuned_kernel(backend: GpuBackend, work: Recurrence, limits: Limits) -> PersistentKernel:
    return PersistentKernel(backend, Geometry(work, choose_tiling(work, limits), limits))
