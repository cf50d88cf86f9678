"""A bias and an activation after a product: the calls for what a library did not fuse, and their gradients."""

import math
from collections.abc import Collection, Mapping
from typing import Any, cast

from layerbench.impls.cuda.basic.columns import column_sums, column_sums_scratch
from layerbench.impls.engine.backend import Array, Calls, Pointwise
from layerbench.impls.engine.gpu import GpuBackend
from layerbench.impls.engine.op import Buffer, Setting, Tensors
from layerbench.impls.layers import Activation


def _rows(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])


class Epilogue:
    """It takes in the next layer, if that is one of `activations`."""

    def __init__(self, setting: Setting[Any], has_bias: bool, activations: Collection[str]) -> None:
        assert isinstance(setting.backend, GpuBackend)
        self._setting, self._backend, self.has_bias = setting, setting.backend, has_bias
        following = setting.following[0] if setting.following else None
        fuses = isinstance(following, Activation) and following.name in activations
        self.activation: str | None = cast(Activation, following).name if fuses else None
        self.span = 1 + fuses
        self.steps = (*["bias"] * has_bias, *([self.activation] if self.activation else []))

    def scratch(self) -> Mapping[str, Buffer]:
        buffers, shape = {}, self._setting.output_shape
        if self._setting.training and self.activation:
            buffers["dsum"] = Buffer(shape)
        if self._setting.training and self.has_bias:
            buffers["sums"] = column_sums_scratch(math.prod(shape[:-1]), shape[-1])
        return buffers

    def unfused(self, fused: Collection[str]) -> list[str]:
        return [step for step in self.steps if step not in fused]

    def finish(self, fused: Collection[str], y: Array, bias: Array | None) -> Calls:
        y = _rows(y)
        for step in self.unfused(fused):
            if step == "bias":
                yield self._backend.pointwise("add", y, y, bias)
            else:
                yield self._backend.pointwise(cast(Pointwise, step), y, y)

    def gradient(self, tensors: Tensors) -> Array:
        """The gradient of the product, once the calls of `backward` have run."""
        return tensors.scratch["dsum"] if self.activation else tensors.dy

    def backward(self, tensors: Tensors, dbias: Array | None) -> Calls:
        dsum = _rows(self.gradient(tensors))
        if self.activation:
            name = cast(Pointwise, f"{self.activation}_grad")
            yield self._backend.pointwise(name, dsum, _rows(tensors.dy), _rows(tensors.y))
        if self.has_bias:
            yield from column_sums(self._backend, dbias, dsum, tensors.scratch["sums"])
