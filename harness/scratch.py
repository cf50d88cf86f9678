"""A run's temporary folder. One that a killed run left behind is removed by the next."""

import errno
import fcntl
import hashlib
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

HELD = "held"
"""A file that is made once the folder is locked. A folder that has it, and no lock, is abandoned."""
FULL_BYTES = 1 << 20


def _prefix() -> str:
    # The machines of a cluster may share the folder, but not their locks on it.
    return f"layerbench-{os.getuid()}-{hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]}-"


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _remove_abandoned() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_prefix()}*"):
        with suppress(OSError), _opened(folder) as descriptor:
            if os.fstat(descriptor).st_uid == os.getuid() and (folder / HELD).exists():
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    _remove_abandoned()
    with (
        tempfile.TemporaryDirectory(prefix=_prefix(), ignore_cleanup_errors=True) as name,
        _opened(Path(name)) as descriptor,
    ):
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            Path(name, HELD).touch()
        yield Path(name)


def blame_the_disk(folder: Path, reason: str) -> None:
    """Raises OSError if a full disk is why a task crashed: that stops the run, and is no fault of the case."""
    for code in (errno.ENOSPC, errno.EDQUOT):
        if os.strerror(code) in reason:
            raise OSError(code, f"{os.strerror(code)} in {folder.parent}, or in a cache")
    if shutil.disk_usage(folder).free < FULL_BYTES:
        raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)} in {folder.parent}")
