"""An op: one layer's forward and backward passes, over buffers that the caller owns."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from layerbench.impls.base import Arrays
from layerbench.impls.dtypes import HostArray
from layerbench.impls.engine.backend import Array, Backend, Calls, Kind
from layerbench.impls.layers import Layer, Shape


@dataclass(frozen=True)
class Slot:
    """Where a weight lies in a flat buffer. `shape` is the canonical one, however it is stored."""

    offset: int
    shape: Shape
    transposed: bool = False

    def view(self, flat: Array) -> Array:
        values = flat[self.offset : self.offset + math.prod(self.shape)]
        return values.reshape(self.shape[::-1]).T if self.transposed else values.reshape(self.shape)


@dataclass(frozen=True)
class Layout:
    """An op keeps all its weights in one buffer, and their gradients in another, so that an update is one kernel."""

    slots: Mapping[str, Slot]
    size: int

    @classmethod
    def packed(cls, shapes: Mapping[str, Shape], transposed: bool = False, alignment: int = 8) -> Self:
        slots, size = {}, 0
        for name, shape in shapes.items():
            slots[name] = Slot(size, shape, transposed)
            size += -(-math.prod(shape) // alignment) * alignment
        return cls(slots, size)

    def views(self, flat: Array) -> dict[str, Array]:
        return {name: slot.view(flat) for name, slot in self.slots.items()}

    def pack(self, weights: Arrays) -> HostArray:
        flat = np.zeros(self.size, np.result_type(*weights.values()))
        for name, view in self.views(flat).items():
            view[...] = weights[name]
        return flat


@dataclass(frozen=True)
class Buffer:
    shape: Shape
    kind: Kind = "value"


@dataclass(frozen=True)
class Setting:
    """What an op is built for. A call may bring sequences of another length than `input_shape` has."""

    backend: Backend
    layer: Layer
    input_shape: Shape
    training: bool
    variable_lengths: bool = False
    seed: int = 0


@dataclass(frozen=True)
class Tensors:
    """The buffers of one call, all contiguous. States are in the order of `RNN.state_names`, or absent.

    `scratch` must come unchanged from `forward` to `backward`. A `dx` of None is not wanted.
    """

    x: Array
    y: Array
    weights: Array
    scratch: Mapping[str, Array] = field(default_factory=dict)
    lengths: Array | None = None
    host_lengths: tuple[int, ...] | None = None
    initial: tuple[Array, ...] = ()
    final: tuple[Array, ...] = ()
    dy: Array | None = None
    dx: Array | None = None
    dweights: Array | None = None
    dinitial: tuple[Array, ...] = ()
    dfinal: tuple[Array, ...] = ()


class Op(ABC):
    layout: Layout
    needs_dx = False
    """Whether it cannot leave the input's gradient out."""

    @abstractmethod
    def scratch(self, steps: int) -> Mapping[str, Buffer]:
        """The working memory that the caller must provide for a sequence of this length. It need not be cleared."""

    @abstractmethod
    def forward(self, tensors: Tensors) -> Calls: ...

    @abstractmethod
    def backward(self, tensors: Tensors) -> Calls:
        """Overwrites `dx`, `dweights` and `dinitial`."""

    def follow_stream(self) -> None:  # noqa: B027
        """The backend has moved to another stream."""

    def notes(self) -> Sequence[str]:
        """What a reader of its figures should know, a sentence each."""
        return ()
