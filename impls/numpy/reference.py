"""The float64 reference. It shares nothing with the engine, so that a fault there cannot hide."""

import math
from types import ModuleType

import numpy as np

from layerbench.impls.base import GRAD, Arrays, Problem
from layerbench.impls.dtypes import HostArray
from layerbench.impls.layers import Network, prefixed, under
from layerbench.impls.numpy.rnn import Array, Named, Stack

SLICE_BYTES = 4 << 30
ARRAYS_PER_GATE = 6
"""How many sequence-sized arrays the formulas keep alive for each gate."""


def bytes_per_sequence(network: Network) -> int:
    """About how much working memory the reference needs for one sequence of the batch."""
    return 8 * sum(
        shape[0] * (shape[2] + ARRAYS_PER_GATE * (layer.gates + 1) * layer.num_layers * layer.output_shape(shape)[2])
        for _, layer, shape in network.walk()
    )


def _slice(
    problem: Problem, xp: ModuleType, weights: Named, inputs: Named, lengths: Array | None, flip_within: float
) -> Named:
    results: Named = {}
    x, stacks = inputs["x"], []
    for prefix, layer, _ in problem.network.walk():
        stack = Stack(xp, layer, problem.training, flip_within)
        outputs = stack.forward(under(prefix, weights), {"x": x} | under(prefix, inputs), lengths, {})
        x = outputs.pop("y")
        results |= prefixed(prefix, outputs)
        stacks.append((prefix, stack))
    results["y"] = x
    if not problem.training:
        return results
    if problem.mode == "train_step":
        count, miss = math.prod(problem.network.output_shape), x - inputs["targets"]
        results["loss"], dy = (miss * miss).sum() / count, miss * (2 / count)
    else:
        dy = inputs[GRAD + "y"]
    for prefix, stack in reversed(stacks):
        gradients = stack.backward({"y": dy} | under(GRAD + prefix, inputs))
        dy = gradients.pop("x")
        results |= prefixed(GRAD + prefix, gradients)
    return results | {GRAD + "x": dy}


def reference(
    problem: Problem,
    weights: Arrays,
    inputs: Arrays,
    xp: ModuleType = np,
    flip_within: float = 0.0,
    slice_bytes: int = SLICE_BYTES,
) -> dict[str, HostArray]:
    """Outputs, and in training the loss and every gradient, with dropout off. Large batches go in slices."""
    network = problem.network
    summed = {"loss", *prefixed(GRAD, weights)}
    wide_weights = {name: xp.asarray(value).astype(xp.float64) for name, value in weights.items()}
    rows = max(1, slice_bytes // bytes_per_sequence(network))
    results: dict[str, HostArray] = {}
    for start in range(0, network.batch_size, rows):
        part = slice(start, start + rows)
        wide_inputs = {
            name: xp.asarray(value[:, part]).astype(xp.float64) for name, value in inputs.items() if value.ndim
        }
        lengths = None if network.lengths is None else xp.asarray(network.lengths[part])
        for name, value in _slice(problem, xp, wide_weights, wide_inputs, lengths, flip_within).items():
            host = np.asarray(value) if xp is np else value.get()
            if name in summed:
                results[name] = np.asarray(results[name] + host) if start else host
            else:
                if not start:
                    results[name] = np.empty((len(host), network.batch_size, host.shape[2]))
                results[name][:, part] = host
    return results
