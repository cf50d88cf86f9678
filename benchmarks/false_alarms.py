"""How often `compare` is wrong on this CPU: on runs of identical code, and with one side's times made 30% longer."""

import argparse
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

from layerbench.harness.comparison import compare_runs
from layerbench.harness.expand import expand
from layerbench.harness.records import Record
from layerbench.harness.schedule import run

SLOWDOWN = 1.3


def slowed(record: Record) -> Record:
    processes = [replace(one, samples_ms=[SLOWDOWN * ms for ms in one.samples_ms]) for one in record.processes]
    return replace(record, processes=processes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--comparisons", type=int, default=80)
    cases = expand(["workload=rnn", "impl=scan", "device=cpu", "timing.budget_s=0.1"]).cases
    same, slower = Counter(), Counter()
    for _ in range(parser.parse_args().comparisons):
        with tempfile.TemporaryDirectory() as folder:
            before, after = (run(cases, Path(folder, side))[0] for side in "ab")
        same[compare_runs([before], [after]).findings[0].verdict] += 1
        slower[compare_runs([before], [slowed(after)]).findings[0].verdict] += 1
    print(f"Identical code: {dict(same)}\nTimes made {SLOWDOWN - 1:.0%} longer: {dict(slower)}")


if __name__ == "__main__":
    main()
