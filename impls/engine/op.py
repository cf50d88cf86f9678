"""An op: the forward and backward passes of a layer, or of several that it fuses, over buffers that the caller owns."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, Self

import numpy as np

from layerbench.impls.base import Arrays, Plan
from layerbench.impls.dtypes import HostArray
from layerbench.impls.engine.backend import Array, Backend, Calls, Kind
from layerbench.impls.layers import LINEAR, Dropout, L, Layer, Reshaping, Shape, StepFlag
from layerbench.impls.rounding import round_up

NO_FLAGS = StepFlag(0)
SLOT_ALIGNMENT = 8
"""In values, so that a packed weight of any type starts at a multiple of 16 bytes."""


@dataclass(frozen=True)
class Slot:
    """Where a weight lies in a flat buffer. `shape` is the canonical one, however it is stored.

    `order` lists the canonical axes as they are stored, outermost first. Without it they are stored as they are.
    """

    offset: int
    shape: Shape
    order: tuple[int, ...] = ()

    @classmethod
    def transposed(cls, offset: int, shape: Shape) -> Self:
        return cls(offset, shape, tuple(reversed(range(len(shape)))))

    def view(self, flat: Array) -> Array:
        axes = range(len(self.shape))
        order = self.order or tuple(axes)
        stored = flat[self.offset : self.offset + math.prod(self.shape)].reshape([self.shape[axis] for axis in order])
        return stored.transpose([order.index(axis) for axis in axes])


@dataclass(frozen=True)
class Layout:
    """An op keeps all its weights in one buffer, and their gradients in another, so that an update is one kernel.

    A weight of the nth layer after the op's first is named `<n>.<name>`. For a layer before it, n is negative.
    """

    slots: Mapping[str, Slot]
    size: int

    @classmethod
    def packed(cls, shapes: Mapping[str, Shape]) -> Self:
        slots, size = {}, 0
        for name, shape in shapes.items():
            slots[name] = Slot(size, shape)
            size += round_up(math.prod(shape), SLOT_ALIGNMENT)
        return cls(slots, size)

    def views(self, flat: Array) -> dict[str, Array]:
        return {name: slot.view(flat) for name, slot in self.slots.items()}

    def pack(self, weights: Arrays, dtype: type) -> HostArray:
        flat: HostArray = np.zeros(self.size, dtype)
        for name, view in self.views(flat).items():
            view[...] = weights[name]
        return flat


Life = Literal["step", "forward", "backward", "weights"]
"""How long a scratch buffer is in use: for the whole step, during `forward`, during `backward`, or from the start of
`backward` to the end of `weight_gradients`. At other times its memory may serve another op."""


@dataclass(frozen=True)
class Buffer:
    """A request for scratch memory, which the caller allocates."""

    shape: Shape
    kind: Kind = "value"
    life: Life = "step"


def pass_life(name: str) -> Life:
    """Of the scratch for a product's pass of this name. Its two gradients follow each other, and so share theirs."""
    return "forward" if name == "forward" else "weights"


def pass_scratch(sizes: Mapping[str, int], kind: Kind) -> dict[str, Buffer]:
    """Flat buffers for passes that need these sizes, each under the name of its `pass_life`."""
    largest = {pass_life(name): sizes[name] for name in sorted(sizes, key=sizes.__getitem__)}
    return {life: Buffer((size,), kind, life) for life, size in largest.items()}


@dataclass(frozen=True)
class Setting(Generic[L]):
    """What an op is built for. A call to an RNN may bring sequences of another length than `input_shape` has,
    unless the op was built for one step in inference.

    `following` are the layers after this one, which the op may fuse with it. Without `wants_dx`, `Tensors.dx` is None.
    `step_flags` are the bits that `Tensors.step_flags` may have. With any, padding is among them and not in `lengths`.

    `index` is the layer's place in a network, which may be `branched`. Then `following` stops at a fork or a join, and
    `joined` has the shapes of a join's inputs. If what comes next is the `Add` of one other tensor of the same shape,
    `residual` is that layer and those that follow it, which an op that fuses all of `following` may fuse too.
    If that other tensor is a convolution's output that nothing else reads, `shortcut` is that convolution's setting.
    """

    backend: Backend
    layer: L
    input_shape: Shape
    training: bool
    variable_lengths: bool = False
    seed: int = 0
    following: tuple[Layer, ...] = ()
    wants_dx: bool = True
    step_flags: StepFlag = NO_FLAGS
    index: int = 0
    branched: bool = False
    joined: tuple[Shape, ...] = ()
    residual: tuple[Layer, ...] = ()
    shortcut: "Setting[Any] | None" = None

    @property
    def output_shape(self) -> Shape:
        return self.layer.output_shape(self.input_shape)

    @property
    def ends_in_residual(self) -> bool:
        """Whether this is inference, and the layer's output goes straight into a residual add."""
        return bool(self.residual) and not (self.following or self.training)

    @property
    def is_view(self) -> bool:
        """Whether the layer's output is its input's memory, as it lies."""
        if isinstance(self.layer, Reshaping):
            shapes = (self.input_shape, self.output_shape)
            return shapes[0] == shapes[1] or all(len(shape) != 3 or 1 in shape[:2] for shape in shapes)
        idle_dropout = isinstance(self.layer, Dropout) and not (self.training and self.layer.rate)
        return idle_dropout or self.layer == LINEAR


