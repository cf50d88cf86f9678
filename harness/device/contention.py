"""Whether other programs used this process's cores, or its GPU, while it was timed, or the GPU was slowed."""

import os
import time
from pathlib import Path

from layerbench.harness.device import nvml
from layerbench.harness.records.record import GpuState
from layerbench.impls.base import Device
from layerbench.impls.notes import Note
from layerbench.impls.tuning.device_lock import was_shared

MIN_WINDOW_S = 0.1
"""The kernel counts CPU time in hundredths of a second."""
BUSY_CORES = 0.5
IDLE = "Rerun it when idle."
CPU_NOTE = Note(
    "busy_cpu", "Other programs were using the CPU, which can slow a threaded step several times over.", IDLE
)
ROOFLINE_NOTE = Note(
    "busy_roofline", "Other programs were using the CPU while its rates were measured, so the floor may be too high."
)
GPU_NOTE = Note("busy_gpu", "Another program had the GPU open. If it was working, this time is too long.", IDLE)
SHARED_GPU_NOTE = Note(
    "shared_gpu", "Other runs were using the GPU, which may have slowed compiling. They paused while it was timed."
)


def gpu_notes(caller_on_gpu: bool) -> list[Note]:
    """Our other runs are known to be paused, and cannot be told from other programs. This run's caller is waiting."""
    if was_shared():
        return [SHARED_GPU_NOTE]
    return [GPU_NOTE] if nvml.process_count() > 1 + caller_on_gpu else []


def throttling_notes(state: GpuState) -> list[Note]:
    advice = "Compare this time only with others taken under the same limit."
    return [Note("throttled", f"The driver held the GPU's clocks down ({why}).", advice) for why in state.throttling]


def _others_cpu_s() -> float:
    """User, nice, system and stolen time on our cores, less our own."""
    cores = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    lines = (line.split() for line in Path("/proc/stat").read_text().splitlines())
    ticks = sum(int(count) for name, *counts in lines if name in cores for count in (*counts[:3], *counts[7:8]))
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


class ContentionWatch:
    """Watches the CPU from when it is made until `notes` is called."""

    def __init__(self, device: Device) -> None:
        # A GPU's step needs only a core to launch from, so it suffers once half of them are taken.
        self._busy_cores = BUSY_CORES * (len(os.sched_getaffinity(0)) if device == "gpu" else 1)
        self._start, self._others_s = time.perf_counter(), _others_cpu_s()

    def notes(self) -> list[Note]:
        window_s = time.perf_counter() - self._start
        busy = window_s >= MIN_WINDOW_S and _others_cpu_s() - self._others_s > self._busy_cores * window_s
        return [CPU_NOTE] if busy else []
