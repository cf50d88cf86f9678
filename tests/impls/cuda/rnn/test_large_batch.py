"""The large-batch kernel with no GPU: its indexing and its exchange in the emulator, and its tilings under NVRTC."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("cupy")

from layerbench.impls.base import Problem
from layerbench.impls.cuda.rnn.estimator import Estimator
from layerbench.impls.cuda.rnn.large_batch import tuning
from layerbench.impls.cuda.rnn.large_batch.launch import SOURCE, LargeBatchKernel, defines
from layerbench.impls.cuda.rnn.large_batch.tiling import BatchGeometry, BatchTiling, Plan, geometries, shortlist
from layerbench.impls.cuda.rnn.launch import PersistentKernel
from layerbench.impls.cuda.rnn.op import CudaRnn
from layerbench.impls.cuda.rnn.tiling import Geometry, Limits, Recurrence, Tiling
from layerbench.impls.layers import RNN, Network
from layerbench.impls.runtime.nvrtc import compile_file
from layerbench.impls.verify.check import verify
from layerbench.impls.verify.testdata import draw, make_test_data
from support.emulator import EmulatedBackend, emulated_engine, needs_compiler

H100 = Limits({1: 132}, 227 << 10, True)
# So few multiprocessors that most cases take several launches.
SMALL = Limits({1: 3}, 227 << 10, True)
BOTH = {"bidirectional": True, "states": True}
# The layer, type, input shape, tiling, and the inputs' widths that the kernel multiplies itself. Five steps use each
# slot of the exchange with both tags.
CASES = {
    "runs of 16 bytes": (RNN("lstm", 40, **BOTH), "fp16", (5, 21, 40), BatchTiling(32, 1, 22), {40}),
    "runs of 8 bytes": (RNN("gru", 36, **BOTH), "bf16", (5, 7, 8), BatchTiling(16, 2, 4), {8}),
    "a stack": (RNN("gru", 20, 2, **BOTH), "tf32", (5, 5, 6), BatchTiling(16, 1, 4), {40}),
    "two products wide": (RNN("lstm", 42, bias="input"), "tf32", (3, 64, 20), BatchTiling(40, 1, 64), {20}),
    "no input kernel": (RNN("relu", 18, bias="none", skip_input=True), "tf32", (6, 3, 18), BatchTiling(8, 1, 2), {18}),
    "one gate": (RNN("tanh", 24, bias="recurrent", states=True), "fp16", (5, 3, 8), BatchTiling(16, 1, 64), set()),
}
TIGHT = Plan(window=2, chunk=2, ahead=1)
"""Small layers would otherwise fit in two windows, one chunk and one read."""


def problem_of(name, mode="forward_backward", rate=0.0):
    layer, dtype, (steps, batch, inputs), *_ = CASES[name]
    lengths = tuple(steps - row * 2 % steps for row in range(batch)) if layer.states else None
    network = replace(Network((steps, batch, inputs), (layer,), lengths), reset_rate=rate, mask_rate=rate)
    return Problem(network, dtype, mode)


def engine_for(name, problem, plan=None, other_runs=()):
    """`other_runs` has the values of `backward` for which the other persistent kernel runs."""
    *_, tiling, projected = CASES[name]

    def kernel(backend, work, inputs=0):
        if work.backward in other_runs:
            units = work.hidden
            return PersistentKernel(backend, Geometry(work, Tiling("local", 1, 1, units, 4, 1, 1, 1), SMALL))
        geometry = BatchGeometry(work, inputs, tiling, SMALL)
        assert geometry.fits()
        geometry.plan = plan or geometry.plan
        return LargeBatchKernel(backend, geometry)

    def make_op(setting):
        def projecting_for(work, inputs):
            return kernel(setting.backend, work, inputs) if inputs in projected and False not in other_runs else None

        return CudaRnn(setting, partial(kernel, setting.backend), projecting_for)

    return emulated_engine(problem, make_op)


def failure(engine, problem):
    return verify(engine, problem, make_test_data(problem)).failure


@needs_compiler
@pytest.mark.parametrize("name", CASES)
def test_the_kernel_matches_the_reference(name):
    problem = problem_of(name)
    assert failure(engine_for(name, problem), problem) is None


@needs_compiler
@pytest.mark.parametrize("name", ["runs of 16 bytes", "runs of 8 bytes"])
def test_resets_and_masks_match_the_reference_with_few_registers(name):
    problem = problem_of(name, rate=0.3)
    assert failure(engine_for(name, problem, TIGHT), problem) is None


@needs_compiler
@pytest.mark.parametrize("backward", [False, True])
def test_the_other_kernel_can_run_either_pass(backward):
    problem = problem_of("runs of 8 bytes")
    assert failure(engine_for("runs of 8 bytes", problem, other_runs=[backward]), problem) is None


@needs_compiler
def test_inference_holds_no_gates_if_the_kernel_multiplies_every_input():
    problem = problem_of("runs of 16 bytes", "forward")
    engine = engine_for("runs of 16 bytes", problem)
    assert "l.gates" not in engine.stages[0].tensors.scratch
    assert engine.stages[0].op.notes() == [
        "Forward kernel for 40 inputs: a large-batch grid of 32 units and 1 × 22 rows a block."
    ]
    assert failure(engine, problem) is None


@needs_compiler
def test_inference_in_pieces_matches_the_reference(monkeypatch):
    monkeypatch.setattr(f"{CudaRnn.__module__}.PIECE_STEPS", 2)
    monkeypatch.setattr(f"{CudaRnn.__module__}.PIECE_BYTES", 0)
    problem = problem_of("a stack", "forward")
    engine = engine_for("a stack", problem)
    assert len(engine.stages[0].tensors.scratch["l.gates"]) == 2
    assert failure(engine, problem) is None


@needs_compiler
@pytest.mark.parametrize("mode", ["forward", "forward_backward"])
def test_the_estimators_op_matches_the_reference_in_a_padded_stack(mode):
    problem = Problem(Network((4, 5, 5), (RNN("lstm", 13, 2, **BOTH),), (4, 1, 3, 2, 4)), "fp16", mode)
    tilings = [BatchTiling(16, 1, 4), Tiling("local", 1, 1, 16, 4, 1, 1, 1)][: 1 + problem.training]
    engine = emulated_engine(problem, partial(Estimator(SMALL, None).make_op, padded=True, tilings=tilings))
    assert [note.split(":")[0] for note in engine.notes() if "large-batch" in note] == [
        f"Forward kernel for {inputs} inputs" for inputs in (8, 32)
    ]
    assert failure(engine, problem) is None


@needs_compiler
def test_the_tag_does_not_turn_a_nan_into_a_number():
    """The first unit's last bit carries the tag. Rounding it away would carry a NaN of all ones over into zero."""
    problem = problem_of("one gate")
    engine, (weights, inputs) = engine_for("one gate", problem), draw(problem)
    inputs["0.h0"][0, 0, :1].view(np.uint32)[:] = 0x7FFFFFFF
    engine.load(weights, inputs)
    engine.step()
    assert np.isnan(engine.results()["y"][0]).all(axis=1).tolist() == [True, False, False]


