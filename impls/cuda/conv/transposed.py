"""A transposed convolution, as the passes of its mirror: the convolution that takes its output's shape to its input's.

Its forward pass is the mirror's data gradient, and its data gradient the mirror's forward pass.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from layerbench.impls.cuda.basic.columns import column_sums, column_sums_scratch
from layerbench.impls.cuda.chip import Chip
from layerbench.impls.cuda.conv.op import Kernel, plan_launches
from layerbench.impls.cuda.conv.work import PASSES, ConvWork, Pass
from layerbench.impls.engine.backend import Array, Calls
from layerbench.impls.engine.gpu import GpuBackend
from layerbench.impls.engine.op import Buffer, Layout, Op, Setting, Tensors
from layerbench.impls.engine.stack import rows
from layerbench.impls.layers import ConvTranspose


class ConvTransposeOp(Op):
    saved = ("x",)

    def __init__(self, setting: Setting[ConvTranspose], chip: Chip, kernel: Kernel) -> None:
        assert isinstance(setting.backend, GpuBackend)
        self._setting, self._backend, layer, shape = setting, setting.backend, setting.layer, setting.input_shape
        packed = Layout.packed(layer.weight_shapes(shape))
        mirrored = replace(packed.slots["kernel"], order=(*range(layer.axes), layer.axes + 1, layer.axes))
        self.layout = Layout({**packed.slots, "kernel": mirrored}, packed.size)
        wanted = {"data": True, "forward": setting.training and setting.wants_dx, "weights": setting.training}
        passes = [which for which in PASSES if wanted[which]]
        self.launches = plan_launches(setting, ConvWork(layer.window(shape), shape[-1]), passes, chip, kernel)

    def scratch(self, steps: int) -> Mapping[str, Buffer]:
        buffers, (*pixels, filters) = {}, self._setting.output_shape
        if partial_sums := max(launch.partial_sums for launch in self.launches.values()):
            buffers["partial_sums"] = Buffer((partial_sums,), "wide")
        if self._setting.training and self._setting.layer.bias:
            buffers["sums"] = column_sums_scratch(math.prod(pixels), filters)
        return buffers

    def _bind(self, which: Pass, tensors: Tensors, result: Array) -> Calls:
        """The mirror's x is our dy, and its dy is our x. The kernel comes first in the flat weights."""
        given = (tensors.dy, tensors.weights, None, None, tensors.x, None)
        partial_sums = tensors.scratch.get("partial_sums")
        return self.launches[which].bind(self._backend, (*given, result, None, partial_sums, None))

    def forward(self, tensors: Tensors) -> Calls:
        yield from self._bind("data", tensors, tensors.y)
        if self._setting.layer.bias:
            bias = self.layout.slots["bias"].view(tensors.weights)
            yield self._backend.pointwise("add", rows(tensors.y), rows(tensors.y), bias)

    def backward(self, tensors: Tensors) -> Calls:
        if self._setting.layer.bias:
            dbias = self.layout.slots["bias"].view(tensors.dweights)
            yield from column_sums(self._backend, dbias, tensors.dy, tensors.scratch["sums"])
        yield from self._bind("weights", tensors, tensors.dweights)
        if tensors.dx is not None:
            yield from self._bind("forward", tensors, tensors.dx)
