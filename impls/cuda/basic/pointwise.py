"""Activations, dropout and the merging of directions."""

from collections.abc import Mapping

from layerbench.impls.cuda.basic.op import BasicOp, load, pack_width
from layerbench.impls.cuda.basic.rows import along_rows
from layerbench.impls.engine.backend import Array, Call, Calls
from layerbench.impls.engine.gpu import GpuBackend
from layerbench.impls.engine.op import Buffer, Setting, Tensors
from layerbench.impls.layers import LINEAR, NEEDS_INPUT, Activation, Dropout, Merge
from layerbench.impls.rounding import divide_up
from layerbench.impls.runtime.nvrtc import activation_defines


def _combine(backend: GpuBackend, kernel: str, activation: Activation, out: Array, *inputs: Array) -> Call:
    width = pack_width(backend.dtype)
    defines = activation_defines(activation.name, activation.slope)
    module = load(backend, "activation", width, FROM_INPUT=int(activation.name in NEEDS_INPUT), **defines)
    return backend.each(module[kernel], divide_up(out.size, width), out.size, out, *inputs)


class ActivationOp(BasicOp[Activation]):
    def __init__(self, setting: Setting[Activation]) -> None:
        super().__init__(setting)
        self.saved = () if self.is_view else ("x",) if self.layer.name in NEEDS_INPUT else ("y",)

    def forward(self, tensors: Tensors) -> Calls:
        yield _combine(self.backend, "activation_forward", self.layer, tensors.y, tensors.x)

    def backward(self, tensors: Tensors) -> Calls:
        saved = tensors.x if self.layer.name in NEEDS_INPUT else tensors.y
        yield _combine(self.backend, "activation_backward", self.layer, tensors.dx, tensors.dy, saved)


class CopyOp(ActivationOp):
    """The linear activation. It runs any layer that is a view, where the output needs memory of its own."""

    def forward(self, tensors: Tensors) -> Calls:
        yield _combine(self.backend, "activation_forward", LINEAR, tensors.y, tensors.x)

    def backward(self, tensors: Tensors) -> Calls:
        yield _combine(self.backend, "activation_forward", LINEAR, tensors.dx, tensors.dy)


class SoftmaxOp(ActivationOp):
    def _launch(self, name: str, out: Array, *inputs: Array) -> Call:
        return along_rows(self.backend, "softmax", name, out, *inputs)

    def forward(self, tensors: Tensors) -> Calls:
        yield self._launch("softmax_forward", tensors.y, tensors.x)

    def backward(self, tensors: Tensors) -> Calls:
        yield self._launch("softmax_backward", tensors.dx, tensors.dy, tensors.y)


class DropoutOp(BasicOp[Dropout]):
    def scratch(self, steps: int) -> Mapping[str, Buffer]:
        return {"mask": Buffer(self.setting.input_shape)}

    def forward(self, tensors: Tensors) -> Calls:
        yield from self.backend.dropout_mask(tensors.scratch["mask"], self.layer.rate)
        yield _combine(self.backend, "apply_mask", LINEAR, tensors.y, tensors.x, tensors.scratch["mask"])

    def backward(self, tensors: Tensors) -> Calls:
        yield _combine(self.backend, "apply_mask", LINEAR, tensors.dx, tensors.dy, tensors.scratch["mask"])


class MergeOp(BasicOp[Merge]):
    def _launch(self, name: str, y: Array, *arrays: Array) -> Call:
        width, mode = pack_width(self.backend.dtype, y.shape[-1]), self.layer.mode
        how = (y.shape[-1] // width, mode == "multiply", 0.5 if mode == "average" else 1.0)
        return self.backend.each(load(self.backend, "rearrange", width)[name], y.size // width, *arrays, *how)

    def forward(self, tensors: Tensors) -> Calls:
        yield self._launch("merge_forward", tensors.y, tensors.y, tensors.x)

    def backward(self, tensors: Tensors) -> Calls:
        yield self._launch("merge_backward", tensors.y, tensors.dx, tensors.dy, tensors.x)