@dataclass(frozen=True)
class Tensors:
    """The buffers of one call, all contiguous. A name that begins with `d` is the gradient of the one without it.

    x, y               the layer's input and output. `dx` is None if that gradient is not wanted
    weights            flat, as `Op.layout` describes
    statistics         flat, as `Op.statistics` describes, and at least float32
    scratch            what `Op.scratch` asked for. Each must stay unchanged for its `Life`
    lengths            (batch,) int32: each sequence's length, of which `host_lengths` is a copy on the host
    initial, final     an RNN's states, in the order of `RNN.state_names`, or empty
    step_flags         (time, batch) int32: the `StepFlag` bits of each step
    others             a join's inputs after `x`, or the tensor that a fused residual add reads
    more_dy            for an op that `sums_dy`, at a fork: the output's gradient is `dy` plus this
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
    statistics: Array | None = None
    step_flags: Array | None = None
    others: tuple[Array, ...] = ()
    dothers: tuple[Array | None, ...] = ()
    more_dy: Array | None = None

    @property
    def inputs(self) -> tuple[Array, ...]:
        return (self.x, *self.others)

    @property
    def gradients(self) -> tuple[Array | None, ...]:
        """Of each of `inputs`, or None where it is not wanted."""
        return (self.dx, *self.dothers)


class Op(ABC):
    """The forward and backward passes of a layer, built for one `Setting`.

    `forward` and `backward` do not run anything. They yield calls that are bound to the given buffers, which the caller
    runs at every step or captures in a CUDA graph. `layout` says where each weight lies in the op's flat buffer, and
    `statistics` does the same for batch norm's moving statistics.
    """

    layout = Layout({}, 0)
    statistics = Layout({}, 0)
    span = 1
    """How many layers it covers."""
    needs_dx = False
    """Whether it cannot leave the input's gradient out."""
    is_view = False
    """As `Setting.is_view`. A chain then lets `y` be `x` and calls nothing, except at its start."""
    saved: tuple[Literal["x", "others", "y"], ...] = ("x", "others", "y")
    """What `backward` reads of the forward pass. In a network with branches, the rest may be overwritten by then."""
    passes_dy = False
    """Whether `dy` is itself the gradient of each input, as for a sum. Then `backward` is never called."""
    shares_dx = False
    """Whether all inputs have one gradient. Then those that want it are all given the same buffer."""
    sums_dy = False
    """Whether `backward` can add up the two gradients that meet at a fork, as it reads them."""
    defers_weights = False
    """Whether it has `weight_gradients`."""
    takes_shortcut = False
    """Whether it computes `Setting.shortcut` too. Then `Tensors.others` is that layer's input, and not its output."""
    fixed_notes: tuple[str, ...] = ()
    """The notes that are known once the op is built."""

    def scratch(self, steps: int) -> Mapping[str, Buffer]:
        """The working memory that the caller must provide for a sequence of this length. It need not be cleared."""
        return {}

    @abstractmethod
    def forward(self, tensors: Tensors) -> Calls: ...

    @abstractmethod
    def backward(self, tensors: Tensors) -> Calls:
        """The calls that overwrite `dx`, `dweights` and `dinitial`.

        An op without weights is always given a `dx` or one of `dothers`, since it would otherwise have nothing to do.
        """

    def weight_gradients(self, tensors: Tensors) -> Calls:
        """What `backward` left of `dweights`. These calls run after its own, and perhaps beside those of other ops."""
        return iter(())

    def refresh(self, tensors: Tensors) -> Calls:
        """For inference: derive from new weights whatever `forward` reads in their place."""
        return iter(())

    def plans(self) -> Sequence[Plan]:
        return ()

    def follow_stream(self) -> None:  # noqa: B027
        """Called when the backend has moved to another CUDA stream, so that a library's handle can follow it."""

    def notes(self) -> Sequence[str]:
        """What a reader of its figures should know, a sentence each."""
        return self.fixed_notes
