"""A convolution with its batch norm, residual add and activation as one cuDNN graph, alone and under `auto`."""

from dataclasses import replace
from unittest.mock import Mock

import pytest

pytest.importorskip("cupy")
pytest.importorskip("cudnn")

from layerbench.harness.records.workloads import build_network
from layerbench.impls import auto
from layerbench.impls.base import Problem
from layerbench.impls.cudnn import Cudnn
from layerbench.impls.cudnn.conv import op as conv
from layerbench.impls.cudnn.conv import planning
from layerbench.impls.engine.engine import Engine
from layerbench.impls.layers import Add, BatchNorm, Conv2D
from layerbench.impls.notes import as_note
from layerbench.impls.verify.check import verify
from layerbench.impls.verify.testdata import make_test_data
from support.branched import BLOCKS, BRANCHED, RELU, TANH, graph
from support.cudnn_stand_in import standing_in
from support.emulator import needs_compiler

IMAGES, CONV = (2, 8, 8, 16), Conv2D(16, 3, padding=1, bias=False)
BLOCK = graph(IMAGES, CONV, BatchNorm(), (Add(), 1, -1), RELU)


@pytest.fixture
def libraries(monkeypatch, tmp_path):
    monkeypatch.setenv("LAYERBENCH_CACHE", str(tmp_path))
    with standing_in() as found:
        yield found


def verified(network, mode="forward", device="cpu", dtype="fp16", **options):
    problem = Problem(network, dtype, mode, device)
    engine = Cudnn(**options).prepare(problem)
    assert verify(engine, problem, make_test_data(replace(problem, device="cpu"))).failure is None
    return engine


def fused(engine):
    return [plan.name.partition("+")[2] for plan in engine.plans()]


@needs_compiler
@pytest.mark.parametrize(
    ("network", "steps", "apart"),
    [
        (BLOCK, "add+bias+relu", 0),
        (graph(IMAGES, CONV, (Add(), -1, 0)), "add+bias", 0),
        (graph(IMAGES, CONV, (Add(), -1, 0), TANH), "add+bias", 1),
    ],
)
def test_a_block_is_one_call_as_far_as_a_tuned_engine_takes_it(network, steps, apart, libraries):
    engine = verified(network)
    assert fused(engine) == [steps] and len(list(engine.chain.forward())) == 1 + apart
    assert [as_note(note).code for note in engine.notes()] == ["unfused"] * apart


@needs_compiler
def test_where_no_engine_takes_the_graph_its_steps_run_apart(libraries, monkeypatch):
    offered = planning.offered_plans
    monkeypatch.setattr(
        planning, "offered_plans", lambda work, *rest: iter(()) if work.epilogue else offered(work, *rest)
    )
    engine = verified(BLOCK)
    assert fused(engine) == [""] and "runs its add and bias and relu apart" in engine.notes()[0]


@needs_compiler
def test_a_search_times_fused_and_unfused_plans_on_a_residual_of_its_own(libraries, monkeypatch):
    def last(backend, trials):
        first_of_each = {plan.work.epilogue: plan for plan in reversed(trials)}
        assert set(first_of_each) == {("add", "bias", "relu"), ()}
        for plan in first_of_each.values():
            backend.device_seconds(trials[plan])
        return first_of_each[()]

    monkeypatch.setattr(conv, "fastest", last)
    assert fused(verified(BLOCK, exhaustive_search=True)) == [""]


@needs_compiler
@pytest.mark.parametrize("mode", ["forward", "train_step"])
def test_a_residual_network_matches_the_reference(mode, libraries):
    verified(BRANCHED["residual"], mode)


@needs_compiler
def test_weight_gradients_in_a_lane_of_their_own_keep_their_inputs_and_workspace(libraries, monkeypatch):
    monkeypatch.setattr(auto, "choose", lambda trial, *_: "cudnn" if trial.network.edges is None else "cuda")
    problem = Problem(BLOCKS, "fp16", "forward_backward", "gpu")
    engine, test_data = auto.Auto(graph=False).prepare(problem), make_test_data(problem)
    assert [type(stage.op) for stage in engine.stages if stage.op.defers_weights] == [conv.CudnnConv] * 6
    assert {verify(engine, problem, test_data).failure for _ in range(8)} == {None}


@needs_compiler
def test_resnet50_infers_with_one_call_for_each_convolution(libraries, monkeypatch):
    # Binding would compile our kernels, and one plan for each shape is enough.
    monkeypatch.setattr(Engine, "_bind", lambda self: iter(()))
    plans = {}
    monkeypatch.setattr(
        conv,
        "heuristic_plan",
        lambda w, *rest: plans.get(w[0]) or plans.setdefault(w[0], planning.heuristic_plan(w, *rest)),
    )
    engine = Cudnn().prepare(Problem(build_network("resnet50", {"batch_size": 1, "height": 224}), "fp16"))
    *steps, _dense = fused(engine)
    assert [steps.count(one) for one in ("add+bias+relu", "bias+relu", "bias")] == [16, 33, 4]
    assert len(engine.stages) == 53 + 4


@needs_compiler
@pytest.mark.parametrize(("mode", "first"), [("forward", Conv2D), ("forward_backward", BatchNorm)])
def test_auto_times_a_residual_add_in_a_network_that_has_one(mode, first, libraries, monkeypatch):
    monkeypatch.setattr(auto, "choose", choose := Mock(return_value="cudnn"))
    problem = Problem(BLOCK, "fp16", mode, "gpu")
    assert verify(auto.Auto(graph=False).prepare(problem), problem, make_test_data(problem)).failure is None
    trial = choose.call_args.args[0].network
    trial.check()
    assert [type(layer) for layer in trial.layers if layer != RELU] == [first, first, Add] and trial.layers[-1] == RELU


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["fp16", "bf16", "tf32", "fp32"])
@pytest.mark.parametrize("exhaustive_search", [False, True])
def test_a_block_matches_the_reference_on_a_gpu(dtype, exhaustive_search):
    block = graph((8, 14, 14, 64), replace(CONV, filters=64), BatchNorm(), (Add(), 1, -1), RELU)
    engine = verified(block, device="gpu", dtype=dtype, exhaustive_search=exhaustive_search, graph=True)
    assert exhaustive_search or fused(engine) == ["add+bias+relu"]
