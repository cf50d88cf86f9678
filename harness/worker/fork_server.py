"""A fork server: it imports one framework, never touches the GPU, and forks a fresh worker for each task.

It writes an empty line once it has imported the framework. It then reads a JSON request a line, and answers each with
the worker's process id and then its exit code, or else with the reason why the device's lock could not be taken.
"""

import ctypes
import gc
import importlib
import json
import os
import signal
import sys
import traceback
import warnings
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Any, NoReturn

from layerbench.harness.decode import decode
from layerbench.harness.device import nvml
from layerbench.harness.device.frameworks import framework_named
from layerbench.harness.worker.descendants import adopt_orphans, keeping_the_end, kill_descendants
from layerbench.harness.worker.run_task import attempt
from layerbench.harness.worker.tasks import Task, write_answer
from layerbench.impls.base import Unavailable
from layerbench.impls.tuning.device_lock import LockFolderError, holding_cores, sharing

PR_SET_PDEATHSIG = 1


def _die_with_parent(how: signal.Signals) -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(how))


def _work(task: Task, output: int, answer: str, server: int) -> NoReturn:
    code = 1
    try:
        os.setpgid(0, 0)
        _die_with_parent(signal.SIGKILL)
        if os.getppid() != server:
            os._exit(code)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        write_answer(Path(answer), attempt(task))
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        # A framework's exit handlers are slow, and some hang in a forked process.
        os._exit(code)


def takes_the_gpus_lock(task: Task) -> bool:
    """During any other task of a run on the GPU, the scheduler holds that lock."""
    return task.device == "gpu" and task.kind not in ("probe", "screen")


def device_lock_for(task: Task, flag: Path | None = None) -> AbstractContextManager[None]:
    """Runs on different GPUs, or pinned to different cores, do not wait for each other."""
    if takes_the_gpus_lock(task):
        return sharing(task.gpu or nvml.visible_gpu(), flag=flag)
    if task.kind in ("reference", "roofline", "measure", "profile"):
        return holding_cores(os.sched_getaffinity(0), flag)
    return nullcontext()


def serve(framework: str, device: str) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    worker, server = 0, os.getpid()

    def reply(message: dict[str, Any]) -> None:
        replies.write(json.dumps(message) + "\n")

    def kill_worker() -> None:
        # Its group all at once, and then whatever left the group.
        with suppress(ProcessLookupError, PermissionError):
            if worker:
                os.killpg(worker, signal.SIGKILL)
        kill_descendants()

    def stop(*_: object) -> None:
        kill_worker()
        os._exit(0)

    signal.signal(signal.SIGTERM, stop)
    _die_with_parent(signal.SIGTERM)
    adopt_orphans()
    warnings.filterwarnings("ignore", ".*fork.*")
    with suppress(Unavailable):
        framework_named(framework).load()
    if device == "gpu":
        with suppress(ImportError):
            importlib.import_module("pynvml")
    replies.write("\n")
    for line in sys.stdin:
        request = json.loads(line)
        task = decode(Task, request["task"])
        # A user's module may touch the GPU as it is imported, so only ours are imported ahead.
        if task.case and task.case.built_in and task.kind in ("screen", "measure"):
            with suppress(Exception):
                importlib.import_module(task.case.target.rpartition(".")[0])
        gc.freeze()
        with ExitStack() as lock:
            try:
                lock.enter_context(device_lock_for(task, Path(request["waiting"])))
            except LockFolderError as error:
                reply({"no_lock": str(error)})
                continue
            from_worker, output = os.pipe()
            if (worker := os.fork()) == 0:
                replies.close()
                os.close(from_worker)
                _work(task, output, request["answer"], server)
            os.close(output)
            with suppress(OSError):
                os.setpgid(worker, worker)
            reply({"pid": worker})
            with keeping_the_end(from_worker, Path(request["log"])):
                code = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
                kill_worker()
        worker = 0
        reply({"exit": code})
    stop()


if __name__ == "__main__":
    serve(*sys.argv[1:])
