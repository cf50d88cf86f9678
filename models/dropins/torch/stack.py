"""A module's stacked layers: one op for all of them, or several with PyTorch's dropout between them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from layerbench.models.dropins.torch.function import run_op
from layerbench.models.dropins.torch.packing import Padding
from layerbench.models.dropins.torch.passes import ALL_STEPS, Passes, Steps

Part = Callable[[Tensor, Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]
"""Some of the stacked layers: (x, initial states, parameters) -> (y, *final states)."""


class Arguments(NamedTuple):
    """`x` is (time, batch, inputs), or with `batch_sizes` packed rows. `initial` is empty for states of zero.

    `step_flags` has a `StepFlag` for each of x's rows, if there are resets or a mask.
    """

    x: Tensor
    batch_sizes: Tensor | None
    steps: int
    batch: int
    initial: Sequence[Tensor]
    parameters: Sequence[Tensor]
    step_flags: Tensor | None = None


def part_depths(layers: int, inputs: int, dtype: torch.dtype, dropout: bool) -> list[int]:
    """How many stacked layers each op takes."""
    if dropout:
        return [1] * layers
    # An op may pad an unaligned input, and then copies all its weights too. The later layers are spared that.
    return [1, layers - 1] if layers > 1 and inputs * dtype.itemsize % 16 else [layers]


def run_parts(
    parts: Sequence[Part],
    depths: Sequence[int],
    x: Tensor,
    initial: Sequence[Tensor],
    parameters: Sequence[Tensor],
    dropout: float,
) -> tuple[Tensor, Sequence[Tensor]]:
    """The output and the final states of parts that follow each other."""
    layers, start, finals = sum(depths), 0, []
    each = len(parameters) // layers
    states = [state.split_with_sizes([depth * (state.shape[0] // layers) for depth in depths]) for state in initial]
    for index, (part, depth) in enumerate(zip(parts, depths, strict=True)):
        if index and dropout:
            x = functional.dropout(x, dropout)
        x, *final = part(x, [state[index] for state in states], parameters[start * each : (start + depth) * each])
        finals.append(final)
        start += depth
    return x, finals[0] if len(finals) == 1 else [torch.cat(pieces) for pieces in zip(*finals, strict=True)]


def as_type(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A cast also makes it contiguous, which spares a second copy."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype, memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class Stack:
    """It takes any batch up to `batch`, by adding sequences of zeros. Only a module held to cuDNN needs that."""

    ops: tuple[Passes, ...]
    batch: int
    dtype: torch.dtype
    training: bool

    def run(
        self,
        x: Tensor,
        initial: Sequence[Tensor],
        parameters: Sequence[Tensor],
        dropout: float,
        batch_first: bool = False,
        steps: Steps = ALL_STEPS,
    ) -> Sequence[Tensor]:
        """For a whole batch of padded sequences: the output, and then the final states."""
        if initial:
            initial = [as_type(state, self.dtype) for state in initial]
        if len(self.ops) == 1:
            return run_op(self.ops[0], self.training, steps, batch_first, x, initial, parameters)
        parts = [partial(run_op, op, self.training, steps, batch_first) for op in self.ops]
        y, final = run_parts(parts, [op.layer.num_layers for op in self.ops], x, initial, parameters, dropout)
        return y, *final

    def __call__(self, arguments: Arguments, dropout: float) -> tuple[Tensor, Sequence[Tensor]]:
        """The output, laid out as the input is, and the final states."""
        x, batch_sizes, _, batch, initial, parameters, flags = arguments
        padding, added = None, (0, 0, 0, self.batch - batch)
        if batch_sizes is not None:
            padding = Padding(batch_sizes, self.batch, x.device)
            x = padding.pad(x)
        if batch < self.batch:
            x = x if padding else functional.pad(x, added)
            initial = [functional.pad(state, added) for state in initial]
        if flags is None:
            steps = Steps(padding.lengths, padding.host_lengths) if padding else ALL_STEPS
        elif padding:
            steps = Steps(flags=padding.pad_flags(flags))
        else:
            steps = Steps(flags=functional.pad(flags, added[2:]) if batch < self.batch else flags)

        y, *final = self.run(x, initial, parameters, dropout, steps=steps)
        if batch < self.batch:
            y = y if padding else y[:, :batch].contiguous()
            final = [state[:, :batch].clone(memory_format=torch.contiguous_format) for state in final]
        return padding.pack(y) if padding else y, final
