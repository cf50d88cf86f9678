"""Flax models as subjects, in both of its APIs."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import layerbench
from layerbench.harness.subjects.adapters import adapter_for
from layerbench.harness.subjects.runner import Subject
from layerbench.impls.base import Unsupported
from layerbench.impls.notes import Note
from layerbench.models.dropins.jax import choice
from support.users_code import QUICKLY, cases_of, checked

nn, nnx = pytest.importorskip("flax.linen"), pytest.importorskip("flax.nnx")
X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
BACKWARD = ["mode=forward_backward"]


@pytest.fixture(autouse=True)
def _compiled_quickly():
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


def variables_of(model):
    """Without compiling its initialisers."""
    shapes, random = jax.eval_shape(lambda: model.init(jax.random.key(0), X, 2)), np.random.default_rng(0)
    return jax.tree.map(lambda x: random.normal(size=x.shape).astype(x.dtype), shapes)


class Tagger(nn.Module):
    @nn.compact
    def __call__(self, x, scale):
        return scale * nn.RNN(nn.GRUCell(4))(x)


class Block(nnx.Module):
    def __init__(self, share=1.0):
        rngs = nnx.Rngs(0)
        self.share, self.dense, self.dropout = share, nnx.Linear(4, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        y = self.dense(x)
        return self.dropout(self.share * y + (1 - self.share) * jax.lax.stop_gradient(y))


def test_a_linen_rnn_is_verified_in_float64(tmp_path):
    model = Tagger()
    variables = variables_of(model)
    ((case, data, failure),) = checked(cases_of(tmp_path, model, variables, X, 2, variants=["jit"]))
    assert not failure and not data.notes and 0 < data.stock_error < 1e-5
    fast = case.source.recipe.run(model, (variables, X, 2), {})["fast"]
    np.testing.assert_allclose(fast(variables, X, 2), data.expected["y"], atol=1e-5)


def test_an_nnx_model_is_held_to_the_gradients_of_its_own_parameters_with_dropout_off(tmp_path):
    rivals = {"stock": Block(), "short": Block(0.99)}
    (_, data, failure), (_, _, short) = checked(cases_of(tmp_path, rivals, X, keys=BACKWARD))
    assert not failure and "grad.dense" in short and data.expected["y"].all()
    assert {name for name in data.expected if name.startswith("grad")} == {"grad.dense.bias", "grad.dense.kernel"}


def test_an_nnx_model_in_a_narrow_row_computes_in_that_type_and_is_left_as_it_was(tmp_path):
    (model := Block()).eval()
    for case, data, failure in checked(cases_of(tmp_path, model, X, keys=["dtype=bf16"])):
        assert not failure and data.stock_error > 1e-4
        x = jax.numpy.asarray(X, "bfloat16")
        assert case.source.recipe.run(model, (x,), {})["fast"](x).dtype == "bfloat16"
    assert model.dense.kernel[...].dtype == np.float32


@pytest.mark.parametrize("api", ["linen", "nnx"])
def test_on_a_gpu_an_rnn_gets_our_kernels_and_the_row_is_refused_if_they_do_not_run(api, tmp_path, monkeypatch):
    monkeypatch.setattr(choice, "PLATFORM", SimpleNamespace(refusal=lambda: Note("device", "There is no GPU.")))
    monkeypatch.setattr(choice, "LOG", {})
    model, args = nnx.RNN(nnx.GRUCell(4, 4, rngs=nnx.Rngs(0))), (X,)
    if api == "linen":
        model, args = Tagger(), (variables_of(Tagger()), X, 2)
    cases = cases_of(tmp_path, model, *args, keys=["device=gpu"])
    assert [case.variant for case in cases] == ["eager", "jit", "accelerate+jit"]
    problem = cases[-1].work().problem
    on_host = replace(problem, recipe=replace(problem.recipe, device="cpu"))
    with pytest.raises(Unsupported, match=r"ran no RNN on our kernels.*no GPU"):
        Subject("accelerate+jit").prepare(on_host).notes()


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["forward", "forward_backward"])
def test_our_kernels_are_verified_in_a_flax_model(mode):
    variables = (model := Tagger()).init(jax.random.key(0), X, 2)
    result = layerbench.race(model, variables, X, 2, mode=mode, variants="accelerate+jit", timing=QUICKLY["timing"])
    assert result.winner == "jax accelerate+jit", result
    np.testing.assert_allclose(result.best(variables, X, 2), model.apply(variables, X, 2), atol=1e-2)


def test_the_dropout_of_nnx_attention_is_turned_off_too(tmp_path):
    model = nnx.MultiHeadAttention(2, 4, dropout_rate=0.5, decode=False, deterministic=False, rngs=nnx.Rngs(0))
    ((_, data, failure),) = checked(cases_of(tmp_path, model, X, variants=["jit"]))
    assert failure is None and model.dropout_rate == 0.5
    assert data.expected["y"] == pytest.approx(np.asarray(model(X, deterministic=True)), abs=1e-5)


@pytest.mark.parametrize("build", [Block, lambda: nnx.BatchNorm(4, rngs=nnx.Rngs(0))])
def test_a_note_says_that_jit_does_not_advance_the_state_of_an_nnx_model_in_training(build):
    model, notes = build(), adapter_for("jax").notes
    assert [note.code for note in notes(model, "jit")] == ["training"] and not notes(model, "eager")
    model.eval()
    assert not notes(model, "jit")


def test_a_linen_model_needs_its_variables_as_the_first_input():
    model = Tagger()
    for subject in (model, model.bind(variables_of(model))):
        with pytest.raises(layerbench.UsageError, match=r"race\(model, variables, x\)"):
            layerbench.race(subject, X, 2, **QUICKLY)
