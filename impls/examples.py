"""Seeded data for a problem, with its reference answer."""

import math
from types import ModuleType

import numpy as np

from layerbench.impls.base import GRAD, Arrays, Problem
from layerbench.impls.check import BOUNDS, Example, row_squares
from layerbench.impls.dtypes import HostArray, host_type, round_to
from layerbench.impls.layers import Layer, Shape, under
from layerbench.impls.numpy.reference import reference

TIMED_LEARNING_RATE = 2.0**-10
"""Small enough that thousands of timed updates leave the weights finite and much as they were."""


def _spread(layer: Layer, name: str, shape: Shape) -> float:
    """The standard deviation of a weight: each term moves the gates visibly, and the recurrence still forgets."""
    if name.endswith("bias"):
        return 0.3
    ungated = name.endswith("recurrent_kernel") and layer.gates == 1
    return (0.55 if ungated else 1.0) / math.sqrt(shape[0])


def draw(problem: Problem, index: int = 0) -> tuple[dict[str, HostArray], dict[str, HostArray]]:
    """The `index`th set of weights and inputs, rounded to the problem's type."""
    generator = np.random.default_rng([problem.seed, index])

    def uniform(shape: Shape, spread: float) -> HostArray:
        values = generator.random(shape, dtype=host_type(problem.dtype))
        values -= 0.5
        values *= spread * math.sqrt(12)
        return round_to(problem.dtype, values)

    weights = {
        prefix + name: uniform(shape, _spread(layer, name, shape))
        for prefix, layer, input_shape in problem.network.walk()
        for name, shape in layer.weight_shapes(input_shape).items()
    }
    inputs = {}
    for name, shape in problem.input_shapes().items():
        if name == "learning_rate":
            inputs[name] = np.array(TIMED_LEARNING_RATE, host_type(problem.dtype))
        else:
            inputs[name] = uniform(
                shape, problem.gradient_size if name.startswith(GRAD) else 1.0 if name == "x" else 0.5
            )
    return weights, inputs


def for_timing(inputs: Arrays) -> Arrays:
    """An example's inputs with a learning rate that can be applied again and again."""
    if "learning_rate" not in inputs:
        return inputs
    return {**inputs, "learning_rate": np.array(TIMED_LEARNING_RATE, inputs["learning_rate"].dtype)}


def _visible_learning_rate(weights: Arrays, gradients: Arrays) -> float:
    """A power of two that moves every weight by at least its own size, so that rounding cannot hide a bad update."""
    ratios = [
        float(np.linalg.norm(weights[name]) / size) for name in weights if (size := np.linalg.norm(gradients[name]))
    ]
    return float(2.0 ** math.ceil(math.log2(max([*ratios, TIMED_LEARNING_RATE]))))


def solve(problem: Problem, weights: Arrays, inputs: Arrays, xp: ModuleType = np) -> Example:
    """Work out the right answer for this data, with dropout off. `xp` is NumPy or CuPy."""
    answer = reference(problem, weights, inputs, xp)
    flipped: Arrays = {}
    if problem.training and any(layer.cell == "relu" for layer in problem.network.layers):
        flipped = reference(problem, weights, inputs, xp, flip_within=BOUNDS[problem.dtype] / 2)
    if problem.mode == "train_step":
        rate = _visible_learning_rate(weights, under(GRAD, answer))
        inputs = {**inputs, "learning_rate": np.array(rate, host_type(problem.dtype))}
        answer = {"loss": answer["loss"]} | {name: -rate * answer[GRAD + name] for name in weights}
        flipped = {name: -rate * flipped[GRAD + name] for name in weights if flipped}
    expected = {name: np.asarray(answer[name], host_type(problem.dtype)) for name in problem.result_shapes()}
    slack = {name: row_squares(flipped[name] - answer[name]) for name in expected if name in flipped}
    return Example(weights, inputs, expected, slack)


def make_example(problem: Problem, index: int = 0, xp: ModuleType = np) -> Example:
    return solve(problem, *draw(problem, index), xp)
