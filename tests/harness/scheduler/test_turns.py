"""A run on a GPU does no heavy work on the host while another is timed. The GPU is a stand-in."""

import fcntl
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import layerbench
from layerbench import racing
from layerbench.cli import measuring
from layerbench.harness.config.expand import expand
from layerbench.harness.device import nvml
from layerbench.harness.device.turns import untimed_work
from layerbench.harness.scheduler.pool import Key, Servers
from layerbench.harness.worker.descendants import await_idle_descendants
from layerbench.harness.worker.tasks import Done, Task
from layerbench.impls.tuning import device_lock
from layerbench.impls.tuning.device_lock import alone, sharing
from support.runs import QUICKLY, SMALL, eventually, write

GPU = "stand-in"
TELLS = f"""
import fcntl, os
from layerbench.impls.tuning.device_lock import _open_lock, _try_lock

room = _open_lock({GPU!r}, "room")
with open(os.environ["DIARY"], "a") as diary:
    print("free" if _try_lock(room, fcntl.LOCK_EX) else "held", file=diary)
os.close(room)
"""
"""A module that writes down whether the lock is held as it is imported."""


@pytest.fixture(autouse=True)
def diary(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERBENCH_LOCKS", str(tmp_path))
    monkeypatch.setenv("DIARY", str(tmp_path / "diary"))
    monkeypatch.setattr(nvml, "gpu_name", lambda: GPU)
    monkeypatch.setattr(nvml, "gpu_id", lambda: GPU)
    monkeypatch.syspath_prepend(write(tmp_path, "tells.py", TELLS))
    return lambda: (tmp_path / "diary").read_text().split()


def is_held():
    room = device_lock._open_lock(GPU, "room")
    try:
        return not device_lock._try_lock(room, fcntl.LOCK_EX)
    finally:
        os.close(room)


def a_case():
    return expand([*SMALL, *QUICKLY, "impl=scan"]).cases[0]


@contextmanager
def another_run_timing():
    code = f"with sharing({GPU!r}), alone(): print(flush=True); sys.stdin.read()"
    command = [sys.executable, "-c", f"import sys; from {device_lock.__name__} import *\n{code}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        yield


@pytest.mark.parametrize(("device", "lock"), [("gpu", "held"), ("cpu", "free")])
def test_servers_import_under_the_lock_in_a_run_on_the_gpu(diary, device, lock):
    with Servers() as servers:
        servers.start([on_host := Key("tells", "cpu"), Key("numpy", device)])
        assert not is_held()
        servers.stop(on_host)
        servers.execute(Task("screen", *on_host[:2], a_case()), 30)
    assert diary() == [lock, lock]


def test_a_task_on_the_host_waits_for_another_runs_timing_and_loses_no_time_by_it():
    waits, answers = [], []
    with Servers() as servers:
        servers.start([Key("numpy", "gpu"), Key("numpy", "cpu")])
        servers.on_wait = lambda: waits.append(1)
        task = Task("screen", "numpy", "cpu", a_case())
        run = threading.Thread(target=lambda: answers.append(servers.execute(task, 2)))
        with another_run_timing():
            run.start()
            assert eventually(lambda: waits)
            time.sleep(2.2)
            assert not answers
        run.join(30)
    assert answers == [Done()]


def test_a_worker_has_its_turn_although_its_caller_holds_a_share(tmp_path):
    case = a_case()
    with sharing(GPU), Servers() as servers:
        servers.start([Key("numpy", "gpu")])
        servers.execute(Task("reference", "numpy", "cpu", case, data=str(tmp_path)), 30)
        servers.on_wait = partial(pytest.fail, "The worker waited for its own run.")
        answer = servers.execute(Task("measure", "numpy", "gpu", case, data=str(tmp_path), choice={}), 30)
        assert is_held()
    assert answer.process.samples_ms


def test_a_second_share_in_one_thread_is_the_first():
    with sharing(GPU):
        with sharing(GPU):
            pass
        with alone():
            room = device_lock._open_lock(GPU, "room")
            assert not device_lock._try_lock(room, fcntl.LOCK_SH)
            os.close(room)


def test_without_a_lock_folder_a_probe_still_answers(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERBENCH_LOCKS", str(tmp_path / "missing"))
    with Servers() as servers:
        assert servers.probe("numpy", "gpu").reason is None


def test_timing_leaves_a_share_for_untimed_work_as_it_is():
    """A CPU case holds its cores as it is timed, and another thread's share may end at any time."""
    with untimed_work(["gpu"]), alone():
        room = device_lock._open_lock(GPU, "room")
        assert is_held() and device_lock._try_lock(room, fcntl.LOCK_SH)
        os.close(room)


@pytest.mark.parametrize("device", ["gpu", "cpu"])
def test_the_caller_inspects_builds_and_reports_under_the_lock(tmp_path, monkeypatch, device):
    held = []

    def watch(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: held.append(is_held()) or real(*args))

    watch(racing, "describe")
    watch(racing.Race, "_made")
    monkeypatch.setattr("layerbench.reports.output.write.write_report", lambda *_: held.append(is_held()))
    # A NumPy function runs on the CPU whatever is asked for.
    result = layerbench.race(np.tanh, np.ones(4), device=device, timing={"processes": 1, "budget_s": 0.01})
    (record,) = result._records
    source = replace(record.case.source, recipe=replace(record.case.source.recipe, device=device))
    result._records[:] = [replace(record, case=replace(record.case, device=device, source=source))]
    assert result.best is np.tanh
    result.report(tmp_path / "report.html")
    monkeypatch.setattr(measuring, "_measure", lambda *_: None)
    watch(measuring, "_conclude")
    measuring.carry_out(expand([*SMALL, "impl=scan", f"device={device}", f"out={tmp_path / 'run'}"]), str)
    assert held == [device == "gpu"] * 4


def test_a_process_that_a_worker_started_is_waited_for_until_it_is_idle(tmp_path):
    done = tmp_path / "done"
    code = f"import sys, time\nwhile time.process_time() < 1: pass\nopen({str(done)!r}, 'w'); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as helper:
        await_idle_descendants()
        assert done.exists() and helper.poll() is None
