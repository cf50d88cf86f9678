"""Scheduling, isolation and the known answers for measuring."""

import os
import subprocess
import sys
import threading

import pytest

from layerbench import UsageError
from layerbench.harness.config.expand import expand
from layerbench.harness.device import contention
from layerbench.harness.device.nvml import gpu_name
from layerbench.harness.records.record import read_records
from layerbench.harness.records.summary import summarise
from layerbench.harness.scheduler import pool
from layerbench.harness.scheduler.schedule import WAITING, run
from layerbench.harness.worker.fork_server import device_lock_for
from layerbench.harness.worker.tasks import Task
from support.runs import QUICKLY, SMALL, entries, eventually, is_running, stand_in


def cases(*keys):
    return expand([*SMALL, *QUICKLY, *keys], multirun=True).cases


@pytest.fixture
def diary(tmp_path):
    return tmp_path / "diary"


@pytest.mark.parametrize("kind", ["latency", "throughput"])
def test_work_that_outlives_its_step_is_timed(tmp_path, kind):
    (record,) = run(cases(*stand_in("Asynchronous"), f"timing.kind={kind}"), tmp_path)
    assert record.status == "ok", record.reason
    # Under throughput five steps overlap, as they may on a GPU.
    assert summarise(record).median_ms >= {"latency": 20, "throughput": 4}[kind]


def test_peak_memory_is_the_same_in_either_order(tmp_path):
    def peaks(sizes):
        keys = ["impl=scan", "workload.seq_length=16", "workload.hidden_size=32", f"workload.batch_size={sizes}"]
        records = run(cases(*keys), tmp_path / sizes)
        return {r.case.workload.values["batch_size"]: summarise(r).peak_memory_mb for r in records}

    down, up = peaks("2048,4"), peaks("4,2048")
    assert down == pytest.approx(up, abs=4)
    assert down[2048] - down[4] > 16 * 2048 * 32 * 6 * 4 / 2**20


def test_rivals_take_turns_each_in_a_fresh_process(tmp_path, diary):
    records = run(cases(*stand_in("Troubled", tag="a,b,c", diary=diary), "timing.processes=3"), tmp_path)
    assert "".join(entry[0] for entry in entries(diary)) == "abc" + "bca" + "cab"
    assert len({entry[1] for entry in entries(diary)}) == 9
    assert [len(record.processes) for record in records] == [3, 3, 3]


def test_progress_ends_at_its_total_and_rivals_share_a_reference(tmp_path):
    calls = []
    keys = [*stand_in("Troubled", trouble="raise,none,refuse"), "timing.processes=3"]
    run(cases(*keys), tmp_path, progress=lambda *call: calls.append(call))
    assert [label for *_, label in calls].count("reference") == 1
    assert calls[0][:2] == (0, 9)
    assert calls[-1][:2] == (4, 5)


def test_the_callers_own_imports_come_once_and_before_any_case(tmp_path):
    calls, cases = [], expand([*SMALL, *QUICKLY, "impl=numpy", "device=cpu"]).cases
    run(cases, tmp_path, progress=lambda *told: calls.append(told[2]), while_starting=lambda: calls.append("imports"))
    assert calls[:3] == ["starting", "imports", "reference"] and calls.count("imports") == 1


def test_trouble_costs_one_row_which_keeps_its_log(tmp_path, diary):
    expected = {
        "killed": ("crashed", "SIGKILL"),
        "exit": ("crashed", "exited with code 0"),
        "raise": ("crashed", "RuntimeError: the kernel fell over"),
        "server_killed": ("crashed", "server died"),
        "refuse": ("unsupported", "Not today."),
        "memory_error": ("out_of_memory", "smaller size"),
        "none": ("ok", ""),
    }
    run(cases(*stand_in("Troubled", trouble=",".join(expected), diary=diary)), tmp_path)
    records = {record.case.impl.values["trouble"]: record for record in read_records(tmp_path).records}
    for trouble, (status, reason) in expected.items():
        assert records[trouble].status == status
        assert reason in records[trouble].reason
    assert "last words" in records["killed"].log
    assert "Traceback" in records["raise"].log
    assert eventually(lambda: not any(is_running(pid) for entry in entries(diary) for pid in entry[1:]))


def test_a_hung_worker_is_stopped_with_its_children(tmp_path, diary):
    hung, good = run(cases(*stand_in("Troubled", trouble="hang,none", diary=diary), "timing.timeout_s=2"), tmp_path)
    assert (hung.status, good.status) == ("timeout", "ok")
    assert "timing.timeout_s" in hung.reason
    assert eventually(lambda: not any(map(is_running, entries(diary)[0][1:])))


def test_a_hungry_worker_is_stopped_before_the_host_swaps(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "spare_bytes", lambda: 150 << 20)
    hungry, good = run(cases(*stand_in("Troubled", trouble="hungry,none")), tmp_path)
    assert (hungry.status, good.status) == ("out_of_memory", "ok")


def test_a_case_too_large_for_the_machine_is_never_started(tmp_path, diary):
    large, small = run(cases(*stand_in("Troubled", diary=diary), "workload.hidden_size=4000000,8"), tmp_path)
    assert (large.status, small.status) == ("out_of_memory", "ok")
    assert "GiB" in large.reason
    assert len(entries(diary)) == 1


