"""The ratios that our targets for convolutional and dense networks are stated in, from runs' records.

layerbench run sweep=networks out=runs/networks
layerbench run sweep=resnets out=runs/resnets
layerbench run -m sweep=deepbench_conv sweep.path=FILE impl=cudnn,torch impl.exhaustive_search=true impl.graph=true \\
    dtype=fp16 timing.kind=throughput out=runs/deepbench
python benchmarks/checks/network_speedups.py runs/networks runs/resnets runs/deepbench
"""

import argparse
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from layerbench.harness.records.record import Record, load_run
from layerbench.reports import words
from layerbench.reports.analysis.baselines import Estimate, geometric_mean, ratio
from layerbench.reports.analysis.contests import Contest, find_contests, grouped
from layerbench.reports.analysis.rows import Row, make_rows

NETWORK_TARGETS = {("mnist_cnn", "tf32", "train_step"): 1.5, ("blur_mlp", "tf32", "forward"): 2.5}
PEERS = ("torch graph", "torch compile+graph", "jax", "keras")
RESNET50_TARGETS = {("forward", 1): 1.2, ("forward", 64): 1.2, ("train_step", 64): 1.0}
"""By mode and batch size, in fp16 at the usual height."""
RESNET50_RIVALS = ("auto", "torch graph", "torch compile+graph", "jax", "jax graph")
CONV_TARGET = 1.0
WORST = 5


def _verdict(speedup: Estimate, target: float) -> str:
    outcome = "met" if speedup.low >= target else "MISSED" if speedup.high < target else "within noise of it"
    return f"{speedup.value:.2f}× ({speedup.low:.2f} to {speedup.high:.2f}), target {target:g}×: {outcome}"


def _times(contest: Contest) -> str:
    times = (f"{row.label} {words.duration(row.figures.median_ms)}" for row in contest.ranked)
    return f"{words.question(contest.case)}: {', '.join(times)}"


def _networks(contests: Sequence[Contest]) -> Iterator[str]:
    for contest in contests:
        if target := NETWORK_TARGETS.get((contest.setting.workload, contest.case.dtype, contest.case.mode)):
            rows = {row.label: row for row in contest.ranked}
            yield _times(contest)
            ours = next((row for row in contest.ranked if row.impl == "cuda"), None)
            # A peer that did not run might have been the faster.
            if missing := [label for label in PEERS if label not in rows] + ["cuda"] * (ours is None):
                yield f"  no ratio, since {words.listing(missing)} has no time"
            elif ours:
                peer = next(row for row in contest.ranked if row.label in (*PEERS, "jax graph"))
                yield f"  {ours.label} over {peer.label}: {_verdict(ratio(peer, ours), target)}"


def _resnet50(contests: Sequence[Contest]) -> Iterator[str]:
    for contest in contests:
        case, sizes = contest.case, contest.case.workload.values
        if (contest.setting.workload, case.dtype, sizes.get("height")) != ("resnet50", "fp16", 224):
            continue
        if not (target := RESNET50_TARGETS.get((case.mode, sizes["batch_size"]))):
            continue
        rows = {row.label: row for row in contest.ranked}
        yield _times(contest)
        if missing := [label for label in RESNET50_RIVALS if label not in rows]:
            yield f"  no ratio, since {words.listing(missing)} has no time"
            continue
        ours, peer = rows[RESNET50_RIVALS[0]], next(row for row in contest.ranked if row.impl in ("torch", "jax"))
        yield f"  {ours.label} over {peer.label}: {_verdict(ratio(peer, ours), target)}"
        peaks = [peak for row in contest.ranked if row.impl == "torch" and (peak := row.figures.peak_memory_mb)]
        if peaks and (own := ours.figures.peak_memory_mb):
            outcome = "met" if own <= min(peaks) else "MISSED"
            yield f"  peak memory {own:,.0f} MB, and PyTorch's least {min(peaks):,.0f} MB: {outcome}"
        else:
            yield "  no peak memory was measured"


def _duel(contest: Contest) -> tuple[Row, Row] | None:
    """PyTorch's fastest variant and cuDNN's with an exhaustive search, which may use a graph only if PyTorch could."""
    peers = [row for row in contest.ranked if row.impl == "torch"]
    graphs = {False, *(bool(row.case.options.get("graph")) for row in peers)}
    searched = (row for row in contest.ranked if row.impl == "cudnn" and row.case.options.get("exhaustive_search"))
    ours = next((row for row in searched if row.case.options.get("graph") in graphs), None)
    return (peers[0], ours) if peers and ours else None


def _convolutions(contests: Sequence[Contest]) -> Iterator[str]:
    wanted = (c for c in contests if (c.setting.workload, c.case.dtype) == ("conv", "fp16"))
    for mode, own in grouped(wanted, lambda contest: contest.case.mode).items():
        speedups = {duel[1]: ratio(*duel) for contest in own if (duel := _duel(contest))}
        if speedups:
            yield f"{len(speedups)} of {len(own)} convolutions, fp16, {mode}"
            mean = geometric_mean(list(speedups.values()))
            yield f"  cudnn over torch, by geometric mean: {_verdict(mean, CONV_TARGET)}"
            for row in sorted(speedups, key=lambda row: speedups[row].value)[:WORST]:
                yield f"  {speedups[row].value:5.2f}× at {words.sizes(row.case)}"


def lines(records: Sequence[Record]) -> Iterator[str]:
    yield ", ".join(f"{n} {status}" for status, n in Counter(record.status for record in records).most_common())
    for setting, own in grouped(find_contests(make_rows({"": records})), lambda contest: contest.setting).items():
        if setting.device == "gpu" and setting.timing_kind == "throughput" and not setting.transfers:
            yield f"On {setting}"
            yield from (*_networks(own), *_resnet50(own), *_convolutions(own))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path, nargs="+")
    for run in parser.parse_args().runs:
        print(f"{run}:", *lines(load_run(run).records), "", sep="\n")


if __name__ == "__main__":
    main()
