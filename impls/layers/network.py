"""A chain or a graph of layers, and the names and shapes of its tensors."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from layerbench.impls.layers.conv import Conv, ConvTranspose
from layerbench.impls.layers.dense import Embedding
from layerbench.impls.layers.edges import INPUT, Edges, chain_edges, plain_edges, sole_readers
from layerbench.impls.layers.joins import Add, Concatenate, Join
from layerbench.impls.layers.layer import KINDS, Layer, Shape, batch_axis
from layerbench.impls.layers.masks import Mask
from layerbench.impls.layers.rnn import RNN, StepFlag

T = TypeVar("T")


def under(prefix: str, tensors: Mapping[str, T]) -> dict[str, T]:
    """The tensors whose names begin with `prefix`, named without it."""
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


def prefixed(prefix: str, tensors: Mapping[str, T]) -> dict[str, T]:
    """The inverse of `under`."""
    return {prefix + name: value for name, value in tensors.items()}


def _input_shape(layer: Layer, shapes: list[Shape]) -> Shape:
    if isinstance(layer, Join):
        return layer.joined_shape(shapes)
    if len(shapes) > 1:
        raise ValueError(f"{type(layer).__name__} takes one input. Join these with Add, Multiply or Concatenate.")
    return shapes[0]


@dataclass(frozen=True)
class Network:
    """Layers over an input `x`. The last one gives the output `y`.

    `input_shape` is (batch, features) for vectors, (time, batch, features) for sequences, or (batch, height, width,
    channels) for images. A layer's weights and states are named `<layer index>.<name in the layer>`, as in `0.kernel`.

    `lengths` gives each sequence of the batch its own length, in any order. Past its end an RNN ignores a sequence's
    input, its output is zero and its state stands still, so a reverse pass starts at the sequence's last real step.

    `reset_rate` and `mask_rate` are the shares of all steps at which `resets` is true and at which `mask` is false.
    They are for networks of RNNs alone, and apply to every layer and direction.

    `edges` is None for a chain. With branches it has each layer's sources: the indices of the earlier layers that it
    reads, with -1 for `x`. Only joins, such as `Add` and `Concatenate`, have several.
    """

    input_shape: Shape
    layers: tuple[Layer, ...]
    lengths: tuple[int, ...] | None = None
    reset_rate: float = 0.0
    mask_rate: float = 0.0
    edges: Edges | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "edges", plain_edges(self.edges, len(self.layers)))

    @property
    def sources(self) -> Edges:
        """As `edges`, and for a chain too."""
        return self.edges or chain_edges(len(self.layers))

    def walk(self) -> Iterator[tuple[str, Layer, Shape]]:
        """Each layer with the prefix of its tensors' names and the shape of its input. A join's is its output's."""
        shapes = {INPUT: self.input_shape}
        for index, (layer, sources) in enumerate(zip(self.layers, self.sources, strict=True)):
            shape = _input_shape(layer, [shapes[source] for source in sources])
            yield f"{index}.", layer, shape
            shapes[index] = layer.output_shape(shape)

    def shapes(self) -> dict[int, Shape]:
        """The shape of each source: of every layer's output by its index, and of `x` at -1."""
        outputs = (layer.output_shape(shape) for _, layer, shape in self.walk())
        return {INPUT: self.input_shape} | dict(enumerate(outputs))

    def without_last(self) -> "Network":
        """Without the last layer, which must not be a join."""
        return replace(self, layers=self.layers[:-1], edges=self.edges and self.edges[:-1])

    def check(self) -> None:
        """Raises ValueError, naming the layer, unless each can take what its sources give."""
        if not self.layers or len(self.input_shape) not in KINDS or min(self.input_shape) < 1:
            raise ValueError(
                f"{len(self.layers)} layers over an input of shape {self.input_shape} are no network. "
                "Give at least one layer, and vectors, sequences or images."
            )
        if not (0 <= self.reset_rate <= 1 and 0 <= self.mask_rate < 1):
            raise ValueError("reset_rate and mask_rate are shares of the steps. Use 0 to 1, and mask fewer than all.")
        if self.has_resets_or_mask and not all(isinstance(layer, RNN) for layer in self.layers):
            raise ValueError("Only a network of RNNs alone can have resets or a mask. Leave out the other layers.")
        shapes, padded = {INPUT: self.input_shape}, self._given_padding()
        for index, (layer, sources) in enumerate(zip(self.layers, self.sources, strict=True)):
            try:
                shapes[index] = layer.output_shape(_input_shape(layer, [shapes[source] for source in sources]))
                if index and isinstance(layer, Embedding):
                    raise ValueError("Embedding takes tokens. Put it first.")
                if index and self.takes_tokens and INPUT in sources and not isinstance(layer, Mask):
                    raise ValueError("The input is tokens, which only the Embedding and a Mask take. Branch later.")
                joins_steps = isinstance(layer, Concatenate) and layer.axis_in(shapes[index]) == 0
                if (layer._with_lengths == "refuses" or joins_steps) and padded[index]:
                    raise ValueError(f"{type(layer).__name__} cannot leave padding out. Give sequences of one length.")
            except ValueError as error:
                raise ValueError(f"Layer {index}: {error}") from None

    def lengths_at(self, index: int) -> tuple[int, ...] | None:
        """The lengths of the sequences that layer `index` is given, or None if it is given no padding."""
        return self.lengths if self.lengths and self._given_padding()[index] else None

    def _given_padding(self) -> list[bool]:
        """For each layer, and then for the output, whether `lengths` hold for any of its inputs."""
        given, gives = [], {INPUT: bool(self.lengths)}
        for index, (layer, sources) in enumerate(zip(self.layers, self.sources, strict=True)):
            given.append(any(gives[source] for source in sources))
            gives[index] = given[-1] and layer._with_lengths != "ends"
        return [*given, gives[len(self.layers) - 1]]

    @property
    def has_resets_or_mask(self) -> bool:
        return bool(self.reset_rate or self.mask_rate)

    @property
    def resets(self) -> NDArray[np.bool_] | None:
        """(time, batch): true where the state is zero on entering the step, even a skipped one. None if nowhere."""
        return self._random_steps(self.reset_rate, seed=1) if self.reset_rate else None

    @property
    def mask(self) -> NDArray[np.bool_] | None:
        """(time, batch): false where the step is skipped, as those past `lengths` are too. None if none is.

        At a skipped step the state stands still and the output is zero.
        """
        if self.mask_rate:
            return self._real_steps() & ~self._random_steps(self.mask_rate, seed=2)
        return None if self.lengths is None else self._real_steps()

    def _real_steps(self) -> NDArray[np.bool_]:
        steps, batch = self.input_shape[:2]
        return np.arange(steps)[:, None] < np.array(self.lengths or (steps,) * batch)

    def _random_steps(self, rate: float, seed: int) -> NDArray[np.bool_]:
        """At least one. They set the amount of work, so like `lengths` they do not follow the problem's seed."""
        draws = np.where(self._real_steps(), np.random.default_rng(seed).random(self.input_shape[:2]), 1)
        chosen: NDArray[np.bool_] = (draws < rate) | (draws == draws.min())
        return chosen

    @property
    def flags_in_use(self) -> StepFlag:
        """The bits that `step_flags` may have. There are none if `lengths` says all that there is to say."""
        skips = self.mask_rate or (self.reset_rate and self.lengths)
        return StepFlag(StepFlag.RESET * bool(self.reset_rate) + StepFlag.SKIP * bool(skips))

    def with_flags(self, flags: StepFlag) -> "Network":
        """With a tenth of the steps given each of these flags, to stand in for a caller's in a trial."""
        return replace(self, reset_rate=0.1 * (StepFlag.RESET in flags), mask_rate=0.1 * (StepFlag.SKIP in flags))

    def step_flags(self) -> NDArray[np.int32]:
        """`resets` and `mask` as one (time, batch) array of `StepFlag`."""
        flags = np.zeros(self.input_shape[:2], np.int32)
        if (resets := self.resets) is not None:
            flags[resets] |= StepFlag.RESET.value
        if (mask := self.mask) is not None:
            flags[~mask] |= StepFlag.SKIP.value
        return flags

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
    def convolves(self) -> bool:
        """Whether any layer is a convolution, transposed or not."""
        return any(isinstance(layer, Conv | ConvTranspose) for layer in self.layers)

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


def residual_adds(network: Network) -> set[int]:
    """The layers that add one tensor of the same shape to the layer before them, which nothing else reads."""
    edges, shapes = network.sources, network.shapes()
    adds = (index for index in sole_readers(edges) if network.layers[index] == Add() and len(edges[index]) == 2)
    return {index for index in adds if shapes[edges[index][0]] == shapes[edges[index][1]]}
