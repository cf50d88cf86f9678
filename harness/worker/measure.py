"""What one process does with one case: verify, time while checking the timed steps, verify again, and trace."""

import gc
import math
import statistics
import time
from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from layerbench.harness.device import nvml
from layerbench.harness.device.cold_cache import cache_flush
from layerbench.harness.device.contention import ContentionWatch, gpu_notes, throttling_notes
from layerbench.harness.device.frameworks import framework_named
from layerbench.harness.records.case import Case
from layerbench.harness.records.record import GpuState, Process
from layerbench.harness.worker.audit import Audit, audit_for
from layerbench.harness.worker.descendants import await_idle_descendants
from layerbench.harness.worker.shortcuts import Shortcuts, first_step_s
from layerbench.harness.worker.tasks import Measured, Task, failed, load_test_data
from layerbench.harness.worker.trace import checked_trace
from layerbench.impls.base import Implementation, Prepared
from layerbench.impls.notes import Note, as_note
from layerbench.impls.tuning.device_lock import alone, was_shared
from layerbench.impls.tuning.timer import AUDIT_SHARE, Sampling, sample
from layerbench.impls.verify.check import CheckResult, VerificationData, compare, exercise
from layerbench.impls.verify.testdata import for_timing

MB = 1 << 20
SCRUTINY_S, SCRUTINY_BUDGETS = 1.0, 20
"""How long a user's class may be stepped and checked after its timing: seconds or budgets, whichever is less."""
DROPOUT_NOTE = Note("dropout", "Verified with dropout off, and timed with it on.")


def _resident_bytes(field: str) -> int:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


class MemoryGauge:
    """Made before the device is opened, and read before any result is copied out."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self._start = nvml.used_bytes() if case.device == "gpu" else _resident_bytes("VmRSS")

    def read_mb(self, prepared: Prepared) -> tuple[float | None, float | None]:
        """The peak of live allocations, and the whole process's memory."""
        if self._case.device == "gpu":
            peak = prepared.peak_bytes() or framework_named(self._case.framework).peak_gpu_bytes()
            peak = peak if getattr(prepared, "uses_frameworks_allocator", True) else None
            whole = nvml.process_bytes(self._start)
        else:
            whole = _resident_bytes("VmHWM")
            peak = whole - (self._start or 0)
        return None if peak is None else peak / MB, None if whole is None else whole / MB


def _milliseconds(times_s: Iterable[float]) -> list[float]:
    return [round(1e3 * seconds, 6) for seconds in times_s]


def _compile(implementation: Implementation, problem: Any, test_data: VerificationData) -> tuple[Prepared, float]:
    """The problem after its first step, and the seconds that preparing and that step took. Loading does not count."""
    started = time.perf_counter()
    prepared = implementation.prepare(problem)
    compile_s = time.perf_counter() - started - getattr(prepared, "unpickling_s", 0.0)
    prepared.load(test_data.weights, test_data.inputs)
    started = time.perf_counter()
    prepared.step()
    prepared.wait()
    return prepared, compile_s + (time.perf_counter() - started)


def _time(
    prepared: Prepared, case: Case, audit: Audit, caller_on_gpu: bool
) -> tuple[list[float], GpuState | None, list[Note]]:
    """The samples in milliseconds, the GPU's state just after them, and notes on what may have disturbed them."""
    # A full collection would visit every object that the framework made on import.
    gc.freeze()
    flush = cache_flush(case.device) if case.timing.cold_cache else None
    if was_shared():
        # They would go on working while this process waits for its turn and another is timed.
        await_idle_descendants()
    with alone():
        watch = ContentionWatch(case.device)
        sampling = Sampling(case.timing.kind, case.timing.budget_s, case.timing.steps, flush, audit.check)
        samples = sample(prepared, sampling)
        state = nvml.gpu_state() if case.device == "gpu" else None
        notes = watch.notes()
    if state:
        notes += gpu_notes(caller_on_gpu) + throttling_notes(state)
    return _milliseconds(samples), state, notes


