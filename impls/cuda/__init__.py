"""Our own persistent RNN kernels. kernels/recurrence.cu says how they work."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from layerbench.impls.base import Implementation, Prepared, Problem, Unsupported
from layerbench.impls.cuda.launch import PersistentKernel
from layerbench.impls.cuda.padded import PaddedRnn, gains_by_padding
from layerbench.impls.cuda.rnn import CudaRnn
from layerbench.impls.cuda.tiling import Geometry, Recurrence
from layerbench.impls.cuda.tuning import choose_tiling, device_limits
from layerbench.impls.dtypes import ITEM_BYTES
from layerbench.impls.engine import driver
from layerbench.impls.engine.chain import make_ops
from layerbench.impls.engine.engine import Engine
from layerbench.impls.engine.gpu import GpuBackend
from layerbench.impls.engine.op import Op, Setting

MAX_ROWS = 1 << 30
"""The kernels count time × batch × directions in 32 bits."""
NO_FP64 = "Our kernels have no fp64. Try impl=cudnn."


def make_op(setting: Setting, clusters: bool = True) -> Op:
    """Raises Unsupported. The first use of a shape compiles and times a few tilings."""
    backend, layer, (steps, batch, _) = setting.backend, setting.layer, setting.input_shape
    assert isinstance(backend, GpuBackend)
    if backend.dtype == "fp64":
        raise Unsupported(NO_FP64)
    if driver.attribute("major") < 8:
        raise Unsupported("Our kernels need compute capability 8.0 or later. Try impl=cudnn.")
    if steps * batch > MAX_ROWS:
        raise Unsupported(f"Our kernels take at most {MAX_ROWS:,} steps of all sequences. Try a smaller batch.")
    limits = device_limits(clusters)
    backend.expect_products(
        math.prod(layer.output_shape(setting.input_shape)) * layer.gates * ITEM_BYTES[backend.dtype]
    )

    def kernel_for(work: Recurrence) -> PersistentKernel:
        return PersistentKernel(backend, Geometry(work, choose_tiling(work, limits), limits))

    make_inner = partial(CudaRnn, kernel_for=kernel_for)
    return PaddedRnn(setting, backend, make_inner) if gains_by_padding(setting) else make_inner(setting)


@dataclass(frozen=True)
class Cuda(Implementation):
    """`clusters=False` keeps to the kernels that a GPU before sm_90 would run."""

    graph: bool = False
    clusters: bool = True

    def unsupported(self, problem: Problem) -> str | None:
        if problem.device == "cpu":
            return "cuda runs only on a GPU. Try device=gpu."
        return NO_FP64 if problem.dtype == "fp64" else None

    def candidates(self, problem: Problem) -> Sequence[Mapping[str, Any]]:
        """Tilings are searched for here and kept on disk, so that the process that is measured only reads them."""
        make_ops(GpuBackend(problem.dtype, 0), problem.network, make_op, problem.training, True)
        return [{}]

    def prepare(self, problem: Problem) -> Prepared:
        return Engine(problem, partial(make_op, clusters=self.clusters), self.graph)
