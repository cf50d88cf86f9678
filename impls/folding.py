"""Batch norm folded into the convolution before it, for inference on a network with branches.

The engine and the peers all fold by these rules, so that none is timed on work that a rival did beforehand.
"""

from dataclasses import replace

import numpy as np

from layerbench.impls.base import Arrays, Problem
from layerbench.impls.dtypes import HostArray, host_type
from layerbench.impls.layers import LINEAR, BatchNorm, Conv1D, Conv2D, Network, sole_readers


def foldable(network: Network) -> dict[int, BatchNorm]:
    """Each batch norm that is the only reader of a convolution, under that convolution's index."""
    layers = network.layers
    return {
        index - 1: norm
        for index in sorted(sole_readers(network.edges or ()))
        if isinstance(norm := layers[index], BatchNorm) and isinstance(layers[index - 1], Conv1D | Conv2D)
    }


def folded_weights(index: int, norm: BatchNorm, weights: Arrays) -> dict[str, HostArray]:
    """The kernel and bias with which layer `index` does the batch norm's work too, under the network's names."""
    kernel, bias = f"{index}.kernel", f"{index}.bias"
    gamma, beta, mean, variance = (
        weights[f"{index + 1}.{name}"] for name in ("gamma", "beta", "moving_mean", "moving_variance")
    )
    scale = gamma / np.sqrt(variance.astype(np.float64) + norm.epsilon)
    return {kernel: weights[kernel] * scale, bias: (weights.get(bias, 0.0) - mean) * scale + beta}


class Folding:
    """The `problem` that a peer runs. A folded batch norm is `LINEAR` there, so every layer keeps its index."""

    def __init__(self, problem: Problem) -> None:
        self._norms = {} if problem.training else foldable(problem.network)
        layers = list(problem.network.layers)
        for index in self._norms:
            conv = layers[index]
            assert isinstance(conv, Conv1D | Conv2D)
            layers[index : index + 2] = replace(conv, bias=True), LINEAR
        self.problem = replace(problem, network=replace(problem.network, layers=tuple(layers)))

    def __call__(self, weights: Arrays) -> Arrays:
        """The weights of `problem`, from those of the problem that was given."""
        if not self._norms:
            return weights
        known, wide = dict(weights), host_type(self.problem.dtype)
        for index, norm in self._norms.items():
            known |= {name: one.astype(wide) for name, one in folded_weights(index, norm, weights).items()}
        return {name: known[name] for name in self.problem.network.weight_shapes()}
