"""How the engine runs branches: what it fuses, which buffers it shares, and our kernels for joins in the emulator."""

import math
from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("cupy")

from layerbench.impls.base import Problem
from layerbench.impls.cuda import Cuda
from layerbench.impls.cuda.basic import make_basic_op
from layerbench.impls.cuda.basic.op import FOLDER
from layerbench.impls.cudnn import Cudnn
from layerbench.impls.engine import arena, memory
from layerbench.impls.engine.gpu import ADD_UP_SOURCE
from layerbench.impls.layers import (
    Activation,
    Add,
    BatchNorm,
    Concatenate,
    Conv2D,
    Dense,
    GlobalPool,
    Multiply,
    Network,
    Reshape,
)
from layerbench.impls.numpy import Numpy
from layerbench.impls.rounding import round_up
from layerbench.impls.runtime.nvrtc import compile_file
from layerbench.impls.verify.check import verify
from layerbench.impls.verify.testdata import make_test_data
from support.branched import BLOCKS, BRANCHED, RELU, TANH, graph
from support.emulator import emulated_engine, emulating, needs_compiler

IMAGES = (3, 9, 7, 16)
SQUEEZED = (GlobalPool("average"), Reshape((1, 1, -1)))
JOINS = {
    "add_relu": (graph(IMAGES, TANH, (Add(), 0, -1), RELU), "fp16"),
    "many_branches": (graph((5, 3), TANH, (Add(), *[0, -1] * 4), (Multiply(), 1, 0, -1)), "fp32"),
    "repeated_pixels": (graph(IMAGES, *SQUEEZED, (Multiply(), -1, 1), (Add(), 1, 2)), "fp16"),
    "repeated_both_ways": (
        graph((2, 1, 1, 5), Reshape((5, 1, 1)), (Multiply(), 0, -1), (Reshape((1, 5, 1)), -1), (Add(), 1, 2, 0)),
        "fp32",
    ),
    "each_axis": (
        graph(IMAGES, TANH, (Concatenate(), 0, -1, 0), (Concatenate(1), 1, 1), (Concatenate(2), 2, 2)),
        "fp16",
    ),
    "norm_relu": (graph((40, 9, 16), BatchNorm(), RELU, (Add(), 1, -1)), "fp16"),
    "norm_add_relu": (graph((700, 12), BatchNorm(), (Add(), 0, -1), RELU, BatchNorm(), RELU), "fp32"),
    "steps": (graph((4, 3, 5), TANH, (Concatenate(1), 0, -1), (Concatenate(), 1, 1)), "fp32"),
}


def spans(engine):
    return [(stage.index, stage.last) for stage in engine.stages]


@needs_compiler
@pytest.mark.parametrize("name", JOINS)
def test_our_kernels_for_joins_and_forks_match_the_reference(name):
    network, dtype = JOINS[name]
    for mode in ("forward", "forward_backward", "train_step")[: 2 + bool(network.trainable_shapes())]:
        problem = Problem(network, dtype, mode)
        assert verify(emulated_engine(problem, make_basic_op), problem, make_test_data(problem)).failure is None, mode


@pytest.mark.parametrize("dtype", ["fp64", "bf16"])
def test_the_kernels_compile(dtype):
    assert compile_file(FOLDER / "joins.cu", "sm_80", dtype, {"WIDTH": 2}).cubin
    assert compile_file(FOLDER / "rectified_norm.cu", "sm_80", dtype, {"WIDTH": 2}).cubin
    assert compile_file(ADD_UP_SOURCE, "sm_80", dtype, {}).cubin


def test_fusion_stops_at_a_fork_and_at_a_join():
    followers = []

    def make_op(setting):
        followers.append(len(setting.following))
        return Numpy().make_op(setting)

    network = graph((2, 3), Dense(3), RELU, Dense(3), RELU, (Add(), 3, 1), RELU, Dense(1))
    emulated_engine(Problem(network), make_op)
    assert followers == [1, 0, 1, 0, 2, 1, 0]


def test_batch_norm_is_folded_only_in_inference_on_a_network_with_branches():
    network, chain = BRANCHED["residual"], Network((1, 3, 3, 2), (Conv2D(2, 1), BatchNorm()))
    assert {(0, 1), (5, 6)} <= set(spans(Numpy().prepare(Problem(network))))
    assert all(first == last for first, last in spans(Numpy().prepare(Problem(network, mode="train_step"))))
    assert spans(Numpy().prepare(Problem(chain))) == [(0, 0), (1, 1)]


def test_a_convolution_that_another_layer_reads_keeps_its_batch_norm_apart():
    problem = Problem(graph((1, 3, 3, 2), Conv2D(2, 1), BatchNorm(), (Add(), 0, 1)))
    engine = Numpy().prepare(problem)
    assert len(engine.stages) == 3 and verify(engine, problem, make_test_data(problem)).failure is None


@needs_compiler
def test_without_fusion_each_layer_has_its_own_kernel():
    problem = Problem(graph(IMAGES, TANH, (Add(), 0, -1), RELU), "fp16")
    with emulating():
        assert [len(Cuda(fuse=fuse).prepare(problem).stages) for fuse in (True, False)] == [2, 3]


