"""How the process that starts a run takes turns on the GPU with other runs. Its workers take their own."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from layerbench.harness.device import nvml
from layerbench.impls.tuning.device_lock import LockFolderError, sharing


@contextmanager
def untimed_work(devices: Iterable[str], on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Keep heavy work on the host away from other runs' timing, if this run's `devices` include the GPU.

    To wait inside for a process that takes the GPU's lock, use `standing_aside`, or each would wait for the other.
    """
    with ExitStack() as lock:
        if "gpu" in devices and nvml.gpu_name():
            # The first task that needs the lock reports this.
            with suppress(LockFolderError):
                lock.enter_context(sharing(nvml.gpu_id(), on_wait=on_wait))
        yield
