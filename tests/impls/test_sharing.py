"""Processes that share a device work side by side, and time alone."""

import multiprocessing
import time

from layerbench.impls.sharing import alone, had_company, holding_cores, sharing
from support.runs import eventually


def work_and_time(name, all_inside, working, overlaps, company):
    def add(counter, amount):
        with counter.get_lock():
            counter.value += amount

    with sharing(name):
        all_inside.wait(20)
        for _ in range(5):
            add(working, 1)
            time.sleep(0.005)
            add(working, -1)
            with alone():
                add(working, 1)
                time.sleep(0.005)
                add(overlaps, working.value - 1)
                add(working, -1)
        add(company, had_company())


def test_nothing_else_works_while_one_is_timed(tmp_path):
    context = multiprocessing.get_context("fork")
    working, overlaps, company = (context.Value("i", 0) for _ in range(3))
    arguments = (str(tmp_path), context.Barrier(4), working, overlaps, company)
    processes = [context.Process(target=work_and_time, args=arguments) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(30)
    assert [process.exitcode for process in processes] == [0] * 4
    assert overlaps.value == 0
    assert company.value >= 3


def test_a_lone_process_has_no_company(tmp_path):
    with sharing(str(tmp_path)), alone():
        assert not had_company()


def hold(cores, flag):
    with holding_cores(cores, flag):
        pass


def test_runs_wait_for_each_other_if_they_have_any_core_in_common(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERBENCH_LOCKS", str(tmp_path))
    context, flag = multiprocessing.get_context("fork"), tmp_path / "waiting"
    apart, overlapping = (context.Process(target=hold, args=(cores, flag)) for cores in ({2, 3}, {1, 2}))
    with holding_cores({0, 1}):
        apart.start()
        apart.join(30)
        overlapping.start()
        assert eventually(flag.exists)
        assert (apart.exitcode, overlapping.exitcode) == (0, None)
    overlapping.join(30)
    assert (overlapping.exitcode, flag.exists()) == (0, False)
