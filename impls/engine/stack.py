"""What our RNN ops share: walking the stacked layers, with dropout between them."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from layerbench.impls.engine.backend import Array, Calls
from layerbench.impls.engine.lanes import Lanes, Task
from layerbench.impls.engine.op import Buffer, Op, Setting, Tensors
from layerbench.impls.layers import RNN


def rows(sequence: Array) -> Array:
    """(time, batch, features) as (time * batch, features), without a copy."""
    return sequence.reshape(-1, sequence.shape[-1])


@dataclass(frozen=True)
class Level:
    """One stacked layer's part of a call. With dropout, `x` is `undropped` times `mask`."""

    depth: int
    x: Array
    y: Array
    dy: Array | None
    dx: Array | None
    undropped: Array
    mask: Array | None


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

    def level_branches(self, level: Level, tensors: Tensors) -> Sequence[Calls]:
        """The rest of the backward pass, as branches that may run beside each other and beside the layers below."""
        return ()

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

    def _levels(self, tensors: Tensors) -> Iterator[Level]:
        for depth in range(self.layer.num_layers):
            below, above = self._between(depth - 1, tensors), self._between(depth, tensors)
            x = below.get("dropped", below["y"])
            yield Level(depth, x, above["y"], above.get("dy"), below.get("dy"), below["y"], below.get("mask"))

    def _dropped(self, level: Level, out: Array, source: Array, steps: slice = slice(None)) -> Calls:
        if level.mask is not None:
            yield self.backend.pointwise("multiply", *(rows(one[steps]) for one in (out, source, level.mask)))

    def forward(self, tensors: Tensors) -> Calls:
        for level in self._levels(tensors):
            if level.mask is not None:
                yield from self.backend.dropout_mask(level.mask, self._dropout)
            yield from self._dropped(level, level.x, level.undropped)
            yield from self.level_forward(level, tensors)

    def backward(self, tensors: Tensors) -> Calls:
        lanes, waiting = Lanes(), list[tuple[int, Calls, Task]]()
        for level in reversed(list(self._levels(tensors))):
            main = lanes.add(0, [*self.level_backward(level, tensors), *self._dropped(level, level.dx, level.dx)])
            # The branches of the layer above are added only now, so that this layer is launched before them.
            for branch in waiting:
                lanes.add(*branch)
            branches = enumerate(self.level_branches(level, tensors), int(level.depth > 0))
            waiting = [(lane, calls, main) for lane, calls in branches]
        for branch in waiting:
            lanes.add(*branch)
        return self.backend.side_by_side(lanes)
