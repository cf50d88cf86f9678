"""The kernel for 1 × 1 convolutions of many pixels, on the emulator and on a GPU."""

from dataclasses import replace
from unittest.mock import Mock

import pytest

pytest.importorskip("cupy")

from layerbench.impls import auto
from layerbench.impls.base import Problem
from layerbench.impls.cuda import Cuda
from layerbench.impls.cuda.chip import Chip
from layerbench.impls.cuda.conv.pointwise import SOURCE, PointwiseOp, plan_pointwise
from layerbench.impls.engine.op import Setting
from layerbench.impls.layers import Activation, Add, BatchNorm, Conv2D, Pool
from layerbench.impls.runtime.nvrtc import compile_file
from layerbench.impls.verify.check import verify
from layerbench.impls.verify.testdata import make_test_data
from support.branched import RELU, graph
from support.emulator import ATTRIBUTES, EmulatedBackend, emulated_engine, emulating, needs_compiler

IMAGE, CHIP = (1, 23, 25), Chip(132, 227 << 10)
PROJECTION = Conv2D(64, 1, bias=False), BatchNorm()
POINTWISE = {
    "plain": (graph((*IMAGE, 96), Conv2D(32, 1, bias=False)), "bf16"),
    "two_columns": (graph((*IMAGE, 32), Conv2D(192, 1), Activation("silu")), "fp16"),
    "residual": (graph((*IMAGE, 64), Conv2D(64, 1), BatchNorm(), (Add(), 1, -1), RELU), "fp16"),
    "shortcut": (graph((*IMAGE, 32), *PROJECTION, (Conv2D(96, 1), -1), RELU, *PROJECTION, (Add(), 1, 5), RELU), "fp16"),
    "shared_shortcut": (graph((*IMAGE, 32), Conv2D(32, 1), Conv2D(32, 1, bias=False), (Add(), 0, 1)), "bf16"),
}
LARGE = {
    "deep": (graph((*IMAGE, 256), Conv2D(256, 1), (Add(), 0, -1)), "bf16"),
    "wide": (graph((*IMAGE, 128), Conv2D(512, 1), (Conv2D(512, 1), -1), (Add(), 0, 1), RELU), "fp16"),
}


def check(name, problem, engine):
    assert any(stage.op.takes_shortcut for stage in engine.stages) == (name in ("shortcut", "wide"))
    assert all(isinstance(stage.op, PointwiseOp) for stage in engine.stages)
    assert verify(engine, problem, make_test_data(problem)).failure is None


@needs_compiler
@pytest.mark.parametrize("name", POINTWISE)
def test_it_matches_the_reference_on_the_emulator(name, monkeypatch):
    monkeypatch.setitem(ATTRIBUTES, "multiprocessors", 2)
    problem = Problem(*POINTWISE[name])
    check(name, problem, emulated_engine(problem, Cuda().make_op))


@pytest.mark.gpu
@pytest.mark.parametrize("name", POINTWISE | LARGE)
def test_it_matches_the_reference_on_a_gpu(name):
    network, dtype = (POINTWISE | LARGE)[name]
    problem = Problem(replace(network, input_shape=(101, *network.input_shape[1:])), dtype, "forward", "gpu")
    check(name, problem, Cuda(graph=True).prepare(problem))


def plan(layer, shape=(64, 56, 56, 64), dtype="fp16", training=False, following=()):
    return plan_pointwise(Setting(EmulatedBackend(dtype), layer, shape, training, following=following), CHIP)


@pytest.mark.parametrize(
    ("layer", "changes"),
    [
        (Conv2D(64, 1), {"dtype": "tf32"}),
        (Conv2D(64, 1), {"training": True}),
        (Conv2D(64, 1), {"shape": (1, 56, 56, 64)}),
        (Conv2D(64, 1), {"shape": (64, 56, 56, 48)}),
        (Conv2D(64, 1), {"shape": (64, 56, 56, 512)}),
        (Conv2D(64, 1), {"following": (Pool("max"),)}),
        (Conv2D(48, 1), {}),
        (Conv2D(64, (1, 3)), {}),
        (Conv2D(64, 1, 2), {}),
        (Conv2D(64, 1, padding=1), {}),
        (Conv2D(64, 1, groups=2), {}),
        (Conv2D(32 * 137, 1), {}),
    ],
)
def test_other_convolutions_are_left_to_the_general_kernel(layer, changes):
    assert plan(Conv2D(64, 1)) is not None
    assert plan(layer, **changes) is None


@pytest.mark.parametrize(("architecture", "dtype"), [("sm_80", "bf16"), ("sm_90a", "fp16")])
def test_it_compiles(architecture, dtype):
    assert compile_file(SOURCE, architecture, dtype, plan(Conv2D(64, 1), dtype=dtype).defines()).cubin[:4] == b"\x7fELF"


@needs_compiler
@pytest.mark.parametrize(("path", "shortcut", "stages"), [("cuda", 1, 1), ("cuda unfused", 1, 3), ("cuda", 3, 2)])
def test_auto_times_a_shortcut_as_fused_only_where_it_can_be(path, shortcut, stages, monkeypatch):
    monkeypatch.setitem(ATTRIBUTES, "multiprocessors", 2)
    monkeypatch.setattr(auto, "choose", choose := Mock(return_value=path))
    network = graph((*IMAGE, 32), Conv2D(32, shortcut, padding="same"), (Conv2D(32, 1), -1), (Add(), 0, 1))
    problem = Problem(network, "fp16", "forward", "gpu")
    with emulating():
        (paths,) = auto.Auto(graph=False).candidates(problem)
        engine = auto.Auto(graph=False, **paths).prepare(problem)
        trial = Cuda().prepare(choose.call_args.args[0])
    assert len(engine.stages) == stages and verify(engine, problem, make_test_data(problem)).failure is None
    assert trial.stages[-1].op.takes_shortcut == (shortcut == 1)
