"""Keras models and files as subjects. This process is on TensorFlow, and one race runs on JAX."""

import json
import zipfile
from dataclasses import replace

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

import layerbench
from layerbench.harness.config.subjects import as_network
from layerbench.harness.records.record import Run
from layerbench.racing import Race
from support.records import record
from support.users_code import QUICKLY, cases_of, checked, failures

layers = keras.layers
X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)


@pytest.fixture(scope="module")
def attention(tmp_path_factory):
    """A file that our own reader refuses, with tokens and floats as its inputs."""
    tokens, extra = keras.Input((None,), name="tokens"), keras.Input((None, 4), name="extra")
    x = layers.Embedding(7, 4)(tokens) + extra
    model = keras.Model({"tokens": tokens, "extra": extra}, layers.MultiHeadAttention(2, 2)(x, x))
    model.save(path := tmp_path_factory.mktemp("keras") / "attention.keras")
    return path, model


def test_a_file_with_attention_is_verified_on_another_backend_with_its_gradients(attention):
    options = {"workload": {"batch_size": 2, "seq_length": 3}, "mode": "forward_backward", "variants": "jax+jit"}
    result = layerbench.race(attention[0], **options, **QUICKLY)
    assert result.winner == "keras jax+jit" and "KERAS_BACKEND=jax" in result.code, result
    assert "float64" not in " ".join(result.table.notes) and 0 < result.table.error.max() < 1e-5
    with pytest.raises(layerbench.UsageError, match="another backend"):
        _ = result.best


def test_a_file_goes_to_keras_only_if_our_reader_refuses_it_or_on_request(attention, tmp_path):
    keras.Sequential([keras.Input((4,)), layers.Dense(2)]).save(chain := str(tmp_path / "chain.keras"))
    assert as_network(chain, ["seed=1"]) == [f"workload.path={chain}", "seed=1"]
    assert as_network(chain, ["impl=keras"]) is None and as_network(str(attention[0]), []) is None
    variants = [case.variant for case in cases_of(tmp_path, chain)]
    assert variants[:4] == ["tensorflow", "tensorflow+jit", "jax", "jax+jit"]


def test_a_model_travels_with_its_own_layers_lambdas_and_state(tmp_path):
    class Twice(layers.Layer):
        def call(self, x):
            return 2 * x

    shift, norm = 3.0, layers.Normalization()
    norm.adapt(5 + X)
    parts = [norm, Twice(), layers.Lambda(lambda x: keras.ops.sin(x) + shift), layers.Dense(2)]
    model = keras.Sequential([keras.Input((3, 4)), *parts])
    results = checked(cases_of(tmp_path, model, X, variants=["tensorflow"], keys=["dtype=fp32,bf16"]))
    (_, exact, _), (narrow, rough, _) = results
    assert not any(failure or "reference_type" in [note.code for note in data.notes] for _, data, failure in results)
    np.testing.assert_allclose(exact.expected["y"], model(X), atol=1e-4)
    assert 0 < exact.stock_error < 1e-5 < 1e-4 < rough.stock_error

    jax_won = replace(narrow, source=replace(narrow.source, recipe=replace(narrow.source.recipe, variant="jax")))
    result = Race(Run([replace(record(ms=ms), case=case) for ms, case in ((1, jax_won), (2, narrow))]), model, (X,))
    with pytest.warns(UserWarning, match="best is keras tensorflow"):
        assert result.best(X).dtype == "bfloat16"
    assert model.layers[-1].compute_dtype == "float32"


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"class_name": "Lambda", "module": "keras.layers"}, "Lambda layer, which is code"),
        ({"class_name": "TorchModuleWrapper", "module": "keras.layers"}, "which is code"),
        ({"class_name": "Attention", "module": None, "registered_name": "Attention"}, "not one of Keras's own"),
        ({"class_name": "Dense", "module": "keras.layers", "registered_name": "mine>Dense"}, "not one of Keras's own"),
        ({"class_name": "Dense", "module": "keras_mine"}, "not one of Keras's own"),
        ({"class_name": "MyLayer"}, "not one of Keras's own"),
        ({"class_name": "__lambda__"}, "not one of Keras's own"),
        ({"class_name": "function", "module": "keras.utils", "config": "get_file"}, "the function 'get_file'"),
        ({"vocabulary": "words.txt"}, "vocabulary file"),
    ],
)
def test_a_file_that_holds_code_at_any_depth_is_refused_before_keras_loads_it(entry, message, attention, tmp_path):
    with zipfile.ZipFile(attention[0]) as given, zipfile.ZipFile(tmp_path / "m.keras", "w") as changed:
        config = json.loads(given.read("config.json"))
        config["config"]["layers"][-1]["config"]["kernel_initializer"] = [{"config": {}, **entry}]
        for name in given.namelist():
            changed.writestr(name, json.dumps(config) if name == "config.json" else given.read(name))
    with pytest.raises(layerbench.UsageError, match=message):
        cases_of(tmp_path, tmp_path / "m.keras")


def test_an_h5_file_is_raced_despite_keras_2s_options_unless_it_has_a_lambda(tmp_path):
    def saved(*parts):
        keras.Sequential([keras.Input((3,)), layers.Embedding(5, 2), *parts]).save(tmp_path / "m.h5")
        return tmp_path / "m.h5"

    with h5py.File(path := saved(), "r+") as file:
        file.attrs["model_config"] = file.attrs["model_config"].replace(
            '"mask_zero"', '"time_major": false, "mask_zero"'
        )
    ((_, data, failure),) = checked(cases_of(tmp_path, path, variants=["tensorflow"]))
    assert not failure and data.expected["y"].shape == (32, 3, 2) and set(data.inputs["x.0"].flat) == set(range(5))
    with pytest.raises(layerbench.UsageError, match="Lambda"):
        cases_of(tmp_path, saved(layers.Lambda(lambda x: x + 1)))


def test_tensorflows_functions_are_held_to_their_gradients(tmp_path):
    rivals = {"stock": lambda x: tf.tanh(x) * x, "stopped": lambda x: tf.tanh(x) * tf.stop_gradient(x)}
    assert set(failures(tmp_path, rivals, tf.constant(X), keys=["mode=forward_backward"])) == {"stopped"}