def _layer_ms(timed: Prepared, notes: list[Note]) -> list[float]:
    try:
        with alone():
            return _milliseconds(timed.layer_seconds())
    except Exception as error:
        notes.append(Note("not_profiled", f"The layers were not timed ({type(error).__name__}: {error})."))
        return []


def _verified(verdict: CheckResult, when: str = "") -> float:
    """The error of results that are right."""
    if verdict.failure:
        raise failed("wrong", f"{when}{verdict.failure}.", "result")
    return verdict.error


def measure(implementation: Implementation, case: Case, task: Task, gauge: MemoryGauge) -> Measured:
    """Raises TaskFailed if any check fails."""
    work, started_at, updates = case.work(), round(time.time(), 3), case.mode == "train_step"
    first = load_test_data(Path(task.data), 0)
    timed, compile_s = _compile(implementation, work.problem, first)
    # A second step shows what the first left behind. In training it would move the weights past the expected ones.
    if not updates:
        timed.step()
        timed.wait()
    peak_mb, process_mb = gauge.read_mb(timed)

    checked, notes = timed, [*first.notes, *map(as_note, timed.notes())]
    if (twin := work.without_randomness()) is not work:
        checked = implementation.prepare(twin.problem)
        exercise(checked, twin.problem, first)
        notes.append(DROPOUT_NOTE)
    error = _verified(compare(checked.results(), first, case.dtype))

    other = load_test_data(Path(task.data), 1) if work.swaps_inputs else None
    stock_error = max((one.stock_error for one in (first, other) if one and one.stock_error is not None), default=None)
    audits = [audit_for(timed, case, first, checked is not timed, other)]
    if checked is not timed:
        audits.append(audit_for(checked, case, first))
    samples_ms, state, disturbances = _time(timed, case, audits[0], task.caller_on_gpu)
    median_ms = statistics.median(samples_ms)
    notes += disturbances
    # The suite tests our own classes at length. A user's class has only this.
    scrutinised = task.thorough and not case.built_in
    budget_s = case.timing.budget_s
    for audit in audits:
        audit.finish(min(SCRUTINY_S, SCRUTINY_BUDGETS * budget_s) if scrutinised else budget_s * AUDIT_SHARE / 2)
    del first, other, audits, audit

    second = load_test_data(Path(task.data), 1)
    loading = time.perf_counter()
    unseen_s = first_step_s(checked, second.weights, second.inputs)
    loads_quickly = time.perf_counter() - loading - unseen_s < budget_s * AUDIT_SHARE
    if not updates:
        checked.step()
        checked.wait()
    error = max(error, _verified(compare(checked.results(), second, case.dtype), "After timing, on other data, "))
    reload = partial(timed.load, second.weights, for_timing(second.inputs))
    needs_control, layer_ms, trace, profile = False, list[float](), None, None
    if task.thorough:
        # More steps at the learning rate that verifies an update would overflow.
        if updates:
            reload()
        shortcuts = Shortcuts(timed, case, second, median_ms / 1e3, tries=3 if scrutinised else 1)
        # Other runs on the device can hide a shortcut from these tests, but cannot make them find one.
        with alone() if scrutinised else nullcontext():
            shortcuts.check_waiting()
            if scrutinised or loads_quickly:
                shortcuts.check_remembering(unseen_s if checked is timed and not work.swaps_inputs else math.inf)
            needs_control = scrutinised and bool(work.network) and shortcuts.mostly_off_the_clock()
    if task.trace and work.network and len(work.network.layers) > 1:
        # Before tracing, which slows later launches. The step that is traced then needs sound data again.
        layer_ms = _layer_ms(timed, notes)
        if case.device == "gpu":
            reload()
    if task.trace and case.device == "gpu":
        trace, profile = checked_trace(timed, case.timing.trace, median_ms, notes)
    warm = bool(timed.cache_was_warm())
    process = Process(
        samples_ms, error, compile_s, warm, peak_mb, process_mb, state, started_at, stock_error=stock_error
    )
    return Measured(process, notes, list(timed.plans()), layer_ms, trace, needs_control, profile)
