"""How the process that starts a run takes turns on the GPU with other runs. Its workers take their own."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext

from layerbench.harness.device import nvml
from layerbench.impls.tuning.device_lock import sharing_untimed


def untimed_work(devices: Iterable[str], on_wait: Callable[[], None] = lambda: None) -> AbstractContextManager[None]:
    """Keep heavy work on the host away from other runs' timing, if this run's `devices` include the GPU.

    To wait inside for a process that takes the GPU's lock, use `standing_aside`, or each would wait for the other.
    """
    return sharing_untimed(nvml.gpu_id(), on_wait) if "gpu" in devices and nvml.gpu_name() else nullcontext()
