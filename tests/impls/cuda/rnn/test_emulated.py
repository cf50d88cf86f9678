"""The persistent kernels' indexing and synchronisation, run on the CPU under a hostile schedule."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

pytest.importorskip("cupy")

from layerbench.impls.base import Problem
from layerbench.impls.cuda.rnn.launch import PersistentKernel
from layerbench.impls.cuda.rnn.op import CudaRnn
from layerbench.impls.cuda.rnn.padded import PaddedRnn
from layerbench.impls.cuda.rnn.tiling import RING, Geometry, Limits, Tiling
from layerbench.impls.cuda.rnn.wavefront import Wavefront
from layerbench.impls.layers import RNN, Network
from layerbench.impls.verify.check import verify
from layerbench.impls.verify.testdata import draw, make_test_data
from support.emulator import emulated_engine, needs_compiler

pytestmark = needs_compiler

# So few multiprocessors that the grid kernels take several launches.
LIMITS = Limits({1: 8, 2: 4, 3: 2, 4: 2}, 200 << 10)
BOTH = {"bidirectional": True, "states": True}
SCATTER = {"route": "local", "split": 2, "warps_m": 1}
# The layer, type, time and batch; the forward tiling; and what differs in the backward one.
CASES = {
    "block": (
        (RNN("lstm", 13, 2, **BOTH), "fp16", 3, 3),
        Tiling("local", 1, 1, 14, 3, 1, 2, 1),
        {"warps_m": 1, "warps_k": 2},
    ),
    "block in chunks": (
        (RNN("relu", 20, bias="none", skip_input=True), "fp32", 4, 9),
        Tiling("local", 1, 1, 20, 5, 2, 1, 2),
        {},
    ),
    "cluster": (
        (RNN("gru", 21, **BOTH), "tf32", 6, 5),
        Tiling("cluster", 3, 1, 8, 3, 1, 1, 2),
        SCATTER | {"split": 3},
    ),
    "cluster in chunks": (
        (RNN("lstm", 32, bias="input"), "fp16", 5, 19),
        Tiling("cluster", 2, 1, 16, 10, 2, 2, 1),
        SCATTER,
    ),
    "cluster both ways": (
        (RNN("gru", 11, bias="recurrent"), "fp16", 5, 2),
        Tiling("cluster", 2, 1, 6, 1, 2, 2, 1),
        {"warps_m": 1},
    ),
    "grid": ((RNN("lstm", 15, **BOTH), "fp32", 11, 7), Tiling("global", 4, 1, 4, 4, 1, 1, 1, 0), {"warps_k": 2}),
    "grid in chunks": ((RNN("tanh", 23, **BOTH), "fp16", 11, 6), Tiling("global", 4, 1, 6, 2, 3, 1, 1), {"chunks": 2}),
    "grid split": (
        (RNN("gru", 29), "fp16", 11, 7),
        Tiling("global", 4, 2, 8, 7, 1, 1, 1),
        {"rows": 2, "chunks": 4, "warps_k": 2},
    ),
    "weights in shared memory": (
        (RNN("lstm", 72), "fp16", 3, 9),
        Tiling("global", 3, 1, 24, 9, 1, 2, 1, shared_strips=2),
        {"warps_m": 1, "warps_k": 2, "shared_strips": 3},
    ),
    "fp32 weights in shared memory": (
        (RNN("gru", 35, **BOTH), "fp32", 3, 2),
        Tiling("global", 2, 1, 20, 2, 1, 2, 1, shared_strips=1),
        {"warps_m": 1, "shared_strips": 8},
    ),
    "padded": ((RNN("gru", 5, 2, **BOTH), "fp16", 3, 2), Tiling("local", 1, 1, 8, 2, 1, 1, 1), {}),
}


def engine_for(problem, forward, changes, padded=False, kind=CudaRnn, limits=LIMITS):
    def make_op(setting):
        def kernel_for(work):
            tiling = replace(forward, **changes) if work.backward else forward
            geometry = Geometry(work, tiling, limits)
            assert geometry.fits()
            return PersistentKernel(setting.backend, geometry)

        make_inner = partial(kind, kernel_for=kernel_for)
        return PaddedRnn(setting, setting.backend, make_inner) if padded else make_inner(setting)

    return emulated_engine(problem, make_op)


def problem_of(layer, dtype, steps, batch):
    lengths = tuple(steps - row * 2 % steps for row in range(batch)) if layer.states else None
    network = Network((steps, batch, layer.hidden_size if layer.skip_input else 5), (layer,), lengths)
    return Problem(network, dtype, "forward_backward")


@pytest.mark.parametrize("name", CASES)
def test_the_kernels_match_the_reference(name):
    work, forward, changes = CASES[name]
    problem = problem_of(*work)
    engine = engine_for(problem, forward, changes, padded=name == "padded")
    assert verify(engine, problem, make_test_data(problem)).failure is None


@pytest.mark.parametrize("name", ["block", "block in chunks", "cluster", "grid", "grid split", "padded"])
def test_resets_and_masks_match_the_reference(name):
    work, forward, changes = CASES[name]
    problem = problem_of(*work)
    problem = replace(problem, network=replace(problem.network, reset_rate=0.3, mask_rate=0.3))
    engine = engine_for(problem, forward, changes, padded=name == "padded")
    assert verify(engine, problem, make_test_data(problem)).failure is None


@pytest.mark.parametrize(
    ("name", "rate"), [("block", 0.0), ("block in chunks", 0.0), ("cluster", 0.3), ("grid in chunks", 0.0)]
)
def test_inference_in_pieces_holds_fewer_gates_and_matches_the_reference(name, rate, monkeypatch):
    monkeypatch.setattr(f"{CudaRnn.__module__}.PIECE_STEPS", 3)
    monkeypatch.setattr(f"{CudaRnn.__module__}.PIECE_BYTES", 0)
    (layer, dtype, _, batch), forward, _ = CASES[name]
    network = replace(problem_of(layer, dtype, 8, batch).network, reset_rate=rate, mask_rate=rate)
    problem = Problem(network, dtype, "forward")
    engine = engine_for(problem, forward, {})
    assert len(engine.stages[0].tensors.scratch["l.gates"]) == 3
    assert verify(engine, problem, make_test_data(problem)).failure is None


def wavefront_of(name, steps, monkeypatch, layers=3, dropout=0.0, mode="forward_backward", rate=0.0):
    monkeypatch.setattr(f"{Wavefront.__module__}.LAUNCH_STEPS", 1)
    (layer, dtype, _, batch), forward, changes = CASES[name]
    layer = replace(layer, num_layers=layers, bidirectional=False, dropout=dropout)
    network = replace(problem_of(layer, dtype, steps, min(batch, 5)).network, reset_rate=rate, mask_rate=rate)
    problem, limits = Problem(network, dtype, mode), Limits({1: 16, 2: 8, 3: 4}, LIMITS.shared_bytes)
    return problem, partial(engine_for, problem, forward, changes, name == "padded", limits=limits)


def right_in_several_orders(engine, problem):
    """Each time on other data, since a task that runs too early would find the last step's values."""
    return [verify(engine, problem, make_test_data(problem, index)).failure for index in range(4)] == [None] * 4


