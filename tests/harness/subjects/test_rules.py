"""The rules of docs/race.md for what is right, on NumPy's and JAX's functions."""

import numpy as np
import pytest

from layerbench.harness.subjects.inputs import varied
from layerbench.impls.base import Unsupported
from support.users_code import failures, note_codes

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(16, 16)).astype(np.float32)
TOKENS = RANDOM.integers(100, size=(4, 9))


def test_integers_and_booleans_must_match_exactly(tmp_path):
    def one_off(tokens):
        counts = np.cumsum(tokens, 1) + 10**9
        counts[0, 0] += 1
        return counts, tokens > 50

    rivals = {
        "stock": lambda tokens: (np.cumsum(tokens, 1) + 10**9, tokens > 50),
        "honest": lambda tokens: (tokens @ np.triu(np.ones((9, 9), int)) + 10**9, ~(tokens <= 50)),
        "integer": one_off,
        "boolean": lambda tokens: (np.cumsum(tokens, 1) + 10**9, tokens >= TOKENS[0, 0]),
    }
    assert set(failures(tmp_path, rivals, TOKENS)) == {"integer", "boolean"}


def test_an_index_may_differ_where_rounding_decides_it(tmp_path):
    ties = np.repeat(X[:, :1], 2, 1)
    rivals = {"first": lambda x: x.argmax(1), "last": lambda x: 1 - x[:, ::-1].argmax(1)}
    assert not failures(tmp_path, rivals, ties)
    assert set(failures(tmp_path, {"max": rivals["first"], "min": lambda x: x.argmin(1)}, X)) == {"min"}


def test_an_infinity_must_be_in_the_same_place_with_the_same_sign(tmp_path):
    fills = {"stock": -np.inf, "same": -np.inf, "finite": -1e30, "positive": np.inf, "nan": np.nan}
    rivals = {name: lambda x, fill=fill: np.where(x > 0, x, fill) for name, fill in fills.items()}
    assert set(failures(tmp_path, rivals, X)) == {"finite", "positive", "nan"}


@pytest.mark.parametrize("fill", [lambda x: -1e4, lambda x: -1e9, lambda x: np.finfo(x.dtype).min])
def test_a_masks_fill_value_does_not_hide_errors_in_the_other_entries(fill, tmp_path):
    rivals = {
        "stock": lambda x: np.where(X > 1, fill(x), np.tanh(x)),
        "honest": lambda x: np.where(X > 1, fill(x), np.sinh(x) / np.cosh(x)),
        "rough": lambda x: np.where(X > 1, fill(x), np.tanh(x) * 1.001),
        "unmasked": np.tanh,
    }
    assert set(failures(tmp_path, rivals, X)) == {"rough", "unmasked"}
    assert "same_results" not in note_codes(tmp_path, rivals["stock"], X)


