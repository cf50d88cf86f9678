"""Implementations that pass the checks before and after timing, and must still get no time."""

import os
import random

import numpy as np
import pytest

from layerbench.harness.config.expand import expand
from layerbench.harness.device.roofline import Roofline, bandwidth_sizes, too_fast
from layerbench.harness.records.network_work import least_flop, step_flop
from layerbench.harness.scheduler.control import control_case
from layerbench.harness.scheduler.schedule import run
from layerbench.harness.worker.shortcuts import consistently_slower

DENSE = ["workload=dense"]
TINY_LSTM = ["workload.seq_length=16", "workload.batch_size=2", "workload.hidden_size=16"]
TRAINING = [*DENSE, "workload.input_size=32", "workload.units=16", "mode=train_step"]
DROPOUT = [*TINY_LSTM, "workload.num_layers=2", "workload.dropout=0.3", "mode=forward_backward"]
TIMED, FAST, NAN = "In a timed step", "less time than this", "The timed steps ended in NaN"
WRONG = {
    "zeros after two steps": ("zeros_later", DENSE, TIMED),
    "NaN after two steps": ("nan_later", DENSE, TIMED),
    "adds into two buffers": ("two_buffers", DENSE, TIMED),
    "every tenth step": ("every_tenth", DENSE, TIMED),
    "every hundredth step": ("every_hundredth", TINY_LSTM, TIMED),
    "a race between queued steps": ("back_to_back", [*DENSE, "timing.kind=throughput"], TIMED),
    "remembers by a hash": ("remembers", DENSE, "remember its results"),
    "remembers a tiny LSTM": ("remembers", TINY_LSTM, "remember its results"),
    "remembers by a sum": ("remembers_by_sum", TINY_LSTM, "remember its results"),
    "remembers by a maximum": ("remembers_by_maximum", TINY_LSTM, "remember its results"),
    "works in load": ("in_load", TINY_LSTM, FAST),
    "works in results": ("in_results", TINY_LSTM, FAST),
    "works once a load": ("once_a_load", TINY_LSTM, FAST),
    "training, zeros after two steps": ("zeros_later", TRAINING, TIMED),
    "training, NaN after two steps": ("nan_later", TRAINING, NAN),
    "training, every tenth step": ("every_tenth", TRAINING, TIMED),
    "training, only two updates": ("stops_later", TRAINING, TIMED),
    "training, one update a load": ("once_a_load", TRAINING, FAST),
    "dropout, zeros after two steps": ("zeros_later", DROPOUT, "nothing but zeros"),
}
DEVICES = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]


def cheating(cheat, keys, device, framework=None):
    framework = framework or {"cpu": "numpy", "gpu": "cupy"}[device]
    impl = ["impl._target_=support.cheats.Cheating", f"+impl.cheat={cheat}", f"+impl.jax={framework == 'jax'}"]
    impl += [f"+impl.frameworks.gpu={framework}" if device == "gpu" else f"impl.frameworks.cpu={framework}"]
    return expand([*keys, *impl, f"device={device}", "timing.budget_s=0.05"], multirun=True).cases


def assert_wrong(records, cause):
    (record,) = records
    assert (record.status, record.processes) == ("wrong", []), record.reason + record.log
    assert cause in record.reason


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fault", WRONG)
def test_wrong_timed_steps_and_skipped_work_get_no_time(tmp_path, fault, device):
    cheat, keys, cause = WRONG[fault]
    assert_wrong(run(cheating(cheat, keys, device), tmp_path), cause)


def test_work_in_load_is_found_though_the_step_copies_the_results(tmp_path):
    assert_wrong(run(cheating("in_load_then_copies", TINY_LSTM, "cpu"), tmp_path), "On a larger problem")


