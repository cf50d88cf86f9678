"""Checking the arrays that a user gives a model, and turning them so that samples come first."""

from collections.abc import Sequence
from numbers import Integral, Real

import numpy as np

from layerbench.impls.dtypes import HostArray
from layerbench.impls.engine.backend import Array
from layerbench.impls.engine.training import Objective
from layerbench.impls.layers import RNN, Conv1D, Conv2D, Embedding, Layer, Network, Shape, Tail
from layerbench.models.samples import Column, library_of, to_host
from layerbench.models.shapes import SampleShape, fits, may_be_one_sample, network_for, sample_of

LARGEST_TARGET = 3.4e38


def whole(name: str, value: object, least: int = 1) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} is {value!r}. Use a whole number from {least}.")
    return int(value)


def _unboxed(name: str, array: HostArray) -> HostArray:
    """pandas gives Python's objects for a table with columns of several types."""
    for index, value in enumerate(array.flat):
        if not isinstance(value, float | int | Real | np.bool_):
            raise ValueError(
                f"Sample {index * len(array) // array.size} of {name} holds {value!r:.40}. Give an array of integers "
                "or floats, with rows of one size and nothing missing."
            )
    return array.astype(np.float64)


def as_numbers(name: str, given: object) -> Array:
    """A NumPy or CuPy array of real numbers."""
    if isinstance(given, np.ma.MaskedArray) and np.ma.is_masked(given):
        raise ValueError(f"{name} has masked values. Fill in or leave out what is missing.")
    try:
        array: Array = np.asarray(given) if library_of(given) is np else given
    except ValueError:
        raise ValueError(f"The rows of {name} differ in size. Pad them to one size, and give `lengths`.") from None
    if array.dtype == object:
        if not array.ndim:
            raise ValueError(f"{name} is of the type {type(given).__name__}. Give a NumPy or CuPy array.")
        array = _unboxed(name, array)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} holds values of the type {array.dtype}. Give an array of integers or floats.")
    if not array.ndim or not array.size:
        raise ValueError(f"{name} has the shape {array.shape}, and so no samples. Give at least one.")
    return array


def need_layout(name: str, time_major: bool | None) -> None:
    if time_major not in (None, True, False):
        raise ValueError(f"time_major is {time_major!r}. Use True or False.")
    if time_major is None:
        raise ValueError(
            f"{name} holds sequences, whose layout is never guessed. Give the model time_major=False for "
            "[sequences, length, features], or time_major=True for [length, sequences, features]."
        )


def _written(sample: SampleShape, count: object, time_major: bool | None) -> str:
    """The shape of `count` samples, as the user would give it."""
    sizes = ["any" if size is None else str(size) for size in sample]
    sizes.insert(bool(time_major), str(count))
    return f"({', '.join(sizes)}{'' if sample else ','})"


def _checked_lengths(given: object, shape: Shape, least: int) -> HostArray:
    """For inputs of that shape, with samples first."""
    if len(shape) != 3:
        raise ValueError("Only sequences have lengths. Leave `lengths` out.")
    lengths, (count, steps, _) = to_host(as_numbers("lengths", given)), shape
    if lengths.shape != (count,):
        raise ValueError(f"lengths has the shape {lengths.shape}, and x has {count} sequences. Give one for each.")
    if (bad := np.flatnonzero(~((lengths >= least) & (lengths <= steps) & (lengths == np.floor(lengths))))).size:
        raise ValueError(f"lengths[{bad[0]}] is {lengths[bad[0]]}. Use whole numbers from {least} to {steps}.")
    return lengths.astype(np.int32)


def checked_inputs(
    x: object, lengths: object, layers: Sequence[Layer], wanted: SampleShape | None, time_major: bool | None
) -> Column:
    """Real values are not read. A last axis of 1 may be left out. `wanted` is None for a model with no weights yet."""
    array, first = as_numbers("x", x), layers[0]
    given = array.shape
    axes = len(wanted) if wanted else {Conv2D: 3, Conv1D: 2, RNN: 2, Embedding: 2}.get(type(first), 1)
    if wanted and may_be_one_sample(given, wanted) and not isinstance(first, Embedding):
        takes = _written(wanted, "samples", len(wanted) == 2 and time_major)
        raise ValueError(f"The input has the shape {given}, and the model takes {takes}. Add an axis for the samples.")
    if array.ndim == axes and (wanted is None or wanted[-1] == 1):
        array = array[..., None]
    if array.ndim == 3 and (wanted is None or len(wanted) == 2):
        need_layout("x", time_major)
        array = array.swapaxes(0, 1) if time_major else array
    if wanted and not fits(array.shape[1:], wanted):
        takes = _written(wanted, "samples", len(wanted) == 2 and time_major)
        raise ValueError(f"The input has the shape {given}, and the model takes {takes}. Reshape it.")
    network_for(layers, array.shape[1:], has_lengths=lengths is not None and array.ndim == 3)
    least = max((layer.steps for layer in layers if isinstance(layer, Tail)), default=1)
    each = None if lengths is None else _checked_lengths(lengths, array.shape, least)
    inputs = Column("x", array, each, first.vocabulary if isinstance(first, Embedding) else None)
    if inputs.classes:
        inputs.check(0, inputs.classes - 1, f"Use tokens from 0 to {inputs.classes - 1}.")
    return inputs


def checked_targets(y: object, x: Column, network: Network, objective: Objective, time_major: bool | None) -> Column:
    """Class numbers get a last axis of 1."""
    array, output = as_numbers("y", y), sample_of(network.output_shape)
    given, sequences = array.shape, len(output) == 2
    if objective == "softmax" and output[-1] == 1:
        raise ValueError(
            'A softmax over one output is always 1. Give it one for each class, or use Activation("sigmoid") with '
            'loss="cross_entropy".'
        )
    wanted = (*output[:-1], 1) if objective == "softmax" else output
    if wanted[-1] == 1 and array.ndim == len(wanted):
        array = array[..., None]
    if sequences:
        need_layout("y", time_major)
        array = array.swapaxes(0, 1) if time_major and array.ndim == 3 else array
    if array.shape != (len(x), *wanted):
        advice = "Reshape it, or change the last layers."
        if len(array) != len(x):
            advice = "Give a target for each sample" + (", in the layout of x." if sequences else ".")
        elif objective == "softmax" and array.shape[1:] == output:
            advice = "Give the number of each class: y.argmax(-1)."
        elif sequences and array.ndim == 3 and array.shape[1] < wanted[0]:
            advice = f"For the last steps alone, give the model out_length={array.shape[1]}, or a LastStep layer."
        elif sequences and array.ndim < 3:
            advice = "For one target a sequence, put a LastStep layer after the RNN."
        elif len(output) == 1 < output[0] and array.size == len(x):
            advice = 'For class numbers, end with Activation("softmax") and use the loss cross_entropy.'
        needs = _written(wanted[:-1] if objective == "softmax" else wanted, len(x), sequences and time_major)
        raise ValueError(f"y has the shape {given}, and this x needs {needs}. {advice}")
    lengths = x.lengths if network.lengths_at(len(network.layers)) else None
    targets = Column("y", array, lengths, output[-1] if objective == "softmax" else None)
    if targets.classes:
        targets.check(0, targets.classes - 1, f"Use class numbers from 0 to {targets.classes - 1}.")
    elif objective == "sigmoid":
        targets.check(0, 1, "After a sigmoid, use targets from 0 to 1.")
    else:
        targets.check(-LARGEST_TARGET, LARGEST_TARGET, "Scale it to about 1.")
    return targets
