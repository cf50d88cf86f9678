"""A bias, a residual add and an activation after a product: the calls for what was not fused, and the gradients."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from layerbench.impls.cuda.basic.columns import column_sums, column_sums_scratch
from layerbench.impls.engine.backend import Array, Calls, activation_pair
from layerbench.impls.engine.gpu import GpuBackend
from layerbench.impls.engine.op import Buffer, Setting, Tensors
from layerbench.impls.engine.stack import rows
from layerbench.impls.layers import Activation, ActivationName


class Epilogue:
    """What follows a product: its bias, and the next layer if that is one of `activations`.

    With `may_add`, inference also takes in a residual add that comes next, and then the activation after that.
    """

    def __init__(
        self, setting: Setting[Any], has_bias: bool, activations: Collection[str], may_add: bool = False
    ) -> None:
        assert isinstance(setting.backend, GpuBackend)
        self._setting, self._backend, self.has_bias = setting, setting.backend, has_bias
        self.adds = may_add and setting.ends_in_residual
        following = next(iter(setting.residual[1:] if self.adds else setting.following), None)
        self.activation: ActivationName | None = None
        self.span = 1 + self.adds
        self.steps: tuple[str, ...] = ("add",) * self.adds + ("bias",) * has_bias
        if isinstance(following, Activation) and following.name in activations:
            self.activation, self.span, self.steps = following.name, self.span + 1, (*self.steps, following.name)

    def scratch(self) -> Mapping[str, Buffer]:
        buffers, shape = {}, self._setting.output_shape
        if self._setting.training and self.activation:
            buffers["dsum"] = Buffer(shape, life="weights")
        if self._setting.training and self.has_bias:
            buffers["sums"] = column_sums_scratch(math.prod(shape[:-1]), shape[-1])
        return buffers

    def unfused(self, fused: Collection[str]) -> list[str]:
        return [step for step in self.steps if step not in fused]

    def finish(self, fused: Collection[str], y: Array, bias: Array | None, residual: Array | None = None) -> Calls:
        if self.adds and "add" not in fused:
            yield from self._backend.add_up(y, [y, residual])
        y = rows(y)
        if self.has_bias and "bias" not in fused:
            yield self._backend.pointwise("add", y, y, bias)
        if self.activation and self.activation not in fused:
            function, _ = activation_pair(self.activation)
            yield self._backend.pointwise(function, y, y)

    def gradient(self, tensors: Tensors) -> Array:
        """The gradient of the product, once the calls of `backward` have run."""
        return tensors.scratch["dsum"] if self.activation else tensors.dy

    def backward(self, tensors: Tensors, dbias: Array | None) -> Calls:
        dsum = rows(self.gradient(tensors))
        if self.activation:
            _, gradient = activation_pair(self.activation)
            yield self._backend.pointwise(gradient, dsum, rows(tensors.dy), rows(tensors.y))
        if self.has_bias:
            yield from column_sums(self._backend, dbias, dsum, tensors.scratch["sums"])
