"""What the driver says of the GPU. NVML creates no CUDA context, and any reading may be missing."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

from layerbench.harness.records import GpuState

THROTTLING = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat (hardware)", 0x80: "power brake"}


def visible_gpu() -> str:
    """The index or UUID of the GPU that is measured, known without touching it."""
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()


def visible_gpus() -> list[str]:
    """The index or UUID of every GPU that this process may use."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [name.strip() for name in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if name.strip()]
    return [str(index) for index in range(_read(lambda nvml, _: nvml.nvmlDeviceGetCount()) or 0)]


def gpu_id() -> str:
    """One name for the measured GPU, however a process or its container numbers it."""
    return str(_read(lambda nvml, gpu: nvml.nvmlDeviceGetUUID(gpu)) or visible_gpu())


@cache
def _device() -> tuple[Any, Any] | None:
    """NVML, and the GPU that CUDA calls number 0."""
    try:
        import pynvml
    except ImportError:
        return None
    first = visible_gpu()
    try:
        pynvml.nvmlInit()
        if first.isdigit():
            return pynvml, pynvml.nvmlDeviceGetHandleByIndex(int(first))
        return (pynvml, pynvml.nvmlDeviceGetHandleByUUID(first)) if first.startswith(("GPU-", "MIG-")) else None
    except pynvml.NVMLError:
        return None


def _read(reading: Callable[[Any, Any], Any]) -> Any:
    device = _device()
    if device is None:
        return None
    try:
        return reading(*device)
    except device[0].NVMLError:
        return None


def gpu_name() -> str | None:
    name: str | None = _read(lambda nvml, gpu: nvml.nvmlDeviceGetName(gpu))
    return name


def driver_version() -> str | None:
    driver: str | None = _read(lambda nvml, _: nvml.nvmlSystemGetDriverVersion())
    return driver


def total_bytes() -> int | None:
    total: int | None = _read(lambda nvml, gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).total)
    return total


def used_bytes() -> int | None:
    used: int | None = _read(lambda nvml, gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).used)
    return used


def process_bytes(used_at_start: int | None) -> int | None:
    """This process's memory. A container hides its id from the driver, and then the card's growth stands in,
    unless other processes may have added to it.
    """
    for process in _read(lambda nvml, gpu: nvml.nvmlDeviceGetComputeRunningProcesses(gpu)) or ():
        if process.pid == os.getpid() and process.usedGpuMemory:
            return int(process.usedGpuMemory)
    used = used_bytes() if process_count() <= 1 else None
    return used - used_at_start if used is not None and used_at_start is not None and used > used_at_start else None


def process_count() -> int:
    """How many processes have the GPU open for compute, or 0 if that is hidden."""
    return len(_read(lambda nvml, gpu: nvml.nvmlDeviceGetComputeRunningProcesses(gpu)) or ())


def gpu_state() -> GpuState:
    reasons = _read(lambda nvml, gpu: nvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu)) or 0
    return GpuState(
        sm_clock_mhz=_read(lambda nvml, gpu: nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_SM)),
        memory_clock_mhz=_read(lambda nvml, gpu: nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_MEM)),
        temperature_c=_read(lambda nvml, gpu: nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU)),
        throttling=[name for bit, name in THROTTLING.items() if reasons & bit],
    )
