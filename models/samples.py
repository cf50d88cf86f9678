"""A user's arrays, seen one sample after another. They are read in blocks, and never copied whole."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np

from layerbench.impls.dtypes import HostArray
from layerbench.impls.engine.backend import Array
from layerbench.impls.layers import Shape

BLOCK_VALUES = 1 << 21
Rows = slice | HostArray


def library_of(array: object) -> Any:
    """The module cupy for one of its arrays, and otherwise numpy. It never imports CuPy."""
    cupy = sys.modules.get("cupy")
    return cupy if cupy and isinstance(array, cupy.ndarray) else np


def to_host(array: Array) -> HostArray:
    return np.asarray(array if library_of(array) is np else array.get())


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

    def check(self, low: float, high: float, advice: str) -> None:
        """Raises ValueError at the first value outside the range, or that is no whole number where it must be."""
        for rows in self.blocks():
            block = self.read(rows)
            whole = self.classes is None or block.dtype.kind != "f" or bool((block % 1 == 0).all())
            if whole and low <= float(block.min()) and float(block.max()) <= high:
                continue
            values = to_host(block).astype(np.float64)
            good = (values >= low) & (values <= high) & ((values == np.floor(values)) | (self.classes is None))
            place = np.unravel_index(good.argmin(), good.shape)
            advice = advice if np.isfinite(values[place]) else "Fill in or leave out what is missing."
            raise ValueError(f"Sample {rows.start + place[0]} of {self.name} holds {values[place]:g}. {advice}")


@dataclass(frozen=True)
class Samples:
    """Inputs and their targets."""

    x: Column
    y: Column

    def __len__(self) -> int:
        return len(self.x)

    def split(self, fraction: float) -> "tuple[Samples, Samples | None]":
        """The first samples, and that fraction at the end."""
        if not fraction:
            return self, None
        kept = len(self) - round(len(self) * fraction) if isinstance(fraction, Real) and 0 < fraction < 1 else 0
        if not 0 < kept < len(self):
            raise ValueError(
                f"validation_split={fraction!r} does not divide {len(self)} samples in two. Use a fraction from 0 to "
                "below 1 that leaves each part a sample."
            )
        first, last = (Samples(self.x.part(rows), self.y.part(rows)) for rows in (slice(kept), slice(kept, None)))
        return first, last