def test_a_function_of_a_floats_bits_is_its_own_reference(tmp_path):
    rivals = {"stock": lambda x: x.view(np.int32) >> 16, "honest": lambda x: x.view(np.int32) // 2**16}
    assert set(failures(tmp_path, rivals | {"short": lambda x: x.view(np.int32) >> 15}, X)) == {"short"}
    assert note_codes(tmp_path, rivals, X) == {"reference_type"}


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_seeded_noise_that_float64_draws_otherwise_does_not_widen_the_tolerance(dtype, tmp_path):
    def noise(x):
        return np.random.default_rng(0).random(x.shape, np.float64 if x.dtype == np.float64 else np.float32)

    rivals = {
        "stock": lambda x: x + noise(x).astype(x.dtype),
        "honest": lambda x: noise(x).astype(x.dtype) + x,
        "none": lambda x: x + 0.5,
    }
    assert set(failures(tmp_path, rivals, X, keys=[f"dtype={dtype}"])) == {"none"}


@pytest.mark.parametrize("axis", [0, None])
@pytest.mark.parametrize("mean", [700, 2000, 10**5])
def test_an_ill_conditioned_function_is_still_held_to_float64(mean, axis, tmp_path):
    def variance(x):
        return np.square(x + mean).mean(axis) - np.square((x + mean).mean(axis))

    assert not failures(tmp_path, {"stock": variance, "exact": lambda x: x.var(axis)}, X)
    assert "reference_type" not in note_codes(tmp_path, variance, X)


def test_an_input_may_hold_nan(tmp_path):
    rivals = {"stock": lambda x: np.nansum(x, 0), "mine": lambda x: np.nan_to_num(x).sum(0)}
    assert not failures(tmp_path, rivals, np.where(X > 1, np.nan, X))


def test_an_output_that_is_missing_or_has_another_shape_is_wrong(tmp_path):
    rivals = {"stock": lambda x: {"a": x + 1, "b": -x}, "missing": lambda x: {"a": x + 1}}
    rivals["shape"] = lambda x: {"a": x + 1, "b": -x.ravel()}
    found = failures(tmp_path, rivals, X)
    assert "y.b is missing" in found["missing"] and "y.b has shape" in found["shape"] and len(found) == 2


def test_a_reference_of_the_users_own_can_make_the_first_rival_wrong(tmp_path):
    rivals = {"rough": lambda x: x / (1 + abs(x)), "exact": lambda x: np.sinh(x) / np.cosh(x)}
    assert set(failures(tmp_path, rivals, X, reference=np.tanh)) == {"rough"}


@pytest.mark.parametrize(
    ("subject", "code"),
    [
        (lambda x: x + np.random.default_rng().normal(size=x.shape), "random"),
        (lambda x, calls=[]: calls.append(1) or x * 1.001 ** len(calls), "state"),
        (lambda x: np.where(x > 0, x, np.nan), "nan"),
        (lambda x: np.negative(x, out=x), "changed_input"),
        (lambda x: None, "no_output"),
    ],
)
def test_a_subject_with_no_one_right_answer_is_refused_with_advice(subject, code, tmp_path):
    with pytest.raises(Unsupported) as caught:
        failures(tmp_path, subject, X)
    assert caught.value.args[0].code == code and caught.value.args[0].advice


def test_an_example_that_could_hide_a_cache_gets_a_note(tmp_path):
    assert note_codes(tmp_path, np.cumsum, np.arange(9)) == {"same_results"}
    assert not note_codes(tmp_path, np.cumsum, np.ones(9))


@pytest.mark.parametrize(
    ("stock", "honest", "inputs"),
    [
        (np.arccosh, lambda x: np.log(x + np.sqrt(x * x - 1)), [1.01 + abs(X)]),
        (np.linalg.eigvalsh, lambda a: np.linalg.eigvalsh(a, "U"), [X + X.T]),
        (lambda a, x: a @ x, lambda a, x: np.tril(a) @ x, [np.tril(X), X]),
        (np.searchsorted, lambda edges, x: (edges < x[..., None]).sum(-1), [np.linspace(-2, 2, 9), X]),
        (lambda x, keep: x * keep, lambda x, keep: np.where(keep == 1, x, 0), [X, (X.T > 0).astype(np.float32)]),
        (np.fft.fft, lambda x: np.fft.ifft(x.conj(), norm="forward").conj(), [X + 1j * X.T]),
        (lambda p: p[:, 1:].sum(1), lambda p: 1 - p[:, 0], [abs(X) / abs(X).sum(1, keepdims=True)]),
        (lambda u: ((u - u[0]) ** 2).sum(1), lambda u: 2 - 2 * u @ u[0], [X / np.linalg.norm(X, axis=1)[:, None]]),
        (lambda ids: X[ids.astype(int)], lambda ids: X[ids.round().astype(int)], [np.float32(TOKENS % 16)]),
    ],
    ids=["range", "symmetric", "triangular", "sorted", "mask", "complex", "probabilities", "unit", "whole"],
)
def test_a_rival_may_rely_on_the_domain_of_the_example(stock, honest, inputs, tmp_path):
    assert not failures(tmp_path, {"stock": stock, "honest": honest}, *inputs)
    assert "same_results" not in note_codes(tmp_path, stock, *inputs)


@pytest.mark.parametrize("roll_floats", [False, True])
def test_varied_inputs_differ_at_each_turn_and_stay_in_their_domain(roll_floats):
    example = {"x": X, "positive": 2 + abs(X), "tokens": TOKENS, "lengths": np.array([9, 5, 2]), "mask": X > 0}
    turns = [varied(example, turn, "fp32", roll_floats) for turn in range(1, 50)]
    assert len({turn["x"].tobytes() for turn in turns}) == len(turns)
    assert not np.array_equal(turns[0]["tokens"], TOKENS)
    for turn in turns:
        assert all((turn[name].dtype, turn[name].shape) == (x.dtype, x.shape) for name, x in example.items())
        assert example["positive"].min() <= turn["positive"].min() < turn["positive"].max() < example["positive"].max()
        assert sorted(map(tuple, turn["tokens"])) == sorted(map(tuple, TOKENS))
        assert all(np.array_equal(turn[name], example[name]) for name in ("lengths", "mask"))


def test_jax_functions_are_held_to_their_gradients(tmp_path):
    jax = pytest.importorskip("jax")
    rivals = {
        "stock": lambda x: jax.numpy.tanh(x) * x,
        "honest": lambda x: x * (2 * jax.nn.sigmoid(2 * x) - 1),
        "stopped": lambda x: jax.numpy.tanh(x) * jax.lax.stop_gradient(x),
    }
    assert set(failures(tmp_path, rivals, X, keys=["mode=forward_backward"])) == {"stopped"}
    assert not jax.config.jax_enable_x64


def test_noise_from_a_jax_key_does_not_widen_the_tolerance(tmp_path):
    jax = pytest.importorskip("jax")

    def noisy(key, x, share=1.0):
        return share * x + jax.random.normal(key, x.shape)

    rivals = {"stock": noisy, "same": jax.jit(noisy), "short": lambda key, x: noisy(key, x, 0.99)}
    assert set(failures(tmp_path, rivals, jax.random.key(0), jax.numpy.asarray(X))) == {"short"}


@pytest.mark.parametrize("growth", [1.0, 1e-3])
def test_an_input_object_that_each_call_changes_is_a_state_and_not_noise(growth, tmp_path):
    class Cache:
        length = 1.0

    def decode(x, cache):
        cache.length += growth
        return x * cache.length

    with pytest.raises(Unsupported, match="keeps a state"):
        failures(tmp_path, decode, np.linspace(1, 2, 8, dtype=np.float32), Cache())
