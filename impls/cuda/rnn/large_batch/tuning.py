"""Choosing between the two persistent kernels: time the large-batch tilings against the other's best, for each pass."""

from dataclasses import asdict
from functools import partial

from layerbench.impls.cuda.rnn import launch
from layerbench.impls.cuda.rnn.large_batch.launch import SOURCE, LargeBatchKernel, defines
from layerbench.impls.cuda.rnn.large_batch.tiling import BatchGeometry, BatchTiling, shortlist
from layerbench.impls.cuda.rnn.launch import PassKernel, trial_buffers
from layerbench.impls.cuda.rnn.tiling import Limits, Recurrence
from layerbench.impls.cuda.rnn.tuning import compile_all, seconds_a_step, trial_steps, tuned_kernel, with_scratch
from layerbench.impls.engine.backend import Call
from layerbench.impls.engine.gpu import GpuBackend, gpu_identity
from layerbench.impls.engine.stack import rows
from layerbench.impls.failures import warn_left_out
from layerbench.impls.layers import GATES
from layerbench.impls.runtime.nvrtc import read_source
from layerbench.impls.tuning.autotune_cache import AutotuneCache
from layerbench.impls.tuning.ranking import Ranking

CANDIDATES = 4


def _replayed(backend: GpuBackend, calls: list[Call]) -> list[Call]:
    """As a warm graph. The host can take as long to call cuBLAS as a small layer's whole trial takes to run."""
    backend.device_seconds(calls)
    replay = [backend.capture(calls)]
    backend.device_seconds(replay)
    return replay


def time_against_other(
    work: Recurrence, inputs: int, limits: Limits, geometries: list[BatchGeometry]
) -> dict[BatchTiling | None, float]:
    """Seconds for a step of each. Under None is what runs otherwise, which with `inputs` includes cuBLAS's product."""
    backend, steps = GpuBackend(work.dtype, 0), trial_steps(work, inputs)
    compile_all(backend, SOURCE, [defines(geometry) for geometry in geometries])
    shared, width = trial_buffers(backend, work, steps), work.directions * GATES[work.cell] * work.hidden
    buffers = partial(with_scratch, backend, shared)
    x, weights = backend.zeros((steps, work.batch, inputs)), backend.zeros((width, inputs))
    other = fastest_kernel(backend, work, limits) if inputs else tuned_kernel(backend, work, limits)
    projection = [backend.matmul(shared.gates.reshape(-1, width), rows(x), weights.T)] if inputs else []
    trials: dict[BatchTiling | None, list[Call]] = {
        None: _replayed(backend, [*projection, *other.run(steps, buffers(other))])
    }
    ranking: Ranking[BatchTiling] = Ranking()
    for geometry in geometries:
        with ranking.trying(geometry.tiling):
            kernel = LargeBatchKernel(backend, geometry)
            calls = kernel.run_from(x, weights, buffers(kernel)) if inputs else kernel.run(steps, buffers(kernel))
            trials[geometry.tiling] = _replayed(backend, list(calls))
    for note in ranking.failure_notes(lambda tiling: f"the RNN kernel's {tiling}"):
        warn_left_out(note)
    return seconds_a_step(backend, trials, steps)


def if_faster(backend: GpuBackend, work: Recurrence, inputs: int, limits: Limits) -> LargeBatchKernel | None:
    """The large-batch kernel in its best tiling, unless the pass is as fast without it."""
    if not (geometries := shortlist(work, inputs, limits, CANDIDATES)):
        return None
    sources = [read_source(SOURCE), read_source(launch.SOURCE)]
    tilings = [asdict(geometry.tiling) for geometry in geometries]
    entry = AutotuneCache("tilings", [asdict(work), inputs, asdict(limits), gpu_identity(), sources, tilings])
    if (known := entry.recall(lambda stored: [BatchTiling(**one) for one in stored])) is None:
        times = time_against_other(work, inputs, limits, geometries)
        best = min(times, key=times.__getitem__)
        known = [best] if best else []
        entry.remember([asdict(one) for one in known])
    return LargeBatchKernel(backend, BatchGeometry(work, inputs, known[0], limits)) if known else None


def fastest_kernel(backend: GpuBackend, work: Recurrence, limits: Limits) -> PassKernel:
    """Of the two, for a pass that finds the input's products in `gates`. Raises Unsupported."""
    return if_faster(backend, work, 0, limits) or tuned_kernel(backend, work, limits)
