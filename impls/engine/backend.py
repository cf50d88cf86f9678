"""What ops ask of a device. Work is described as calls that are bound once and then run at every step."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Literal, NewType

from layerbench.impls.base import Device
from layerbench.impls.dtypes import DType, HostArray
from layerbench.impls.engine.lanes import Lanes
from layerbench.impls.layers import ActivationName, Shape
from layerbench.impls.notes import Note
from layerbench.impls.runtime.types import Array as Array
from layerbench.impls.runtime.types import Call as Call

THREADS, MAX_BLOCKS = 256, 2048
"""The block size, and the largest grid, of a kernel that strides over its items."""
Calls = Iterator[Call]
Kind = Literal["value", "wide", "int", "byte"]
"""`value` is the problem's type, and `wide` the type that its sums are taken in: float32, or float64 for fp64."""
ActivationGradient = NewType("ActivationGradient", str)
"""`f_grad(dy, y)` is the gradient of the input of the activation f, given its output y and that output's gradient."""
Pointwise = Literal["copy", "add", "subtract", "multiply", "select"] | ActivationName | ActivationGradient
"""The name of an elementwise operation. `select(mask, a, b)` is a where the mask is set, and b elsewhere."""


def activation_pair(name: ActivationName) -> tuple[Pointwise, Pointwise]:
    """The elementwise operations for an activation, which is one of `CELL_ACTIVATIONS`, and for its gradient."""
    return name, ActivationGradient(f"{name}_grad")


class Backend(ABC):
    """A device's memory and basic operations, in one number type.

    A method that returns a `Call` or `Calls` does no work itself: the work is done each time that the call is run.
    """

    dtype: DType

    @abstractmethod
    def zeros(self, shape: Shape, kind: Kind = "value") -> Array: ...

    @abstractmethod
    def upload(self, target: Array, values: HostArray) -> None: ...

    @abstractmethod
    def download(self, source: Array) -> HostArray: ...

    @abstractmethod
    def poison(self, target: Array) -> None:
        """Fill with NaN, so that anything left unwritten shows."""

    @abstractmethod
    def wait(self) -> None: ...

    @abstractmethod
    def clear(self, target: Array) -> Call: ...

    @abstractmethod
    def matmul(self, out: Array, a: Array, b: Array, accumulate: bool = False) -> Call:
        """`out = a @ b`, or `out += a @ b`. Each may be a slice or a transpose of a matrix."""

    @abstractmethod
    def pointwise(self, name: Pointwise, out: Array, *inputs: Array) -> Call:
        """On matrices, with NumPy's broadcasting. `out` may be one of the inputs."""

    @abstractmethod
    def add_up(self, out: Array, terms: Sequence[Array]) -> Calls:
        """The sum of two or more whole buffers of the same size as `out`, which may be the first of them."""

    @abstractmethod
    def ones(self, out: Array) -> Call: ...

    @abstractmethod
    def sequence_mask(self, out: Array, lengths: Array) -> Call:
        """(time, batch): 1 within each sequence, and 0 past its end."""

    @abstractmethod
    def flag_mask(self, out: Array, flags: Array, bit: int) -> Call:
        """0 where `flags` has the bit, and 1 elsewhere."""

    @abstractmethod
    def dropout_mask(self, out: Array, rate: float) -> Calls:
        """0 with probability `rate`, else 1 / (1 - rate). Each run draws another mask."""

    @abstractmethod
    def restart_dropout(self, seed: int) -> None:
        """The masks from here on follow from this seed, which is below 2 ** 30."""

    @abstractmethod
    def squared_error(self, loss: Array, dy: Array, y: Array, targets: Array, scale: float) -> Calls:
        """The mean squared error, and `scale` times its gradient."""

    @abstractmethod
    def cross_entropy(self, loss: Array, dy: Array, logits: Array, labels: Array, scale: float) -> Calls:
        """The mean over rows of `-log(softmax(logits)[label])`, and `scale` times its gradient. `labels` are `int`."""

    @abstractmethod
    def descend(self, weights: Array, gradients: Array, rate: Array, scale: float) -> Call:
        """`weights -= rate / scale * gradients`."""

    @abstractmethod
    def least_seconds(self, calls: Sequence[Call], trials: int) -> float:
        """The least time that the device took for the calls."""

    def side_by_side(self, lanes: Lanes) -> Calls:
        """All the lanes' tasks. Whatever follows waits for them all."""
        return lanes.in_order()

    def capture(self, calls: Sequence[Call]) -> Call:
        """One call that replays these from a graph."""
        raise NotImplementedError

    def cache_was_warm(self) -> bool:
        return False


def unsupported_type(device: Device, dtype: DType) -> str | None:
    if device == "cpu" and dtype not in ("fp32", "fp64"):
        return Note("dtype", f"NumPy has no {dtype} matrix product.", "Try dtype=fp32.")
    return None
