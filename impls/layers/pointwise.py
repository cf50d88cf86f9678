"""Layers that leave each value in its place."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Literal, Self, get_args

from layerbench.impls.layers.layer import Layer, Shape

ActivationName = Literal[
    "linear",
    "relu",
    "tanh",
    "sigmoid",
    "softmax",
    "hard_sigmoid",
    "hard_sigmoid_v2",
    "elu",
    "selu",
    "softsign",
    "softplus",
    "relu6",
    "leaky_relu",
    "gelu",
    "gelu_tanh",
    "silu",
]
ACTIVATIONS: tuple[ActivationName, ...] = get_args(ActivationName)
NEEDS_INPUT: tuple[ActivationName, ...] = ("gelu", "gelu_tanh", "silu")
"""These dip below zero, so two inputs share an output. Their backward pass needs the input, and they cannot be swapped
with a maximum. Every other activation's derivative follows from its output."""
LEAKY_SLOPE = 0.2


@dataclass(frozen=True)
class Activation(Layer):
    """Applies the function `name` to each value, or `softmax` over the last axis. The shape stays.

    `name` is linear, relu, relu6, leaky_relu, tanh, sigmoid, softmax, hard_sigmoid, hard_sigmoid_v2, elu, selu,
    softsign, softplus, gelu, gelu_tanh or silu. `slope` is leaky_relu's below zero, and `gelu_tanh` approximates GELU.
    `hard_sigmoid` is x / 6 + 0.5, and `hard_sigmoid_v2` is x / 5 + 0.5 as before Keras 3, both clipped to 0..1.
    """

    _with_lengths = "ignores"

    name: ActivationName
    slope: float = LEAKY_SLOPE

    def __post_init__(self) -> None:
        self._need_one_of("name", ACTIVATIONS)
        if self.slope != LEAKY_SLOPE and self.name != "leaky_relu":
            raise ValueError(f"{self.name} has no slope. Leave it out, or use leaky_relu.")
        if not (isinstance(self.slope, Real) and 0 <= self.slope < math.inf):
            raise ValueError(f"Activation's slope is {self.slope!r}. Use a number from 0.")

    def output_shape(self, input_shape: Shape) -> Shape:
        return input_shape


LINEAR = Activation("linear")


@dataclass(frozen=True)
class Dropout(Layer):
    """In training, zeroes each value with probability `rate`, and divides the rest by 1 - rate."""

    _with_lengths = "ignores"

    rate: float

    def __post_init__(self) -> None:
        if not 0 <= self.rate < 1:
            raise ValueError(f"Dropout's rate is {self.rate!r}. Use a number from 0 to below 1.")

    def output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def without_dropout(self) -> Self:
        return replace(self, rate=0.0)


@dataclass(frozen=True)
class BatchNorm(Layer):
    """`(x - mean) / sqrt(variance + epsilon) * gamma + beta`, for each channel of the last axis.

    Inference uses the moving statistics. Training uses the batch's own, and moves the moving ones `1 - momentum` of
    the way to the batch's mean and its unbiased variance.
    The weights are `gamma`, `beta`, `moving_mean` and `moving_variance`, each (channels,).
    """

    epsilon: float = 1e-3
    momentum: float = 0.99

    def __post_init__(self) -> None:
        if not (self.epsilon >= 0 and 0 <= self.momentum <= 1):
            raise ValueError(f"{self} is not valid. Use an epsilon from 0, and a momentum from 0 to 1.")

    def output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def weight_shapes(self, input_shape: Shape) -> dict[str, Shape]:
        return dict.fromkeys(("gamma", "beta"), input_shape[-1:])

    def statistic_shapes(self, input_shape: Shape) -> dict[str, Shape]:
        return dict.fromkeys(("moving_mean", "moving_variance"), input_shape[-1:])


@dataclass(frozen=True)
class LayerNorm(Layer):
    """`(x - mean) / sqrt(variance + epsilon) * gamma + beta`, with the mean and biased variance of the last axis.

    The weights are `gamma` and `beta`, each (features,).
    """

    _with_lengths = "ignores"

    epsilon: float = 1e-3

    def __post_init__(self) -> None:
        if not (isinstance(self.epsilon, Real) and 0 <= self.epsilon < 1):
            raise ValueError(f"LayerNorm's epsilon is {self.epsilon!r}. Use a number from 0 to below 1, and no size.")

    def output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def weight_shapes(self, input_shape: Shape) -> dict[str, Shape]:
        return dict.fromkeys(("gamma", "beta"), input_shape[-1:])


@dataclass(frozen=True)
class Merge(Layer):
    """Joins the two directions of a bidirectional RNN, the halves of the last axis: (..., 2 n) -> (..., n).

    `mode` is "sum", "multiply" or "average". Without a `Merge`, the directions stay side by side.
    """

    _with_lengths = "ignores"

    mode: Literal["sum", "multiply", "average"]

    def __post_init__(self) -> None:
        self._need_one_of("mode", ("sum", "multiply", "average"))

    def output_shape(self, input_shape: Shape) -> Shape:
        if input_shape[-1] % 2:
            raise ValueError(f"Merge cannot halve {input_shape[-1]} features. Put it after a bidirectional RNN.")
        return (*input_shape[:-1], input_shape[-1] // 2)
