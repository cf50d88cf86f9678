"""What one process does with one case: verify, time, verify again, and trace."""

import gc
import statistics
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from layerbench.harness import frameworks, nvml
from layerbench.harness.case import Case
from layerbench.harness.cold_cache import cache_flush
from layerbench.harness.contention import ContentionWatch, gpu_notes, throttling_notes
from layerbench.harness.floor import least_cpu_ms
from layerbench.harness.records import GpuState, Process, Trace
from layerbench.harness.tasks import Outcome, load_example
from layerbench.harness.trace import trace_step
from layerbench.impls.base import Implementation, Prepared, Problem
from layerbench.impls.check import Example, compare, verify
from layerbench.impls.examples import for_timing
from layerbench.impls.sharing import alone
from layerbench.impls.timer import Sampling, sample

MB = 1 << 20
DROPOUT_NOTE = "Verified with dropout off, and timed with it on."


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
            peak = prepared.peak_bytes() or frameworks.peak_gpu_bytes(self._case.framework)
            whole = nvml.process_bytes(self._start)
        else:
            whole = _resident_bytes("VmHWM")
            peak = whole - (self._start or 0)
        return None if peak is None else peak / MB, None if whole is None else whole / MB


def _judge_trace(prepared: Prepared, trace: Trace, median_ms: float) -> Outcome | None:
    """A failure, if what ran on the GPU is at odds with the row's label or its time."""
    if not trace.kernels:
        return Outcome("wrong", "A step launched no GPU kernel. Do the work in step(), or measure it with device=cpu.")
    # Tracing stretches short kernels, and another process can stretch any, so only a wide gap that repeats counts.
    limit_ms = 3 * median_ms + 0.1
    if trace.busy_ms > limit_ms and all(trace_step(prepared).busy_ms > limit_ms for _ in range(3)):
        gap = f"A step keeps the GPU busy for {trace.busy_ms:.3g} ms but was timed at {median_ms:.3g} ms."
        return Outcome("wrong", f"{gap} Make wait() wait for all of its work.")
    reason = prepared.fallback(trace.kernels)
    return Outcome("unsupported", reason) if reason else None


def _milliseconds(times_s: Iterable[float]) -> list[float]:
    return [round(1e3 * seconds, 6) for seconds in times_s]


def _compile(implementation: Implementation, problem: Problem, example: Example) -> tuple[Prepared, float]:
    """The problem after its first step, and the seconds that preparing and that step took. Loading does not count."""
    started = time.perf_counter()
    prepared = implementation.prepare(problem)
    compile_s = time.perf_counter() - started
    prepared.load(example.weights, example.inputs)
    started = time.perf_counter()
    prepared.step()
    prepared.wait()
    return prepared, compile_s + (time.perf_counter() - started)


def _time(prepared: Prepared, case: Case) -> tuple[list[float], GpuState | None, list[str]]:
    """The samples in milliseconds, the GPU's state just after them, and notes on what may have disturbed them."""
    # A full collection would visit every object that the framework made on import.
    gc.freeze()
    flush = cache_flush(case.device) if case.timing.cold_cache else None
    with alone():
        watch = ContentionWatch(case.device)
        samples = sample(prepared, Sampling(case.timing.kind, case.timing.budget_s, case.timing.steps, flush))
        state = nvml.gpu_state() if case.device == "gpu" else None
        notes = watch.notes()
    if state:
        notes += gpu_notes() + throttling_notes(state)
    return _milliseconds(samples), state, notes


def measure(
    implementation: Implementation, case: Case, problem: Problem, data: Path, gauge: MemoryGauge, traced: bool
) -> Outcome:
    """`data` holds the contest's two examples. The first process of a case is `traced`, and also times each layer."""
    started_at = round(time.time(), 3)
    first = load_example(data, 0)
    timed, compile_s = _compile(implementation, problem, first)
    # A second step shows what the first left behind. In training it would move the weights past the expected ones.
    if problem.mode != "train_step":
        timed.step()
        timed.wait()
    peak_mb, process_mb = gauge.read_mb(timed)

    notes = list(timed.notes())
    if problem.training and problem.network.has_dropout:
        checked = implementation.prepare(problem.without_dropout())
        before = verify(checked, problem, first)
        notes.append(DROPOUT_NOTE)
    else:
        checked, before = timed, compare(timed.results(), first, problem.dtype)
    if before.failure:
        return Outcome("wrong", f"{before.failure}.")

    if problem.mode == "train_step":
        timed.load(first.weights, for_timing(first.inputs))
    del first
    samples_ms, state, disturbances = _time(timed, case)
    notes += disturbances
    # With dropout, or after many updates, the timed steps have no expected answer. Theirs must at least be finite.
    unverified = checked is not timed or problem.mode == "train_step"
    if unverified and not all(np.isfinite(values).all() for values in timed.results().values()):
        return Outcome("wrong", "The timed steps ended in NaN or infinity.")

    second = load_example(data, 1)
    after = verify(checked, problem, second)
    if after.failure:
        return Outcome("wrong", f"After timing, on other data, {after.failure}.")

    median_ms = statistics.median(samples_ms)
    # On a GPU the trace shows this.
    if case.device == "cpu" and median_ms < least_cpu_ms(problem):
        advice = "Do all the work in every step(), and make wait() wait for it."
        return Outcome("wrong", f"A step took less time than this CPU needs for its arithmetic. {advice}")
    trace, layer_ms = None, list[float]()
    if traced and len(problem.network.layers) > 1:
        # Before tracing, which slows later launches. The step that is traced then needs sound data again.
        try:
            with alone():
                layer_ms = _milliseconds(timed.layer_seconds())
        except Exception as error:
            notes.append(f"The layers were not timed ({type(error).__name__}: {error}).")
        if case.device == "gpu":
            timed.load(second.weights, for_timing(second.inputs))
    if traced and case.device == "gpu":
        try:
            trace = trace_step(timed)
        except Exception as error:
            notes.append(f"The kernels were not traced ({type(error).__name__}: {error}).")
        if trace and (failure := _judge_trace(timed, trace, median_ms)):
            return replace(failure, trace=trace)
    process = Process(
        samples_ms=samples_ms,
        error=max(before.error, after.error),
        compile_s=compile_s,
        cache_warm=bool(timed.cache_was_warm()),
        peak_memory_mb=peak_mb,
        process_memory_mb=process_mb,
        gpu=state,
        started_at=started_at,
    )
    return Outcome(process=process, trace=trace, notes=notes, layer_ms=layer_ms, plans=list(timed.plans()))
