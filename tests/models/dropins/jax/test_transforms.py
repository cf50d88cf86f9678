"""`layerbench.jax` under JAX's transformations, with our kernels emulated. test_parity.py checks the scan itself."""

import re
import sys
from functools import partial
from unittest import mock

import pytest

pytest.importorskip("cupy")

from support.dropins.on_jax import Emulator, assert_close, reasons, running_on  # isort: skip

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from layerbench.impls.base import refusal
from layerbench.jax import explain, gru, lstm
from layerbench.models.dropins.jax import callback, choice, primitives
from layerbench.models.dropins.jax.callback import Platform
from support.dropins.helpers import entries
from support.emulator import needs_compiler

pytestmark = [needs_compiler, pytest.mark.xdist_group("drop-in-jax")]
RANDOM = np.random.default_rng(0)
WHERE = ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)]


def draw(*shape):
    return RANDOM.uniform(-0.6, 0.6, shape).astype(np.float32)


W = {"input_kernel": draw(3, 20), "recurrent_kernel": draw(5, 20), "input_bias": draw(20)}
X, MANY = draw(2, 3, 3), draw(2, 2, 3, 3)
STATE, RESETS = (draw(2, 5), draw(2, 5)), RANDOM.random((2, 2, 3)) < 0.4


def loss(w, x, **options):
    y, (_, c) = lstm(x, w, **options)
    return jnp.sin(y).sum() + c.sum()


def two_pulls():
    y, pull = jax.vjp(lambda w: lstm(X, w)[0], W)
    return pull(y), pull(jnp.ones_like(y))


def in_a_loop(w):
    return jax.lax.scan(lambda total, x: (total + loss(w, x), None), 0.0, MANY)[0]


def mapped_loss(w):
    return jax.vmap(partial(loss, w))(X).sum()


def mapped_resets():
    return jax.vmap(lambda resets: lstm(X, W, STATE, resets=resets), in_axes=2, out_axes=1)(RESETS.transpose(1, 2, 0))


TRANSFORMS = {
    "two pulls": (two_pulls, 3, None),
    "grad of scan": (lambda: jax.grad(in_a_loop)(W), 4, None),
    "grad of checkpoint": (lambda: jax.value_and_grad(jax.checkpoint(partial(loss)), (0, 1))(W, X), 3, None),
    "grad of vmap": (lambda: jax.grad(mapped_loss)(W), 2, None),
    "vmap of resets": (mapped_resets, 1, None),
    "vmap of grad": (lambda: jax.vmap(jax.grad(loss), (None, 0))(W, MANY), 0, primitives.MAPPED),
    "vmap of weights": (
        lambda: jax.vmap(partial(lstm, X))(jax.tree.map(lambda w: np.stack([w, -w]), W)),
        0,
        primitives.MAPPED,
    ),
    "jvp": (lambda: jax.jvp(partial(loss, W), (X,), (X,)), 1, primitives.DERIVED),
    "grad of grad": (lambda: jax.grad(lambda x: (jax.grad(loss, 1)(W, x) ** 2).sum())(X), 0, primitives.DERIVED),
}
"""Each with the number of passes that the kernels run, and the reason for anything that the scan does."""


@pytest.mark.parametrize("where", WHERE)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transformation_gives_the_scans_results(name, where):
    function, count, reason = TRANSFORMS[name]
    with running_on("cpu"):
        expected = jax.jit(lambda: function())()
    with running_on(where) as passes:
        assert_close(jax.jit(lambda: function())(), expected)
        assert len(passes) in entries(count, where) and reasons() == {reason} - {None}


@pytest.mark.parametrize("where", WHERE)
def test_gradients_are_right_where_xla_ignores_the_alias_of_the_saved_gates(where):
    with running_on("cpu"):
        expected = jax.jit(jax.grad(loss))(W, X)
    unaliased = mock.patch.object(callback, "buffer_callback", lambda *given, **alias: buffer_callback(*given))
    with running_on(where) as passes, unaliased:
        assert_close(jax.jit(jax.grad(loss))(W, X), expected)
    assert len(passes) == 2


@pytest.mark.parametrize("where", WHERE)
def test_saved_gates_outlive_a_backward_pass_without_jit(where):
    with running_on(where) as passes:
        y, pull = jax.vjp(lambda w: lstm(X, w)[0], W)
        first, second = jax.device_get((pull(y), pull(y)))
    assert len(passes) in entries(3, where) and jax.tree.all(jax.tree.map(np.array_equal, first, second))


@pytest.mark.gpu
def test_a_program_that_xla_replays_reads_each_calls_own_inputs():
    inputs = [draw(*X.shape) for _ in range(12)]
    with running_on("cpu"):
        expected = list(map(partial(jax.jit(jax.grad(loss)), W), inputs))
    with running_on("gpu") as passes:
        step, weights = jax.jit(jax.grad(partial(loss))), jax.device_put(W)
        for x, wanted in zip(inputs, expected, strict=True):
            assert_close(jax.device_get(step(weights, jax.device_put(x))), wanted)
    assert 0 < len(passes) < 2 * len(inputs)


def test_an_exported_program_runs_without_our_kernels():
    function = jax.jit(lambda w, x: jax.value_and_grad(loss)(w, x))
    with running_on("emulator") as passes:
        exported = jax.export.export(function, platforms=["cpu"])(W, X)
        got = jax.device_get(exported.call(W, X))
        assert not passes and reasons() == {choice.EXPORTED} and "callback" not in exported.mlir_module()
        assert_close(got, function(W, X))
        assert len(passes) == 2


