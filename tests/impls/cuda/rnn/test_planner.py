"""Whatever the planner offers fits the device and compiles, with no GPU."""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("cupy")

from layerbench.impls.cuda.rnn.launch import SOURCE, defines, kernel_name
from layerbench.impls.cuda.rnn.planner import shortlist
from layerbench.impls.cuda.rnn.tiling import REGISTER_FILE, Geometry, Limits, Recurrence
from layerbench.impls.cuda.rnn.wavefront import LEAST_SPEEDUP, estimated_speedup
from layerbench.impls.engine.op import Setting
from layerbench.impls.layers import RNN
from layerbench.impls.runtime.nvrtc import compile_file

H100 = Limits({1: 132, 2: 66, 3: 39, 4: 30, 5: 22, 6: 17, 7: 15, 8: 15, 9: 9, 12: 7, 16: 7}, 227 << 10, True)
A100 = Limits({1: 108}, 163 << 10)
CELLS, TYPES = ("lstm", "gru", "relu", "tanh"), ("fp16", "bf16", "tf32", "fp32")


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.builds(
        Recurrence,
        st.sampled_from(CELLS),
        st.integers(1, 1000),
        st.integers(1, 5000),
        st.integers(1, 2),
        st.sampled_from(TYPES),
        st.booleans(),
    )
)
def test_every_shape_up_to_1000_units_has_tilings_that_cover_it(work):
    tilings = shortlist(work, H100, 3)
    assert tilings
    for tiling in tilings:
        geometry, registers = Geometry(work, tiling, H100), Geometry(work, tiling, H100).registers
        assert tiling.blocks * tiling.units >= work.hidden
        assert geometry.batch_groups * tiling.chunks * tiling.rows >= work.batch
        assert tiling.blocks <= H100.clusters[tiling.cluster] * tiling.cluster
        assert 32 * (tiling.product_warps * registers.product + registers.cell_warps * registers.cell) <= REGISTER_FILE


@pytest.mark.parametrize("backward", [False, True])
def test_at_a_small_batch_shared_memory_holds_weights_only_where_the_registers_cannot(backward):
    def uses_shared(hidden):
        return {
            one.shared_strips > 0 for one in shortlist(Recurrence("lstm", hidden, 16, 1, "fp16", backward), H100, 7)
        }

    assert uses_shared(1024) == {False} and uses_shared(2048) == {True}


def test_a_batch_of_several_launches_also_tries_larger_blocks_that_use_shared_memory():
    tilings = shortlist(Recurrence("lstm", 1024, 100, 1, "tf32", backward=True), H100, 3)
    assert [one.shared_strips > 0 for one in tilings] == [False, False, False, True, True]


def test_a_matrix_larger_than_the_chip_has_no_tiling():
    assert shortlist(Recurrence("lstm", 2048, 1, 1, "fp32"), H100, 3) == []


@pytest.mark.parametrize(("limits", "architecture"), [(H100, "sm_90a"), (A100, "sm_80")], ids=["sm_90a", "sm_80"])
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    ("cell", "hidden", "batch", "dtype"),
    [("lstm", 3, 1, "fp32"), ("tanh", 100, 7, "tf32"), ("lstm", 256, 16, "bf16"), ("gru", 1000, 50, "fp16")],
)
def test_the_kernels_compile(cell, hidden, batch, dtype, backward, limits, architecture, tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERBENCH_CACHE", str(tmp_path))
    work = Recurrence(cell, hidden, batch, 2, dtype, backward, training=True, variable_lengths=True, states=True)
    tiling = shortlist(work, limits, 1)[0]
    binary = compile_file(SOURCE, architecture, dtype, defines(Geometry(work, tiling, limits)))
    assert kernel_name(work).encode() in binary.cubin


@pytest.mark.parametrize("layers", [2, 3, 8])
@pytest.mark.parametrize("limits", [H100, A100])
def test_a_wavefronts_layers_can_all_be_resident(layers, limits):
    work = Recurrence("lstm", 256, 24, 1, "fp16", training=True, share=layers)
    found = [Geometry(work, tiling, limits) for tiling in shortlist(work, limits, 7)]
    assert found
    for geometry in found:
        clusters = layers * geometry.resident_groups * geometry.tiling.blocks // geometry.tiling.cluster
        assert 0 < clusters <= limits.clusters[geometry.tiling.cluster]


@pytest.mark.parametrize(
    ("layer", "steps", "batch", "expected"),
    [
        (RNN("gru", 256, 3), 500, 32, True),
        (RNN("gru", 256, 3, bidirectional=True), 500, 32, False),
        (RNN("gru", 256, 1), 500, 32, False),
        (RNN("gru", 256, 3), 8, 32, False),
        (RNN("gru", 256, 3), 500, 1024, False),
        (RNN("lstm", 2048, 2), 500, 1, False),
    ],
)
def test_only_a_long_stack_in_one_direction_that_leaves_room_is_a_wavefront(layer, steps, batch, expected):
    setting = Setting(SimpleNamespace(dtype="fp16"), layer, (steps, batch, 256), training=True)
    assert (estimated_speedup(setting, H100) >= LEAST_SPEEDUP) == expected
