"""What becomes of a worker's output, and of the processes that it starts."""

import ctypes
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36
LOG_BYTES = 16 << 10
"""How much of the end of a worker's output is kept."""
DRAIN_S = 2.0
QUIET_S, LONGEST_BUSY_S = 0.2, 15.0
BUSY_CORES = 0.1


def adopt_orphans() -> None:
    """A descendant whose parent dies becomes this process's child, even if it has a session of its own."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def _processes() -> Iterator[tuple[int, int, int]]:
    """Each one's id, parent and ticks of CPU time. Read from /proc, since another interpreter may lack psutil."""
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            # The parent's id is the second field after the name, which may itself hold spaces and brackets.
            fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
            yield int(folder.name), int(fields[1]), sum(map(int, fields[11:15]))


def _children() -> Iterator[int]:
    return (pid for pid, parent, _ in _processes() if parent == os.getpid())


def _descendants_cpu_s() -> float | None:
    """None if there are none."""
    everyone, parents, found = list(_processes()), {os.getpid()}, dict[int, int]()
    while generation := {pid: ticks for pid, parent, ticks in everyone if parent in parents and pid not in found}:
        found, parents = found | generation, set(generation)
    return sum(found.values()) / os.sysconf("SC_CLK_TCK") if found else None


def await_idle_descendants() -> None:
    """A compiler's pool of processes may still be starting after the step that it was made for."""
    until, used = time.monotonic() + LONGEST_BUSY_S, _descendants_cpu_s()
    while used is not None and time.monotonic() < until:
        time.sleep(QUIET_S)
        before, used = used, _descendants_cpu_s()
        if used is not None and abs(used - before) < BUSY_CORES * QUIET_S:
            return


def kill_descendants() -> None:
    """A generation at a time: each death hands that process's own children to this one."""
    with suppress(ChildProcessError):
        while True:
            # Raises once there is no child, which spares the usual task a scan of /proc.
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            killed = []
            for child in _children():
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(child, signal.SIGKILL)
                    killed.append(child)
            if not killed:
                return
            for child in killed:
                os.waitpid(child, 0)


@contextmanager
def keeping_the_end(pipe: int, log: Path) -> Iterator[None]:
    """Read the pipe until its writers have gone, close it, and write its last LOG_BYTES to `log`."""
    end = b""

    def drain() -> None:
        nonlocal end
        while chunk := os.read(pipe, 1 << 16):
            end = (end + chunk)[-LOG_BYTES:]
        os.close(pipe)

    reader = threading.Thread(target=drain, daemon=True)
    reader.start()
    yield
    # A process that could not be killed may hold the pipe open.
    reader.join(DRAIN_S)
    with suppress(OSError):
        log.write_bytes(end)
