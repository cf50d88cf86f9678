"""Several runs on one GPU: they prepare and verify side by side, but whatever is timed has the GPU to itself."""

import fcntl
import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def _open(path: Path) -> int:
    # Another user's file in a shared folder can be opened, but not with O_CREAT.
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o444))
    return os.open(path, os.O_RDONLY | os.O_NOFOLLOW)


class Share:
    """A readers-writer lock. Whoever waits to be alone holds the door, so that newcomers cannot starve it.

    A forked worker inherits its server's share, which lasts until the worker has left the GPU.
    """

    def __init__(self, name: str) -> None:
        stem = f"layerbench-{hashlib.sha256(name.encode()).hexdigest()[:12]}"
        self._door, self._room = (_open(Path(tempfile.gettempdir(), f"{stem}.{part}")) for part in ("door", "room"))
        self.had_company = False

    def enter(self, how: int = fcntl.LOCK_SH) -> None:
        fcntl.flock(self._room, fcntl.LOCK_UN)
        fcntl.flock(self._door, fcntl.LOCK_EX)
        try:
            fcntl.flock(self._room, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.had_company = True
        fcntl.flock(self._room, how)
        fcntl.flock(self._door, fcntl.LOCK_UN)

    def close(self) -> None:
        for descriptor in (self._door, self._room):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


_share: Share | None = None


@contextmanager
def sharing(name: str) -> Iterator[None]:
    """Use the GPU of this name, waiting for as long as someone else is timing on it."""
    global _share
    _share = share = Share(name)
    try:
        share.enter()
        yield
    finally:
        _share = None
        share.close()


@contextmanager
def alone() -> Iterator[None]:
    """Wait for the others to finish or pause. Outside `sharing` it does nothing."""
    if _share:
        _share.enter(fcntl.LOCK_EX)
    try:
        yield
    finally:
        if _share:
            # Through the door again, so that all who are waiting to time do so before anyone goes back to work.
            _share.enter()


def had_company() -> bool:
    return bool(_share and _share.had_company)
