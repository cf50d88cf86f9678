"""A user's arrays, checked and seen one sample after another. They are read in blocks, and never copied whole."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from layerbench.impls.dtypes import HostArray
from layerbench.impls.engine.backend import Array
from layerbench.impls.layers import Shape

BLOCK_VALUES = 1 << 21
Rows = slice | HostArray


def library_of(array: object) -> Any:
    cupy = sys.modules.get("cupy")
    return cupy if cupy and isinstance(array, cupy.ndarray) else np


def to_host(array: Array) -> HostArray:
    return np.asarray(array if library_of(array) is np else array.get())


def as_numbers(name: str, given: object) -> Array:
    """A NumPy or CuPy array of real numbers."""
    try:
        array: Array = np.asarray(given) if library_of(given) is np else given
    except ValueError:
        raise ValueError(f"The rows of {name} differ in size. Pad them to one size, and give `lengths`.") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} holds values of the type {array.dtype}. Give an array of integers or floats.")
    if not array.ndim or not array.size:
        raise ValueError(f"{name} has the shape {array.shape}, and so no samples. Give at least one.")
    return array


def samples_first(name: str, array: Array, time_major: bool | None) -> Array:
    """For an array of sequences."""
    if time_major is None:
        raise ValueError(
            f"{name} holds sequences, whose layout is never guessed. Give the model time_major=False for "
            "[sequences, length, features], or time_major=True for [length, sequences, features]."
        )
    return array.swapaxes(0, 1) if time_major else array


def checked_lengths(given: object, shape: Shape, least: int) -> HostArray:
    """For inputs of that shape, with samples first."""
    if len(shape) != 3:
        raise ValueError("Only sequences have lengths. Leave `lengths` out.")
    lengths, (count, steps, _) = to_host(as_numbers("lengths", given)), shape
    if lengths.shape != (count,):
        raise ValueError(f"lengths has the shape {lengths.shape}, and x has {count} sequences. Give one for each.")
    if (bad := np.flatnonzero(~((lengths >= least) & (lengths <= steps) & (lengths == np.floor(lengths))))).size:
        raise ValueError(f"lengths[{bad[0]}] is {lengths[bad[0]]}. Use whole numbers from {least} to {steps}.")
    return lengths.astype(np.int32)


@dataclass(frozen=True)
class Column:
    """One array with samples first. Past `lengths` its values are never read, and count as zero.

    With `classes`, it holds whole numbers below that.
    """

    name: str
    array: Array
    lengths: HostArray | None = None
    classes: int | None = None

    def __len__(self) -> int:
        return len(self.array)

    @property
    def sample_shape(self) -> Shape:
        return tuple(self.array.shape[1:])

    def part(self, rows: slice) -> Self:
        return replace(self, array=self.array[rows], lengths=None if self.lengths is None else self.lengths[rows])

    def blocks(self) -> Iterator[slice]:
        size = max(1, BLOCK_VALUES // math.prod(self.sample_shape))
        return (slice(start, start + size) for start in range(0, len(self), size))

    def read(self, rows: Rows) -> Array:
        """In the array's own type and library."""
        xp = library_of(self.array)
        block = self.array[rows if isinstance(rows, slice) else xp.asarray(rows)]
        if self.lengths is None:
            return block
        live = np.arange(block.shape[1]) < self.lengths[rows, None]
        return xp.where(xp.asarray(live[:, :, None]), block, block.dtype.type(0))

    def check(self, largest: float) -> None:
        """Raises ValueError at the first value that is no class, or whose size is not at most `largest`."""
        low, high = (-largest, largest) if self.classes is None else (0, self.classes - 1)
        for rows in self.blocks():
            block = self.read(rows)
            whole = self.classes is None or block.dtype.kind != "f" or bool((block % 1 == 0).all())
            if whole and low <= float(block.min()) and float(block.max()) <= high:
                continue
            values = to_host(block).astype(np.float64)
            good = (values >= low) & (values <= high) & ((values == np.floor(values)) | (self.classes is None))
            place = np.unravel_index(good.argmin(), good.shape)
            if self.classes is not None:
                advice = f"Use whole numbers from 0 to {high}."
            elif np.isfinite(values[place]):
                advice = f"The model's type ends at {largest:g}: scale the data, or use a wider dtype."
            else:
                advice = "Fill in or leave out what is missing."
            raise ValueError(f"Sample {rows.start + place[0]} of {self.name} holds {values[place]:g}. {advice}")


@dataclass(frozen=True)
class Samples:
    x: Column
    y: Column

    def __len__(self) -> int:
        return len(self.x)

    def part(self, rows: slice) -> "Samples":
        return Samples(self.x.part(rows), self.y.part(rows))
