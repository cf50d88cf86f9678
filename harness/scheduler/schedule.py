"""Schedules cases and writes their records. Rivals share one reference, and their processes are interleaved."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

from layerbench.harness.device.machine import describe_machine
from layerbench.harness.device.roofline import floor_ms
from layerbench.harness.records.case import Case
from layerbench.harness.records.provenance import (
    Environment,
    model_files,
    own_checkout,
    relevant_variables,
    save_environment,
    subject_place,
    users_checkout,
    without_secrets,
)
from layerbench.harness.records.record import Record, save_record, trace_path
from layerbench.harness.scheduler.pool import InProcess, Key, Servers
from layerbench.harness.scheduler.profiled import median_ms, to_profile
from layerbench.harness.scheduler.resume import finished_records
from layerbench.harness.scheduler.steps import ON_CPU, CaseSteps, server_key
from layerbench.harness.scratch import NoRoom
from layerbench.harness.worker.tasks import TRACE_FILE, TaskFailed, Tuned
from layerbench.impls.files import write_atomically
from layerbench.impls.notes import Note

Progress = Callable[[float, float, str], None]
"""Called with the processes done, their total, and what is measured next."""

WAITING = "waiting for another run"
REFERENCE = "reference"


def _updated(record: Record, notes: Sequence[Note] = (), **fields: Any) -> Record:
    """The record with more notes and other fields, dated now."""
    joined = list(dict.fromkeys([*record.notes, *(note.reworded(without_secrets) for note in notes)]))
    return replace(record, notes=joined, measured_at=datetime.now(UTC).isoformat(timespec="seconds"), **fields)


def _failed(record: Record, failure: TaskFailed) -> Record:
    """A case that fails in any process gets no time."""
    reason, log, trace = (
        failure.reason.reworded(without_secrets),
        without_secrets(failure.log),
        failure.trace or record.trace,
    )
    unmeasured = replace(record, processes=[], layer_ms=[], profile=None)
    return _updated(unmeasured, status=failure.status, reason=reason, log=log, trace=trace)


class Scheduler:
    """Takes one run's cases through their steps, and keeps their `records`."""

    def __init__(self, servers: Servers, folder: Path, total: int, progress: Progress) -> None:
        self._servers, self._steps, self._folder, self._progress = servers, CaseSteps(servers), folder, progress
        self._done, self._total = 0, total
        self.records: dict[str, Record] = {}
        self._environments: dict[Key, str] = {}
        self._users_checkout = cache(users_checkout)
        servers.on_wait = lambda: progress(self._done, self._total, WAITING)

    def _new_record(self, case: Case) -> Record:
        machine = describe_machine()
        if case.source:
            checkout = self._users_checkout(*subject_place(case.source.origin))
            machine = replace(machine, commit=checkout.commit, uncommitted=checkout.uncommitted)
        record = Record(case, "ok", machine=machine, variables=relevant_variables(), files=model_files(case))
        if not case.framework:
            return record
        probe = self._servers.probe(*(key := server_key(case)))
        if probe.python and key not in self._environments:
            environment = Environment(probe.python, probe.packages, own_checkout())
            self._environments[key] = save_environment(self._folder, environment)
        return replace(record, libraries=probe.libraries, environment=self._environments.get(key, ""))

    def _with_roofline(self, record: Record) -> Record:
        cost = record.case.work().cost()
        if record.status != "ok" or not cost.traffic_bytes:
            return record
        rates = self._steps.peak_rates(record.case)
        floor = floor_ms(cost, rates.roofline, record.case.timing.cold_cache) if rates.roofline else None
        return _updated(record, rates.notes, floor_ms=floor)

    def _save(self, record: Record) -> None:
        save_record(self._folder, record)
        self.records[record.case.identity] = record

    def _drop(self, case: Case, failure: TaskFailed) -> None:
        self._total -= case.timing.processes
        self._save(_failed(self._new_record(case), failure))

    def _measure_once(self, record: Record, data: str) -> Record:
        """The record with one more process in it."""
        case, first = record.case, not record.processes
        try:
            answer = self._steps.measure(case, data, None if first else record.choice, first)
            # Autotuning gives only its choice, which a fresh process then measures.
            while isinstance(answer, Tuned):
                record = _updated(record, answer.notes, choice=answer.choice, search_s=answer.search_s)
                answer = self._steps.measure(case, data, answer.choice, first)
        except TaskFailed as failure:
            return _failed(record, failure)
        profile = {"trace": answer.trace, "layer_ms": answer.layer_ms, "profile": answer.profile} if first else {}
        return _updated(
            record, answer.notes, processes=[*record.processes, answer.process], plans=answer.plans, **profile
        )

    def contest(self, cases: Sequence[Case]) -> None:
        """Give each of these rivals its record."""
        rivals = []
        for case in cases:
            try:
                self._steps.screen(case)
                rivals.append(case)
            except TaskFailed as failure:
                self._drop(case, failure)
        if not rivals:
            return
        with tempfile.TemporaryDirectory(dir=self._servers.folder) as data:
            self._progress(self._done, self._total, REFERENCE)
            try:
                self._steps.reference(rivals, data)
            except TaskFailed as failure:
                for case in rivals:
                    self._drop(case, failure)
            else:
                self._interleave(rivals, data)
                measured = [self.records[case.identity] for case in rivals]
                # Another process would not be where the user's own profiler or debugger is.
                for record in [] if isinstance(self._servers, InProcess) else to_profile(measured):
                    self._progress(self._done, self._total, f"profiling {record.case.label}")
                    self._save(self._profiled(record, Path(data)))

    def _profiled(self, record: Record, data: Path) -> Record:
        """The record with its profile, or else with a note on why it has none."""
        case, trace, kept = record.case, data / TRACE_FILE, trace_path(self._folder, record.case)
        try:
            for stale in (trace, kept):
                stale.unlink(missing_ok=True)
            answer = self._steps.profile(case, str(data), record.choice, median_ms(record))
            if trace.exists():
                write_atomically(kept, trace.read_bytes())
        except (TaskFailed, NoRoom, OSError) as error:
            cause = (error.reason.cause if isinstance(error, TaskFailed) else str(error)).rstrip(".")
            return _updated(record, [Note("not_profiled", f"Its time was not broken down ({cause}).")])
        return replace(record, profile=answer.profile, layer_ms=answer.layer_ms)

    def _interleave(self, rivals: list[Case], data: str) -> None:
        unfinished: dict[str, Record] = {}
        # A server's workers share its address layout, whose luck would pass for a difference between interpreters.
        renewed = {server_key(case) for case in rivals} if len({case.python for case in rivals}) > 1 else set()
        try:
            while rivals:
                for case in rivals:
                    self._progress(self._done, self._total, case.label)
                    so_far = unfinished.get(case.identity) or self._new_record(case)
                    record = unfinished[case.identity] = self._measure_once(so_far, data)
                    self._done += 1
                    if record.status != "ok":
                        self._total -= case.timing.processes - 1 - len(so_far.processes)
                    if record.status != "ok" or len(record.processes) == case.timing.processes:
                        self._save(self._with_roofline(record))
                        del unfinished[case.identity]
                # Each round starts with another rival, so that none always follows the same one.
                rivals = [case for case in rivals[1:] + rivals[:1] if case.identity in unfinished]
                for key in renewed if rivals else ():
                    self._servers.stop(key)
        except KeyboardInterrupt:
            for record in unfinished.values():
                self._save(record)
            raise


