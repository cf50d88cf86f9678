"""What takes the place of an RNN layer's `inner_loop`, and of `Bidirectional`'s `call`.

They are attributes of the layer, whose class stays Keras's own. So its config and its saved files do not change.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from keras import layers, ops, tree
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from layerbench.impls.notes import Note
from layerbench.models.dropins.keras.backend import Backend, LayerCall
from layerbench.models.dropins.keras.cells import cell_of, dropout_refusal, weights_of

UNUSUAL = Note("layout", "The input, the mask or the initial state does not have the usual shape.")
APART = Note("option", "Its two directions run one after the other.")
MERGES: dict[str | None, Callable[[Any, Any], Any]] = {
    "concat": lambda a, b: ops.concatenate([a, b], axis=-1),
    "sum": operator.add,
    "ave": lambda a, b: (a + b) / 2,
    "mul": operator.mul,
    None: lambda a, b: (a, b),
}


class Override:
    """`reasons` says, for training and for inference, why Keras's own code ran the last call, or None if ours did."""

    def __init__(self, layer: Any, backend: Backend) -> None:
        self._layer, self._backend = layer, backend
        self.reasons: dict[bool, Note | None] = {}

    def _run(self, directions: Sequence[Any], x: Any, states: Sequence[Any], mask: Any, training: bool) -> Any:
        """The outputs and each direction's final states, or a Note. `states` are one direction's after the other's."""
        cell, own = cell_of(directions[0]), directions[0].cell
        if isinstance(cell, Note):
            return cell
        if training and (reason := dropout_refusal(own)):
            return reason
        count = 1 + (cell == "lstm")
        if (
            len(x.shape) != 3
            or x.shape[2] != own.kernel.shape[0]
            or (mask is not None and tuple(mask.shape) != tuple(x.shape[:2]))
            or len(states) not in (0, count * len(directions))
            or any(tuple(state.shape) != (x.shape[0], own.units) for state in states)
        ):
            return UNUSUAL
        x = ops.cast(x, own.compute_dtype)
        if training and own.dropout:
            x = x * ops.cast(own.get_dropout_mask(x[:, 0]), own.compute_dtype)[:, None]
        # Stacking also copies them, so a stateful layer may overwrite its own before the backward pass.
        initial = [ops.cast(ops.stack(states[index::count]), own.compute_dtype) for index in range(count) if states]
        weights = [weights_of(layer.cell, self._backend) for layer in directions]
        results = self._backend.run(LayerCall(cell, x, weights, initial, mask, training))
        if isinstance(results, Note):
            return results
        y, final = results
        return y, [[state[direction] for state in final] for direction in range(len(directions))]

    def _last_held(self, h: Any, mask: Any) -> Any:
        """The last output of a layer that repeats its previous output at a masked step."""
        if mask is None or self._backend.holds_initial_state:
            return h
        return ops.where(ops.any(mask, axis=1, keepdims=True), h, ops.zeros_like(h))


def _as_mask(mask: Any) -> Any:
    mask = mask[0] if tree.is_nested(mask) else mask
    return None if mask is None else ops.cast(mask, "bool")


class Loop(Override):
    def __call__(self, sequences: Any, initial_state: Any, mask: Any, training: bool = False) -> Any:
        layer = self._layer
        # Keras is only finding shapes, which is not worth compiling a kernel for.
        if not in_symbolic_scope():
            results = self._ours(sequences, tree.flatten(initial_state), _as_mask(mask), bool(training))
            self.reasons[bool(training)] = results if isinstance(results, Note) else None
            if not isinstance(results, Note):
                return results
        return type(layer).inner_loop(layer, sequences, initial_state, mask, training=training)

    def _ours(self, x: Any, states: Sequence[Any], mask: Any, training: bool) -> Any:
        layer = self._layer
        if layer.go_backwards:
            x, mask = ops.flip(x, axis=1), None if mask is None else ops.flip(mask, axis=1)
        if isinstance(results := self._run([layer], x, states, mask, training), Note):
            return results
        y, (final,) = results
        if mask is not None and layer.zero_output_for_mask:
            return y[:, -1], y, final
        if mask is not None and layer.return_sequences:
            first = states[0] if self._backend.holds_initial_state else ops.zeros_like(states[0])
            outputs = ops.concatenate([ops.cast(first, y.dtype)[:, None], y], axis=1)
            y = ops.take_along_axis(outputs, self._backend.last_real_steps(mask)[..., None], axis=1)
        return self._last_held(final[0], mask), y, final


class BothDirections(Override):
    """Runs the two in one kernel where it can. Otherwise Keras calls each, and so its `Loop`."""

    def __call__(self, sequences: Any, initial_state: Any = None, mask: Any = None, training: Any = None) -> Any:
        layer = self._layer
        if not in_symbolic_scope():
            states = [] if initial_state is None else list(map(ops.convert_to_tensor, tree.flatten(initial_state)))
            results = self._ours(ops.convert_to_tensor(sequences), states, _as_mask(mask), bool(training))
            self.reasons[bool(training)] = results if isinstance(results, Note) else None
            if not isinstance(results, Note):
                return results
        return type(layer).call(layer, sequences, initial_state=initial_state, mask=mask, training=training)

    def _are_alike(self, training: bool) -> bool:
        """Whether they differ in nothing but their weights, and calling them would do no more than run their loops."""
        wrapper, kinds = self._layer, set()
        for layer in (wrapper.forward_layer, wrapper.backward_layer):
            if type(layer) not in (layers.LSTM, layers.GRU, layers.SimpleRNN) or isinstance(cell_of(layer), Note):
                return False
            if layer.stateful or layer.activity_regularizer or layer.zero_output_for_mask != layer.return_sequences:
                return False
            if layer.dtype_policy != wrapper.dtype_policy or (training and (layer.dropout or layer.recurrent_dropout)):
                return False
            kinds.add((cell_of(layer), layer.units, layer.use_bias))
        return len(kinds) == 1 and not wrapper.forward_layer.go_backwards

    def _ours(self, x: Any, states: Sequence[Any], mask: Any, training: bool) -> Any:
        layer = self._layer
        if not self._are_alike(training):
            return APART
        results = self._run([layer.forward_layer, layer.backward_layer], x, states, mask, training)
        if isinstance(results, Note):
            return results
        y, (forward, backward) = results
        if not layer.return_sequences:
            output = MERGES[layer.merge_mode](self._last_held(forward[0], mask), self._last_held(backward[0], mask))
        else:
            output = y if layer.merge_mode == "concat" else MERGES[layer.merge_mode](*ops.split(y, 2, axis=-1))
        if not layer.return_state:
            return output
        return (*(output if layer.merge_mode is None else [output]), *forward, *backward)
