"""Where tasks run: each in a worker forked by a server, or, for debugging, in the calling process."""

import json
import os
import select
import signal
import subprocess
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple, Self, cast
from unittest.mock import patch

import psutil

from layerbench.harness.device import nvml
from layerbench.harness.device.frameworks import worker_environment
from layerbench.harness.device.gpu_context import has_gpu_open
from layerbench.harness.device.memory import spare_bytes
from layerbench.harness.device.turns import untimed_work
from layerbench.harness.scheduler.interpreters import Interpreter, other_interpreter, this_interpreter
from layerbench.harness.scratch import blame_the_disk, scratch_folder
from layerbench.harness.worker import fork_server
from layerbench.harness.worker.descendants import LOG_BYTES
from layerbench.harness.worker.run_task import DEBUG_IT, perform
from layerbench.harness.worker.tasks import Answer, Measured, Probe, Task, TaskFailed, failed, read_answer
from layerbench.impls.base import Device, Unavailable
from layerbench.impls.notes import Note, as_note
from layerbench.impls.tuning.device_lock import LockFolderError, standing_aside

START_TIMEOUT_S = 300.0
POLL_S = 0.1
LAST_WORD_S = 0.5
"""A batch system signals all of a job's processes. The scheduler's signal gets this long to come, before a worker's
death is held against its case."""
NO_GPU = Note("no_gpu", "No NVIDIA GPU was found.", "Run layerbench doctor if this machine has one.")


class Key(NamedTuple):
    """What a server is for. `python` is empty for this interpreter."""

    framework: str
    device: Device
    python: str = ""


def _tail(path: Path) -> str:
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - LOG_BYTES))
        return file.read().decode(errors="replace")
    return ""


def _resident_bytes(pid: int) -> int:
    with suppress(psutil.Error):
        memory = psutil.Process(pid).memory_info()
        return int(memory.rss - memory.shared)
    return 0


def _under(python: str, failure: TaskFailed) -> Note:
    """Why another interpreter cannot run a framework. Without NumPy its server cannot even start."""
    if failure.status == "crashed" and (lines := failure.log.strip().splitlines()):
        cause = f"No worker starts under {python} ({lines[-1][:200]})."
        return Note("interpreter", cause, "Install NumPy 2 and the framework there.")
    return Note(failure.reason.code, f"Under {python}, {failure.reason.cause}", failure.reason.advice)


