"""A transposed convolution, as cuDNN's passes of its mirror: the convolution from its output's shape to its input's."""

import math
from collections.abc import Mapping
from dataclasses import replace

from layerbench.impls.cudnn.conv.graph import GraphWork, Pass
from layerbench.impls.cudnn.conv.op import PlannedOp
from layerbench.impls.cudnn.epilogue import Epilogue
from layerbench.impls.cudnn.flags import Flags
from layerbench.impls.cudnn.session import workspaces
from layerbench.impls.engine.backend import Array, Calls
from layerbench.impls.engine.op import Buffer, Layout, Setting, Tensors
from layerbench.impls.layers import ConvTranspose


class CudnnConvTranspose(PlannedOp):
    saved = ("x",)

    def __init__(self, setting: Setting[ConvTranspose], flags: Flags) -> None:
        super().__init__(setting, flags)
        layer, shape = setting.layer, setting.input_shape
        packed = Layout.packed(layer.weight_shapes(shape))
        # The mirror's filters, which cuDNN wants outermost, are this layer's channels.
        kernel = replace(packed.slots["kernel"], order=(layer.axes, *range(layer.axes), layer.axes + 1))
        self.layout = Layout({**packed.slots, "kernel": kernel}, packed.size)
        self._epilogue = Epilogue(setting, layer.bias, activations=())
        mirror = GraphWork("data gradient", layer.window(shape), shape[-1], 1, self.backend.dtype)
        ways: dict[Pass, list[GraphWork]] = {"forward": [mirror]}
        if setting.wants_dx:
            ways["data gradient"] = [replace(mirror, kind="forward")]
        if setting.training:
            ways["weight gradient"] = [replace(mirror, kind="weight gradient")]
        self._plan(ways)

    def _parts(self, flat: Array) -> tuple[Array, Array | None]:
        """The kernel as it is stored, and the bias."""
        slots = self.layout.slots
        return flat[: math.prod(slots["kernel"].shape)], slots["bias"].view(flat) if "bias" in slots else None

    def scratch(self, steps: int) -> Mapping[str, Buffer]:
        return {**self._epilogue.scratch(), **workspaces(self.plans())}

    def forward(self, tensors: Tensors) -> Calls:
        kernel, bias = self._parts(tensors.weights)
        yield from self._pass("forward", tensors, tensors.x, kernel, tensors.y)
        yield from self._epilogue.finish((), tensors.y, bias)

    def backward(self, tensors: Tensors) -> Calls:
        (kernel, _), (dkernel, dbias) = self._parts(tensors.weights), self._parts(tensors.dweights)
        yield from self._epilogue.backward(tensors, dbias)
        if tensors.dx is not None:
            yield from self._pass("data gradient", tensors, tensors.dy, kernel, tensors.dx)
        yield from self._pass("weight gradient", tensors, tensors.dy, tensors.x, dkernel)
