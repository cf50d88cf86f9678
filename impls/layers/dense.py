"""Layers that are one matrix."""

import math
from dataclasses import dataclass

from layerbench.impls.layers.layer import Layer, Shape


@dataclass(frozen=True)
class Dense(Layer):
    """`x @ kernel + bias` on the last axis: (..., inputs) -> (..., units).

    The weights are `kernel`, (inputs, units), and `bias`, (units,).
    """

    _with_lengths = "ignores"

    units: int
    bias: bool = True

    def __post_init__(self) -> None:
        self._need_positive("units")

    def output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.units)

    def weight_shapes(self, input_shape: Shape) -> dict[str, Shape]:
        kernel = (input_shape[-1], self.units)
        return {"kernel": kernel, "bias": (self.units,)} if self.bias else {"kernel": kernel}

    def multiplications(self, input_shape: Shape) -> int:
        return math.prod(input_shape) * self.units


@dataclass(frozen=True)
class MatMul(Layer):
    """`x @ kernel`: (m, k) -> (m, n). The one weight is `kernel`, (k, n).

    With `transpose_a`, x is (k, m), and with `transpose_b` the kernel is (n, k).
    The transposes are part of the work: an implementation must read both matrices as they are given.
    """

    n: int
    transpose_a: bool = False
    transpose_b: bool = False

    def __post_init__(self) -> None:
        self._need_positive("n")

    def output_shape(self, input_shape: Shape) -> Shape:
        self._need_rank(input_shape, 2)
        return input_shape[1 if self.transpose_a else 0], self.n

    def weight_shapes(self, input_shape: Shape) -> dict[str, Shape]:
        k = input_shape[0 if self.transpose_a else 1]
        return {"kernel": (self.n, k) if self.transpose_b else (k, self.n)}

    def multiplications(self, input_shape: Shape) -> int:
        return math.prod(input_shape) * self.n


@dataclass(frozen=True)
class Embedding(Layer):
    """Looks up int32 tokens from 0 to `vocabulary` - 1: (time, batch, 1) -> (time, batch, size).

    It must be the first layer. The one weight is `embeddings`, (vocabulary, size).
    """

    _with_lengths = "ignores"

    vocabulary: int
    size: int

    def __post_init__(self) -> None:
        self._need_positive("vocabulary", "size")

    def output_shape(self, input_shape: Shape) -> Shape:
        if input_shape[2:] != (1,):
            raise ValueError(f"Embedding takes one token a step, not {input_shape}. Give it (time, batch, 1).")
        return (*input_shape[:2], self.size)

    def weight_shapes(self, input_shape: Shape) -> dict[str, Shape]:
        return {"embeddings": (self.vocabulary, self.size)}
