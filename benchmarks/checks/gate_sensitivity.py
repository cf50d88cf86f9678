"""How often `layerbench gate --threshold 2` catches a 4% slowdown under a CUDA graph, and fails identical code.

Exits with 1 if it catches fewer than 9 in 10, or fails more than 1 in 30. Each trial is a whole gate of its own.
The model repeats one layer, 100 times before and 104 after. Copying the graph's input does not grow with that, so the
change is a little smaller than stated, and the measured one is printed too.
"""

import argparse
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from scratch_repository import Repository

from layerbench.harness.compare.verdicts import CaseComparison, compare_runs
from layerbench.harness.records.record import load_run

THRESHOLD, DEPTH, DEEPER = 2, 100, 104
LEAST_CAUGHT, MOST_FALSE = 9 / 10, 1 / 30
MODEL = """
import torch

class Repeated(torch.nn.Linear):
    def forward(self, x):
        for _ in range({depth}):
            x = x + torch.tanh(super().forward(x)) / 100
        return x
"""
BENCH = """
import layerbench, torch
from model import Repeated

@layerbench.workload(variants="{variant}")
def repeated():
    return Repeated({size}, {size}).eval(), (torch.randn({size}, {size}),)
"""
SETTINGS = {"gpu": {"variant": "graph", "size": 512}, "cpu": {"variant": "eager", "size": 64}}


def _trial(device: str, most_rounds: str, folder: Path, change: dict[str, str]) -> tuple[int, CaseComparison]:
    """The exit code and the finding of a gate on this change, in a new repository."""
    repository = Repository(folder / "project")
    repository.commit({"bench.py": BENCH.format(**SETTINGS[device]), "model.py": MODEL.format(depth=DEPTH)})
    repository.commit(change)
    gated = repository.gate(f"--threshold={THRESHOLD}", f"device={device}", f"--max-rounds={most_rounds}")
    if gated.code == 2:
        raise SystemExit(gated.printed)
    sides = (load_run(gated.out / side).records for side in ("before", "after"))
    findings = compare_runs(*sides, THRESHOLD / 100).findings
    if len(findings) != 1 or not (time := findings[0].time):
        raise SystemExit(f"{gated.printed}\nThe case did not run.")
    took = f"{findings[0].rounds} rounds, {gated.seconds:.0f} s, exit code {gated.code}"
    print(f"{folder.name}: {findings[0].verdict}, {time.ratio - 1:+.1%} of {time.before:.3f} ms, {took}", flush=True)
    return gated.code, findings[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SETTINGS, default="gpu", help="cpu only tries the script, with no graph")
    parser.add_argument("--slower", type=int, default=10, help="trials of the slowdown")
    parser.add_argument("--identical", type=int, default=30, help="trials of identical code")
    parser.add_argument("--max-rounds", default="32")
    parser.add_argument("--jobs", type=int, default=1, help="gates at once. They pause while any of them is timing")
    options = parser.parse_args()
    changes = {f"slower {n + 1}": {"model.py": MODEL.format(depth=DEEPER)} for n in range(options.slower)}
    changes |= {f"identical {n + 1}": {"README.md": "The code is the same.\n"} for n in range(options.identical)}
    trial = partial(_trial, options.device, options.max_rounds)
    with tempfile.TemporaryDirectory(prefix="layerbench-gate-") as scratch, ThreadPoolExecutor(options.jobs) as pool:
        trials = list(pool.map(trial, (Path(scratch, name) for name in changes), changes.values()))
    slower, identical = trials[: options.slower], trials[options.slower :]
    caught = sum(code == 1 and finding.verdict == "slower" for code, finding in slower)
    failed = sum(code != 0 for code, _ in identical)
    if ratios := [finding.time.ratio for _, finding in slower if finding.time]:
        print(f"The median slowdown measured was {statistics.median(ratios) - 1:+.1%}.")
    print(f"It was caught {caught} times of {len(slower)}. Identical code failed {failed} times of {len(identical)}.")
    return 0 if caught >= LEAST_CAUGHT * len(slower) and failed <= MOST_FALSE * len(identical) else 1


if __name__ == "__main__":
    sys.exit(main())
