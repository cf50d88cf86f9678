"""impl=cudnn on the layers beside RNNs, with no GPU: support/cudnn_stand_in.py says what is real."""

import subprocess
import sys
import zlib
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

pytest.importorskip("cupy")
pytest.importorskip("cudnn")

from layerbench.impls.base import Problem, Unsupported
from layerbench.impls.cudnn import Cudnn
from layerbench.impls.cudnn.batch_norm import FP_OVERFLOW, OVERFLOW, CudnnBatchNorm
from layerbench.impls.cudnn.conv import op as conv
from layerbench.impls.cudnn.conv import planning
from layerbench.impls.cudnn.conv.graph import FIRST_LAYER_ENGINE, GraphWork, offered_plans
from layerbench.impls.cudnn.flags import MIB, Flags
from layerbench.impls.cudnn.legacy import Refused, as_image
from layerbench.impls.engine.op import Setting, pass_life
from layerbench.impls.failures import CandidateLeftOut
from layerbench.impls.layers import RNN, Activation, BatchNorm, Conv2D, ConvTranspose, Dense, Dropout, MatMul, Pool
from layerbench.impls.runtime import driver
from layerbench.impls.verify.check import verify
from layerbench.impls.verify.testdata import make_test_data
from support.cudnn_stand_in import h100, standing_in
from support.emulator import EmulatedBackend, needs_compiler
from support.networks import CHAINS, IMAGES, NETWORKS, OFF_CUDNN, RELU, SEQUENCES, SINGLE, net

TANH = Activation("tanh")
LAYERED = {name: network for name, network in NETWORKS.items() if not network.recurrent} | {
    "conv_relu_without_bias": net(IMAGES, Conv2D(8, 3, bias=False), RELU),
    "conv_tanh": net((2, 8, 8, 16), Conv2D(16, 3), TANH),
    "matmul_relu": net((37, 21), MatMul(19, True), RELU),
}
CONV = net((2, 8, 8, 16), Conv2D(32, 3, padding=1), RELU)
PHOTOS = Conv2D(64, 3, padding=1).window((16, 224, 224, 3))
FEATURES = Conv2D(64, 3, padding=1).window((16, 56, 56, 64))


@pytest.fixture
def libraries(monkeypatch, tmp_path):
    monkeypatch.setenv("LAYERBENCH_CACHE", str(tmp_path))
    with standing_in() as found:
        yield found


def verified(network, dtype="fp32", mode="forward_backward", **options):
    problem = Problem(network, dtype, mode)
    engine = Cudnn(**options).prepare(problem)
    assert verify(engine, problem, make_test_data(problem)).failure is None
    return engine


def names(work, **flags):
    return [plan.name for plan in offered_plans(work, Flags(**flags), h100())]


def names_with_note(work, note, monkeypatch):
    """By cuDNN's own account, with nothing barred."""
    with monkeypatch.context() as patch:
        patch.setattr("layerbench.impls.cudnn.conv.graph.barred_notes", lambda *_: [])
        every = set(names(work))
        patch.setattr("layerbench.impls.cudnn.conv.graph.barred_notes", lambda *_: [note])
        return every - set(names(work))


@needs_compiler
@pytest.mark.parametrize("name", LAYERED)
def test_every_layer_matches_the_reference(name, libraries):
    verified(LAYERED[name], ("fp32", "fp16")[zlib.crc32(name.encode()) % 2])


@needs_compiler
@pytest.mark.parametrize("dtype", ["fp16", "fp64"])
@pytest.mark.parametrize("mode", ["forward", "train_step"])
@pytest.mark.parametrize("name", ["cnn", "mlp"])
def test_inference_and_training_match_the_reference(name, mode, dtype, libraries):
    verified(CHAINS[name], dtype, mode, graph=True)


@pytest.mark.parametrize("dtype", ["fp64", "fp32", "tf32", "fp16", "bf16"])
def test_cudnn_has_a_plan_for_every_pass_under_the_strictest_flags(dtype):
    for network in SINGLE.values():
        if hasattr(layer := network.layers[0], "filters"):
            for kind in ("forward", "data gradient", "weight gradient"):
                shape, transposed = network.input_shape, isinstance(layer, ConvTranspose)
                filters, groups = (shape[-1], 1) if transposed else (layer.filters, layer.groups)
                work = GraphWork(kind, layer.window(shape), filters, groups, dtype)
                assert planning.heuristic_plan([work], Flags(0, deterministic=True), h100()).workspace_bytes == 0


@needs_compiler
def test_a_bias_and_a_relu_are_fused(libraries):
    for network in (CONV, net((5, 16), Dense(8), RELU)):
        engine = verified(network, "fp16", "forward")
        assert [plan.name.partition("+")[2] for plan in engine.plans()] == ["bias+relu"]
        assert len(list(engine.chain.forward())) == 1
        assert engine.notes() == []


