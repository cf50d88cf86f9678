"""Between a module's parameters and the flat buffer that an op reads."""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from layerbench.impls.engine.op import Layout, Slot
from layerbench.impls.engine.rnn_layout import KINDS
from layerbench.impls.layers import weight_prefix
from layerbench.models.dropins.runner import ALIGNMENT

_unflatten = torch._C._nn.unflatten_dense_tensors


class FlatWeights:
    """Parameters and their gradients are in PyTorch's order: by stacked layer, then direction, then `KINDS`."""

    def __init__(self, layout: Layout, layers: int, dtype: torch.dtype) -> None:
        names = [weight_prefix(depth, way) + kind for depth in range(layers) for way in range(2) for kind in KINDS]
        slots = [layout.slots[name] for name in names if name in layout.slots]
        assert all(slot == Slot.transposed(slot.offset, slot.shape) for slot in slots)
        self._dtype, self.shapes = dtype, [slot.shape[::-1] for slot in slots]
        self._byte_offsets = [slot.offset * dtype.itemsize for slot in slots]
        # The buffer from end to end: each part's parameter, or None for a gap, and its shape.
        parts: list[tuple[int | None, tuple[int, ...]]] = []
        end = 0
        for index, slot in sorted(enumerate(slots), key=lambda pair: pair[1].offset):
            parts += [(None, (slot.offset - end,)), (index, slot.shape[::-1])]
            end = slot.offset + math.prod(slot.shape)
        self._parts = [part for part in (*parts, (None, (layout.size - end,))) if part[1][0]]
        owners = [index for index, _ in self._parts]
        self._places = [owners.index(index) for index in range(len(slots))]
        self._size, self._has_gaps = layout.size, None in owners

    @cached_property
    def _like_parts(self) -> list[Tensor]:
        return [torch.empty(shape, device="meta") for _, shape in self._parts]

    def in_place(self, parameters: Sequence[Tensor]) -> bool:
        """Whether they already lie as the op wants them, as `flatten_parameters` often leaves them."""
        start = parameters[0].data_ptr()
        if self._has_gaps or start % ALIGNMENT or parameters[0].dtype != self._dtype:
            return False
        for parameter, offset in zip(parameters, self._byte_offsets, strict=True):
            if parameter.data_ptr() != start + offset or not parameter.is_contiguous():
                return False
        return True

    def fill(self, flat: Tensor, parameters: Sequence[Tensor]) -> None:
        if self._has_gaps:
            flat.zero_()
        torch._foreach_copy_(self.split(flat), list(parameters))

    def gather(self, parameters: Sequence[Tensor]) -> Tensor:
        """A copy in the op's type."""
        self.fill(flat := parameters[0].new_empty(self._size, dtype=self._dtype), parameters)
        return flat

    def split(self, flat: Tensor) -> list[Tensor]:
        parts = _unflatten(flat, self._like_parts)
        return [parts[place] for place in self._places]

    def split_traceably(self, flat: Tensor) -> list[Tensor]:
        """As `split`, by more calls, but by none that a compiler would find a real tensor in."""
        parts = flat.split_with_sizes([math.prod(shape) for _, shape in self._parts])
        return [parts[place].view(shape) for place, shape in zip(self._places, self.shapes, strict=True)]
