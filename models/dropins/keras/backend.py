"""What the overrides ask of Keras's backend. on_jax.py and on_torch.py supply it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from layerbench.impls.layers import Cell
from layerbench.impls.notes import Note


class LayerCall(NamedTuple):
    """One layer's call, in the backend's tensors.

    x          (batch, time, inputs)
    weights    for each direction, as `cells.weights_of` gives them
    initial    each of `RNN.state_names` as (directions, batch, hidden), or empty for states of zero
    mask       (batch, time) booleans, or None
    """

    cell: Cell
    x: Any
    weights: Sequence[dict[str, Any]]
    initial: Sequence[Any]
    mask: Any
    training: bool


class Backend(ABC):
    """There is one for each layer."""

    holds_initial_state: bool
    """Whether Keras's loop outputs the initial state, and not zeros, at the masked steps that begin a sequence."""

    @abstractmethod
    def run(self, call: LayerCall) -> tuple[Any, Sequence[Any]] | Note:
        """The outputs, which are zero at masked steps, and the final states; or why Keras's own loop should run."""

    @abstractmethod
    def reset_gate_first(self, weights: Sequence[Any]) -> list[Any]:
        """A GRU's weights, with the gates along their last axis taken from Keras's order z, r, n to our r, z, n."""

    @abstractmethod
    def last_real_steps(self, mask: Any) -> Any:
        """(batch, time): the number, from 1, of the last step so far that is not masked, or 0 if there is none."""
