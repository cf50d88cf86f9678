"""Processes that share a device work side by side, and time alone."""

import multiprocessing
import time

import pytest

from layerbench.impls.base import Problem
from layerbench.impls.layers import Conv2D, Dense, Network
from layerbench.impls.tuning.device_lock import alone, holding_cores, sharing, was_shared
from support.isolated import Subject, jaxs_turns, pytorchs_first_calls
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
        add(company, was_shared())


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


def time_once(name, inside, flag, order):
    with sharing(name, flag):
        inside.wait(20)
        with alone():
            order.put("timed")


def come_in(name, flag, order):
    with sharing(name, flag):
        order.put("came in")


def test_all_who_wait_to_time_do_so_before_anyone_comes_in_to_work(tmp_path, monkeypatch):
    monkeypatch.setattr("layerbench.impls.tuning.device_lock.PATIENCE_S", 0)
    context, name = multiprocessing.get_context("fork"), str(tmp_path)
    order, flags = context.SimpleQueue(), [tmp_path / str(index) for index in range(3)]
    first_may_time, second_may_time = context.Barrier(2), context.Barrier(2)
    first = context.Process(target=time_once, args=(name, first_may_time, flags[0], order))
    newcomer = context.Process(target=come_in, args=(name, flags[1], order))
    second = context.Process(target=time_once, args=(name, second_may_time, flags[2], order))
    with sharing(name):
        for process, barrier in ((first, first_may_time), (second, second_may_time)):
            process.start()
            assert eventually(lambda barrier=barrier: barrier.n_waiting)
        # The newcomer begins to wait before the second does.
        for go, flag in zip((first_may_time.wait, newcomer.start, second_may_time.wait), flags, strict=True):
            go()
            assert eventually(flag.exists)
            time.sleep(0.1)
    for process in (first, newcomer, second):
        process.join(30)
    assert [order.get() for _ in range(3)] == ["timed", "timed", "came in"]


def test_a_lone_process_has_no_company(tmp_path):
    with sharing(str(tmp_path)), alone():
        assert not was_shared()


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


@pytest.mark.gpu
@pytest.mark.parametrize("graph", [False, True])
def test_pytorch_has_the_gpu_alone_to_choose_its_convolutions_and_for_nothing_else(graph):
    subject = Subject("torch.Torch", "torch", "gpu", {"graph": graph})
    convolution, dense = Network((2, 8, 8, 3), (Conv2D(4, (3, 3)),)), Network((2, 8), (Dense(4),))
    calls = subject.call(pytorchs_first_calls, Problem(convolution, "fp32", "forward", "gpu"))
    assert calls[:2] == ["alone", "conv"]
    assert calls.count("shared") == 1
    assert subject.call(pytorchs_first_calls, Problem(dense, "fp32", "forward", "gpu")) == []


@pytest.mark.gpu
def test_jax_has_the_gpu_alone_to_compile_convolutions():
    networks = Network((2, 8, 8, 3), (Conv2D(4, (3, 3)),)), Network((2, 8), (Dense(4),))
    subject = Subject("jax.Jax", "jax", "gpu", {})
    assert [subject.call(jaxs_turns, Problem(one, "fp32", "forward", "gpu")) for one in networks] == [1, 0]