def test_fusing_is_given_up_before_a_tuned_kernel_is():
    plain = GraphWork("forward", FEATURES, 64, 1, "fp16")
    works = [replace(plain, epilogue=one) for one in (("bias", "tanh"), ("bias",), ())]
    assert not planning.heuristic_plan(works, Flags(), h100()).is_generic
    assert not any(plan.is_generic for plan in planning.contenders(works, Flags(), h100()))


@needs_compiler
def test_what_is_not_fused_runs_apart_with_a_note(libraries):
    libraries.cublaslt.fuses = False
    assert "bias and relu apart" in verified(net((5, 16), Dense(8), RELU)).notes()[0]
    assert "tanh apart" in verified(LAYERED["conv_tanh"], "fp16").notes()[0]


@pytest.mark.parametrize("kind", ["forward", "data gradient", "weight gradient"])
def test_only_tf32_gets_tensor_cores_on_float32_data(kind, monkeypatch):
    work = GraphWork(kind, FEATURES, 64, 1, "tf32")
    tensor_cores = names_with_note(work, "TENSOR_CORE", monkeypatch)
    assert names(work)[0] in tensor_cores
    assert (plain := set(names(replace(work, dtype="fp32")))) and not plain & tensor_cores


def test_sums_in_16_bits_are_never_offered(monkeypatch):
    work = GraphWork("weight gradient", FEATURES, 64, 1, "fp16")
    assert (narrow := names_with_note(work, "REDUCED_PRECISION_REDUCTION", monkeypatch))
    assert not narrow & set(names(work))


@pytest.mark.parametrize("exhaustive", [False, True])
def test_the_engine_for_an_images_first_layer_is_offered_only_forward(exhaustive):
    work = GraphWork("forward", Conv2D(64, 7, 2, padding=3).window((16, 224, 224, 3)), 64, 1, "fp16")
    plan = next(offered_plans(work, Flags(exhaustive_search=exhaustive), h100()))
    assert plan.name == plan.graph.get_plan_name_at_index(plan.index) == FIRST_LAYER_ENGINE
    assert FIRST_LAYER_ENGINE not in names(work, workspace_limit_mb=0)
    assert FIRST_LAYER_ENGINE not in names(replace(work, kind="weight gradient"))


def test_deterministic_leaves_out_exactly_the_plans_that_are_not(monkeypatch):
    work = GraphWork("weight gradient", FEATURES, 64, 1, "fp32")
    assert (racing := names_with_note(work, "NONDETERMINISTIC", monkeypatch))
    assert set(names(work)) - set(names(work, deterministic=True)) == racing


@pytest.mark.parametrize(("deterministic", "mode"), [(False, 0), (True, 3)])
def test_deterministic_chooses_that_max_pooling(deterministic, mode, libraries):
    engine = verified(SINGLE["max_pool_overlapping"], deterministic=deterministic)
    assert {libraries.cudnn.pooling(arguments.poolingDesc)[0] for _, arguments in libraries.cudnn.calls} == {mode}
    assert [plan.name for plan in engine.plans()] == ["max_deterministic" if deterministic else "max"]


def test_the_limit_gives_the_first_plan_whose_workspace_fits():
    work = GraphWork("weight gradient", PHOTOS, 64, 1, "fp16")
    every = list(offered_plans(work, Flags(), h100()))
    assert every[0].workspace_bytes > MIB
    for limit in (0, 1, 4096):
        expected = next(plan.name for plan in every if plan.workspace_bytes <= limit * MIB)
        assert planning.heuristic_plan([work], Flags(limit), h100()).name == expected


def test_no_plan_is_unsupported_with_advice(monkeypatch):
    monkeypatch.setattr(planning, "offered_plans", lambda *_: iter(()))
    with pytest.raises(Unsupported, match=r"within 3 MB.*Try impl.deterministic=false, a larger impl.workspace_limit"):
        planning.heuristic_plan([GraphWork("forward", PHOTOS, 64, 1, "fp16")], Flags(3, deterministic=True), h100())


def test_a_negative_limit_is_refused_by_name():
    with pytest.raises(ValueError, match="workspace_limit_mb is -1"):
        Cudnn(workspace_limit_mb=-1)


def test_a_chain_has_one_workspace_as_large_as_its_largest_plan(libraries):
    network = net((2, 16, 16, 3), Conv2D(5, 3), Conv2D(7, 3), Dense(4))
    engine = Cudnn().prepare(Problem(network, "fp16", "forward_backward"))
    spaces = [engine.stages[plan.layer].tensors.scratch[pass_life(plan.work)] for plan in engine.plans()]
    assert max(space.size for space in spaces) == max(plan.workspace_bytes for plan in engine.plans()) > 1
    assert len({space.ctypes.data for space in spaces}) == 1


