"""Two runs, case by case: what became slower, larger or broken, and what else differs between them."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Literal

from layerbench.harness.change import Change, judge
from layerbench.harness.records import Record
from layerbench.harness.summary import process_medians

Verdict = Literal[
    "broken", "slower", "larger", "too noisy", "other machine", "faster", "smaller", "mended", "unchanged"
]
REGRESSIONS: tuple[Verdict, ...] = ("broken", "slower", "larger")
UNJUDGED: tuple[Verdict, ...] = ("too noisy", "other machine")

# Standard deviations of the logarithm between runs that were not interleaved. An eager GPU step also follows the host.
TIME_DRIFT = {"cpu": 0.15, "gpu graph": 0.015, "gpu": 0.15}
MEMORY_DRIFT = 0.01
MEMORY_FLOOR_MB = {"cpu": 25.0, "gpu": 1.0}
"""A smaller change is within what libraries and allocators vary by."""


@dataclass(frozen=True)
class Finding:
    """`time` and `memory` are None where a side has no figure to judge."""

    before: Record
    after: Record
    verdict: Verdict
    time: Change | None = None
    memory: Change | None = None

    def remarks(self) -> Iterator[str]:
        before, after = self.before, self.after
        if self.verdict == "broken":
            yield f"Now {after.status}: {after.reason}"
        elif self.time:
            if before.choice != after.choice:
                yield f"The search chose {after.choice}, not {before.choice}."
            if before.trace and after.trace and before.trace.kernels != after.trace.kernels:
                was, now = (sum(trace.kernels.values()) for trace in (before.trace, after.trace))
                new = len(after.trace.kernels.keys() - before.trace.kernels.keys())
                yield f"Other kernels ran: {now} launches for {was}, and {new} new by name."

    def rerun(self) -> str:
        """A command that measures the case with enough processes to halve its interval."""
        case = self.after.case
        return replace(
            case, timing=replace(case.timing, processes=min(100, max(5, 4 * case.timing.processes)))
        ).command()


@dataclass(frozen=True)
class Comparison:
    """`differences` maps what differs between the sides to its values on each."""

    findings: list[Finding]
    differences: dict[str, tuple[str, str]]
    only_before: int
    only_after: int
    threshold: float

    @property
    def exit_code(self) -> int:
        verdicts = {finding.verdict for finding in self.findings}
        return 1 if verdicts & set(REGRESSIONS) else 0 if verdicts - {*UNJUDGED, "mended"} else 3


def hardware(record: Record) -> tuple[object, ...]:
    """What sets a case's speed. A graph's replay does not wait for the host."""
    host = (record.machine.cpu, record.machine.cores)
    return {"cpu": host, "gpu": (*host, record.machine.gpu), "gpu graph": (record.machine.gpu,)}[_kind(record)]


def _kind(record: Record) -> str:
    on_gpu = record.case.device == "gpu"
    return "gpu graph" if on_gpu and record.case.impl.values.get("graph") is True else record.case.device


def time_drift(record: Record) -> float:
    return TIME_DRIFT[_kind(record)]


def _memory(before: Record, after: Record, threshold: float, figures: int) -> Change | None:
    first, second = (
        [peak for process in side.processes if (peak := process.peak_memory_mb) and peak > 0]
        for side in (before, after)
    )
    if not (first and second):
        return None
    change = judge(first, second, threshold, MEMORY_DRIFT, figures)
    negligible = abs(change.after - change.before) < MEMORY_FLOOR_MB[after.case.device]
    return replace(change, direction="same") if negligible else change


def _finding(before: Record, after: Record, threshold: float, drift: float | None, figures: int) -> Finding:
    if hardware(before) != hardware(after):
        # A wrong answer is wrong on any machine, while a missing library or too little memory is the machine's.
        broke = before.status == "ok" and after.status in ("wrong", "crashed")
        return Finding(before, after, "broken" if broke else "other machine")
    if before.status != after.status:
        return Finding(before, after, "broken" if before.status == "ok" else "mended")
    time = judge(process_medians(before), process_medians(after), threshold, drift or time_drift(after), figures)
    if min(len(before.processes), len(after.processes)) < 2:
        time = replace(time, direction="unclear")
    memory = _memory(before, after, threshold, figures)
    by_precedence: dict[Verdict, bool] = {
        "slower": time.direction == "up",
        "larger": memory is not None and memory.direction == "up",
        "too noisy": time.direction == "unclear" or (memory is not None and memory.direction == "unclear"),
        "faster": time.direction == "down",
        "smaller": memory is not None and memory.direction == "down",
        "unchanged": True,
    }
    return Finding(before, after, next(verdict for verdict, holds in by_precedence.items() if holds), time, memory)


def _differences(pairs: Sequence[tuple[Record, Record]]) -> dict[str, tuple[str, str]]:
    sides: dict[str, tuple[set[str], set[str]]] = {}
    for pair in pairs:
        for index, record in enumerate(pair):
            timing = {f"timing.{key}": value for key, value in asdict(record.case.timing).items()}
            for name, value in (
                asdict(record.machine) | record.libraries | timing | {"seed": record.case.seed}
            ).items():
                sides.setdefault(name, (set(), set()))[index].add("none" if value is None else str(value))
    return {
        name: (", ".join(sorted(before)) or "none", ", ".join(sorted(after)) or "none")
        for name, (before, after) in sides.items()
        if before != after
    }


def compare_runs(
    before: Sequence[Record], after: Sequence[Record], threshold: float = 0.05, drift: float | None = None
) -> Comparison:
    """Cases are matched by identity. One that ran on neither side is left out. `drift` replaces TIME_DRIFT."""
    old, new = ({record.case.identity: record for record in side} for side in (before, after))
    pairs = [(old[key], new[key]) for key in old if key in new and "ok" in (old[key].status, new[key].status)]
    findings = [_finding(*pair, threshold, drift, figures=2 * len(pairs)) for pair in pairs]
    only_before, only_after = len(old.keys() - new.keys()), len(new.keys() - old.keys())
    return Comparison(findings, _differences(pairs), only_before, only_after, threshold)
