"""Runs that share a device take turns on it, a process at a time."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from layerbench.impls.base import Device


def _lock_path(device: Device) -> Path:
    """Runs on different GPUs, or pinned to different cores, do not wait for each other."""
    if device == "gpu":
        which = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    else:
        which = str(sorted(os.sched_getaffinity(0)))
    digest = hashlib.sha256(which.encode()).hexdigest()[:8]
    # Not the cache folder, which the machines of a cluster may share.
    return Path(tempfile.gettempdir(), f"layerbench-{os.getuid()}-{device}-{digest}.lock")


@contextmanager
def turn_on(device: Device, on_wait: Callable[[], None]) -> Iterator[None]:
    """Hold the device. `on_wait` is called first if another run has it."""
    lock = FileLock(_lock_path(device))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        on_wait()
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
