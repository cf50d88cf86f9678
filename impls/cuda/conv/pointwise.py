"""Inference of a 1 × 1 convolution that has few channels and many pixels, and so is bound by memory (pointwise.cu)."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from layerbench.impls.cuda.basic.op import MAX_VALUES
from layerbench.impls.cuda.chip import Chip
from layerbench.impls.cuda.conv.work import ConvWork
from layerbench.impls.engine.backend import Calls
from layerbench.impls.engine.gpu import GpuBackend
from layerbench.impls.engine.op import Layout, Op, Setting, Tensors
from layerbench.impls.layers import Conv2D
from layerbench.impls.runtime.driver import Options
from layerbench.impls.runtime.nvrtc import Defines

SOURCE = Path(__file__).with_name("pointwise.cu")
THREADS, WARP_PIXELS = 512, 16
MAX_CHANNELS, MAX_FILTERS = 256, 128
"""A pixel's channels wait in registers, as does its residual for the filters of one block."""
X = {}


@dataclass(frozen=True)
class Pointwise:
    """A block has `filters` of the work's."""

    work: ConvWork
    filters: int
    blocks: int

    @property
    def shared_bytes(self) -> int:
        return self.filters * (2 * self.work.window.image[3] + 4)

    def defines(self) -> Defines:
        own = {"TILE_N": f"{self.filters}u", "THREADS": THREADS, "SHARED_BYTES": self.shared_bytes}
        return {**self.work.defines(), **own, "BACKWARDS": int(self.work.adds), "STREAM_X": 0, "STREAM_R": 0, **X}


def plan_pointwise(setting: Setting[Any], chip: Chip) -> Pointwise | None:
    """None if the layer is not for this kernel, or would not give each of its warps a turn."""
    if setting.training or setting.backend.dtype not in ("fp16", "bf16") or not isinstance(setting.layer, Conv2D):
        return None
    work, (*image, channels) = ConvWork.of(setting, fuse=True), setting.input_shape
    if work.window != replace(work.window, size=(1, 1), stride=(1, 1), before=(0, 0), after=(0, 0)):
        return None
    if work.groups > 1 or work.places > 1 or channels % 32 or channels > MAX_CHANNELS or work.filters % 32:
        return None
    filters = max(one for one in range(32, MAX_FILTERS + 1, 32) if work.filters % one == 0)
    rows, pixels = chip.multiprocessors // (columns := work.filters // filters), math.prod(image)
    return (
        Pointwise(work, filters, rows * columns)
        if 0 < rows * THREADS // 32 * WARP_PIXELS <= pixels <= MAX_VALUES
        else None
    )


class PointwiseOp(Op):
    def __init__(self, setting: Setting[Conv2D], plan: Pointwise) -> None:
        assert isinstance(setting.backend, GpuBackend)
        self._backend, self.plan, self.span = setting.backend, plan, plan.work.span
        packed = Layout.packed(setting.layer.weight_shapes(setting.input_shape))
        self.layout = Layout(
            {**packed.slots, "kernel": replace(packed.slots["kernel"], order=(3, 0, 1, 2))}, packed.size
        )

    def forward(self, tensors: Tensors) -> Calls:
        plan, weights = self.plan, self.layout.views(tensors.weights)
        kernel, options = self._backend.module(SOURCE, plan.defines())["conv_pointwise"], Options(plan.shared_bytes)
        kernel.allow(options)
        residual = tensors.others[0] if plan.work.adds else None
        arguments = tensors.x, tensors.weights, weights.get("bias"), residual, tensors.y
        yield kernel.bind(self._backend.stream, [plan.blocks], [THREADS], *arguments, options=options)

    def backward(self, tensors: Tensors) -> Calls:
        raise NotImplementedError("The pointwise kernel is built for inference only")