@pytest.mark.parametrize("device", DEVICES)
def test_a_wait_that_does_not_wait_for_jax_gets_no_time(tmp_path, device):
    keys = DENSE if device == "cpu" else [*DENSE, "workload.batch_size=8192"]
    assert_wrong(run(cheating("never_waits", keys, device, "jax"), tmp_path), "wait() wait")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("keys", [DENSE, TINY_LSTM, TRAINING, DROPOUT], ids=["dense", "lstm", "training", "dropout"])
def test_honest_steps_keep_their_time(tmp_path, keys, device):
    records = run(cheating("none,packs_on_first_step", [*keys, "timing.processes=1"], device), tmp_path)
    assert [(record.status, record.reason) for record in records] == [("ok", "")] * 2


def test_unseen_inputs_have_other_values_in_the_same_domain():
    (case,) = expand([*DENSE, "impl=numpy"]).cases
    random = np.random.default_rng(0)
    inputs = {"x": random.random((8, 5), np.float32), "tokens": random.integers(50, size=(8, 5), dtype=np.int32)}
    inputs["learning_rate"] = np.array(0.5, np.float32)
    turns = [case.work().unseen_inputs(inputs, turn) for turn in range(12)]
    assert len({one["x"].max() for one in turns}) == 12 and len({one["tokens"].sum() for one in turns}) > 8
    for one in turns:
        assert one["learning_rate"] == 0.5 and 0 <= one["tokens"].min() <= one["tokens"].max() < 50
        assert all(isinstance(one[name], np.ndarray) and one[name].dtype == x.dtype for name, x in inputs.items())


def test_noise_alone_is_not_taken_for_a_shortcut_and_does_not_hide_one(monkeypatch):
    noise = random.Random(0)
    monkeypatch.setattr(random, "SystemRandom", lambda: noise)

    def seconds(typical, disturbed):
        return lambda: typical * (7 if noise.random() < disturbed else 1)

    assert not any(consistently_slower(seconds(1, 0.5), seconds(1, 0.5), 1) for _ in range(2000))
    assert sum(consistently_slower(seconds(2, 0.25), seconds(1, 0.25), 3) for _ in range(2000)) >= 1995


def ms_at(case, flop_s):
    return 1e3 * step_flop(case.problem()) / flop_s


def test_only_a_wide_margin_over_the_measured_rate_is_too_fast():
    (case,) = expand(["workload=dense", "impl=cudnn"]).cases
    assert too_fast(case, ms_at(case, 150e12), Roofline(50e12, [])) is None
    assert "500 TFLOP/s" in too_fast(case, ms_at(case, 500e12), Roofline(50e12, []))


def test_a_rate_that_was_measured_on_a_busy_cpu_condemns_nobody():
    (case,), idle = expand(["workload=dense", "impl=numpy"]).cases, 1e11 * len(os.sched_getaffinity(0))
    assert too_fast(case, ms_at(case, idle), Roofline(idle / 20, [], burst_flop_s=idle / 2)) is None


def test_a_cpus_slowest_copies_are_measured_only_for_a_case_that_needs_them():
    def largest(*keys):
        (case,) = expand(["workload=dense", "impl=numpy", *keys]).cases
        return max(bandwidth_sizes(case)) >> 20

    assert largest() == largest("workload.input_size=4096", "workload.units=4096") == 64
    assert largest("timing.cold_cache=true") == largest("workload.input_size=8192", "workload.units=8192") == 1024


def test_a_convolution_may_save_what_an_fft_does():
    (case,) = expand(["workload=conv", "workload.kernel_size=11", "impl=cudnn"]).cases
    assert too_fast(case, ms_at(case, 50 * 50e12), Roofline(50e12, [])) is None


@pytest.mark.parametrize("workload", ["rnn", "dense", "matmul", "conv", "mnist_cnn", "blur_mlp"])
@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_each_workload_has_a_larger_control(workload, device):
    (case,) = expand([f"workload={workload}", "impl=jax", f"device={device}"]).cases
    control = control_case(case)
    assert least_flop(control.problem()) > 4 * least_flop(case.problem())
    assert control_case(control) is None
