"""Reports of workloads that are not one RNN."""

import io
import random
from dataclasses import replace

import pytest
from rich.console import Console

from layerbench.harness.records.case import Choice
from layerbench.harness.records.record import Run
from layerbench.reports import topics, words
from layerbench.reports.analysis import lists
from layerbench.reports.analysis.baselines import find_speedups
from layerbench.reports.analysis.caveats import caveats
from layerbench.reports.charts.styles import COLOURS
from layerbench.reports.output.glossary import glossary
from layerbench.reports.output.table import results_table
from layerbench.reports.output.terminal import print_winners
from layerbench.reports.output.write import write_report
from layerbench.reports.topics import devices, layers
from support.made_up import measured, toy_record, with_time
from support.records import HOSTILE, grid
from support.reporting import charts_of, contests_of, figure_of, rows_of, told

MODEL = "Input(None,3),RNN(cell=gru,hidden_size=8,reset_after=False),LastStep(),Dense(units=4),Activation(name=relu)"


def model(names, layer_ms):
    (record,) = measured("workload=file", f"workload.architecture='{MODEL}'", "impl=scan")
    values = {**record.case.workload.values, "path": "model.h5", "layer_names": names}
    case = replace(record.case, workload=replace(record.case.workload, values=values))
    return [replace(record, case=case, layer_ms=layer_ms)]


@pytest.fixture(scope="module")
def hundred_shapes():
    cases, sizes = [one.case for one in measured("workload=matmul", "impl=cudnn,torch")], random.Random(0)
    shapes = [dict(zip("mnk", sizes.sample(range(8, 4096), 3), strict=True)) for _ in range(100)]
    workloads = [Choice("matmul", cases[0].workload.values | shape, tuple(shape)) for shape in shapes]
    return [toy_record(replace(case, workload=workload), noise=0.3) for workload in workloads for case in cases]


@pytest.mark.parametrize(
    ("overrides", "text"),
    [
        ("conv height=9 width=7 kernel_size=[3,5] stride=2 padding=same", "conv 16×9×7×32→64 k3×5 s2 p=same"),
        ("matmul m=1 transpose_b=true", "matmul m1 n512 k512 Bᵀ"),
        ("mnist_cnn", "mnist_cnn batch 32"),
    ],
)
def test_a_shape_is_told_in_short(overrides, text):
    name, *keys = overrides.split()
    (record,) = measured(f"workload={name}", "impl=jax", *(f"workload.{key}" for key in keys))
    assert words.shape(record.case) == text


def test_the_table_has_the_workspace_the_search_and_the_share_of_the_floor():
    (record,) = measured("workload=conv", "impl=cudnn", "impl.workspace_limit_mb=16", "impl.exhaustive_search=true")
    (row,) = results_table([replace(with_time(record, 4), floor_ms=1)]).to_dict("records")
    assert (row["workspace_mb"], row["search_s"], row["floor_ms"], row["floor_share"]) == (8, 2.5, 1, 0.25)


@pytest.mark.parametrize("sizes", ["8", "8,16"])
def test_a_share_past_the_machines_limit_is_explained(sizes):
    records = [
        with_time(record, 4) for record in measured("workload=conv", "impl=cudnn", f"workload.batch_size={sizes}")
    ]
    assert "Over 100% means" not in told([replace(record, floor_ms=3) for record in records])
    assert "Over 100% means that the machine was busy" in told([replace(record, floor_ms=8) for record in records])


def test_time_is_drawn_against_the_workspace_limit_and_each_flag_is_priced():
    records = measured("sweep=conv_flags", "workload=conv")
    (panel,) = charts_of(records, "Time by workspace limit")[0].panels
    assert panel.names == ["0", "16", "256", "4,096"]
    assert sorted((m.place, m.note) for m in panel.marks if m.label == "cudnn graph")[:2] == [(0, "0"), (1, "8.00")]
    assert "deterministic gives 1.50× the time" in told(records)
    assert "after a search of 2.50 s; a limit of 256 MiB gives no clear change" in told(records)


def test_a_flag_is_not_credited_with_what_a_graph_gains():
    assert topics.findings(contests_of(measured("workload=conv"))) == []


def test_the_ladder_climbs_to_cudnn():
    records = measured("sweep=ladder", "workload=matmul", "dtype=tf32")
    (panel,) = charts_of(records, "The kernel ladder")[0].panels
    assert [name.partition("+")[0].split()[1] for name in panel.names] == [
        "naive",
        "tiled",
        "tensor_core",
        "exhaustive_search",
    ]
    assert "tiled is 4.98× as fast as naive" in told(records)


def test_cpu_vs_gpu_gives_each_gpu_rows_speedup_over_numpy():
    times = {"numpy": 12, "cudnn graph": 1, "cudnn pinned+graph": 3, "cudnn pageable+graph": 24}
    records = [with_time(one, times[one.case.label]) for one in measured("sweep=cpu_vs_gpu", "workload=matmul")]
    (panel,) = charts_of(records, "Speedup")[0].panels
    assert panel.places == [32, 128, 512, 2048]
    assert {mark.label: mark.estimate.value for mark in panel.marks} == {label: 12 / ms for label, ms in times.items()}
    table = results_table(records).query("m == 32")
    assert dict(zip(table.median_ms, table.speedup_over_cpu, strict=True)) == {ms: 12 / ms for ms in times.values()}
    found = devices.findings(devices.find_crossings(contests_of(records)))
    assert [one.headline.split()[1] for one in found if "NumPy is faster" in one.detail] == ["pageable+graph"]


