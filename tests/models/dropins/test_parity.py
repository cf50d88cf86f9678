"""The drop-ins of PyTorch, JAX and Keras against the float64 reference: outputs, states and every gradient."""

import pytest

pytest.importorskip("cupy")

from layerbench.impls.base import Problem
from layerbench.impls.layers import RNN, Network
from support.dropins import parity
from support.dropins.helpers import with_keras
from support.emulator import needs_compiler

pytestmark = [needs_compiler, pytest.mark.xdist_group("drop-in-jax")]
FRAMEWORKS = ("torch", "jax", "keras-torch", "keras-jax")


def networks(steps, batch, inputs, hidden):
    """Their biases are those that every framework can have."""
    shape, lengths = (steps, batch, inputs), tuple(steps - row % steps for row in range(batch))
    lstm, gru = RNN("lstm", hidden, bias="input", states=True), RNN("gru", hidden, bidirectional=True, states=True)
    return {
        "lstm": Network(shape, (lstm,)),
        "bigru-lengths": Network(shape, (gru,), lengths),
        "lstm-mask": Network(shape, (lstm,), mask_rate=0.3),
        "bigru-resets-mask": Network(shape, (gru,), reset_rate=0.3, mask_rate=0.3),
    }


SMALL, LARGE = networks(4, 3, 3, 5), networks(50, 19, 72, 200)


def cases():
    for framework in FRAMEWORKS:
        names = [name for name, network in SMALL.items() if network.resets is None or "keras" not in framework]
        for name in names:
            for dtype in ("fp32", "tf32", "fp16", "bf16"):
                yield pytest.param(framework, name, dtype, "gpu", marks=pytest.mark.gpu)
            yield framework, name, "fp32", "emulator"
        if framework == "jax":
            yield framework, "lstm", "bf16", "emulator"
            yield from ((framework, name, "fp32", "cpu") for name in ("lstm-mask", "bigru-resets-mask"))


@pytest.mark.parametrize(("framework", "name", "dtype", "where"), list(cases()))
def test_results_match_the_reference(framework, name, dtype, where):
    problem = Problem((LARGE if where == "gpu" else SMALL)[name], dtype, "forward_backward")
    framework, _, backend = framework.partition("-")
    if backend:
        verdict = with_keras(backend, "parity.verdict", framework, problem, where)
    else:
        pytest.importorskip(framework)
        verdict = parity.verdict(framework, problem, where)
    assert verdict == (None, where != "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize(("framework", "dtype"), [("torch", "tf32"), ("jax", "fp16")])
@pytest.mark.parametrize("name", ["bigru-lengths", "lstm-mask"])
def test_a_large_batch_matches_the_reference(framework, dtype, name):
    pytest.importorskip(framework)
    problem = Problem(networks(6, 804, 72, 392)[name], dtype, "forward_backward")
    assert parity.verdict(framework, problem, "gpu") == (None, True)
