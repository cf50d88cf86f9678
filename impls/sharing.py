"""Several runs on one device: they may prepare and verify side by side, but whatever is timed has it to itself."""

import fcntl
import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

DOORS = 1 << 20
"""In the cores' file, byte n stands for core n, and byte DOORS + n for the right to wait for it."""


def _open_lock(name: str, suffix: str) -> int:
    """One file for all the users of this machine. Not under TMPDIR, which a batch system sets for each job."""
    folder = os.environ.get("LAYERBENCH_LOCKS") or ("/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir())
    path = Path(folder, f"layerbench-{hashlib.sha256(name.encode()).hexdigest()[:8]}.{suffix}")
    flags = os.O_RDWR | os.O_NOFOLLOW
    try:
        descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL, 0o666)
    except FileExistsError:
        try:
            # Linux refuses O_CREAT on another user's file in /tmp.
            return os.open(path, flags)
        except PermissionError:
            return os.open(f"{path}-{os.getuid()}", flags | os.O_CREAT, 0o600)
    os.fchmod(descriptor, 0o666)
    return descriptor


@contextmanager
def holding_cores(cores: Iterable[int], flag: Path | None = None) -> Iterator[None]:
    """Have these cores alone, among runs that use any of them. The file `flag` exists during any wait."""
    descriptor, ordered = _open_lock("cores", "bytes"), sorted(cores)
    try:
        # Always in one order, so that two who want the same cores cannot each hold some.
        for byte in (*(DOORS + core for core in ordered), *ordered):
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
            except (BlockingIOError, PermissionError):
                if flag:
                    flag.touch()
                fcntl.lockf(descriptor, fcntl.LOCK_EX, 1, byte)
        fcntl.lockf(descriptor, fcntl.LOCK_UN, 0, DOORS)
        if flag:
            flag.unlink(missing_ok=True)
        yield
    finally:
        os.close(descriptor)


class _Share:
    """A readers-writer lock. Whoever waits to be alone holds the door, so that newcomers cannot starve it."""

    def __init__(self, name: str, how: int, flag: Path | None) -> None:
        self._door, self._room = _open_lock(name, "door"), _open_lock(name, "room")
        self.how, self._flag, self.had_company = how, flag, False

    def _lock(self, descriptor: int, how: int, wanted: int) -> None:
        """Try for `how`, and failing that wait for `wanted`."""
        try:
            fcntl.flock(descriptor, how | fcntl.LOCK_NB)
        except BlockingIOError:
            self.had_company = True
            if self._flag:
                self._flag.touch()
        fcntl.flock(descriptor, wanted)
        if self._flag:
            self._flag.unlink(missing_ok=True)

    def enter(self, how: int) -> None:
        fcntl.flock(self._room, fcntl.LOCK_UN)
        self._lock(self._door, fcntl.LOCK_EX, fcntl.LOCK_EX)
        self._lock(self._room, fcntl.LOCK_EX, how)
        fcntl.flock(self._door, fcntl.LOCK_UN)

    def close(self) -> None:
        for descriptor in (self._door, self._room):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


_share: _Share | None = None


@contextmanager
def sharing(name: str, exclusive: bool = False, flag: Path | None = None) -> Iterator[None]:
    """Use the device of this name, once no one else is timing on it. The file `flag` exists during any wait.

    A process that is forked inside inherits the share.
    """
    global _share
    _share = share = _Share(name, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH, flag)
    try:
        share.enter(share.how)
        yield
    finally:
        _share = None
        share.close()


@contextmanager
def alone() -> Iterator[None]:
    """Wait for the others to finish or pause. Outside `sharing` it does nothing."""
    share = _share if _share and _share.how == fcntl.LOCK_SH else None
    if share:
        share.enter(fcntl.LOCK_EX)
    try:
        yield
    finally:
        if share:
            # By the door, so that all who are waiting to time do so before anyone goes back to work.
            share.enter(fcntl.LOCK_SH)


def had_company() -> bool:
    """Whether others may have been at work on the device beside this process."""
    return bool(_share and _share.how == fcntl.LOCK_SH and _share.had_company)
