"""The persistent kernels on a GPU: each route at real sizes, repeatability, and what they refuse."""

from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("cupy")

import cupy

from layerbench.impls.base import Unsupported
from layerbench.impls.cuda import Cuda
from layerbench.impls.cuda.rnn.cost import cycles
from layerbench.impls.cuda.rnn.launch import PersistentKernel
from layerbench.impls.cuda.rnn.op import CudaRnn
from layerbench.impls.cuda.rnn.planner import tilings
from layerbench.impls.cuda.rnn.tuning import device_limits
from layerbench.impls.cuda.rnn.wavefront import Wavefront
from layerbench.impls.engine.engine import Engine
from layerbench.impls.layers import RNN
from layerbench.impls.runtime.driver import CudaError
from layerbench.impls.verify.check import verify
from layerbench.impls.verify.testdata import draw, make_test_data
from support.rnn_runs import problem_of, repeats_bit_for_bit

pytestmark = pytest.mark.gpu

ROUTES = {
    "block": lambda tiling: tiling.blocks == 1,
    "cluster": lambda tiling: tiling.blocks > 1 and tiling.route != "global",
    "grid": lambda tiling: tiling.route == "global" and tiling.split == 1,
    "grid in chunks": lambda tiling: tiling.route == "global" and tiling.chunks > 2,
    "split grid": lambda tiling: tiling.route == "global" and tiling.split > 1,
}


@pytest.fixture(autouse=True)
def context():
    """A GPU's limits are read from the current context, which an allocation makes."""
    cupy.empty(1)


def on_route(problem, route, limits=None, kind=CudaRnn, graph=False):
    def make_op(setting):
        def kernel_for(work):
            found = [one for one in tilings(work, limits or device_limits()) if ROUTES[route](one.tiling)]
            if not found and len(device_limits().clusters) == 1:
                pytest.skip("this GPU has no clusters")
            return PersistentKernel(setting.backend, min(found, key=cycles))

        return kind(setting, kernel_for)

    return Engine(problem, make_op, graph)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("cell", "dtype"), [("lstm", "fp16"), ("gru", "fp32"), ("gru", "bf16"), ("tanh", "tf32")])
def test_each_route_matches_the_reference(route, cell, dtype):
    problem = problem_of(RNN(cell, 77, bidirectional=True, states=True), 19, 37, dtype)
    assert verify(on_route(problem, route), problem, make_test_data(problem)).failure is None


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("cell", "dtype"), [("lstm", "fp16"), ("gru", "tf32")])
def test_each_route_follows_resets_and_masks(route, cell, dtype):
    problem = problem_of(RNN(cell, 77, 2, bidirectional=True, states=True), 19, 37, dtype)
    problem = replace(problem, network=replace(problem.network, reset_rate=0.2, mask_rate=0.2))
    prepared = on_route(problem, route)
    assert verify(prepared, problem, make_test_data(problem)).failure is None
    assert repeats_bit_for_bit(prepared, problem, 20)


@pytest.mark.parametrize("route", ["block", "cluster", "grid"])
def test_inference_in_pieces_matches_the_reference(route, monkeypatch):
    monkeypatch.setattr(f"{CudaRnn.__module__}.PIECE_BYTES", 0)
    problem = replace(problem_of(RNN("lstm", 77, 2, bidirectional=True, states=True), 601, 5, "fp16"), mode="forward")
    prepared = on_route(problem, route)
    assert len(prepared.stages[0].tensors.scratch["l.gates"]) < 601
    assert verify(prepared, problem, make_test_data(problem)).failure is None
    assert repeats_bit_for_bit(prepared, problem, 20)


def bits_of_a_step(prepared, problem):
    prepared.load(*draw(problem))
    prepared.step()
    return {name: values.tobytes() for name, values in prepared.results().items()}


@pytest.mark.parametrize("route", ["block", "cluster", "grid"])
@pytest.mark.parametrize(
    ("cell", "dtype", "rate", "mode"),
    [("gru", "tf32", 0, "forward_backward"), ("lstm", "fp16", 0.2, "forward_backward"), ("lstm", "bf16", 0, "forward")],
)
def test_a_wavefront_matches_the_reference_and_repeats(route, cell, dtype, rate, mode):
    problem = problem_of(RNN(cell, 77, 3, states=True), 61, 5, dtype)
    problem = replace(problem, network=replace(problem.network, reset_rate=rate, mask_rate=rate), mode=mode)
    prepared = on_route(problem, route, kind=Wavefront, graph=True)
    assert verify(prepared, problem, make_test_data(problem)).failure is None
    assert repeats_bit_for_bit(prepared, problem, 20)


@pytest.mark.parametrize("kind", [CudaRnn, Wavefront])
def test_a_graphs_branches_give_the_bits_of_one_launch_after_another(kind):
    problem = problem_of(RNN("gru", 256, 3, bidirectional=kind is CudaRnn, states=True), 200, 16, "fp16", inputs=256)
    in_turn, branched = (on_route(problem, "cluster", kind=kind, graph=graph) for graph in (False, True))
    assert bits_of_a_step(branched, problem) == bits_of_a_step(in_turn, problem)
    assert repeats_bit_for_bit(branched, problem, 50)


