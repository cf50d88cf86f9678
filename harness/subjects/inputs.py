"""Other inputs from the domain of a subject's example. Without them, a result that was cached would pass."""

import numpy as np

from layerbench.harness.work import shrinkage
from layerbench.impls.base import Arrays
from layerbench.impls.dtypes import DType, HostArray, round_to


def held(values: HostArray, dtype: DType) -> HostArray:
    """Rounded to the type, so that a rival which casts them is given the same numbers as the reference."""
    if values.dtype.kind == "c":
        return values if dtype == "fp64" else values.astype(np.complex64).astype(values.dtype)
    if values.dtype.kind != "f":
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = round_to(dtype, np.asarray(values)).astype(values.dtype)
    return np.where(np.isfinite(rounded) & np.isfinite(values), rounded, values)


def _is_sorted(values: HostArray) -> bool:
    """Along the last axis that has several entries, as lengths, offsets, positions and the edges of bins are."""
    rows = np.atleast_1d(values.squeeze())
    return bool((rows[..., 1:] >= rows[..., :-1]).all() or (rows[..., 1:] <= rows[..., :-1]).all())


def _is_symmetric_or_triangular(values: HostArray) -> bool:
    matrix = values.squeeze()
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        return False
    return np.allclose(matrix, matrix.T) or not np.triu(matrix, 1).any() or not np.tril(matrix, -1).any()


def _rolled(values: HostArray, shift: int) -> HostArray:
    """Along the first axis that has several entries, which is usually the batch's, so each sample stays whole."""
    axis = next((axis for axis, size in enumerate(values.shape) if size > 1), None)
    if axis is None or _is_sorted(values) or _is_symmetric_or_triangular(values):
        return values
    return np.roll(values, shift, axis)


def _norms(values: HostArray, order: int) -> HostArray:
    with np.errstate(over="ignore"):
        norms: HostArray = np.linalg.norm(values, order, -1, keepdims=True)
    return norms


def _unit_norm(values: HostArray) -> int | None:
    """1 if the rows are probabilities, and 2 if they are unit vectors, to within the rounding of bf16."""
    if not values.ndim or values.shape[-1] < 2:
        return None
    return next((order for order in (1, 2) if np.allclose(_norms(values, order), 1, 0, 0.01)), None)


def _shrunk(values: HostArray, factor: float) -> HostArray:
    """Towards the point of their range that is nearest to zero, so that signs, zeros, order and the range all hold.

    Rows of norm 1 are flattened instead, and keep that norm. Labels and counts stay whole. They are told by their
    repeats, since rounding would make ties among numbers that had none.
    """
    if not (finite := values[np.isfinite(values)]).size or np.isin(finite, (0, 1)).all():
        return values
    if (order := _unit_norm(values)) and not _is_symmetric_or_triangular(values):
        flatter = np.sign(values) * abs(values.astype(np.float64)) ** factor
        return np.asarray(flatter / _norms(flatter, order), values.dtype)
    anchor = np.clip(0, finite.min(), finite.max())
    shrunk = anchor + (values - anchor) * factor
    are_labels = (np.rint(finite) == finite).all() and np.unique(finite).size < finite.size
    return np.asarray(np.rint(shrunk) if are_labels else shrunk, values.dtype)


def varied(inputs: Arrays, turn: int, dtype: DType, roll_floats: bool = False) -> dict[str, HostArray]:
    """Other inputs for each `turn` from 1 on.

    Floats shrink, but for masks of zeros and ones. Integers move along the batch, so tokens stay tokens, and so do
    floats with `roll_floats`. Booleans stay.
    """
    factor, changed = shrinkage(turn), dict(inputs)
    for name, values in inputs.items():
        if values.dtype.kind in "fc":
            values = _rolled(values, turn) if roll_floats else values
            changed[name] = held(
                _shrunk(values, factor) if values.dtype.kind == "f" else np.asarray(values * factor), dtype
            )
        elif values.dtype.kind in "iu":
            changed[name] = _rolled(values, turn)
    if all(np.array_equal(changed[name], values, equal_nan=True) for name, values in inputs.items()):
        # An example of nothing but constants, such as ones, says nothing of its domain.
        changed |= {name: held(np.asarray(x * factor), dtype) for name, x in inputs.items() if x.dtype.kind == "f"}
    return changed
