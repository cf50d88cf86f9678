"""What each built-in sweep holds, on a machine with a GPU."""

from functools import cache
from unittest.mock import patch

import pytest

from layerbench.harness.config.compose import composer_for
from layerbench.harness.config.expand import expand

pytestmark = pytest.mark.xdist_group("sweeps")
TABLES = ("table", "deepbench")
PEERS = {"tensorflow", "jax", "torch"}


@cache
def sweep(name, device="gpu"):
    with patch("layerbench.harness.config.expand.default_device", return_value=device):
        return expand([f"sweep={name}"]).cases


def taken(cases, *keys):
    found = {tuple(case.workload.values[key] for key in keys) for case in cases}
    return found if len(keys) > 1 else {value for (value,) in found}


@pytest.mark.parametrize("name", [name for name in composer_for(()).options("sweep") if not name.startswith(TABLES)])
def test_no_sweep_has_an_invalid_case(name):
    assert [case.invalid for case in sweep(name) if case.invalid] == []


def test_quick_takes_one_process_a_case_and_fits_a_cpu():
    cases = sweep("quick", "cpu")
    assert {case.timing.processes for case in cases} == {1}
    assert {case.impl.name for case in cases if case.device == "cpu"} >= {"numpy", "scan", *PEERS}
    assert not any("graph" in case.variant for case in cases if case.device == "cpu")


@pytest.mark.parametrize("axis", ["seq_length", "hidden_size"])
def test_the_speedup_sweeps_race_both_cells_along_one_axis(axis):
    cases = sweep(axis)
    assert taken(cases, "cell") == {"lstm", "gru"}
    assert len(taken(cases, axis)) == len(taken(cases, "seq_length", "hidden_size", "batch_size")) >= 4
    assert {case.impl.name for case in cases} >= {"cudnn", "scan", *PEERS}


def test_memory_varies_the_hidden_size_against_tensorflow():
    assert len(taken(sweep("memory"), "hidden_size")) == 5
    assert {case.impl.name for case in sweep("memory")} >= {"cudnn", "tensorflow"}


def test_gemm_fusion_climbs_the_ladder_with_and_without_a_graph():
    found = {case.variant for case in sweep("gemm_fusion") if case.impl.name == "scan"}
    assert found == {level + graph for level in ("none", "gates", "sequence", "full") for graph in ("", "+graph")}


def test_persistent_has_all_four_algorithms():
    found = {case.impl.values["algo"] for case in sweep("persistent") if case.impl.name == "cudnn"}
    assert found == {"standard", "persist_static", "persist_dynamic", "persist_small_h"}


def test_kernels_is_thirteen_shapes_in_four_types_and_two_modes():
    cases = sweep("kernels")
    lstms = [(1, 256), *((16, size) for size in (64, 128, 256, 512, 1024)), *((64, size) for size in (256, 512, 1024))]
    assert taken(cases, "cell", "bidirectional", "seq_length", "batch_size", "input_size", "hidden_size") == {
        *(("gru", both, 50, 50, 512, 1024) for both in (False, True)),
        *(("gru", False, 256, 16, size, size) for size in (256, 512)),
        *(("lstm", False, 256, batch, size, size) for batch, size in lstms),
    }
    assert {case.dtype for case in cases} == {"fp16", "bf16", "tf32", "fp32"}
    assert len({case.contest for case in cases}) == 104
    assert {case.label for case in cases} >= {"cudnn best+graph", "torch", "torch graph"}


def test_real_rnns_races_auto_and_cudnn_on_sixteen_shapes_in_two_types():
    cases = sweep("real_rnns")
    assert len({case.contest for case in cases}) == 32 and not any(case.invalid for case in cases)
    assert {case.label for case in cases} == {"auto", "cudnn best+graph"}


def test_gru_table_has_the_five_rows_and_the_peers_over_500_batches():
    cases = sweep("gru_table")
    assert taken(cases, "cell", "seq_length", "batch_size", "input_size", "hidden_size") == {("gru", 50, 50, 512, 1024)}
    assert {(case.timing.kind, case.timing.steps) for case in cases} == {("throughput", 500)}
    assert {case.mode for case in cases} == {"forward", "forward_backward"}
    assert {(case.workload.values["bidirectional"], case.label) for case in cases} >= {
        (True, "cudnn standard"),
        (True, "scan gates"),
        (False, "cudnn standard+stepwise"),
        (False, "scan gates"),
        (False, "scan none"),
        *((both, peer) for both in (False, True) for peer in PEERS),
    }


def test_networks_has_both_batches_of_each_network_with_its_rivals():
    cases = sweep("networks")
    points = {(case.workload.name, case.mode, case.workload.values["batch_size"]) for case in cases}
    assert points == {("mnist_cnn", "train_step", n) for n in (32, 1024)} | {
        ("blur_mlp", "forward", n) for n in (1, 262144)
    }
    torch = {"torch graph", "torch compile+graph"}
    assert {case.label for case in cases} == {"cuda graph", "cudnn exhaustive_search+graph", "jax", "keras", *torch}
    assert {(case.dtype, case.timing.kind) for case in cases} == {("tf32", "throughput")}


def test_naming_a_workload_keeps_a_sweeps_rows_for_it_or_puts_it_in_their_place():
    ladder = expand(["sweep=ladder", "workload=conv", "impl=cudnn"]).cases
    assert taken(ladder, "height") == {28}
    assert {case.workload.name for case in expand(["sweep=batch_size", "workload=dense", "impl=jax"]).cases} == {
        "dense"
    }
