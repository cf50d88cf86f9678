"""Several runs on one device: they may prepare and verify side by side, but whatever is timed has it to itself."""

import fcntl
import hashlib
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

TURNSTILES = 1 << 20
"""In the cores' file, byte n stands for core n, and byte TURNSTILES + n for the right to wait for it."""
PATIENCE_S, POLL_S = 3.0, 0.02


class LockFolderError(OSError):
    """A lock file cannot be opened. The message names the folder and says what to do."""


def lock_folder() -> Path:
    """Not under TMPDIR, which a batch system sets for each job."""
    chosen = os.environ.get("LAYERBENCH_LOCKS")
    return Path(chosen or ("/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()))


def lock_folder_problem() -> str | None:
    """Why runs cannot take their locks, if they cannot. Closing the file releases any cores that this process holds."""
    try:
        os.close(_open_lock("cores", "bytes"))
    except LockFolderError as error:
        return str(error)
    return None


def _open_lock(name: str, suffix: str) -> int:
    folder = lock_folder()
    try:
        return _open_shared(folder / f"layerbench-{hashlib.sha256(name.encode()).hexdigest()[:8]}.{suffix}")
    except OSError as error:
        raise LockFolderError(
            f"The lock folder {folder} cannot be used ({error.strerror}). "
            "Set LAYERBENCH_LOCKS to a folder that exists and is writable."
        ) from None


def _open_shared(path: Path) -> int:
    """One file for all the users of this machine."""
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
        for byte in (*(TURNSTILES + core for core in ordered), *ordered):
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
            except (BlockingIOError, PermissionError):
                if flag:
                    flag.touch()
                fcntl.lockf(descriptor, fcntl.LOCK_EX, 1, byte)
        fcntl.lockf(descriptor, fcntl.LOCK_UN, 0, TURNSTILES)
        if flag:
            flag.unlink(missing_ok=True)
        yield
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int, how: int) -> bool:
    try:
        fcntl.flock(descriptor, how | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _holder(name: str) -> tuple[str, int, int]:
    return name, os.getpid(), threading.get_ident()


class _DeviceLock:
    """A read/write lock between processes that favours writers. Untimed work is a reader, and timing is a writer.

    `room` is the lock itself: shared for work, and exclusive for timing. To enter it a process must pass `turnstile`.
    Those that wait to time hold the turnstile shared, while one that wants to work needs it exclusively. So no new work
    starts until every waiting process has done its timing, and work pauses once for all of them.
    """

    def __init__(self, name: str, flag: Path | None, on_wait: Callable[[], None]) -> None:
        self._turnstile, self._room = _open_lock(name, "door"), _open_lock(name, "room")
        self._flag, self._on_wait, self.was_shared = flag, on_wait, False

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        self.was_shared = True
        if self._flag:
            self._flag.touch()
        yield
        if self._flag:
            self._flag.unlink(missing_ok=True)

    def _lock(self, descriptor: int, how: int) -> None:
        """It tries for the whole lock first, since only that shows whether another run has a share of it."""
        with nullcontext() if _try_lock(descriptor, fcntl.LOCK_EX) else self._waiting():
            if not _try_lock(descriptor, how):
                self._on_wait()
                fcntl.flock(descriptor, how)

    def _enter(self, turnstile: int, room: int) -> None:
        fcntl.flock(self._room, fcntl.LOCK_UN)
        self._lock(self._turnstile, turnstile)
        self._lock(self._room, room)
        fcntl.flock(self._turnstile, fcntl.LOCK_UN)

    def _others_are_working(self) -> bool:
        """Whether another process holds the lock shared. False if it is free, or held for timing."""
        working = not _try_lock(self._room, fcntl.LOCK_EX) and _try_lock(self._room, fcntl.LOCK_SH)
        fcntl.flock(self._room, fcntl.LOCK_UN)
        return working

    def work(self) -> None:
        self._enter(turnstile=fcntl.LOCK_EX, room=fcntl.LOCK_SH)

    def time(self) -> None:
        """Take the lock exclusively. It first waits briefly, so that a run between two tasks can begin its next."""
        until = time.monotonic() + PATIENCE_S
        if self._others_are_working():
            with self._waiting():
                while self._others_are_working() and time.monotonic() < until:
                    time.sleep(POLL_S)
        self._enter(turnstile=fcntl.LOCK_SH, room=fcntl.LOCK_EX)

    def leave(self) -> None:
        fcntl.flock(self._room, fcntl.LOCK_UN)

    def close(self) -> None:
        for descriptor in (self._turnstile, self._room):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


_held: dict[tuple[str, int, int], _DeviceLock] = {}
"""Each thread's shares, by `_holder`."""
_share: _DeviceLock | None = None
"""The share that `alone` makes exclusive."""


@contextmanager
def _holding(name: str, flag: Path | None, on_wait: Callable[[], None]) -> Iterator[_DeviceLock]:
    """A thread that has a share keeps it, since a second would queue behind those who wait for the first to end."""
    if (holder := _holder(name)) in _held:
        yield _held[holder]
        return
    _held[holder] = share = _DeviceLock(name, flag, on_wait)
    try:
        share.work()
        yield share
    finally:
        del _held[holder]
        share.close()


@contextmanager
def sharing(name: str, flag: Path | None = None) -> Iterator[None]:
    """Use the device of this name, once no one else is timing on it. The file `flag` exists during any wait.

    A process that is forked inside inherits the share.
    """
    global _share
    with _holding(name, flag, lambda: None) as share:
        outer, _share = _share if _share is share else None, share
        try:
            yield
        finally:
            _share = outer


@contextmanager
def sharing_untimed(name: str, on_wait: Callable[[], None]) -> Iterator[None]:
    """For work that times nothing, so `alone` ignores this share. `on_wait` is called as a wait begins.

    A lock folder that cannot be used is left to the first task that needs it.
    """
    with ExitStack() as lock:
        with suppress(LockFolderError):
            lock.enter_context(_holding(name, None, on_wait))
        yield


@contextmanager
def alone() -> Iterator[None]:
    """Wait for the others to finish or pause. Outside `sharing` it does nothing."""
    if share := _share:
        share.time()
    try:
        yield
    finally:
        if share:
            share.work()


@contextmanager
def standing_aside(name: str) -> Iterator[None]:
    """Give up this thread's share, if it has one, in order to wait for a process that takes the lock itself."""
    if share := _held.get(_holder(name)):
        share.leave()
    try:
        yield
    finally:
        if share:
            share.work()


def was_shared() -> bool:
    """Whether others may have been at work on the device beside this process."""
    return bool(_share and _share.was_shared)
