"""The large-batch kernel on a Hopper GPU: real sizes, repeatability, and the tuner's choice."""

from dataclasses import replace

import pytest

pytest.importorskip("cupy")

import cupy

from layerbench.impls.cuda.rnn.large_batch.launch import LargeBatchKernel
from layerbench.impls.cuda.rnn.large_batch.tiling import shortlist
from layerbench.impls.cuda.rnn.op import CudaRnn
from layerbench.impls.cuda.rnn.persistent import make_rnn_op
from layerbench.impls.cuda.rnn.tuning import device_limits
from layerbench.impls.engine.engine import Engine
from layerbench.impls.layers import RNN
from layerbench.impls.verify.check import verify
from layerbench.impls.verify.testdata import make_test_data
from support.rnn_runs import problem_of, repeats_bit_for_bit

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def hopper():
    cupy.empty(1)
    if not device_limits().moves_registers:
        pytest.skip("this GPU has no wgmma")


def forced(problem, projects):
    def make_op(setting):
        def kernel_for(work, inputs=0):
            return LargeBatchKernel(setting.backend, shortlist(work, inputs, device_limits(), 1)[0])

        return CudaRnn(setting, kernel_for, lambda work, inputs: kernel_for(work, inputs) if projects else None)

    return Engine(problem, make_op)


@pytest.mark.parametrize("projects", [False, True])
@pytest.mark.parametrize(
    ("cell", "hidden", "batch", "dtype", "rate"),
    [
        ("lstm", 192, 1503, "fp16", 0.0),
        ("lstm", 200, 301, "tf32", 0.2),
        ("gru", 104, 77, "bf16", 0.2),
        ("gru", 256, 512, "tf32", 0.0),
        ("tanh", 392, 100, "fp16", 0.0),
    ],
)
def test_the_large_batch_kernel_matches_the_reference_and_repeats(cell, hidden, batch, dtype, rate, projects):
    problem = problem_of(RNN(cell, hidden, 2, bidirectional=True, states=True), 19, batch, dtype)
    problem = replace(problem, network=replace(problem.network, reset_rate=rate, mask_rate=rate))
    prepared = forced(problem, projects)
    assert verify(prepared, problem, make_test_data(problem, xp=cupy)).failure is None
    assert repeats_bit_for_bit(prepared, problem, 10)


@pytest.mark.parametrize("dtype", ["tf32", "fp16", "bf16"])
def test_its_bounds_hold_at_length_2000(dtype):
    problem = problem_of(RNN("lstm", 160), 2000, 64, dtype)
    prepared = forced(problem, projects=True)
    assert verify(prepared, problem, make_test_data(problem, xp=cupy)).failure is None
    assert repeats_bit_for_bit(prepared, problem, 3)


@pytest.mark.parametrize("mode", ["forward", "forward_backward"])
def test_the_tuners_choice_for_a_padded_layer_matches_the_reference(mode):
    problem = replace(problem_of(RNN("lstm", 250), 24, 1024, "fp16", inputs=45), mode=mode)
    prepared = Engine(problem, make_rnn_op, graph=True)
    assert verify(prepared, problem, make_test_data(problem, xp=cupy)).failure is None
