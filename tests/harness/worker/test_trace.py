"""An empty trace, with a stand-in for CUPTI."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from layerbench.harness.records.profile import Entry
from layerbench.harness.worker import trace
from layerbench.harness.worker.tasks import TaskFailed


@pytest.fixture
def cupti(monkeypatch):
    """Records a kernel for each `launch`, while it `works`."""
    fake = SimpleNamespace(works=True, launched=[], activity_enable=id, activity_disable=id)
    fake.ActivityKind = SimpleNamespace(CONCURRENT_KERNEL=1, MEMCPY=2, MEMSET=3)
    fake.launch = lambda: fake.launched.append(SimpleNamespace(kind=1, name="kernel", start=1, end=2))
    fake.activity_register_callbacks = lambda _, collect: setattr(fake, "collect", collect)
    fake.activity_flush_all = lambda _: (fake.collect(fake.launched * fake.works), fake.launched.clear())
    monkeypatch.setitem(sys.modules, "cupti", SimpleNamespace(cupti=fake))
    monkeypatch.setattr(trace, "PrimaryContext", lambda: SimpleNamespace(run_empty_kernel=fake.launch))
    return fake


def traced(step, enabled=True):
    prepared, notes = SimpleNamespace(step=step, wait=lambda: None, fallback=lambda kernels: None), []
    return *trace.checked_trace(prepared, enabled, 1.0, notes), notes


def test_a_step_that_launches_nothing_is_wrong(cupti):
    assert traced(cupti.launch)[0].kernels == {"kernel": 1}
    with pytest.raises(TaskFailed) as raised:
        traced(lambda: None)
    assert (raised.value.status, raised.value.reason.code) == ("wrong", "no_kernel")


def test_each_kernel_gets_the_time_of_all_its_launches(cupti):
    spans = [("short", 1000, 2000), ("_Z4longILi16EEvPf", 2000, 5000), ("short", 5000, 6500), ("untimed", 0, 7000)]
    launches = [SimpleNamespace(kind=1, name=name, start=start, end=end) for name, start, end in spans]
    _, profile, _ = traced(lambda: cupti.launched.extend(launches))
    assert profile.kernels == [
        Entry("void long<16>(float*)", 0.003, 1),
        Entry("short", 0.0025, 2),
        Entry("untimed", 0, 1),
    ]


def test_kernels_that_another_run_stretches_do_not_make_a_row_wrong(cupti, monkeypatch):
    shared = [True]

    @contextmanager
    def alone():
        shared[0] = False
        yield
        shared[0] = True

    def step(own_ms):
        cupti.launched.append(SimpleNamespace(kind=1, name="kernel", start=1, end=1e6 * (9 if shared[0] else own_ms)))

    monkeypatch.setattr(trace, "alone", alone)
    assert traced(lambda: step(1))[0].kernels == {"kernel": 1}
    with pytest.raises(TaskFailed, match="keeps the GPU busy"):
        traced(lambda: step(9))


def test_a_row_is_not_blamed_where_cupti_records_nothing(cupti):
    cupti.works = False
    assert traced(cupti.launch) == (
        None,
        None,
        ["The kernels were not traced (RuntimeError: CUPTI records no kernels here)."],
    )


def test_tracing_can_be_switched_off(cupti):
    assert traced(cupti.launch, enabled=False) == (None, None, ["The kernels were not traced (timing.trace=false)."])
    assert not cupti.launched


@pytest.mark.gpu
def test_a_step_with_no_kernel_is_told_from_a_broken_trace_on_a_gpu():
    assert trace.trace_step(SimpleNamespace(step=lambda: None, wait=lambda: None))[0].kernels == {}
