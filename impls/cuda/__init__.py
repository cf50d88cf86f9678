"""Our own kernels: persistent RNNs, convolutions and products (conv/), a whole MLP (mlp/) and the rest (basic/).

Start with `Cuda.make_op` below, which picks the kernel for a layer. Each subpackage has its kernels and their launcher.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from layerbench.impls.base import Prepared, Problem, refusal
from layerbench.impls.cuda.basic import make_basic_op
from layerbench.impls.cuda.basic.batch_norm import rectified_span
from layerbench.impls.cuda.chip import current_chip
from layerbench.impls.cuda.conv.op import ConvOp, Kernel, no_tensor_cores
from layerbench.impls.cuda.conv.pointwise import PointwiseOp, plan_pointwise
from layerbench.impls.cuda.conv.stem import StemOp, plan_stem
from layerbench.impls.cuda.conv.transposed import ConvTransposeOp
from layerbench.impls.cuda.conv.work import ConvWork, Product
from layerbench.impls.cuda.mlp.op import MlpOp, fusable_levels
from layerbench.impls.cuda.rnn.persistent import make_rnn_op, rnn_refusal
from layerbench.impls.engine.engine import Engine, EngineImplementation, Transfers, autotune_ahead
from layerbench.impls.engine.op import Op, Setting
from layerbench.impls.layers import RNN, BatchNorm, ConvTranspose, Dense
from layerbench.impls.notes import Note


def fused_span(setting: Setting[Any]) -> int:
    """How many layers our kernels would take at once, from this one."""
    if isinstance(setting.layer, Dense) and (levels := fusable_levels(setting)):
        return levels[-1].end
    if isinstance(setting.layer, BatchNorm):
        return rectified_span(setting)
    if stem := plan_stem(setting):
        return stem.span
    return ConvWork.of(setting, fuse=True).span if isinstance(setting.layer, Product) else 1


@dataclass(frozen=True)
class Cuda(EngineImplementation):
    """Runs every layer on our own kernels.

    graph       replay the step from a CUDA graph
    clusters    False keeps to the RNN kernels that a GPU before sm_90 would run
    kernel      the version of convolution and matrix product: naive, tiled, tensor_core or best
    fuse        False gives each layer kernels of its own
    transfers   also copy the inputs and outputs in each step, with pageable or pinned host memory
    """

    supports_resets_and_masks = True

    graph: bool = False
    clusters: bool = True
    kernel: Kernel = "best"
    fuse: bool = True
    transfers: Transfers = "none"

    def unsupported(self, problem: Problem) -> str | None:
        if problem.device == "cpu":
            return Note("device", "cuda runs only on a GPU.", "Try device=gpu.")
        layers = problem.network.layers
        reasons: list[str | None] = [rnn_refusal(layer, problem.dtype) for layer in layers if isinstance(layer, RNN)]
        if self.kernel == "tensor_core" and any(isinstance(layer, Product | ConvTranspose) for layer in layers):
            reasons.append(no_tensor_cores(problem.dtype))
        return next(filter(None, reasons), None)

    def make_op(self, setting: Setting[Any]) -> Op:
        if not isinstance(setting.layer, RNN | Product | ConvTranspose):
            return make_basic_op(setting if self.fuse else replace(setting, following=(), residual=()))
        chip = current_chip()
        if isinstance(setting.layer, RNN):
            if not chip.ampere:
                raise refusal("device", "Our RNN kernels need compute capability 8.0 or later.", "Try impl=cudnn.")
            return make_rnn_op(setting, self.clusters, graph=self.graph)
        if isinstance(setting.layer, ConvTranspose):
            return ConvTransposeOp(setting, chip, self.kernel)
        on_tensor_cores = chip.ampere and self.kernel in ("best", "tensor_core")
        whole = on_tensor_cores and self.fuse and isinstance(setting.layer, Dense)
        if whole and (levels := fusable_levels(setting)):
            return MlpOp(setting, levels, chip)
        if chip.ampere and self.kernel == "best" and self.fuse:
            if stem := plan_stem(setting):
                return StemOp(setting, stem, chip)
            if pointwise := plan_pointwise(setting, chip):
                return PointwiseOp(setting, pointwise)
        return ConvOp(setting, chip, self.kernel, self.fuse)

    def candidates(self, problem: Problem) -> Sequence[Mapping[str, Any]]:
        """Autotunes the RNNs' tilings into the cache, so that the measured process only has to read them."""
        if not problem.network.recurrent:
            return []
        autotune_ahead(problem, self.make_op)
        return [{}]

    def prepare(self, problem: Problem) -> Prepared:
        return Engine(problem, self.make_op, self.graph, self.transfers, fold=self.fuse)
