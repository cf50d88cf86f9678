"""Our convolution, matrix product and MLP kernels on a GPU, at sizes that fill it."""

import numpy as np
import pytest

pytest.importorskip("cupy")

import cupy

from layerbench.impls.base import Problem
from layerbench.impls.cuda import Cuda
from layerbench.impls.layers import Activation, Conv2D, Dense, MatMul, Pool
from layerbench.impls.verify.check import verify
from layerbench.impls.verify.testdata import make_test_data
from layerbench.models.networks import blur_mlp, mnist_cnn
from support.networks import FUSED, MLPS, RELU, net

pytestmark = pytest.mark.gpu

CASES = {
    "mnist_cnn": (net((100, 28, 28, 1), *mnist_cnn()), "fp32", "train_step"),
    "large_tiles": (net((2000, 700), MatMul(1500)), "fp16", "forward_backward"),
    "long_sums": (net((40, 90, 70, 3), Conv2D(24, 5, 2, "same"), RELU, Pool("max", 3)), "fp32", "forward_backward"),
    "one_image": (
        net((1, 14, 14, 256), *4 * (Conv2D(1024, 1), RELU, Conv2D(256, 1), Conv2D(256, 3, 1, 1))),
        "tf32",
        "forward",
    ),
    "depthwise": (net((8, 30, 30, 48), Conv2D(48, 3, groups=48)), "tf32", "forward_backward"),
    **{f"blur_mlp_{rows}": (net((rows, 625), *blur_mlp()), "tf32", "forward") for rows in (1, 500, 9000, 20001)},
    "blur_mlp_fp16": (net((20001, 625), *blur_mlp()), "fp16", "forward"),
    "widest_mlp": (net((20001, 1001), *3 * (Dense(128), Activation("tanh")), Dense(7)), "bf16", "forward"),
    **{name: (network, "bf16", "forward_backward") for name, network in FUSED.items()},
    **{name: (network, "tf32", "forward") for name, network in MLPS.items()},
}


@pytest.mark.parametrize("name", CASES)
def test_results_match_the_reference_and_repeat_bit_for_bit(name):
    problem = Problem(*CASES[name], "gpu")
    test_data, prepared = make_test_data(problem, xp=cupy), Cuda(graph=True).prepare(problem)
    results = []
    for _ in range(3):
        assert verify(prepared, problem, test_data).failure is None
        results.append(prepared.results())
    assert all(np.array_equal(values, later[tensor]) for tensor, values in results[0].items() for later in results[1:])


@pytest.mark.parametrize(("transfers", "dtype"), [("pageable", "fp32"), ("pinned", "bf16")])
def test_with_transfers_a_step_itself_moves_the_inputs_and_outputs(transfers, dtype):
    problem = Problem(net((33, 20), Dense(9)), dtype, "forward_backward", "gpu")
    test_data, prepared = make_test_data(problem), Cuda(graph=True, transfers=transfers).prepare(problem)
    prepared.load(test_data.weights, test_data.inputs)
    assert not prepared.backend.download(prepared.chain.inputs["x"]).any()
    assert verify(prepared, problem, test_data).failure is None


def test_a_kernel_that_starts_early_still_waits_for_a_memset_before_it():
    problem = Problem(net((4096, 512), MatMul(64)), "fp16", "forward", "gpu")
    test_data, engine = make_test_data(problem), Cuda().prepare(problem)
    backend, chain = engine.backend, engine.chain
    replay = backend.capture([backend.fill_bytes(chain.inputs["x"], 0), *chain.forward()])
    engine.load(test_data.weights, test_data.inputs)
    replay()
    assert not engine.results()["y"].any()
