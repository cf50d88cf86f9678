"""One time step's buffers, and what a cell does with them between the matrix products."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from layerbench.impls.engine.backend import Array, Calls


@dataclass(frozen=True)
class Step:
    """`gates` comes in as the input's product and goes out activated, and `recurrent` is the state's product.

    Both are (batch, gates * hidden). `old` and `new` are the states, each (batch, hidden). `candidate` keeps a GRU's
    `b_n`. `live` is (batch, 1), and 0 for a sequence that has ended.
    """

    gates: Array
    recurrent: Array
    input_bias: Array | None
    recurrent_bias: Array | None
    old: tuple[Array, ...]
    new: tuple[Array, ...]
    candidate: Array | None
    live: Array | None


@dataclass(frozen=True)
class StepGradient:
    """`dstate` comes in as the new state's gradient, without `dy`, and goes out as the old state's, without its path
    through the recurrent product. `drecurrent` is `dgates` itself, except in a GRU.

    Where h has no other path, as in any cell but a GRU when every sequence is live, its gradient goes out unset.
    """

    dy: Array
    dstate: tuple[Array, ...]
    dgates: Array
    drecurrent: Array


class StepCell(ABC):
    """The pointwise work of one step."""

    @abstractmethod
    def forward(self, step: Step) -> Calls: ...

    @abstractmethod
    def backward(self, step: Step, gradient: StepGradient) -> Calls: ...


class ResetFirstCell(StepCell):
    """A GRU without `reset_after`. Its step has two halves, with the product of `r h` between them.

    `candidate` is `r h`, in inference too, and `drecurrent` is `dgates`. `backward` leaves r's gradient unset.
    """

    @abstractmethod
    def reset(self, step: Step) -> Calls:
        """Before `forward`, with r's and z's parts of `recurrent`: activates those gates, and fills `candidate`."""

    @abstractmethod
    def reset_backward(self, step: Step, gradient: StepGradient, dreset: Array) -> Calls:
        """After `backward`, with the gradient of `r h`: sets r's gradient, and adds to the old state's."""


def split(gates: Array, count: int) -> list[Array]:
    """Each gate's columns."""
    width = gates.shape[-1] // count
    return [gates[..., index * width : (index + 1) * width] for index in range(count)]