@pytest.mark.parametrize(("graph", "batch", "expected"), [(True, 8, True), (False, 8, False), (True, 512, False)])
def test_a_long_stack_is_a_wavefront_at_a_small_batch_in_a_graph(graph, batch, expected):
    problem = problem_of(RNN("lstm", 128, 3), 400, batch, "fp16")
    prepared = Cuda(graph=graph).prepare(problem)
    assert isinstance(prepared.stages[0].op, Wavefront) == expected
    assert verify(prepared, problem, make_test_data(problem, xp=cupy)).failure is None


@pytest.mark.parametrize("clusters", [True, False])
@pytest.mark.parametrize(
    ("cell", "hidden", "batch", "dtype"),
    [("gru", 3, 1, "fp32"), ("relu", 100, 300, "bf16"), ("lstm", 650, 20, "fp16"), ("gru", 1000, 3, "fp16")],
)
def test_any_size_that_fits_matches_the_reference(cell, hidden, batch, dtype, clusters):
    problem = problem_of(RNN(cell, hidden), 12, batch, dtype)
    assert verify(Cuda(clusters=clusters).prepare(problem), problem, make_test_data(problem)).failure is None


@pytest.mark.parametrize(
    ("cell", "hidden", "dtype"), [("lstm", 2048, "fp16"), ("gru", 1500, "tf32"), ("lstm", 1250, "fp32")]
)
def test_a_matrix_past_the_registers_uses_shared_memory_and_matches_the_reference(cell, hidden, dtype):
    if device_limits().clusters[1] < 128 or device_limits().shared_bytes < 200 << 10:
        pytest.skip("these sizes are for a GPU as large as an H100")
    problem = problem_of(RNN(cell, hidden, states=True), 11, 5, dtype)
    prepared = Cuda().prepare(problem)
    assert all(kernel.tiling.shared_strips for kernel in prepared.stages[0].op.kernels)
    assert verify(prepared, problem, make_test_data(problem, xp=cupy)).failure is None
    assert repeats_bit_for_bit(prepared, problem, 3)


def test_a_large_layer_of_odd_sizes_is_padded_and_matches_the_reference():
    problem = problem_of(RNN("lstm", 101, 2, bidirectional=True, states=True), 50, 60, "fp16", inputs=99)
    prepared = Cuda().prepare(problem)
    assert "104 inputs and 104 units" in prepared.notes()[0]
    assert verify(prepared, problem, make_test_data(problem)).failure is None


@pytest.mark.parametrize("dtype", ["fp32", "tf32", "fp16", "bf16"])
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_the_bounds_hold_at_length_2000(cell, dtype):
    problem = problem_of(RNN(cell, 160), 2000, 3, dtype)
    assert verify(Cuda().prepare(problem), problem, make_test_data(problem)).failure is None


@pytest.mark.parametrize("route", ROUTES)
def test_a_thousand_repeats_are_bit_equal(route):
    problem = problem_of(RNN("lstm", 96), 24, 21, "fp16")
    assert repeats_bit_for_bit(on_route(problem, route), problem, 1000)


@pytest.mark.parametrize("clusters", [True, False], ids=["as this GPU runs it", "without the acquire fence"])
@pytest.mark.parametrize("route", ["grid", "grid in chunks"])
def test_the_ring_gives_no_stale_word_while_copies_load_the_memory(route, clusters):
    """A stale word would be another step's, which changes the bits of the outputs after it."""
    problem = problem_of(RNN("lstm", 96), 1000, 21, "fp16")
    prepared = on_route(problem, route, device_limits(clusters))
    assert verify(prepared, problem, make_test_data(problem)).failure is None
    prepared.load(*draw(problem))
    source, target = cupy.zeros((2, 256 << 20), np.uint8)
    seen = set()
    with cupy.cuda.Stream(non_blocking=True) as other:
        for repeat in range(30):
            for _ in range(repeat % 2 * 50):
                target.data.copy_from_device_async(source.data, source.nbytes, other)
            prepared.step()
            seen.add(hash(b"".join(values.tobytes() for values in prepared.results().values())))
        other.synchronize()
    assert len(seen) == 1


@pytest.mark.parametrize("dtype", ["fp32", "tf32", "fp16", "bf16"])
def test_a_nan_with_the_bits_of_an_empty_word_spoils_only_its_sequence(dtype):
    problem = replace(problem_of(RNN("gru", 64, states=True), 6, 4, dtype), mode="forward")
    prepared = on_route(problem, "grid")
    prepared.load(*draw(problem))
    # On the device, since converting the type on the host would change the bits.
    prepared.backend.fill_bytes(prepared.chain.inputs["0.h0"][0, 1], 0xFF)()
    prepared.step()
    assert np.isnan(prepared.results()["y"]).any(axis=(0, 2)).tolist() == [False, True, False, False]


def test_a_grid_that_cannot_be_resident_is_refused():
    real = device_limits(clusters=False)
    imagined = replace(real, clusters={1: 64 * real.clusters[1]})
    prepared = on_route(problem_of(RNN("lstm", 512), 4, 2048, "fp16"), "grid", imagined)
    with pytest.raises(CudaError, match="persistent_lstm_forward failed with CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE"):
        prepared.step()


def test_a_matrix_too_large_for_the_chip_is_unsupported():
    with pytest.raises(Unsupported, match="does not fit"):
        Cuda().prepare(problem_of(RNN("lstm", 4000), 2, 1, "fp32"))
