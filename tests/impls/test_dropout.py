"""Dropout, as a layer and inside an RNN. The other layers pass their input on, so y is x times the mask."""

from functools import cache

import numpy as np
import pytest

from layerbench.impls.base import Problem
from layerbench.impls.layers import RNN, Dense, Dropout, Network
from support.isolated import run_steps
from support.refusals import attempt
from support.subjects import LAYER_SUBJECTS, SUBJECTS, parameter

RATE, SIZE = 0.25, 32
X = np.random.default_rng(0).uniform(1, 2, (16, 8, SIZE)).astype(np.float32)
STACKED = Network(X.shape, (RNN("relu", SIZE, num_layers=2, bias="none", dropout=RATE),))
LAYERED = Network(X.shape, (Dense(SIZE, bias=False), Dropout(RATE)))
PLACES = {f"rnn-{subject}": (subject, STACKED) for subject in SUBJECTS} | {
    f"layer-{subject}": (subject, LAYERED) for subject in LAYER_SUBJECTS
}
INPUTS = {"x": X, "grad.y": np.ones_like(X), "targets": np.zeros_like(X), "learning_rate": np.zeros((), np.float32)}
every_place = pytest.mark.parametrize(
    ("subject", "place"), [parameter(subject, place, id=place) for place, (subject, _) in PLACES.items()]
)


def two_steps(place, mode="forward_backward", seed=0):
    subject, network = PLACES[place]
    problem = Problem(network, "fp32", mode, subject.device, seed)
    weights = {name: np.eye(SIZE, dtype=np.float32) * ("recurrent" not in name) for name in network.weight_shapes()}
    return attempt(subject, run_steps, problem, weights, {name: INPUTS[name] for name in problem.input_shapes()}, 2)


_shared_steps = cache(two_steps)


@pytest.fixture
def steps(place):
    """The first two steps with seed 0, run once for all the tests."""
    return _shared_steps(place)


def kept(results):
    return results["y"] != 0


def assert_independent(mask, other):
    # 0.04 is over five standard deviations.
    assert (mask != other).mean() == pytest.approx(2 * RATE * (1 - RATE), abs=0.04)


@every_place
def test_units_are_dropped_at_the_rate(subject, place, steps):
    for results in steps:
        assert kept(results).mean() == pytest.approx(1 - RATE, abs=0.035)


@every_place
def test_kept_units_are_scaled_to_keep_the_mean(subject, place, steps):
    mask = kept(steps[0])
    np.testing.assert_allclose(steps[0]["y"][mask], X[mask] / (1 - RATE), rtol=1e-5)


@every_place
def test_each_time_step_and_sequence_has_its_own_mask(subject, place, steps):
    mask = kept(steps[0])
    assert_independent(mask[1:], mask[:-1])
    assert_independent(mask[:, 1:], mask[:, :-1])


@every_place
def test_the_next_step_draws_another_mask(subject, place, steps):
    assert_independent(*map(kept, steps))


@every_place
def test_backward_uses_the_mask_of_forward(subject, place, steps):
    for results in steps:
        np.testing.assert_allclose(results["grad.x"], kept(results) / (1 - RATE), rtol=1e-5)


@every_place
def test_the_same_seed_draws_the_same_masks(subject, place, steps):
    for results, again in zip(steps, two_steps(place), strict=True):
        np.testing.assert_array_equal(kept(again), kept(results))


@every_place
def test_another_seed_draws_another_mask(subject, place, steps):
    assert_independent(kept(steps[0]), kept(two_steps(place, seed=1)[0]))


@every_place
def test_inference_drops_nothing(subject, place):
    np.testing.assert_allclose(two_steps(place, "forward")[0]["y"], X, rtol=1e-6)


@every_place
def test_each_training_step_drops_other_units(subject, place):
    first, second = (float(results["loss"]) for results in two_steps(place, "train_step"))
    assert first != second
    assert [first, second] == pytest.approx([np.square(X).mean() / (1 - RATE)] * 2, rel=0.06)
