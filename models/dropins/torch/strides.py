"""How a tensor lies in memory, as the arguments that would allocate it."""

import math

import torch

from layerbench.impls.layers import Shape

Strided = tuple[Shape, Shape, torch.dtype]
"""Sizes, strides and type."""


def contiguous(shape: Shape, dtype: torch.dtype) -> Strided:
    return shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype


def sequences(shape: Shape, batch_first: bool, dtype: torch.dtype) -> Strided:
    """A contiguous (time, batch, features), or with `batch_first` its transpose."""
    steps, batch, width = shape
    return ((batch, steps, width), (width, batch * width, 1), dtype) if batch_first else contiguous(shape, dtype)


def lying_as(wanted: Strided, strides: Shape) -> bool:
    """The stride of an axis of size 1 means nothing."""
    sizes, own, _ = wanted
    return strides == own or all(size == 1 or a == b for size, a, b in zip(sizes, own, strides, strict=True))