@pytest.fixture
def races(libraries, monkeypatch):
    """Each race's plans. The last of them wins, which no heuristic would choose."""
    held = []
    monkeypatch.setattr(conv, "fastest", lambda backend, trials: held.append(list(trials)) or held[-1][-1])
    return held


@needs_compiler
def test_the_search_runs_in_candidates_and_its_winners_are_what_is_prepared(races):
    assert Cudnn("best", exhaustive_search=True).candidates(Problem(CONV, "fp16", "forward_backward")) == [{}]
    assert [race[0].work.kind for race in races] == ["forward", "data gradient", "weight gradient"]
    assert {plan.work.epilogue for plan in races[0]} == {("bias", "relu"), ()}
    engine = verified(CONV, "fp16", algo="best", exhaustive_search=True)
    assert [plan.name for plan in engine.plans()] == [race[-1].name for race in races]
    assert engine.notes() == ["A convolution runs its bias and relu apart: the search found no faster plan that fuses."]


def test_the_search_is_made_again_when_what_it_depends_on_changes(races, monkeypatch, tmp_path):
    def searches(network=CONV, dtype="fp16", **options):
        before = len(races)
        Cudnn(exhaustive_search=True, **options).candidates(Problem(network, dtype))
        return len(races) > before

    assert [searches(), searches()] == [True, False]
    assert searches(replace(CONV, input_shape=(3, 8, 8, 16)))
    assert searches(replace(CONV, layers=CONV.layers[:1]))
    assert searches(dtype="bf16")
    assert searches(deterministic=True)
    assert searches(workspace_limit_mb=1)
    for path in tmp_path.rglob("conv_plans/*.json"):
        path.write_text("{")
    assert searches()
    monkeypatch.setattr(planning, "cudnn_version", lambda: "9.99.0")
    assert searches()
    monkeypatch.setattr(planning, "gpu_identity", lambda: ["another"])
    assert [searches(), searches()] == [True, False]


def test_a_race_is_won_by_the_fastest_plan_that_runs():
    class Clock:
        def device_seconds(self, calls):
            return sum(call() for call in calls)

        def least_seconds(self, calls, trials):
            return self.device_seconds(calls)

    def refuse():
        raise RuntimeError

    trials = {"slow": [lambda: 9e-3], "broken": [refuse], "two calls": [lambda: 1e-3] * 2, "fast": [lambda: 1.5e-3]}
    with pytest.warns(CandidateLeftOut, match="left out the convolution plan (broken|flaky), which failed"):
        assert planning.fastest(Clock(), trials) == "fast"
        assert planning.fastest(Clock(), {"broken": [refuse]}) is None
        for good_runs in range(1, 6):
            flaky = Mock(side_effect=good_runs * [1e-3] + 9 * [RuntimeError("CUDNN_STATUS_EXECUTION_FAILED")])
            assert planning.fastest(Clock(), trials | {"flaky": [flaky]}) == "fast"
    full = Mock(side_effect=RuntimeError("CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"))
    with pytest.raises(RuntimeError, match="ALLOCATION_FAILED"):
        planning.fastest(Clock(), {"large": [full]})


@pytest.mark.parametrize(("persistent", "mode"), [(False, 1), (True, 2)])
def test_batch_norm_runs_in_the_mode_that_was_asked_for(persistent, mode, libraries):
    engine = verified(SINGLE["batch_norm"], batchnorm_spatial_persistent=persistent)
    assert {arguments.mode for _, arguments in libraries.cudnn.calls} == {mode}
    assert engine.notes() == []


@pytest.mark.parametrize("flagged", [False, True], ids=["seen in the sums", "flagged by cuDNN"])
def test_an_overflow_of_the_persistent_mode_is_reported(flagged, libraries):
    engine = verified(SINGLE["batch_norm"], batchnorm_spatial_persistent=True, graph=True)
    if flagged:
        libraries.cudnn.runtime_status = FP_OVERFLOW
    else:
        engine.chain.inputs["x"] *= np.float32(1e30)
    engine.step()
    assert engine.notes() == [OVERFLOW]
    with pytest.raises(FloatingPointError, match=r"Try impl\.batchnorm_spatial_persistent=false"):
        engine.results()


@needs_compiler
@pytest.mark.parametrize(
    ("network", "dtype", "reason"),
    [
        (SINGLE["batch_norm"], "bf16", "cuDNN has no bf16 batch norm"),
        (SINGLE["max_pool1d_same"], "fp32", "cuDNN pads both sides alike"),
        (net((5, 7), Activation("softsign")), "fp32", "cuDNN has no softsign"),
        (net(IMAGES, Pool("max")), "fp32", "cudnnPoolingBackward failed with CUDNN_STATUS_NOT_SUPPORTED"),
    ],
)
def test_what_cudnn_lacks_runs_on_our_kernel_with_a_note(network, dtype, reason, libraries):
    libraries.cudnn.refusals["PoolingBackward"] = 3000
    (note,) = verified(network, dtype).notes()
    assert "our own kernel" in note and reason in note