def run(
    cases: Sequence[Case],
    folder: Path,
    resume: bool = False,
    in_process: bool = False,
    progress: Progress = lambda done, total, label: None,
    on_contest: Callable[[list[Record]], None] = lambda records: None,
    while_starting: Callable[[], None] = lambda: None,
) -> list[Record]:
    """Measure the cases, writing each record to `folder` as its case ends. With `resume`, finished ones are kept.

    `on_contest` is given each contest's new records once they are all on disk. It may raise to stop the run.
    `while_starting` is called while the servers start, which is before anything is timed.
    """
    kept = finished_records(cases, folder) if resume else {}
    pending = [case for case in cases if case.identity not in kept]
    keys = [server_key(case) for case in pending if case.framework]
    contests: dict[str, list[Case]] = defaultdict(list)
    for case in pending:
        contests[case.contest].append(case)
    with InProcess() if in_process else Servers() as servers:
        total = sum(case.timing.processes for case in pending)
        progress(0, total, "starting")
        keys += [Key(*case.work().reference_runs_on() or ON_CPU) for case in pending if case.framework]
        servers.start(keys, while_starting)
        scheduler = Scheduler(servers, folder, total, progress)
        no_room = None
        for rivals in contests.values():
            try:
                scheduler.contest(rivals)
                on_contest([scheduler.records[case.identity] for case in rivals])
            except NoRoom as error:
                # Its cases get no record, so a resumed run measures them. Smaller ones may still fit.
                no_room = error
        if no_room:
            raise no_room
    records = kept | scheduler.records
    return [records[case.identity] for case in cases]