class _Server:
    def __init__(self, key: Key, interpreter: Interpreter, folder: Path) -> None:
        self.name = uuid.uuid4().hex[:8]
        self._log, self._answer = folder / "worker.log", folder / "answer.json"
        self._waiting = folder / "waiting"
        self._own_log, self._unread, self._worker = folder / "server.log", b"", 0
        environment = os.environ | worker_environment(*key[:2]) | {"PYTHONPATH": os.pathsep.join(interpreter.path)}
        with self._own_log.open("wb") as log:
            # In a session of its own, so that Ctrl-C reaches only the scheduler, which then stops it.
            self.process = subprocess.Popen(
                [interpreter.executable, "-P", "-u", "-X", "faulthandler", "-m", fork_server.__name__, *key[:2]],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                env=environment,
                start_new_session=True,
            )

    def _receive(self, wait_s: float) -> dict[str, Any] | None:
        assert self.process.stdout
        if b"\n" not in self._unread:
            if not select.select([self.process.stdout], [], [], wait_s)[0]:
                return None
            if not (chunk := self.process.stdout.read(4096)):
                raise BrokenPipeError
            self._unread += chunk
        line, _, self._unread = self._unread.partition(b"\n")
        return dict(json.loads(line)) if line else None

    def await_imports(self) -> None:
        """For a server that has had no task yet. If it dies or hangs, its first task says so."""
        assert self.process.stdout
        select.select([self.process.stdout], [], [], START_TIMEOUT_S)

    def send(self, task: Task) -> None:
        assert self.process.stdin
        self._answer.unlink(missing_ok=True)
        self._log.unlink(missing_ok=True)
        self._waiting.unlink(missing_ok=True)
        files = {"log": self._log, "answer": self._answer, "waiting": self._waiting}
        task = replace(task, gpu=nvml.gpu_id(), caller_on_gpu=has_gpu_open()) if task.device == "gpu" else task
        request = {"task": asdict(task)} | {name: str(path) for name, path in files.items()}
        unsent = memoryview(json.dumps(request).encode() + b"\n")
        with suppress(BrokenPipeError):
            while unsent:
                unsent = unsent[self.process.stdin.write(unsent) :]

    def _await_reply(
        self, timeout_s: float, on_wait: Callable[[], None], check: Callable[[bool], None]
    ) -> dict[str, Any]:
        """`check` is told at every poll whether the time is up. Waiting for another run does not count."""
        spent, last = 0.0, time.monotonic()
        while (reply := self._receive(POLL_S)) is None:
            since, last = time.monotonic() - last, time.monotonic()
            if self._waiting.exists():
                on_wait()
            else:
                spent += since
            check(spent > timeout_s)
        return reply

    def collect(self, timeout_s: float, on_wait: Callable[[], None]) -> Answer:
        """Wait for the task that was sent, and stop a worker that outlasts its time or would make the host swap."""
        stopped = None

        def check_server(late: bool) -> None:
            if late:
                raise TimeoutError

        def check_worker(late: bool) -> None:
            nonlocal stopped
            if late:
                stopped = failed("timeout", f"It was stopped after {timeout_s:g} s. Raise timing.timeout_s.")
            elif _resident_bytes(self._worker) > spare:
                stopped = failed("out_of_memory", f"It took over {spare / 2**30:.1f} GiB. Try a smaller size.")
            if stopped:
                self._kill_worker()

        try:
            started = self._await_reply(START_TIMEOUT_S, on_wait, check_server)
            if "no_lock" in started:
                raise LockFolderError(started["no_lock"])
            self._worker = started["pid"]
            spare = spare_bytes() + _resident_bytes(self.process.pid)
            ended = self._await_reply(timeout_s, on_wait, check_worker)
        except (BrokenPipeError, TimeoutError):
            self.close()
            time.sleep(LAST_WORD_S)
            reason = Note("died", "Its server died or hung.", "Run layerbench doctor.")
            raise TaskFailed("crashed", reason, log=_tail(self._own_log)) from None
        self._worker = 0
        answer = self._ending(ended["exit"], stopped)
        if isinstance(answer, TaskFailed):
            raise replace(answer, log=_tail(self._log))
        if isinstance(answer, Measured):
            return replace(answer, process=replace(answer.process, server=self.name))
        return answer

    def _ending(self, code: int, stopped: TaskFailed | None) -> Answer | TaskFailed:
        """The answer of a worker that has exited with this code."""
        if code == 0 and self._answer.exists():
            try:
                return read_answer(self._answer)
            except ValueError as error:
                return failed("crashed", f"The worker's answer is not valid: {error}. Check what its methods return.")
        time.sleep(LAST_WORD_S if code < 0 and not stopped else 0)
        how = f"was killed by {signal.Signals(-code).name}" if -32 < code < 0 else f"exited with code {code}"
        return stopped or failed("crashed", Note("died", f"The worker {how}.", DEBUG_IT))

    def _kill_worker(self) -> None:
        with suppress(ProcessLookupError):
            if self._worker:
                os.killpg(self._worker, signal.SIGKILL)

    def close(self) -> None:
        self._kill_worker()
        self._worker = 0
        self.process.terminate()
        try:
            self.process.wait(2)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        for pipe in (self.process.stdin, self.process.stdout):
            assert pipe
            pipe.close()


