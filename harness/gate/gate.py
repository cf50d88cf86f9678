"""Measures a base commit and the working tree in interleaved rounds, and judges them."""

import json
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from layerbench.harness.compare.rounds import Sides, interleave
from layerbench.harness.compare.sides import match
from layerbench.harness.compare.verdicts import Comparison, compare_runs
from layerbench.harness.errors import UsageError
from layerbench.harness.gate.base import commits_ahead
from layerbench.harness.gate.benchmarks import Benchmarks
from layerbench.harness.gate.outputs import changed_outputs
from layerbench.harness.gate.proof import evidence, prove
from layerbench.harness.gate.side import Side, open_side, start_round
from layerbench.harness.gate.trees import changed_files
from layerbench.harness.gate.verdict import GateVerdict, Rules, completed, judge
from layerbench.harness.records.record import FAILURES, Record, save_record
from layerbench.harness.scratch import scratch_folder
from layerbench.impls.files import write_atomically
from layerbench.impls.notes import Note

SIDES = ("before", "after")
SMOKE_ROUNDS = 2
BUDGET_S = 0.2
"""A file's workloads are timed for this long in each process. Processes differ by more than their samples do."""
MAX_PROFILED = 5


@dataclass(frozen=True)
class Base:
    """The commit to compare with, in the repository at `root`, and the name that the user gave it."""

    root: Path
    name: str
    commit: str


def _check_planned(sides: tuple[Side, Side]) -> None:
    base, work = sides
    if work.error and not base.cases:
        raise UsageError(work.error)
    if unknown := [one for one in work.benchmarks.cases if one not in base.cases | work.cases]:
        raise UsageError(f"No case has the id {unknown[0]}. Give the id field of a case's record.")


def _save(out: Path, sides: tuple[Side, Side], records: Sides) -> None:
    for name, side, own in zip(SIDES, sides, records, strict=True):
        for record in own:
            save_record(out / name, record)
        if own and (environments := side.folder / "run/environments").exists():
            shutil.copytree(environments, out / name / "environments", dirs_exist_ok=True)


def _with_profiles(sides: tuple[Side, Side], records: Sides, comparison: Comparison) -> Sides:
    """A profile costs a process, so only the cases that slowed most get one."""
    slower = [
        (one.time.ratio, one.after.case.identity) for one in comparison.findings if one.time and one.verdict == "slower"
    ]
    if not (wanted := [identity for _, identity in sorted(slower, reverse=True)[:MAX_PROFILED]]):
        return records

    def profiled(side: Side, own: list[Record]) -> list[Record]:
        found = {one.case.identity: one for one in side.profile(wanted) if one.profile}
        return [
            replace(one, profile=new.profile, layer_ms=new.layer_ms) if (new := found.get(one.case.identity)) else one
            for one in own
        ]

    return profiled(sides[0], records[0]), profiled(sides[1], records[1])


def _output_notes(sides: tuple[Side, Side], records: Sides) -> Iterator[tuple[Record, Note]]:
    """One for each contest, since rivals share a reference."""
    pairs = {new.case.contest: (old, new) for old, new in match(*records) if old.status == new.status == "ok"}
    for old, new in pairs.values():
        first, second = sides[0].data.get(old.case.identity), sides[1].data.get(new.case.identity)
        if (
            new.case.source
            and first
            and second
            and (note := changed_outputs(Path(first), Path(second), new.case.dtype))
        ):
            yield new, note


def _on_the_base(base: Base, side: Side, measured: list[Record]) -> Iterator[str]:
    reasons = [side.error, *(one.reason for one in side.unbuilt)]
    reasons += [record.reason for record in measured if record.status in FAILURES]
    for reason in list(dict.fromkeys(filter(None, reasons)))[:MAX_PROFILED]:
        yield f"On {side.name}: {reason}"
    if ahead := commits_ahead(base.root, base.commit):
        yield (
            f"HEAD is behind {base.name} by {ahead:,}, so a speedup in those commits counts as a regression here. "
            f'To leave them out, give --base "$(git merge-base {base.commit[:8]} HEAD)".'
        )


def _run(
    base: Base, sides: tuple[Side, Side], rules: Rules, out: Path, on_round: Callable[[int, Comparison], None]
) -> GateVerdict:
    # Before any round, in which the benchmarks may write files.
    changed = changed_files(sides[0].tree, sides[1].tree)
    turns = count()

    def measure(index: int, identities: Collection[str] | None) -> list[Record]:
        if next(turns) % len(sides) == 0:
            start_round(sides, identities)
        return sides[index].measure(identities)

    def compared(records: Sides) -> Comparison:
        return compare_runs(*records, rules.threshold)

    def keep(number: int, measured: Sides) -> None:
        if number == 1:
            prove(sides, changed)
        _save(out, sides, records := completed(sides, measured))
        on_round(number, compared(records))

    most = SMOKE_ROUNDS if rules.smoke else rules.most_rounds
    measured = interleave(measure, lambda *records: compared(records).suspects, most, keep)
    records = completed(sides, measured)
    if not rules.smoke:
        records = _with_profiles(sides, records, compared(records))
        _save(out, sides, records)
    remarks = [*prove(sides, changed), *_on_the_base(base, sides[0], measured[0])]
    write_atomically(out / "imports.json", json.dumps(evidence(sides), indent=1).encode())
    # What could not be built has a record with no libraries or variables, which is no change to them.
    comparison = replace(compared(records), differences=compared(measured).differences)
    verdict = judge(sides, records, comparison, rules)
    return replace(verdict, remarks=remarks, notes=list(_output_notes(sides, records)))


def gate(
    base: Base,
    benchmarks: Benchmarks,
    pythons: tuple[str, str],
    rules: Rules,
    out: Path,
    on_round: Callable[[int, Comparison], None] = lambda number, comparison: None,
) -> GateVerdict:
    """The records go to `before/` and `after/` in `out` after every round. Raises UsageError."""
    benchmarks = benchmarks.with_defaults(processes=1, **{"budget_s": BUDGET_S} if benchmarks.file else {})
    name = base.name if base.commit.startswith(base.name) else f"{base.name} ({base.commit[:8]})"
    with scratch_folder() as scratch, ExitStack() as stack:
        # In folders with names of one length, since even that can move a time.
        before = stack.enter_context(open_side(name, base.root, base.commit, benchmarks, scratch / "0", pythons[0]))
        after = stack.enter_context(
            open_side("the working tree", base.root, None, benchmarks, scratch / "1", pythons[1])
        )
        _check_planned((before, after))
        return _run(base, (before, after), rules, out, on_round)
