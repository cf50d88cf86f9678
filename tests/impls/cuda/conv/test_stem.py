"""The kernel for a first convolution, on the emulator and on a GPU."""

from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("cupy")

from layerbench.impls.base import Problem
from layerbench.impls.cuda import Cuda, fused_span
from layerbench.impls.cuda.chip import Chip
from layerbench.impls.cuda.conv.stem import SOURCE, StemOp, plan_stem
from layerbench.impls.engine.op import Setting
from layerbench.impls.layers import Activation, Conv2D, Pool
from layerbench.impls.numpy import Numpy
from layerbench.impls.runtime.nvrtc import compile_file
from layerbench.impls.verify.check import verify
from layerbench.impls.verify.testdata import make_test_data
from support.emulator import ATTRIBUTES, EmulatedBackend, emulated_engine, needs_compiler
from support.networks import net

RELU = Activation("relu")
STEMS = {
    "overlapping": (net((2, 59, 53, 3), Conv2D(16, 7, 2, 3), RELU, Pool("max", 3, 2, 1)), "fp16", 3),
    "no_pool": (net((2, 13, 30, 3), Conv2D(72, 3, padding=1, bias=False), Activation("gelu")), "bf16", 2),
    "pool_first": (net((3, 27, 20, 1), Conv2D(8, (5, 3)), Pool("max"), Activation("tanh")), "fp16", 3),
    "negative": (net((1, 26, 41, 4), Conv2D(24, 2, (1, 3), "same"), Pool("max", (2, 3), (2, 1), "same")), "bf16", 2),
    "average": (net((1, 16, 16, 2), Conv2D(40, 1), RELU, Pool("average")), "fp16", 2),
}
devices = pytest.mark.parametrize(
    "on_gpu", [pytest.param(False, marks=needs_compiler), pytest.param(True, marks=pytest.mark.gpu)]
)


def prepare(problem, on_gpu):
    return Cuda(graph=True).prepare(problem) if on_gpu else emulated_engine(problem, Cuda().make_op)


def setting_of(network, dtype="fp16", training=False):
    first, *rest = network.layers
    return Setting(EmulatedBackend(dtype), first, network.input_shape, training, following=tuple(rest))


@devices
@pytest.mark.parametrize("name", STEMS)
def test_it_matches_the_reference(name, on_gpu, monkeypatch):
    # So that an emulated block takes several tiles.
    monkeypatch.setitem(ATTRIBUTES, "multiprocessors", 1)
    network, dtype, span = STEMS[name]
    problem = Problem(network, dtype, "forward", "gpu")
    engine = prepare(problem, on_gpu)
    assert isinstance(engine.stages[0].op, StemOp)
    assert engine.stages[0].op.span == fused_span(setting_of(network, dtype)) == span
    assert verify(engine, problem, make_test_data(problem)).failure is None


@needs_compiler
def test_before_hopper_it_takes_mma(monkeypatch):
    monkeypatch.setitem(ATTRIBUTES, "major", 8)
    problem = Problem(*STEMS["overlapping"][:2])
    assert verify(prepare(problem, on_gpu=False), problem, make_test_data(problem)).failure is None


@devices
def test_a_nan_reaches_just_the_outputs_whose_windows_hold_it(on_gpu):
    problem = Problem(STEMS["overlapping"][0], "fp16", "forward", "gpu")
    test_data, found = make_test_data(problem), []
    # The first is just right of the last window that a pooled pixel covers.
    test_data.inputs["x"][[0, 1], [20, 58], [22, 0], 0] = np.nan
    for engine in (prepare(problem, on_gpu), Numpy().prepare(replace(problem, dtype="fp32", device="cpu"))):
        engine.load(test_data.weights, test_data.inputs)
        engine.step()
        found.append(np.isnan(engine.results()["y"]))
    assert np.array_equal(*found) and 0 < found[0].mean() < 0.1


@pytest.mark.parametrize(
    ("shape", "layer", "dtype", "training"),
    [
        ((1, 64, 64, 3), Conv2D(16, 3), "tf32", False),
        ((1, 64, 64, 3), Conv2D(16, 3), "fp16", True),
        ((1, 64, 64, 8), Conv2D(16, 3), "fp16", False),
        ((1, 64, 64, 3), Conv2D(12, 3), "fp16", False),
        ((1, 64, 64, 3), Conv2D(16, 3, dilation=2), "fp16", False),
        ((1, 64, 64, 2), Conv2D(16, 3, groups=2), "fp16", False),
        ((64, 8, 8, 3), Conv2D(16, 3), "fp16", False),
        ((1, 224, 224, 3), Conv2D(768, 16, 16), "fp16", False),
    ],
)
def test_other_convolutions_are_left_to_the_general_kernel(shape, layer, dtype, training):
    assert plan_stem(setting_of(net((1, 64, 64, 3), Conv2D(16, 3)))) is not None
    assert plan_stem(setting_of(net(shape, layer), dtype, training)) is None


@pytest.mark.parametrize(("architecture", "dtype"), [("sm_80", "bf16"), ("sm_90a", "fp16")])
def test_it_compiles(architecture, dtype):
    stem = plan_stem(setting_of(STEMS["overlapping"][0], dtype))
    defines = stem.defines(Chip(108, 163 << 10, warpgroups=architecture == "sm_90a"))
    assert compile_file(SOURCE, architecture, dtype, defines).cubin[:4] == b"\x7fELF"
