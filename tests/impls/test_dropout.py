"""Dropout, seen through two ReLU layers that each pass their input on: y is x times the mask."""

from functools import cache

import numpy as np
import pytest

from layerbench.impls.base import Problem
from layerbench.impls.layers import RNN, Network
from support.isolated import run_steps
from support.limits import attempt
from support.subjects import SUBJECTS, every_subject

RATE, SIZE = 0.25, 32
NETWORK = Network((16, 8, SIZE), (RNN("relu", SIZE, num_layers=2, bias="none", dropout=RATE),))
WEIGHTS = {name: np.eye(SIZE, dtype=np.float32) * name.endswith("input_kernel") for name in NETWORK.weight_shapes()}
X = np.random.default_rng(0).uniform(1, 2, NETWORK.input_shape).astype(np.float32)
INPUTS = {"x": X, "grad.y": np.ones_like(X), "targets": np.zeros_like(X), "learning_rate": np.zeros((), np.float32)}


def two_steps(subject, mode="forward_backward", seed=0):
    problem = Problem(NETWORK, "fp32", mode, subject.device, seed)
    return attempt(subject, run_steps, problem, WEIGHTS, {name: INPUTS[name] for name in problem.input_shapes()}, 2)


@cache
def _shared_steps(index):
    return two_steps(SUBJECTS[index])


@pytest.fixture
def steps(subject):
    """The subject's first two steps with seed 0, run once for all the tests."""
    return _shared_steps(SUBJECTS.index(subject))


def kept(results):
    return results["y"] != 0


def assert_independent(mask, other):
    # 0.04 is over five standard deviations.
    assert (mask != other).mean() == pytest.approx(2 * RATE * (1 - RATE), abs=0.04)


@every_subject
def test_units_are_dropped_at_the_rate(subject, steps):
    for results in steps:
        assert kept(results).mean() == pytest.approx(1 - RATE, abs=0.035)


@every_subject
def test_kept_units_are_scaled_to_keep_the_mean(subject, steps):
    mask = kept(steps[0])
    np.testing.assert_allclose(steps[0]["y"][mask], X[mask] / (1 - RATE), rtol=1e-5)


@every_subject
def test_each_time_step_and_sequence_has_its_own_mask(subject, steps):
    mask = kept(steps[0])
    assert_independent(mask[1:], mask[:-1])
    assert_independent(mask[:, 1:], mask[:, :-1])


@every_subject
def test_the_next_step_draws_another_mask(subject, steps):
    assert_independent(*map(kept, steps))


@every_subject
def test_backward_uses_the_mask_of_forward(subject, steps):
    for results in steps:
        np.testing.assert_allclose(results["grad.x"], kept(results) / (1 - RATE), rtol=1e-5)


@every_subject
def test_the_same_seed_draws_the_same_masks(subject, steps):
    for results, again in zip(steps, two_steps(subject), strict=True):
        np.testing.assert_array_equal(kept(again), kept(results))


@every_subject
def test_another_seed_draws_another_mask(subject, steps):
    assert_independent(kept(steps[0]), kept(two_steps(subject, seed=1)[0]))


@every_subject
def test_inference_drops_nothing(subject):
    np.testing.assert_allclose(two_steps(subject, "forward")[0]["y"], X, rtol=1e-6)


@every_subject
def test_each_training_step_drops_other_units(subject):
    first, second = (float(results["loss"]) for results in two_steps(subject, "train_step"))
    assert first != second
    assert [first, second] == pytest.approx([np.square(X).mean() / (1 - RATE)] * 2, rel=0.06)
