"""Which kernels a step launches on the GPU, by CUPTI."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from layerbench.harness.records import Trace
from layerbench.impls.base import Prepared

BUFFER_BYTES = 8 << 20


def busy_time(spans: Iterable[tuple[int, int]]) -> int:
    """The length of the union of the spans: kernels on different streams overlap."""
    busy = reached = 0
    for start, end in sorted(spans):
        busy += max(0, end - max(start, reached))
        reached = max(reached, end)
    return busy


def trace_step(prepared: Prepared) -> Trace:
    """Tracing slows later launches, so nothing is timed after it. Raises ImportError without cupti-python."""
    from cupti import cupti

    kernels: Counter[str] = Counter()
    spans: list[tuple[int, int]] = []
    kinds = (cupti.ActivityKind.CONCURRENT_KERNEL, cupti.ActivityKind.MEMCPY, cupti.ActivityKind.MEMSET)

    def collect(activities: Iterable[Any]) -> None:
        for activity in activities:
            spans.append((activity.start, activity.end))
            if activity.kind == cupti.ActivityKind.CONCURRENT_KERNEL:
                kernels[activity.name] += 1

    cupti.activity_register_callbacks(lambda: (BUFFER_BYTES, 0), collect)
    for kind in kinds:
        cupti.activity_enable(kind)
    try:
        prepared.step()
        prepared.wait()
        cupti.activity_flush_all(1)
    finally:
        for kind in kinds:
            cupti.activity_disable(kind)
    return Trace(dict(kernels.most_common()), busy_time(span for span in spans if span[0]) / 1e6)