@needs_compiler
@pytest.mark.parametrize("wins", [False, True])
def test_the_tuner_keeps_the_faster_kernel_and_remembers_it(wins, monkeypatch, tmp_path):
    monkeypatch.setenv("LAYERBENCH_CACHE", str(tmp_path))
    work, timed = Recurrence("tanh", 8, 64, 1, "tf32"), []

    def seconds_a_step(backend, trials, steps):
        timed.append(list(trials))
        # Each is one graph, or the host's time to call cuBLAS would count against the other kernel.
        assert all(len(calls) == 1 for calls in trials.values())
        return {tiling: 1.0 if (tiling is None) == wins else 0.5 for tiling in trials}

    monkeypatch.setattr(EmulatedBackend, "compile", lambda *_: None)
    stand_ins = {"GpuBackend": EmulatedBackend, "gpu_identity": list, "seconds_a_step": seconds_a_step}
    stand_ins |= {"CANDIDATES": 1, "trial_steps": lambda *_: 2}
    monkeypatch.setattr(
        f"{tuning.tuned_kernel.__module__}.choose_tiling", lambda *_: Tiling("local", 1, 1, 8, 8, 1, 1, 1)
    )
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(tuning, name, stand_in)
    for _ in range(2):
        assert isinstance(tuning.fastest_kernel(EmulatedBackend("tf32"), work, SMALL), LargeBatchKernel) == wins
        assert isinstance(tuning.if_faster(EmulatedBackend("tf32"), work, 4, SMALL), LargeBatchKernel) == wins
    assert [len(trials) for trials in timed] == [2, 2]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.builds(
        Recurrence,
        st.sampled_from(["lstm", "gru", "tanh"]),
        st.integers(1, 128).map(lambda eighths: 8 * eighths),
        st.integers(64, 5000),
        st.integers(1, 2),
        st.sampled_from(["fp16", "tf32"]),
        st.booleans(),
    )
)
def test_every_aligned_layer_up_to_1024_units_has_tilings_that_cover_it(work):
    found = list(geometries(work, 0, H100))
    assert found
    for geometry in found:
        tiling = geometry.tiling
        assert geometry.fits() and tiling.rows <= 64 and tiling.rows % 2 == 0
        assert geometry.batch_groups * tiling.warpgroups * tiling.rows >= work.batch


@pytest.mark.parametrize(
    ("changes", "inputs", "limits"),
    [
        ({"batch": 16}, 0, H100),
        ({"dtype": "fp32"}, 0, H100),
        ({"hidden": 255}, 0, H100),
        ({}, 31, H100),
        ({}, 0, replace(H100, moves_registers=False)),
    ],
    ids=["a small batch", "fp32", "an odd size", "an odd input", "no Hopper"],
)
def test_it_is_not_tried_for(changes, inputs, limits):
    work = Recurrence("lstm", 256, 1024, 1, "fp16")
    assert shortlist(work, 32, H100, 4) and not shortlist(replace(work, **changes), inputs, limits, 4)


@pytest.mark.parametrize(("backward", "inputs"), [(False, 48), (True, 0)])
@pytest.mark.parametrize(("cell", "dtype"), [("lstm", "fp16"), ("gru", "tf32")])
def test_the_kernel_compiles(cell, dtype, backward, inputs, tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERBENCH_CACHE", str(tmp_path))
    work = Recurrence(cell, 120, 1024, 2, dtype, backward, training=True, variable_lengths=True, states=True)
    macros = defines(shortlist(work, inputs, H100, 1)[0])
    assert macros["KERNEL"].encode() in compile_file(SOURCE, "sm_90a", dtype, macros).cubin