@needs_compiler
def test_batch_norm_takes_in_a_residual_add_and_a_relu_only_where_there_are_branches():
    network, chain = JOINS["norm_add_relu"][0], Network((700, 12), (BatchNorm(), RELU))
    assert spans(emulated_engine(Problem(network, mode="train_step"), make_basic_op)) == [(0, 2), (3, 4)]
    assert spans(emulated_engine(Problem(chain, mode="train_step"), make_basic_op)) == [(0, 0), (1, 1)]


def bytes_held(engine, *names):
    arrays = (getattr(stage.tensors, name) for stage in engine.stages for name in names)
    owners = {id(array.base): array.base for array in arrays if array is not None}
    return sum(owner.nbytes for owner in owners.values())


def test_buffers_are_freed_by_last_use():
    blocks = [step for first in range(0, 60, 3) for step in (TANH, TANH, (Add(), first + 1, first - 1))]
    network, size = graph(IMAGES, *blocks), round_up(4 * math.prod(IMAGES), arena.ALIGNMENT)
    assert bytes_held(Numpy().prepare(Problem(network)), "y") == 3 * size
    # Each output is saved, and the gradients take their places as backward frees them.
    assert bytes_held(Numpy().prepare(Problem(network, mode="forward_backward")), "y", "dy", "dx") <= (60 + 5) * size


def test_buffers_that_are_in_use_at_once_never_overlap_in_the_arena():
    random = np.random.default_rng(0)
    for count in (0, 1, 5, 80):
        sizes, spans = random.integers(3000, size=count).tolist(), np.sort(random.integers(30, size=(count, 2)))
        offsets, total = arena.pack(sizes, spans.tolist())
        for time in range(30):
            used = np.zeros(total, int)
            for offset, size, (first, last) in zip(offsets, sizes, spans, strict=True):
                assert offset % arena.ALIGNMENT == 0 and offset + size <= total
                used[offset : offset + size] += first <= time <= last
            assert used.max(initial=0) <= 1


def test_small_buffers_share_the_place_of_a_large_one_that_has_ended():
    assert arena.pack([1024, 512, 512], [(0, 1), (2, 3), (3, 3)]) == ([0, 0, 512], 1024)


@needs_compiler
@pytest.mark.parametrize("activation", [(), (RELU,), (Activation("gelu"),)])
@pytest.mark.parametrize(("channels", "dtype"), [(16, "fp16"), (3, "fp32")])
def test_our_convolution_takes_in_a_residual_add_in_inference(channels, dtype, activation):
    block = Conv2D(channels, 3, padding=1), BatchNorm(), (Add(), -1, 1), *activation
    problem = Problem(graph((2, 5, 3, channels), *block), dtype)
    engine = emulated_engine(problem, Cuda().make_op)
    assert len(engine.stages) == 1 and verify(engine, problem, make_test_data(problem)).failure is None


def trained_blocks(lag=memory.LAG):
    """The engine for `BLOCKS`, and what is wrong with its results when the lanes run in either order."""
    problem = Problem(BLOCKS, "fp32", "forward_backward")
    engine, test_data = emulated_engine(problem, Cuda().make_op), make_test_data(problem)
    engine.chain._lag = lag
    engine._calls = list(engine._bind())
    return engine, {verify(engine, problem, test_data).failure for _ in range(8)} - {None}


@needs_compiler
def test_training_sums_forks_in_batch_norm_and_defers_weight_gradients():
    engine, failures = trained_blocks()
    assert not failures
    assert [stage.last for stage in engine.stages if stage.tensors.more_dy is not None] == [6, 13]


@needs_compiler
def test_weight_gradients_that_ran_later_than_memory_allows_for_would_be_wrong():
    assert trained_blocks(lag=100)[1]


@needs_compiler
def test_a_sum_passes_its_gradient_on_without_a_copy():
    engine = emulated_engine(Problem(graph(IMAGES, TANH, (Add(), 0, -1)), "fp16", "forward_backward"), make_basic_op)
    first, last = engine.stages
    assert not list(last.backward()) and np.shares_memory(first.tensors.dy, last.tensors.dy)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["fp64", "fp32", "fp16", "bf16"])
@pytest.mark.parametrize("name", JOINS)
def test_our_kernels_for_joins_and_forks_match_the_reference_on_a_gpu(name, dtype):
    problem = Problem(JOINS[name][0], dtype, "forward_backward", "gpu")
    assert verify(Cuda(graph=True).prepare(problem), problem, make_test_data(problem)).failure is None


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", [Cuda, Cudnn])
def test_lanes_in_a_graph_give_the_bits_of_calls_in_order(implementation):
    problem = Problem(replace(BLOCKS, input_shape=(16, 28, 28, 8)), "fp16", "forward_backward", "gpu")
    options, test_data = {"deterministic": True} if implementation is Cudnn else {}, make_test_data(problem)
    engines = [implementation(graph=graph, **options).prepare(problem) for graph in (False, True)]
    assert [verify(engine, problem, test_data).failure for engine in engines] == [None, None]
    in_order, in_lanes = (engine.results() for engine in engines)
    assert all(np.array_equal(in_order[name], in_lanes[name]) for name in in_order)
