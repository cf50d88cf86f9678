"""Which kernels a step launches on the GPU, by CUPTI."""

import ctypes
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from layerbench.harness.device.gpu_context import PrimaryContext
from layerbench.harness.records.profile import Entry, Profile, slowest_first
from layerbench.harness.records.record import Trace
from layerbench.harness.worker.tasks import TaskFailed
from layerbench.impls.base import Prepared
from layerbench.impls.notes import Note, as_note
from layerbench.impls.tuning.device_lock import alone

BUFFER_BYTES = 8 << 20


def busy_time(spans: Iterable[tuple[int, int]]) -> int:
    """The length of the union of the spans: kernels on different streams overlap."""
    busy = reached = 0
    for start, end in sorted(spans):
        busy += max(0, end - max(start, reached))
        reached = max(reached, end)
    return busy


def demangled(name: str) -> str:
    """A C++ kernel's name as its source spells it."""
    if not name.startswith("_Z"):
        return name
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_char_p
    return str((demangle(name.encode(), None, None, None) or name.encode()).decode())


def _trace(*calls: Callable[[], None]) -> tuple[Trace, Profile]:
    from cupti import cupti

    kernels: Counter[str] = Counter()
    nanoseconds: Counter[str] = Counter()
    spans: list[tuple[int, int]] = []
    kinds = (cupti.ActivityKind.CONCURRENT_KERNEL, cupti.ActivityKind.MEMCPY, cupti.ActivityKind.MEMSET)

    def collect(activities: Iterable[Any]) -> None:
        for activity in activities:
            spans.append((activity.start, activity.end))
            if activity.kind == cupti.ActivityKind.CONCURRENT_KERNEL:
                kernels[activity.name] += 1
                # A start of zero means that CUPTI has no times for it.
                nanoseconds[activity.name] += activity.end - activity.start if activity.start else 0

    cupti.activity_register_callbacks(lambda: (BUFFER_BYTES, 0), collect)
    for kind in kinds:
        cupti.activity_enable(kind)
    try:
        for call in calls:
            call()
        cupti.activity_flush_all(1)
    finally:
        for kind in kinds:
            cupti.activity_disable(kind)
    times = slowest_first(Entry(demangled(name), nanoseconds[name] / 1e6, n) for name, n in kernels.items())
    busy_ms = busy_time(span for span in spans if span[0]) / 1e6
    return Trace(dict(kernels.most_common()), busy_ms), Profile(kernels=times)


def trace_step(prepared: Prepared) -> tuple[Trace, Profile]:
    """Tracing slows later launches, so nothing is timed after it. Raises ImportError without cupti-python.

    A trace with no kernels means that the step launched none. Where CUPTI sees no kernel at all, as when a profiler
    holds it or it is older than the GPU, this raises RuntimeError.
    """
    trace, profile = _trace(prepared.step, prepared.wait)
    if not trace.kernels and not _trace(PrimaryContext().run_empty_kernel)[0].kernels:
        raise RuntimeError("CUPTI records no kernels here")
    return trace, profile


def _stays_busy(prepared: Prepared, limit_ms: float) -> bool:
    with alone():
        return all(trace_step(prepared)[0].busy_ms > limit_ms for _ in range(3))


def checked_trace(
    prepared: Prepared, enabled: bool, median_ms: float, notes: list[Note]
) -> tuple[Trace | None, Profile | None]:
    """A step's trace and its kernels' times, or else a note on why there are none.

    Raises TaskFailed if the trace belies the row's label or time.
    """
    try:
        traced, why_not = trace_step(prepared) if enabled else None, "timing.trace=false"
    except Exception as error:
        traced, why_not = None, f"{type(error).__name__}: {error}"
    if not traced:
        notes.append(Note("not_traced", f"The kernels were not traced ({why_not})."))
        return None, None
    trace, profile = traced
    if not trace.kernels:
        advice = "Do the work in step(), or measure it with device=cpu."
        raise TaskFailed("wrong", Note("no_kernel", "A step launched no GPU kernel.", advice), trace)
    # Tracing stretches short kernels, and another process can stretch any, so only a wide gap that repeats counts.
    limit_ms = 3 * median_ms + 0.1
    if trace.busy_ms > limit_ms and _stays_busy(prepared, limit_ms):
        gap = f"A step keeps the GPU busy for {trace.busy_ms:.3g} ms but was timed at {median_ms:.3g} ms."
        raise TaskFailed("wrong", Note("unfinished", gap, "Make wait() wait for all of its work."), trace)
    if reason := prepared.fallback(trace.kernels):
        raise TaskFailed("unsupported", as_note(reason, "fallback"), trace)
    return trace, profile
