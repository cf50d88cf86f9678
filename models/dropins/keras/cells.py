"""Reading a Keras RNN layer: which of our cells it has, and its weights in our order."""

from typing import Any

from keras import activations, layers, ops

from layerbench.impls.engine.rnn_layout import KINDS
from layerbench.impls.layers import Cell
from layerbench.impls.notes import Note
from layerbench.models.dropins.keras.backend import Backend

CELLS: dict[type, Cell] = {layers.LSTMCell: "lstm", layers.GRUCell: "gru", layers.SimpleRNNCell: "tanh"}
STOCK_LOOPS = {kind.inner_loop for kind in (layers.RNN, layers.LSTM, layers.GRU, layers.SimpleRNN)}


def _lacking(what: str) -> Note:
    return Note("layer", f"Our kernels do not have {what}.")


def cell_of(layer: Any) -> Cell | Note:
    """Which of our cells runs the layer, or why none does."""
    cell = layer.cell
    if (name := CELLS.get(type(cell))) is None:
        return _lacking(type(cell).__name__)
    if type(layer).inner_loop not in STOCK_LOOPS:
        return Note("layer", f"{type(layer).__name__} has a loop of its own.")
    if layer.unroll or getattr(layer, "use_cudnn", "auto") is False:
        return Note("option", f"It has {'unroll=True' if layer.unroll else 'use_cudnn=False'}, which asks for a loop.")
    if name == "tanh" and cell.activation is activations.relu:
        return "relu"
    wanted = {"activation": activations.tanh, "recurrent_activation": activations.sigmoid}
    for option, function in wanted.items():
        if (own := getattr(cell, option, function)) is not function:
            return _lacking(f"{option}={getattr(own, '__name__', type(own).__name__)}")
    return name if getattr(cell, "reset_after", True) else _lacking("reset_after=False")


def dropout_refusal(cell: Any) -> Note | None:
    """Why our kernels cannot train the cell. Dropout is off in inference."""
    if cell.recurrent_dropout:
        return _lacking("recurrent_dropout, so they run it only in inference")
    if cell.dropout and getattr(cell, "implementation", 2) == 1:
        return _lacking("a dropout mask for each gate (implementation=1), so they run it only in inference")
    return None


def weights_of(cell: Any, backend: Backend) -> dict[str, Any]:
    """Under the names, and in the order, of `RNN.weight_shapes`."""
    variables = (cell.kernel, cell.recurrent_kernel, cell.bias)
    weights = [ops.cast(one.value, cell.compute_dtype) for one in variables if one is not None]
    if type(cell) is layers.GRUCell:
        weights = backend.reset_gate_first(weights)
        weights[2:] = ops.unstack(weights[2]) if cell.bias is not None else ()
    return dict(zip(KINDS, weights, strict=False))
