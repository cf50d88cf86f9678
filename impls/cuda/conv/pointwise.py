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
from layerbench.impls.layers import Conv2D, prefixed
from layerbench.impls.runtime.driver import Options
from layerbench.impls.runtime.nvrtc import Defines

SOURCE = Path(__file__).with_name("pointwise.cu")
THREADS, WARP_PIXELS = 512, 16
MAX_CHANNELS, MAX_FILTERS = 256, 128
"""A pixel's channels wait in registers, as does its residual for the filters of one block."""


def _is_pointwise(setting: Setting[Any]) -> bool:
    if setting.training or setting.backend.dtype not in ("fp16", "bf16") or not isinstance(setting.layer, Conv2D):
        return False
    layer, window = setting.layer, setting.layer.window(setting.input_shape)
    plain = window == replace(window, size=(1, 1), stride=(1, 1), before=(0, 0), after=(0, 0))
    return plain and layer.groups == 1 and window.image[3] % 32 == layer.filters % 32 == 0


def fusable_shortcut(setting: Setting[Any]) -> Setting[Conv2D] | None:
    """The setting's shortcut, if this kernel would compute it along with the layer."""
    shortcut = setting.shortcut if setting.ends_in_residual and _is_pointwise(setting) else None
    if shortcut and _is_pointwise(shortcut) and setting.input_shape[3] + shortcut.input_shape[3] <= MAX_CHANNELS:
        return shortcut
    return None


@dataclass(frozen=True)
class Pointwise:
    """A block has `filters` of the work's. `shortcut` counts the channels of a fused shortcut's input."""

    work: ConvWork
    filters: int
    blocks: int
    shortcut: int

    @property
    def shared_bytes(self) -> int:
        return self.filters * (2 * (self.work.window.image[3] + self.shortcut) + 4)

    def defines(self) -> Defines:
        sizes = {"TILE_N": f"{self.filters}u", "SHORTCUT": f"{self.shortcut}u"}
        return {**self.work.defines(), **sizes, "THREADS": THREADS, "SHARED_BYTES": self.shared_bytes}


def plan_pointwise(setting: Setting[Any], chip: Chip) -> Pointwise | None:
    """None if the layer is not for this kernel, or would not give each of its warps a turn."""
    if not _is_pointwise(setting) or setting.input_shape[3] > MAX_CHANNELS:
        return None
    work, pixels, shortcut = ConvWork.of(setting, True), math.prod(setting.input_shape[:3]), fusable_shortcut(setting)
    filters = max(one for one in range(32, MAX_FILTERS + 1, 32) if work.filters % one == 0)
    rows = chip.multiprocessors // (columns := work.filters // filters)
    if work.places > 1 or not 0 < rows * THREADS // 32 * WARP_PIXELS <= pixels <= MAX_VALUES:
        return None
    return Pointwise(work, filters, rows * columns, shortcut.input_shape[3] if shortcut else 0)


class PointwiseOp(Op):
    """Kernels are stored with their filters outermost."""

    def __init__(self, setting: Setting[Conv2D], plan: Pointwise) -> None:
        assert isinstance(setting.backend, GpuBackend)
        self._backend, self.plan, self.span = setting.backend, plan, plan.work.span
        shapes, self._prefix = setting.layer.weight_shapes(setting.input_shape), "no shortcut"
        if shortcut := fusable_shortcut(setting):
            self.takes_shortcut, self._prefix = True, f"{shortcut.index - setting.index}."
            shapes |= prefixed(self._prefix, shortcut.layer.weight_shapes(shortcut.input_shape))
        packed = Layout.packed(shapes)
        kernels = {name: slot for name, slot in packed.slots.items() if name.endswith("kernel")}
        flipped = {name: replace(slot, order=(3, 0, 1, 2)) for name, slot in kernels.items()}
        self.layout = Layout({**packed.slots, **flipped}, packed.size)

    def forward(self, tensors: Tensors) -> Calls:
        plan, starts = self.plan, {name: tensors.weights[slot.offset :] for name, slot in self.layout.slots.items()}
        kernel, options = self._backend.module(SOURCE, plan.defines())["conv_pointwise"], Options(plan.shared_bytes)
        kernel.allow(options)
        layer = tensors.x, starts["kernel"], starts.get("bias")
        other = next(iter(tensors.others), None), starts.get(self._prefix + "kernel"), starts.get(self._prefix + "bias")
        yield kernel.bind(self._backend.stream, [plan.blocks], [THREADS], layer, other, tensors.y, options=options)

    def backward(self, tensors: Tensors) -> Calls:
        raise NotImplementedError("The pointwise kernel is built for inference only")
