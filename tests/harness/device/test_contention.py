from types import SimpleNamespace

import pytest

from layerbench.harness.device import contention
from layerbench.harness.records.record import GpuState
from layerbench.harness.worker.run_task import perform
from layerbench.harness.worker.tasks import Task
from support.records import record


@pytest.mark.parametrize(
    ("processes", "caller", "company", "notes"),
    [
        (1, False, False, []),
        (2, False, False, [contention.GPU_NOTE]),
        (2, True, False, []),
        (3, True, False, [contention.GPU_NOTE]),
        (2, False, True, [contention.SHARED_GPU_NOTE]),
    ],
)
def test_a_gpu_row_says_who_else_was_there(monkeypatch, processes, caller, company, notes):
    monkeypatch.setattr(contention.nvml, "process_count", lambda: processes)
    monkeypatch.setattr(contention, "was_shared", lambda: company)
    assert contention.gpu_notes(caller) == notes


def test_a_throttled_row_says_why():
    assert contention.throttling_notes(GpuState()) == []
    assert "(power cap)" in contention.throttling_notes(GpuState(throttling=["power cap"]))[0]


@pytest.mark.parametrize(("device", "busy", "warned"), [("cpu", 0.2, 0), ("cpu", 1, 1), ("gpu", 3, 0), ("gpu", 5, 1)])
def test_a_gpu_row_bears_more_load_on_the_cpu(monkeypatch, device, busy, warned):
    now = [0.0]
    monkeypatch.setattr(contention, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(contention, "os", SimpleNamespace(sched_getaffinity=lambda _: range(8)))
    monkeypatch.setattr(contention, "_others_cpu_s", lambda: busy * now[0])
    watch = contention.ContentionWatch(device)
    now[0] = 2.0
    assert watch.notes() == [contention.CPU_NOTE] * warned


@pytest.mark.parametrize("busy", [False, True])
def test_rates_taken_on_a_loaded_cpu_carry_a_warning(monkeypatch, busy):
    monkeypatch.setattr("layerbench.harness.device.peak_rates.measure_roofline", lambda *_, **__: None)
    monkeypatch.setattr(contention.ContentionWatch, "notes", lambda self: [contention.CPU_NOTE] * busy)
    outcome = perform(Task("roofline", "numpy", "cpu", record().case))
    assert outcome.notes == [contention.ROOFLINE_NOTE] * busy
