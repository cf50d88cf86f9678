"""`layerbench.keras` against stock Keras on both backends. support/dropins/on_keras.py does the comparing."""

import pytest

pytest.importorskip("cupy")

from support.dropins.helpers import entries, with_keras
from support.emulator import needs_compiler

pytestmark = [needs_compiler, pytest.mark.xdist_group("drop-in-jax")]
on_each_backend = pytest.mark.parametrize("backend", ["jax", "torch"])
on_our_kernels = pytest.mark.parametrize("where", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
SEQUENCES, MASKED = {"return_sequences": True}, {"mask": True, "training": True}
LAYERS = {
    "held outputs, backwards": ("LSTM", {**SEQUENCES, "go_backwards": True}, {**MASKED, "states": 2}, 1),
    "last output, dropout": ("LSTM", {"return_state": True, "dropout": 0.5}, {**MASKED, "states": 2}, 1),
    "summed last outputs": ("GRU", {"return_state": True, "both": {"merge_mode": "sum"}}, {**MASKED, "states": 2}, 1),
    "unmerged": ("GRU", {**SEQUENCES, "both": {"merge_mode": None}}, {**MASKED, "states": 2}, 1),
    "directions with dropout": ("LSTM", {**SEQUENCES, "dropout": 0.5, "both": {}}, MASKED, 2),
    "simple": ("SimpleRNN", {"activation": "relu", "use_bias": False}, {}, 1),
}
"""Each with its options, those of its call, and the passes that our kernels run."""


@on_each_backend
@on_our_kernels
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_gives_kerass_results(name, where, backend):
    *case, count = LAYERS[name]
    passes, lines = with_keras(backend, "on_keras.layer_matches", where, *case)
    assert passes == count == sum(line.endswith("our kernels.") for line in lines)


@on_each_backend
@on_our_kernels
def test_fit_learns_the_same_weights_and_the_saved_model_is_stock(where, backend, tmp_path):
    passes, lines, loaded = with_keras(backend, "on_keras.fit_matches_and_saves", where, tmp_path)
    assert passes in entries(4, where) and lines == ["rnn (LSTM): in training: our kernels."]
    assert loaded == ["rnn (LSTM): Keras's own. accelerate has not changed it."]


@pytest.mark.parametrize(
    ("backend", "where", "options", "reason"),
    [
        ("jax", "cpu", {}, "There is no GPU"),
        ("torch", "cpu", {}, "not on an NVIDIA GPU"),
        ("torch", "emulator", {"recurrent_dropout": 0.5}, "recurrent_dropout"),
        ("torch", "emulator", {"reset_after": False, "both": {}}, "reset_after=False"),
    ],
)
def test_what_our_kernels_cannot_run_stays_stock_and_says_why(backend, where, options, reason):
    passes, lines = with_keras(backend, "on_keras.layer_matches", where, "GRU", options, MASKED)
    assert not passes and "Keras's own" in lines[-1] and reason in lines[-1]


@pytest.mark.parametrize(
    ("kind", "option", "value"),
    [
        ("LSTM", "activation", "relu"),
        ("GRU", "recurrent_activation", "hard_sigmoid"),
        ("SimpleRNN", "activation", "elu"),
        ("LSTM", "unroll", True),
        ("GRU", "use_cudnn", False),
    ],
)
def test_an_option_that_keeps_a_layer_stock_is_named_before_any_call(kind, option, value):
    (line,) = with_keras("jax", "on_keras.explained_before_a_call", kind, {option: value})
    assert "Keras's own" in line and f"{option}={value}" in line


def test_a_dropout_mask_for_each_gate_is_named_as_limiting_a_layer_to_inference():
    (line,) = with_keras("jax", "on_keras.explained_before_a_call", "LSTM", {"dropout": 0.5, "implementation": 1})
    assert "implementation=1" in line and "only in inference" in line


@pytest.mark.parametrize(
    ("backend", "kind", "reason"), [("tensorflow", "LSTM", "Set KERAS_BACKEND"), ("jax", None, "no recurrent layer")]
)
def test_accelerate_says_when_it_changed_nothing(backend, kind, reason):
    (warning,), (line,) = with_keras("jax", "on_keras.warning_of_accelerate", backend, kind)
    assert "changed nothing" in warning and reason in warning and reason in line
