"""The peers do no work in inference that our engine has done beforehand."""

import pytest

from layerbench.impls.base import Problem
from layerbench.impls.folding import Folding
from layerbench.impls.layers import Add, BatchNorm, Conv2D, Network
from layerbench.impls.numpy import Numpy
from support.branched import BLOCKS, BRANCHED, RELU, graph
from support.isolated import Subject, verify_fused, verify_twice
from support.subjects import parameter


def norms(network):
    return {index for index, layer in enumerate(network.layers) if isinstance(layer, BatchNorm)}


@pytest.mark.parametrize("mode", ["forward", "train_step"])
@pytest.mark.parametrize(
    "network",
    [
        BLOCKS,
        BRANCHED["residual"],
        graph((1, 3, 3, 2), Conv2D(2, 1), BatchNorm(), (Add(), 0, 1)),
        Network((1, 3, 3, 2), (Conv2D(2, 1), BatchNorm())),
    ],
)
def test_a_peer_is_left_the_batch_norms_that_the_engine_runs(network, mode):
    problem = Problem(network, mode=mode)
    run = {stage.index for stage in Numpy().prepare(problem).stages}
    assert norms(Folding(problem).problem.network) == norms(network) & run


@pytest.mark.parametrize("subject", [parameter(Subject("torch.Torch", "torch", "cpu"))])
@pytest.mark.parametrize(
    ("network", "calls"),
    [
        (BLOCKS, (3, 3)),
        (BRANCHED["residual"], (0, 2)),
        (graph((2, 5, 4, 3), Conv2D(3, 2, padding="same"), RELU, Conv2D(3, 1), RELU, (Add(), 2, 3), RELU), (1, 0)),
        (graph((2, 5, 4, 3), Conv2D(1, 1), (Add(), 0, -1), RELU), (0, 0)),
    ],
)
def test_pytorch_gives_a_convolution_its_add_and_its_relu_where_nothing_else_reads_between(subject, network, calls):
    assert subject.call(verify_fused, Problem(network)) == (None, *calls)


@pytest.mark.parametrize(
    "subject",
    [parameter(Subject(f"{name.lower()}.{name}", name.lower(), "gpu", {"graph": True})) for name in ("Jax", "Torch")],
)
@pytest.mark.parametrize("dtype", ["fp32", "tf32", "fp16", "bf16"])
def test_folded_and_fused_blocks_match_the_reference_on_a_gpu(subject, dtype):
    verdicts = subject.call(verify_twice, Problem(BLOCKS, dtype, "forward", "gpu"))
    assert [verdict.failure for verdict in verdicts] == [None, None]
