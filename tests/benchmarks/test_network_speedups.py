import runpy
from dataclasses import replace
from pathlib import Path

from support.made_up import measured, with_time

lines = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/checks/network_speedups.py"))["lines"]


def networks(**times):
    return [with_time(one, times[one.case.impl.name]) for one in measured("sweep=networks")]


def test_each_network_is_judged_against_the_fastest_peer():
    verdicts = [line for line in lines(networks(cuda=1, cudnn=0.5, jax=3, keras=2, torch=9)) if "target" in line]
    assert all(line.startswith("  cuda graph over keras: 2.00×") for line in verdicts)
    assert [line.partition("target ")[2] for line in verdicts] == ["2.5×: MISSED"] * 2 + ["1.5×: met"] * 2


def test_there_is_no_ratio_where_a_peer_did_not_run():
    records = networks(cuda=1, cudnn=1, jax=2, keras=2, torch=9)
    records = [replace(one, status="crashed", processes=[]) if one.case.label == "jax" else one for one in records]
    assert [line for line in lines(records) if line.startswith(" ")] == ["  no ratio, since jax has no time"] * 4


def test_convolutions_are_judged_by_geometric_mean():
    options = "impl=cudnn,torch impl.exhaustive_search=true impl.graph=true dtype=fp16 timing.kind=throughput"
    records = measured("workload=conv", "workload.filters=2,8", *options.split())
    times = [with_time(r, r.case.workload.values["filters"] if r.case.impl.name == "torch" else 1) for r in records]
    assert any("by geometric mean: 4.00×" in line for line in lines(times))


def test_resnet50_is_judged_in_time_and_in_memory():
    times = {"auto": 1, "cudnn": 0.5, "jax": 3, "torch": 1.1}
    records = [with_time(one, times[one.case.impl.name]) for one in measured("sweep=resnets")]
    records = [
        replace(
            one, processes=[replace(each, peak_memory_mb=100 * times[one.case.impl.name]) for each in one.processes]
        )
        for one in records
    ]
    found = list(lines(records))
    assert sorted(line.partition("target ")[2] for line in found if "target" in line) == [
        *["1.2×: MISSED"] * 2,
        "1×: met",
    ]
    assert found.count("  peak memory 100 MB, and PyTorch's least 110 MB: met") == 3
