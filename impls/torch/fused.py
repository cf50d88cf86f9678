"""Inference on a GPU without the compiler: a convolution, its bias, a residual add and a ReLU as one call to cuDNN.

These are the operators that `torch.jit.optimize_for_inference` uses. `torch.compile` neither makes nor traces them.
"""

from typing import Any

from torch import Tensor

from layerbench.impls.base import Problem
from layerbench.impls.layers import LINEAR, Activation, Edges, Network, residual_adds, sole_readers
from layerbench.impls.torch.by_layer import AnyPart
from layerbench.impls.torch.conv import TorchConv

RELU = Activation("relu")


def _unchanged(x: Tensor) -> Tensor:
    return x


def fuses(problem: Problem) -> bool:
    """Only where batch norms are folded too."""
    return bool(problem.network.edges) and problem.device == "gpu" and not problem.training and problem.dtype != "fp64"


def fuse(network: Network, parts: list[AnyPart]) -> tuple[Edges, list[Any]]:
    """Each layer's sources and what runs it, once the convolutions have taken over what they can."""
    layers, shapes, sole = network.layers, network.shapes(), sole_readers(network.sources)
    edges, calls, adds = list(network.sources), list[Any](parts), residual_adds(network)
    for index, part in enumerate(parts):
        if not (isinstance(part, TorchConv) and part.layer.bias and len(shapes[index]) == 4):
            continue
        last, residual = index + 1, list[int]()
        last += last in sole and layers[last] == LINEAR
        if last in adds:
            residual = [source for source in edges[last] if source != last - 1]
            last += 1
        if last in sole and layers[last] == RELU:
            edges[index], calls[index] = (*edges[index], *residual), part.rectified
            for later in range(index + 1, last + 1):
                edges[later], calls[later] = (later - 1,), _unchanged
    return tuple(edges), calls