def test_a_program_for_another_device_gets_the_scan():
    with running_on("emulator"):
        lowered = jax.jit(partial(lstm, weights=W)).trace(X).lower(lowering_platforms=("tpu",))
        assert reasons() == {choice.ELSEWHERE} and "callback" not in lowered.as_text()


def test_for_cuda_the_backward_pass_tells_xla_that_it_overwrites_the_scratch():
    with running_on("emulator"), mock.patch.object(choice, "lowering_refusal", lambda module: None):
        text = jax.jit(jax.grad(partial(loss))).trace(W, X).lower(lowering_platforms=("cuda",)).as_text()
    forward, backward = (line for line in text.splitlines() if "@xla_buffer_python_gpu_callback" in line)
    assert "output_operand_alias<" not in forward and "output_tuple_indices = [0], operand_index = 0" in backward


def test_float64_meshes_symbolic_shapes_and_empty_inputs_get_the_scan():
    with running_on("emulator"):
        with jax.enable_x64():
            assert jax.eval_shape(lstm, X.astype(np.float64), W)[0].dtype == np.float64
        mesh, split = jax.sharding.Mesh(jax.devices("cpu")[:1], "rows"), jax.P("rows")
        jax.eval_shape(jax.shard_map(partial(lstm, weights=W), mesh=mesh, in_specs=split, out_specs=split), X)
        jax.eval_shape(lstm, jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, 3"), np.float32), W)
        assert jax.eval_shape(lstm, X[:, :0], W)[0].shape == (2, 0, 5)
        assert reasons() == {choice.FLOAT64, choice.SHARDED, choice.EXPORTED, choice.OTHER_SIZE}


class Misdirected(Emulator):
    """The kernels write their output where nobody reads it."""

    elsewhere = np.zeros(1 << 10)

    def address(self, buffer):
        return self.elsewhere.ctypes.data if buffer.writeable and buffer.shape == (3, 2, 5) else super().address(buffer)


class Changed(Emulator):
    def stream(self, context):
        return context.no_such_attribute


class WithoutCupy(Emulator):
    open = Platform.open


@pytest.mark.parametrize(
    ("platform", "cause"),
    [(Misdirected, "failed a check against the reference: y"), (Changed, "no_such_attribute"), (WithoutCupy, "CuPy")],
)
def test_a_callback_that_does_not_work_is_found_out_and_the_scan_runs(platform, cause, capsys, monkeypatch):
    if platform is WithoutCupy:
        monkeypatch.setitem(sys.modules, "layerbench.models.dropins.gpu", None)
    with running_on("cpu"):
        expected = jax.jit(lambda: lstm(X, W))()
    with running_on(platform()) as passes, pytest.warns(UserWarning, match=cause):
        assert_close(jax.jit(lambda: lstm(X, W))(), expected)
        explain()
    assert not passes
    assert re.match(
        rf"LSTM\(3, 5\), 3 steps, batch 2, fp32, forward: lax.scan. .*{cause}", capsys.readouterr().out, re.S
    )


@pytest.mark.filterwarnings("error")
def test_a_layer_that_the_kernels_refuse_trains_on_the_scan_without_a_warning():
    class Small(Emulator):
        def open(self, dtype):
            raise refusal("size", "It does not fit.")

    with running_on("cpu"):
        expected = jax.jit(lambda: jax.grad(loss)(W, X))()
    with running_on(Small()):
        assert_close(jax.jit(lambda: jax.grad(loss)(W, X))(), expected)
        assert reasons() == {"It does not fit."}


def test_padding_may_hold_nan_and_a_batch_may_have_several_axes():
    lengths = np.array([[3, 1], [0, 2]])
    mask = np.arange(3) < lengths[..., None]
    gradient = jax.jit(jax.value_and_grad(loss))
    with running_on("cpu"):
        got = gradient(W, np.where(mask[..., None], MANY, np.nan), lengths=lengths)
        assert_close(got, gradient(W, MANY.reshape(4, 3, 3), mask=mask.reshape(4, 3)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: lstm(W, X), TypeError, "x comes first"),
        (lambda: lstm(X[0, 0], W), ValueError, r"Give \(batch, time, features\)"),
        (lambda: gru(X, W), ValueError, r"Give \(hidden, 3 \* hidden\)"),
        (lambda: lstm(X[..., :2], W), ValueError, r"input_kernel has shape \(3, 20\).*\(2, 20\)"),
        (lambda: lstm(X, {**W, "bias": draw(20)}), ValueError, "weights has .*bias. Give input_kernel"),
        (lambda: lstm(X, {"ii": {"kernel": draw(3, 5)}}), ValueError, "use layerbench.jax.RNN"),
        (lambda: lstm(X, (W, W, W)), TypeError, "a pair"),
        (lambda: lstm(X, (W, {**W, "input_bias": None})), ValueError, "different biases"),
        (lambda: lstm(X, W, STATE[0]), TypeError, r"Give \(h, c\)"),
        (lambda: lstm(X, (W, W), STATE), ValueError, r"state h has shape \(2, 5\).*\(2, 2, 5\)"),
        (lambda: lstm(X, W, mask=RESETS[0].T), ValueError, r"mask has shape \(3, 2\)"),
        (lambda: lstm(X, W, resets=X[..., 0]), TypeError, "Give booleans"),
        (lambda: lstm(X, W, lengths=[1.0, 2.0]), TypeError, "Give integers"),
        (lambda: lstm(X.astype(np.complex64), W), TypeError, "cannot compute in complex64"),
    ],
)
def test_bad_arguments_are_refused_with_what_to_give(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call)