@needs_compiler
def test_dropout_has_a_note_only_where_it_runs(libraries):
    network = net((5, 7), Dense(3), Dropout(0.5))
    notes = [Cudnn().prepare(Problem(network, mode=mode)).notes() for mode in ("forward", "train_step")]
    assert notes == [[], ["Dropout runs on our own kernel."]]


def test_more_values_than_32_bits_count_are_refused_before_any_allocation():
    with pytest.raises(Refused, match="2,147,483,647"):
        CudnnBatchNorm(Setting(EmulatedBackend("fp16"), BatchNorm(), (1 << 20, 1 << 11), True), Flags())


@pytest.mark.parametrize("shape", [(1, 3), (262144, 100), (70001, 5), (9, 4, 5), (70000, 2, 3, 4), IMAGES])
def test_any_input_is_seen_as_few_enough_images(shape):
    image = as_image(shape)
    assert (np.prod(image), image[3]) == (np.prod(shape), shape[-1]) and image[0] <= 65535


@pytest.mark.parametrize("name", OFF_CUDNN)
def test_an_rnn_that_cudnn_lacks_is_refused_by_its_setting(name):
    network = OFF_CUDNN[name]
    assert network.layers[0].departure in Cudnn().unsupported(Problem(network, device="gpu"))
    with pytest.raises(Unsupported, match=f"{network.layers[0].departure}. Try impl=scan"):
        Cudnn().make_op(Setting(None, network.layers[0], SEQUENCES, False))


def test_rnn_options_mean_nothing_without_an_rnn():
    problem, mixed = Problem(CONV, device="gpu"), Problem(net(SEQUENCES, Dense(3), RNN("gru", 4)), device="gpu")
    assert (Cudnn("best").unsupported(problem), Cudnn("best").candidates(problem)) == (None, [])
    assert "has none" in Cudnn("persist_static").unsupported(problem)
    assert "no RNN" in Cudnn(stepwise=True).unsupported(problem)
    assert Cudnn(stepwise=True).unsupported(mixed) is None


@pytest.mark.parametrize(
    ("cell", "hidden", "dtype", "tried"),
    [
        ("lstm", 2048, "fp16", True),
        ("lstm", 2112, "fp16", False),
        ("gru", 2560, "fp16", False),
        ("lstm", 2112, "fp32", True),
    ],
)
def test_the_search_leaves_out_persist_dynamic_in_fp16_past_the_registers(cell, hidden, dtype, tried, monkeypatch):
    monkeypatch.setattr(driver, "attribute", {"multiprocessors": 132, "registers": 1 << 16}.__getitem__)
    problem = Problem(net(SEQUENCES, Dense(3), RNN("gru", 4), RNN(cell, hidden)), dtype, device="gpu")
    algorithms = {options["algo"] for options in Cudnn("best").candidates(problem)}
    assert algorithms == {"standard", "persist_static", "persist_small_h", *["persist_dynamic"] * tried}
    assert Cudnn("persist_dynamic").unsupported(problem) is None


def test_a_failed_launch_names_the_pass_and_the_plan(monkeypatch):
    monkeypatch.setattr("layerbench.impls.cudnn.conv.graph.address", lambda array: 1 << 32)
    plan = replace(planning.heuristic_plan([GraphWork("forward", FEATURES, 64, 1, "fp16")], Flags(), h100()), index=999)
    handle = type("Handle", (), {"handle": type("Pointer", (), {"value": 0})})
    with pytest.raises(RuntimeError, match=f"forward convolution {plan.name} failed.*999"):
        plan.bind(handle, None, None, None, None)()


def test_planning_does_not_import_pytorch():
    script = (
        "import sys; from layerbench.impls.cudnn import flags; from layerbench.impls.cudnn.conv import graph;"
        "from layerbench.impls.layers import Window;"
        "from support.cudnn_stand_in import h100;"
        "work = graph.GraphWork('forward', Window((1, 8, 8, 8), (3, 3)), 8, 1, 'fp16', ('bias', 'relu'));"
        "next(graph.offered_plans(work, flags.Flags(), h100())); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!r}; {script}"]).returncode == 0


@needs_compiler
@pytest.mark.parametrize("name", ["cnn", "mlp"])
def test_a_layer_that_launches_nothing_is_no_stand_in(name, libraries):
    notes = Cudnn().prepare(Problem(CHAINS[name], mode="forward_backward")).notes()
    assert "stand_in" not in [note.code for note in notes]
