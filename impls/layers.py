"""What a network is: frozen layer descriptions, and the one layout of weights that every implementation is given.

Sequences are `[time, batch, features]` and kernels `(inputs, outputs)`. Gates lie side by side along the outputs:
i, f, g, o for an LSTM and r, z, n for a GRU. A network's tensors are named `<layer index>.<name in the layer>`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

Shape = tuple[int, ...]
Cell = Literal["lstm", "gru", "relu", "tanh"]
Bias = Literal["none", "input", "recurrent", "double"]
GATES: dict[Cell, int] = {"lstm": 4, "gru": 3, "relu": 1, "tanh": 1}

T = TypeVar("T")


@dataclass(frozen=True)
class RNN:
    """A stack of recurrent layers: (time, batch, features) -> (time, batch, directions * hidden_size).

    With `a = x @ input_kernel + input_bias` and `b = h @ recurrent_kernel + recurrent_bias`, a step is

        relu, tanh   h = f(a + b)
        lstm         i, f, g, o = a + b;  c = sigmoid(f) c + sigmoid(i) tanh(g);  h = sigmoid(o) tanh(c)
        gru          r, z = sigmoid(a + b);  n = tanh(a_n + r b_n);  h = (1 - z) n + z h

    `skip_input` feeds x itself to every gate of the first layer, in place of `x @ input_kernel`.
    `dropout` acts between stacked layers, in training only.
    `states` makes the initial states `h0` (and `c0`) inputs and the final ones `h` (and `c`) outputs; without it the
    initial states are zero. Each is (num_layers * directions, batch, hidden_size).
    """

    cell: Cell
    hidden_size: int
    num_layers: int = 1
    bidirectional: bool = False
    bias: Bias = "double"
    skip_input: bool = False
    dropout: float = 0.0
    states: bool = False

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def gates(self) -> int:
        return GATES[self.cell]

    @property
    def state_names(self) -> tuple[str, ...]:
        """What the cell carries from step to step."""
        return ("h", "c") if self.cell == "lstm" else ("h",)

    def output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:2], self.directions * self.hidden_size)

    def state_shape(self, input_shape: Shape) -> Shape:
        return (self.num_layers * self.directions, input_shape[1], self.hidden_size)

    def weight_shapes(self, input_shape: Shape) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        width = self.gates * self.hidden_size
        for depth in range(self.num_layers):
            inputs = self.directions * self.hidden_size if depth else input_shape[2]
            for direction in range(self.directions):
                prefix = weight_prefix(depth, direction)
                if depth or not self.skip_input:
                    shapes[prefix + "input_kernel"] = (inputs, width)
                shapes[prefix + "recurrent_kernel"] = (self.hidden_size, width)
                if self.bias in ("input", "double"):
                    shapes[prefix + "input_bias"] = (width,)
                if self.bias in ("recurrent", "double"):
                    shapes[prefix + "recurrent_bias"] = (width,)
        return shapes


Layer = RNN


def weight_prefix(depth: int, direction: int) -> str:
    """How the weights of one direction of one stacked layer begin: `l0.` or `l0_reverse.`."""
    return f"l{depth}_reverse." if direction else f"l{depth}."


def under(prefix: str, tensors: Mapping[str, T]) -> dict[str, T]:
    """The tensors whose names begin with `prefix`, named without it."""
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


def prefixed(prefix: str, tensors: Mapping[str, T]) -> dict[str, T]:
    return {prefix + name: value for name, value in tensors.items()}


@dataclass(frozen=True)
class Network:
    """A chain of layers over an input `x`, with an output `y`.

    `lengths` gives each sequence of the batch its own length, in any order. Past its end a sequence's input is ignored,
    its output is zero and its state stands still, so a reverse pass starts at the sequence's last real step.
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

    @property
    def batch_size(self) -> int:
        return self.input_shape[1]

    @property
    def output_shape(self) -> Shape:
        *_, (_, layer, shape) = self.walk()
        return layer.output_shape(shape)

    @property
    def has_dropout(self) -> bool:
        return any(layer.dropout and layer.num_layers > 1 for layer in self.layers)

    def without_dropout(self) -> "Network":
        return replace(self, layers=tuple(replace(layer, dropout=0.0) for layer in self.layers))

    def weight_shapes(self) -> dict[str, Shape]:
        return {
            prefix + name: weight
            for prefix, layer, shape in self.walk()
            for name, weight in layer.weight_shapes(shape).items()
        }

    def input_shapes(self) -> dict[str, Shape]:
        return {"x": self.input_shape, **self._state_shapes("0")}

    def output_shapes(self) -> dict[str, Shape]:
        return {"y": self.output_shape, **self._state_shapes("")}

    def _state_shapes(self, suffix: str) -> dict[str, Shape]:
        return {
            prefix + name + suffix: layer.state_shape(shape)
            for prefix, layer, shape in self.walk()
            if layer.states
            for name in layer.state_names
        }
