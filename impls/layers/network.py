"""A chain of layers, and the names and shapes of its tensors."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from layerbench.impls.layers.dense import Embedding
from layerbench.impls.layers.layer import KINDS, Layer, Shape, batch_axis
from layerbench.impls.layers.rnn import RNN

T = TypeVar("T")


def under(prefix: str, tensors: Mapping[str, T]) -> dict[str, T]:
    """The tensors whose names begin with `prefix`, named without it."""
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


def prefixed(prefix: str, tensors: Mapping[str, T]) -> dict[str, T]:
    """The inverse of `under`."""
    return {prefix + name: value for name, value in tensors.items()}


@dataclass(frozen=True)
class Network:
    """A chain of layers over an input `x`, with an output `y`.

    `input_shape` is (batch, features) for vectors, (time, batch, features) for sequences, or (batch, height, width,
    channels) for images. A layer's weights and states are named `<layer index>.<name in the layer>`, as in `0.kernel`.

    `lengths` gives each sequence of the batch its own length, in any order. Past its end an RNN ignores a sequence's
    input, its output is zero and its state stands still, so a reverse pass starts at the sequence's last real step.
    """

    input_shape: Shape
    layers: tuple[Layer, ...]
    lengths: tuple[int, ...] | None = None

    def walk(self) -> Iterator[tuple[str, Layer, Shape]]:
        """Each layer with the prefix of its tensors' names and the shape of its input."""
        shape = self.input_shape
        for index, layer in enumerate(self.layers):
            yield f"{index}.", layer, shape
            shape = layer.output_shape(shape)

    def check(self) -> None:
        """Raises ValueError, naming the layer, unless each can take what the one before it gives."""
        if not self.layers or len(self.input_shape) not in KINDS or min(self.input_shape) < 1:
            raise ValueError(
                f"{len(self.layers)} layers over an input of shape {self.input_shape} are no network. "
                "Give at least one layer, and vectors, sequences or images."
            )
        for index, (_, layer, shape) in enumerate(self.walk()):
            try:
                layer.output_shape(shape)
                if index and isinstance(layer, Embedding):
                    raise ValueError("Embedding takes tokens. Put it first.")
                if layer._with_lengths == "refuses" and self.lengths_at(index):
                    raise ValueError(f"{type(layer).__name__} cannot leave padding out. Give sequences of one length.")
            except ValueError as error:
                raise ValueError(f"Layer {index}: {error}") from None

    def lengths_at(self, index: int) -> tuple[int, ...] | None:
        """The lengths of the sequences that layer `index` is given, or None if it is given no padding."""
        return None if any(layer._with_lengths == "ends" for layer in self.layers[:index]) else self.lengths

    @property
    def batch_size(self) -> int:
        shape = self.output_shape
        return shape[batch_axis(shape)]

    @property
    def output_shape(self) -> Shape:
        *_, (_, layer, shape) = self.walk()
        return layer.output_shape(shape)

    @property
    def recurrent(self) -> bool:
        """Whether any layer is an `RNN`."""
        return any(isinstance(layer, RNN) for layer in self.layers)

    @property
    def takes_tokens(self) -> bool:
        """Whether `x` is int32 tokens for an `Embedding`."""
        return isinstance(self.layers[0], Embedding)

    @property
    def has_dropout(self) -> bool:
        return self != self.without_dropout()

    def without_dropout(self) -> "Network":
        return replace(self, layers=tuple(layer.without_dropout() for layer in self.layers))

    def multiplications(self) -> int:
        """How many multiplications the matrix products of a forward pass take, padding included."""
        return sum(layer.multiplications(shape) for _, layer, shape in self.walk())

    def weight_shapes(self) -> dict[str, Shape]:
        """Every weight. Unlike a layer's `weight_shapes`, this includes batch norm's moving statistics."""
        return self._gather(lambda layer, shape: layer.weight_shapes(shape) | layer.statistic_shapes(shape))

    def trainable_shapes(self) -> dict[str, Shape]:
        """The weights that have gradients: all but batch norm's moving statistics."""
        return self._gather(lambda layer, shape: layer.weight_shapes(shape))

    def input_shapes(self) -> dict[str, Shape]:
        """`x`, and the initial states of each RNN that has `states`, such as `0.h0`."""
        states = self._gather(lambda layer, shape: layer.state_shapes(shape))
        return {"x": self.input_shape} | {name + "0": shape for name, shape in states.items()}

    def output_shapes(self) -> dict[str, Shape]:
        """`y`, and the final states of each RNN that has `states`, such as `0.h`."""
        return {"y": self.output_shape} | self._gather(lambda layer, shape: layer.state_shapes(shape))

    def _gather(self, shapes: Callable[[Layer, Shape], dict[str, Shape]]) -> dict[str, Shape]:
        return {
            prefix + name: one for prefix, layer, shape in self.walk() for name, one in shapes(layer, shape).items()
        }
