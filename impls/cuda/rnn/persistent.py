"""The entry to our RNN kernels: which layers they take, and building the op for one.

Read recurrence.cu for how the kernel works, tiling.py for how its work is divided, and launch.py for its arguments.
A single step in inference has a kernel of its own, in one_step.cu.
"""

import math
from functools import partial

from layerbench.impls.base import Unsupported, refusal
from layerbench.impls.cuda.chip import current_chip
from layerbench.impls.cuda.rnn.large_batch.tuning import fastest_kernel, if_faster
from layerbench.impls.cuda.rnn.one_step import OneStepRnn, StepKernel, choose_step_tiling, is_one_step
from layerbench.impls.cuda.rnn.op import CudaRnn
from layerbench.impls.cuda.rnn.padded import PaddedRnn, gains_by_padding
from layerbench.impls.cuda.rnn.tuning import device_limits, tuned_kernel
from layerbench.impls.cuda.rnn.wavefront import LEAST_SPEEDUP, Wavefront, estimated_speedup
from layerbench.impls.dtypes import ITEM_BYTES, DType
from layerbench.impls.engine.gpu import GpuBackend
from layerbench.impls.engine.op import Op, Setting
from layerbench.impls.layers import RNN
from layerbench.impls.notes import Note

MAX_ROWS = 1 << 30
"""The kernels count time × batch × directions in 32 bits."""


def rnn_refusal(layer: RNN, dtype: DType) -> Note | None:
    if layer.departure:
        return Note("layer", f"Our RNN kernels do not have {layer.departure}.", "Try impl=scan.")
    return Note("dtype", "Our RNN kernels have no fp64.", "Try impl=cudnn.") if dtype == "fp64" else None


def make_rnn_op(setting: Setting[RNN], clusters: bool = True, large_batch: bool = True, graph: bool = False) -> Op:
    """Raises Unsupported. The first use of a shape compiles and times a few tilings.

    Without `large_batch`, those of the kernel in large_batch/ are left out. `graph` says that the op will be replayed
    from a CUDA graph, which a wavefront needs.
    """
    backend, layer, (steps, batch, _) = setting.backend, setting.layer, setting.input_shape
    assert isinstance(backend, GpuBackend)
    if reason := rnn_refusal(layer, backend.dtype):
        raise Unsupported(reason)
    if steps * batch > MAX_ROWS:
        raise refusal("size", f"Our kernels take at most {MAX_ROWS:,} steps of all sequences.", "Try a smaller batch.")
    if is_one_step(setting):
        return OneStepRnn(setting, lambda work: StepKernel(backend, work, choose_step_tiling(work, current_chip())))
    limits = device_limits(clusters)
    backend.expect_products(math.prod(setting.output_shape) * layer.gates * ITEM_BYTES[backend.dtype])
    tuned = partial(tuned_kernel, backend, limits=limits)

    def make_inner(inner: Setting[RNN]) -> Op:
        if graph and estimated_speedup(inner, limits) >= LEAST_SPEEDUP:
            return Wavefront(inner, tuned)
        if not large_batch:
            return CudaRnn(inner, tuned)
        return CudaRnn(
            inner, partial(fastest_kernel, backend, limits=limits), partial(if_faster, backend, limits=limits)
        )

    return PaddedRnn(setting, backend, make_inner) if gains_by_padding(setting) else make_inner(setting)