class Servers:
    """One server for each `Key`, started when first needed. Leaving the `with` ends them all.

    `folder` is for temporary files, and goes with them. Once a GPU's server has been asked for, the run holds the GPU's
    lock for all that its servers do: here while they start and for tasks on the host, and otherwise in the server.
    """

    def __init__(self) -> None:
        self.on_wait: Callable[[], None] = lambda: None
        self._cleanup = ExitStack()
        self.folder = self._cleanup.enter_context(scratch_folder())
        self._interpreters = {"": this_interpreter()}
        self._servers: dict[Key, _Server] = {}
        self._probes: dict[Key, Probe] = {}
        self._devices: set[Device] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for server in self._servers.values():
            server.close()
        self._cleanup.close()

    def _untimed(self) -> AbstractContextManager[None]:
        return untimed_work(self._devices, self.on_wait)

    def _is_running(self, key: Key) -> bool:
        return key in self._servers and self._servers[key].process.poll() is None

    def _server(self, key: Key) -> _Server:
        if not self._is_running(key):
            self.stop(key)
            if key.python not in self._interpreters:
                self._interpreters[key.python] = other_interpreter(key.python, self.folder / "lent")
            self._servers[key] = _Server(key, self._interpreters[key.python], Path(tempfile.mkdtemp(dir=self.folder)))
        return self._servers[key]

    def stop(self, key: Key) -> None:
        """Its next task gets a new server."""
        if key in self._servers:
            self._servers[key].close()
            del self._servers[key]

    def restart(self, keys: Iterable[Key]) -> None:
        """Stop every server, and start these as `start` does."""
        for key in list(self._servers):
            self.stop(key)
        wanted = [key for key in keys if key not in self._probes or not self._probes[key].reason]
        for key in wanted:
            self._probes.pop(key, None)
        self.start(wanted)

    def _collect(self, server: _Server, timeout_s: float) -> Answer:
        try:
            return server.collect(timeout_s, self.on_wait)
        except TaskFailed as failure:
            if failure.status == "crashed":
                blame_the_disk(self.folder, failure.reason)
            raise

    def start(self, keys: Iterable[Key], meanwhile: Callable[[], None] = lambda: None) -> None:
        """Start and probe these side by side, so that no import is under way while a case is timed.

        `meanwhile` is called while they import their frameworks.
        """
        new = [key for key in dict.fromkeys(keys) if key not in self._probes]
        self._devices |= {key.device for key in new}
        with self._untimed() if new else nullcontext():
            self._start(new, meanwhile)

    def _start(self, keys: Iterable[Key], meanwhile: Callable[[], None]) -> None:
        pending = {}
        for key in keys:
            if key.device == "gpu" and not nvml.gpu_name():
                self._probes[key] = Probe(NO_GPU)
            else:
                try:
                    pending[key] = self._server(key)
                    pending[key].send(Task("probe", key.framework, key.device, python=key.python))
                except Unavailable as error:
                    self._probes[key] = Probe(as_note(error, "interpreter"))
        meanwhile()
        for key, server in pending.items():
            try:
                self._probes[key] = cast(Probe, self._collect(server, START_TIMEOUT_S))
            except TaskFailed as failure:
                self._probes[key] = Probe(_under(key.python, failure) if key.python else failure.reason)

    def probe(self, framework: str, device: Device, python: str = "") -> Probe:
        self.start([key := Key(framework, device, python)])
        return self._probes[key]

    def execute(self, task: Task, timeout_s: float) -> Answer:
        """The answer that the task's kind has. Raises TaskFailed in place of one."""
        if not self._is_running(key := Key(task.framework, task.device, task.python)):
            with self._untimed():
                self._server(key).await_imports()
        with standing_aside(nvml.gpu_id()) if fork_server.takes_the_gpus_lock(task) else self._untimed():
            (server := self._servers[key]).send(task)
            return self._collect(server, timeout_s)


class InProcess(Servers):
    """Runs cases here, where a debugger or profiler sees them and an exception is not caught."""

    NOTE = Note(
        "in_process", "Measured in the calling process, so its memory is not known and its time is for debugging only."
    )

    def execute(self, task: Task, timeout_s: float) -> Answer:
        if task.kind != "measure":
            return super().execute(task, timeout_s)
        lock = fork_server.device_lock_for(replace(task, gpu=nvml.gpu_id()))
        share = nullcontext() if fork_server.takes_the_gpus_lock(task) else self._untimed()
        with share, lock, patch.dict(os.environ, worker_environment(task.framework, task.device)):
            # Tracing would take CUPTI away from the user's profiler.
            answer = perform(replace(task, trace=False))
        if not isinstance(answer, Measured):
            return answer
        process = replace(answer.process, peak_memory_mb=None, process_memory_mb=None)
        return replace(answer, process=process, notes=[*answer.notes, self.NOTE])