def test_no_other_run_crosses_devices_or_races_transfers_against_none():
    assert devices.find_crossings(contests_of(measured("workload=matmul"))) == []
    contests = contests_of(measured("workload=matmul", "impl=cudnn,torch", "impl.transfers=pinned"))
    assert [len(contest.rows) for contest in contests] == [1, 1]


def test_batch_sizes_and_types_get_their_own_charts():
    assert (
        charts_of(measured("sweep=batch_size", "impl=cuda,torch"), "Samples per second by batch size")[0]
        .panels[0]
        .places[-1]
        == 4096
    )
    for title in ("Time by type", "Error by type", "Share of the limit by type"):
        assert charts_of(measured("sweep=dtype", "impl=cudnn,torch"), title)[0].panels[0].names == [
            "fp16",
            "bf16",
            "tf32",
            "fp32",
            "fp64",
        ]


def test_a_hundred_shapes_are_all_on_one_panel_and_the_extremes_are_named(hundred_shapes):
    (speedup,), contests = charts_of(hundred_shapes, "Speedup"), contests_of(hundred_shapes)
    (panel,) = speedup.panels
    assert (speedup.form, len(panel.marks)) == ("scatter", 100)
    (extremes,) = lists.extremes(contests, find_speedups(contests))
    ratios = [mark.estimate.value for mark in panel.marks]
    assert (extremes.rows[0][-1], extremes.rows[-1][-1]) == (words.times(max(ratios)), words.times(min(ratios)))
    assert all(mark.estimate.low == mark.estimate.high for mark in panel.marks)


def test_a_long_list_says_who_ran_only_some_of_its_shapes(hundred_shapes):
    ours = [one for one in hundred_shapes if one.case.impl.name == "cudnn"]
    refused = [replace(one, status="unsupported", processes=[], reason="Too large.") for one in ours[:60]]
    records = [*refused, *ours[60:], *(one for one in hundred_shapes if one.case.impl.name != "cudnn")]
    for title in ("Speedup", "Time"):
        assert charts_of(records, title)[0].footnote == "Each mark is one shape. cudnn ran only 40 of 100."
        assert charts_of(hundred_shapes, title)[0].footnote == "Each mark is one shape."


def test_a_large_grid_is_still_drawn_along_its_axes():
    records = grid(["jax"], hidden_size=range(1, 9), seq_length=range(1, 7))
    assert {chart.form for chart in charts_of(records, "Time")} == {"lines"}


def test_layers_are_told_by_the_users_names_with_the_setting_that_keeps_one_off_cudnn():
    records = model(["encoder", "encoder", "head", "out"], [6, 1.5, 2.5, 0])
    (row,) = rows_of(records)
    assert layers.parts(row) == [layers.LayerShare("encoder", 7.5, 0.75), layers.LayerShare("head + out", 2.5, 0.25)]
    assert "encoder takes 75% of the layers' time" in told(records)
    assert "reset_after=false keeps encoder off cuDNN, in model.h5." in told(records)
    console = Console(file=io.StringIO(), width=200)
    print_winners(records, console)
    assert "keeps encoder off cuDNN" in console.file.getvalue()


def test_a_layers_name_stays_text_on_the_page(tmp_path):
    write_report({"run": Run(model([HOSTILE, HOSTILE, "head", "head"], [6, 1, 2, 1]))}, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "&lt;img src=x" in page
    assert "<img src=x" not in page
    assert "architecture" not in (tmp_path / "results.csv").read_text().partition("\n")[0]


def test_scatters_and_workspace_lines_have_their_implementations_colour(hundred_shapes):
    flagged = measured("workload=conv", "impl=cudnn", "impl.workspace_limit_mb=1,2")
    for records, title in ((hundred_shapes, "Speedup"), (flagged, "Time by workspace")):
        (ax,) = figure_of(records, title).axes
        assert ax.lines[0].get_color() == COLOURS["cudnn"]


def test_a_fused_time_says_what_it_covers_and_the_loss_is_in_no_layer():
    (grid,) = layers.grids(contests_of(measured("workload=mnist_cnn", "mode=train_step", "impl=cuda,cudnn")))
    ours = grid.header.index("cuda")
    assert [row[0] for row in grid.rows[-2:]] == ["max_pool 2 + flatten", "dense"]
    assert [row[ours].partition("\n")[2] or row[ours] for row in grid.rows[:3]] == ["with 2 rows below", "–", "–"]


def test_a_time_that_is_mostly_the_hosts_is_named():
    busy, idle = grid(["torch", "jax"], ms=[1.0])
    idle = replace(idle, trace=replace(idle.trace, busy_ms=0.2))
    (caveat,) = caveats(rows_of([busy, idle]))
    assert caveat.text.startswith("In 1 case of jax, the GPU worked for under half of a step (as little as 20%)")


@pytest.mark.parametrize(
    ("overrides", "names"),
    [
        ("impl=cuda impl.clusters=false impl.fuse=false workload.skip_input=true", "no_clusters no_fuse skip_input"),
        ("impl=auto impl.graph=false workload=blur_mlp timing.cold_cache=true", "no_graph blur_mlp cold-cache"),
        ("impl=cudnn impl.workspace_limit_mb=16 impl.transfers=pinned workload=matmul", "workspace pinned matmul"),
    ],
)
def test_the_names_that_a_run_uses_are_explained(overrides, names):
    assert set(names.split()) <= set(glossary(rows_of(measured(*overrides.split()))))