def test_what_cannot_run_says_why(tmp_path):
    missing = [*stand_in("Faulty"), "impl.frameworks={cpu:no_such_framework}"]
    every = [
        *cases("impl=cudnn"),
        *cases("impl=numpy", "dtype=fp16"),
        *cases(*missing),
        *cases("impl._target_=no_such_module.Class"),
        *cases("impl._target_=pathlib.Path"),
        *cases(*stand_in("Faulty", no_such_option=1)),
    ]
    records = run(every, tmp_path)
    assert [record.status for record in records] == ["unsupported"] * 2 + ["unavailable"] + ["invalid"] * 3
    assert "no_such_framework is not installed" in records[2].reason
    assert "no_such_option" in records[5].reason


@pytest.mark.skipif(bool(gpu_name()), reason="needs a machine without a GPU")
def test_without_a_gpu_cudnn_is_unavailable(tmp_path):
    (record,) = run(cases("impl=cudnn", "device=auto"), tmp_path)
    assert (record.status, record.case.device) == ("unavailable", "gpu")


def test_dropout_is_verified_off_and_marked_so(tmp_path):
    keys = ["impl=scan", "workload.num_layers=2", "workload.dropout=0.5", "mode=train_step"]
    (record,) = run(cases(*keys), tmp_path)
    assert "Verified with dropout off, and timed with it on." in record.notes


def test_a_time_taken_beside_a_busy_program_says_so(tmp_path):
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            (record,) = run(cases(*stand_in("Asynchronous"), "timing.steps=20"), tmp_path)
        finally:
            busy.kill()
    assert contention.CPU_NOTE in record.notes


def test_a_search_happens_once_in_an_earlier_process_and_skips_wrong_candidates(tmp_path, diary):
    (record,) = run(cases(*stand_in("Searching", diary=diary), "timing.processes=2"), tmp_path)
    assert record.choice == {"way": "quick"}
    assert record.search_s > 0
    assert "left out one_nan" in record.notes[0]
    ways, pids = zip(*entries(diary), strict=True)
    timed, verified, measured = ways[:4], ways[4:6], ways[6:]
    assert timed == ("slow", "one_nan", "refused", "quick")
    assert (verified, measured) == (("one_nan", "quick"), ("quick", "quick"))
    assert (len(set(pids[:6])), len(set(pids))) == (1, 3)


def test_a_search_with_no_good_candidate_says_what_became_of_them(tmp_path):
    records = run(cases(*stand_in("Searching", ways="'one_nan refused',refused")), tmp_path)
    assert [record.status for record in records] == ["wrong", "unsupported"]


def test_resume_measures_only_what_is_lacking(tmp_path, diary):
    def resume(tags, *keys):
        diary.unlink(missing_ok=True)
        records = run(cases(*stand_in("Troubled", tag=tags, diary=diary), *keys), tmp_path, resume=True)
        assert [record.case.impl.values["tag"] for record in records] == tags.split(",")
        return "".join(entry[0] for entry in entries(diary))

    assert resume("a") == "a"
    assert resume("a,b") == "b"
    assert resume("a,b") == ""
    assert resume("a", "timing.processes=2") == "aa"
    with pytest.raises(UsageError, match="seed=0"):
        resume("a", "seed=1")


def test_resume_retries_a_timeout_only_with_more_time(tmp_path):
    def resume(timeout_s):
        return run(cases(*stand_in("Asynchronous"), f"timing.timeout_s={timeout_s}"), tmp_path, resume=True)[0]

    first = resume(0.001)
    assert first.status == "timeout"
    assert resume(0.001) == first
    assert resume(60).status == "ok"


def test_an_interrupted_case_keeps_the_processes_that_it_had(tmp_path):
    def interrupt(done, total, label):
        if done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(cases("impl=numpy", "timing.processes=3"), tmp_path, progress=interrupt)
    assert [len(record.processes) for record in read_records(tmp_path).records] == [2]


def test_in_process_runs_here_and_lets_an_exception_through(tmp_path, diary):
    (record,) = run(cases(*stand_in("Troubled", diary=diary)), tmp_path, in_process=True)
    assert entries(diary)[0][1] == str(os.getpid())
    assert summarise(record).peak_memory_mb is None
    assert "in_process" in record.note_codes
    with pytest.raises(RuntimeError, match="fell over"):
        run(cases(*stand_in("Troubled", trouble="raise")), tmp_path, in_process=True)


def test_a_run_waits_while_another_holds_the_device(tmp_path, diary):
    labels, planned = [], cases(*stand_in("Troubled", diary=diary))
    other = threading.Thread(target=run, args=(planned, tmp_path), kwargs={"progress": lambda *c: labels.append(c[2])})
    with device_lock_for(Task("measure", "numpy", "cpu")):
        other.start()
        assert eventually(lambda: WAITING in labels)
        assert not entries(diary)
    other.join()
    assert [record.status for record in read_records(tmp_path).records] == ["ok"]
