"""What our RNN ops share: walking the stacked layers, with dropout between them."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

from layerbench.impls.engine.backend import Array, Calls
from layerbench.impls.engine.op import Buffer, Op, Setting, Tensors
from layerbench.impls.layers import RNN


def rows(sequence: Array) -> Array:
    """(time, batch, features) as (time * batch, features), without a copy."""
    return sequence.reshape(-1, sequence.shape[-1])


@dataclass(frozen=True)
class Level:
    """One stacked layer's part of a call."""

    depth: int
    x: Array
    y: Array
    dy: Array | None
    dx: Array | None


class StackedOp(Op):
    """A subclass runs one stacked layer, in both its directions."""

    def __init__(self, setting: Setting[RNN]) -> None:
        self.setting, self.backend, self.layer = setting, setting.backend, setting.layer
        self._dropout = self.layer.dropout if setting.training else 0.0

    @abstractmethod
    def level_scratch(self, steps: int) -> Mapping[str, Buffer]: ...

    @abstractmethod
    def level_forward(self, level: Level, tensors: Tensors) -> Calls: ...

    @abstractmethod
    def level_backward(self, level: Level, tensors: Tensors) -> Calls: ...

    def _names(self, depth: int) -> dict[str, str]:
        """The buffers between this layer and the next. Those that backward will not need again are shared."""
        training = self.setting.training
        names = {"y": f"y{depth if training else depth % 2}"}
        if training:
            names["dy"] = f"dy{depth % 2}"
        if self._dropout:
            names |= {"mask": f"mask{depth}", "dropped": f"dropped{depth}"}
        return names

    def scratch(self, steps: int) -> Mapping[str, Buffer]:
        between = Buffer(self.layer.output_shape((steps, *self.setting.input_shape[1:])))
        names = [name for depth in range(self.layer.num_layers - 1) for name in self._names(depth).values()]
        return dict.fromkeys(names, between) | dict(self.level_scratch(steps))

    def _between(self, depth: int, tensors: Tensors) -> dict[str, Array]:
        if depth < 0:
            return {"y": tensors.x, "dy": tensors.dx}
        if depth == self.layer.num_layers - 1:
            return {"y": tensors.y, "dy": tensors.dy}
        return {role: tensors.scratch[name][: len(tensors.x)] for role, name in self._names(depth).items()}

    def _level(self, depth: int, tensors: Tensors) -> tuple[Level, dict[str, Array]]:
        below, above = self._between(depth - 1, tensors), self._between(depth, tensors)
        return Level(depth, below.get("dropped", below["y"]), above["y"], above.get("dy"), below.get("dy")), below

    def forward(self, tensors: Tensors) -> Calls:
        for depth in range(self.layer.num_layers):
            level, below = self._level(depth, tensors)
            if "mask" in below:
                yield from self.backend.dropout_mask(below["mask"], self._dropout)
                yield self.backend.pointwise("multiply", rows(level.x), rows(below["y"]), rows(below["mask"]))
            yield from self.level_forward(level, tensors)

    def backward(self, tensors: Tensors) -> Calls:
        for depth in reversed(range(self.layer.num_layers)):
            level, below = self._level(depth, tensors)
            yield from self.level_backward(level, tensors)
            if "mask" in below:
                yield self.backend.pointwise("multiply", rows(level.dx), rows(level.dx), rows(below["mask"]))
