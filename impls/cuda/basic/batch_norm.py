"""Batch norm, alone or with the ReLU after it."""

import math
from collections.abc import Mapping

from layerbench.impls.cuda.basic.columns import Columns
from layerbench.impls.cuda.basic.op import BasicOp, load
from layerbench.impls.engine.backend import Array, Call, Calls
from layerbench.impls.engine.op import Buffer, Setting, Tensors
from layerbench.impls.layers import Activation, BatchNorm


class BatchNormOp(BasicOp[BatchNorm]):
    def __init__(self, setting: Setting[BatchNorm], source: str = "batch_norm") -> None:
        super().__init__(setting)
        *rows, self._channels = setting.input_shape
        self._columns = Columns(self.backend.dtype, 1, math.prod(rows), self._channels)
        self._module = load(self.backend, source, self._columns.width)
        self._epsilon = float(self.layer.epsilon)
        self.saved = ("x",)

    def scratch(self, steps: int) -> Mapping[str, Buffer]:
        if not self.setting.training:
            return {}
        return {
            "moment_parts": self._columns.scratch(3, "forward"),
            "parts": self._columns.scratch(2, "backward"),
            "batch": Buffer((2, self._channels), "wide"),
            "derivatives": Buffer((self._channels, 2), "wide"),
        }

    @staticmethod
    def _batch(tensors: Tensors) -> tuple[Array, Array]:
        """The batch's mean and variance."""
        return tensors.scratch["batch"][0], tensors.scratch["batch"][1]

    def forward(self, tensors: Tensors) -> Calls:
        stream, columns, weights = self.backend.stream, self._columns, self.layout.views(tensors.weights)
        statistics = self.statistics.views(tensors.statistics)
        used = moving = (statistics["moving_mean"], statistics["moving_variance"])
        if self.setting.training:
            used, parts, rate = self._batch(tensors), tensors.scratch["moment_parts"], 1.0 - self.layer.momentum
            yield from columns.reduce(stream, self._module, "batch_moments", parts, [tensors.x], used, moving, rate)
        yield self._normalise(tensors, weights["gamma"], weights["beta"], used, self._epsilon)

    def _normalise(self, tensors: Tensors, *rest: object) -> Call:
        return self._columns.visit(self.backend.stream, self._module["batch_norm_forward"], tensors.y, tensors.x, *rest)

    def backward(self, tensors: Tensors) -> Calls:
        stream, columns, scratch = self.backend.stream, self._columns, tensors.scratch
        gradients, gamma = self.layout.views(tensors.dweights), self.layout.views(tensors.weights)["gamma"]
        sources, batch = (tensors.x, tensors.dy), (self._batch(tensors), self._epsilon)
        targets = (gradients["gamma"], gradients["beta"], scratch["derivatives"])
        yield from columns.reduce(stream, self._module, "batch_derivatives", scratch["parts"], sources, targets, *batch)
        if tensors.dx is not None:
            kernel = self._module["batch_norm_backward"]
            yield columns.visit(stream, kernel, tensors.dx, *sources, gamma, scratch["derivatives"], *batch)


def rectified_span(setting: Setting[BatchNorm]) -> int:
    """How many layers `RectifiedNormOp` would cover, or 1 if it does not apply. A chain's layers stay apart."""
    later = setting.following[:1] or setting.residual[:2]
    return 1 + len(later) if setting.branched and later[-1:] == (Activation("relu"),) else 1


class RectifiedNormOp(BatchNormOp):
    """Batch norm with the ReLU after it, and any residual add between the two."""

    def __init__(self, setting: Setting[BatchNorm]) -> None:
        super().__init__(setting, "rectified_norm")
        self.span = rectified_span(setting)
        # The residual's gradient is also where the gradient before the ReLU is kept.
        self.needs_dx = self.sums_dy = self._adds = not setting.following
        self.saved = ("x", "y") if self._adds else ("x",)

    def _normalise(self, tensors: Tensors, *rest: object) -> Call:
        arrays = (tensors.y, tensors.x, tensors.others[0] if self._adds else None)
        return self._columns.visit(self.backend.stream, self._module["rectified_forward"], *arrays, *rest)

    def backward(self, tensors: Tensors) -> Calls:
        stream, columns, scratch, module = self.backend.stream, self._columns, tensors.scratch, self._module
        gradients, weights = self.layout.views(tensors.dweights), self.layout.views(tensors.weights)
        targets, batch = (gradients["gamma"], gradients["beta"], scratch["derivatives"]), self._batch(tensors)
        if self._adds:
            reducing, passing = "residual_derivatives", "batch_norm_backward"
            reduced: tuple[Array, ...] = (tensors.x, tensors.dy, tensors.more_dy, tensors.y, tensors.dothers[0])
            passed: tuple[Array, ...] = (tensors.x, tensors.dothers[0], weights["gamma"])
        else:
            reducing, passing = "rectified_derivatives", "rectified_backward"
            reduced = passed = (tensors.x, tensors.dy, weights["gamma"], weights["beta"])
        rest = (targets, batch, self._epsilon)
        yield from columns.reduce(stream, module, reducing, scratch["parts"], reduced, *rest, join="batch_derivatives")
        if tensors.dx is not None:
            yield columns.visit(stream, module[passing], tensors.dx, *passed, scratch["derivatives"], *rest[1:])