@pytest.mark.parametrize(
    ("name", "rate"),
    [("block", 0), ("block in chunks", 0), ("cluster", 0), ("cluster", 0.3), ("grid split", 0), ("padded", 0)],
)
def test_a_wavefront_matches_the_reference(name, rate, monkeypatch):
    problem, make = wavefront_of(name, 7, monkeypatch, rate=rate)
    engine = make(kind=Wavefront)
    assert "The layers run as a wavefront, in 4 pieces." in engine.notes()
    assert right_in_several_orders(engine, problem)


def test_a_deep_wavefront_matches_the_reference(monkeypatch):
    problem, make = wavefront_of("block in chunks", 4, monkeypatch, layers=5)
    assert right_in_several_orders(make(kind=Wavefront), problem)


@pytest.mark.parametrize("held", [5, 13])
def test_a_wavefront_in_inference_reuses_the_gates_that_it_holds(held, monkeypatch):
    monkeypatch.setattr(f"{CudaRnn.__module__}.PIECE_STEPS", held)
    monkeypatch.setattr(f"{CudaRnn.__module__}.PIECE_BYTES", 0)
    problem, make = wavefront_of("block", 13, monkeypatch, mode="forward")
    engine = make(kind=Wavefront)
    assert len(engine.stages[0].tensors.scratch["l.gates"]) == held
    assert right_in_several_orders(engine, problem)


def test_a_wavefront_with_dropout_gives_what_one_layer_after_another_does(monkeypatch):
    problem, make = wavefront_of("block in chunks", 7, monkeypatch, dropout=0.4)
    results = []
    for engine in (make(kind=CudaRnn), make(kind=Wavefront)):
        engine.load(*draw(problem))
        engine.step()
        results.append(engine.results())
    for name, expected in results[0].items():
        np.testing.assert_allclose(results[1][name], expected, rtol=1e-5, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("name", ["block", "padded"])
@pytest.mark.parametrize("branching", [True, False])
def test_a_stacks_weight_gradients_are_right_whenever_they_run(name, branching, monkeypatch):
    monkeypatch.setattr(f"{CudaRnn.__module__}.gains_by_branching", lambda *_: branching)
    (layer, *sizes), forward, changes = CASES[name]
    problem = problem_of(replace(layer, num_layers=3), *sizes)
    assert right_in_several_orders(engine_for(problem, forward, changes, name == "padded"), problem)


@pytest.mark.parametrize("name", ["grid", "grid in chunks"])
def test_no_stale_word_is_read_in_several_laps_of_the_ring(name):
    (layer, dtype, _, batch), forward, changes = CASES[name]
    problem = problem_of(layer, dtype, 2 * RING + 3, batch // 2)
    assert verify(engine_for(problem, forward, changes), problem, make_test_data(problem)).failure is None


def test_a_nan_with_the_bits_of_the_rings_sentinel_spoils_only_its_sequence():
    """The CPU's arithmetic keeps a NaN's bits, as PTX allows a GPU's to."""
    (layer, dtype, _, _), forward, changes = CASES["grid"]
    problem = problem_of(layer, dtype, 3, 4)
    engine, (weights, inputs) = engine_for(problem, forward, changes), draw(problem)
    inputs["0.h0"][:, 1].view(np.uint32)[:] = 0xFFFFFFFF
    engine.load(weights, inputs)
    engine.step()
    assert np.isnan(engine.results()["y"]).any(axis=(0, 2)).tolist() == [False, True, False, False]
