"""Between a module's parameters and the flat buffer that an op reads."""

import math
from collections.abc import Sequence
from itertools import repeat

import torch
from torch import Tensor
from torch._C._dynamo.guards import _reinterpret_tensor  # type: ignore[attr-defined]

from layerbench.impls.engine.op import Layout, Slot
from layerbench.impls.engine.rnn_layout import KINDS
from layerbench.impls.layers import Shape, weight_prefix
from layerbench.models.dropins.runner import ALIGNMENT
from layerbench.models.dropins.torch.strides import contiguous, lying_as


class FlatWeights:
    """Parameters and their gradients are in PyTorch's order: by stacked layer, then direction, then `KINDS`."""

    def __init__(self, layout: Layout, layers: int, dtype: torch.dtype) -> None:
        names = [weight_prefix(depth, way) + kind for depth in range(layers) for way in range(2) for kind in KINDS]
        slots = [layout.slots[name] for name in names if name in layout.slots]
        assert all(slot == Slot.transposed(slot.offset, slot.shape) for slot in slots)
        self._dtype, self.shapes = dtype, [slot.shape[::-1] for slot in slots]
        self._offsets, self._strided = [slot.offset for slot in slots], [contiguous(one, dtype) for one in self.shapes]
        self._strides = [strides for _, strides, _ in self._strided]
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

    def lie_in_place(self, dtype: torch.dtype, addresses: Sequence[int], strides: Sequence[Shape]) -> bool:
        """Whether such parameters already lie as the op wants them, as `flatten_parameters` often leaves them."""
        if self._has_gaps or addresses[0] % ALIGNMENT or dtype != self._dtype:
            return False
        wanted = [addresses[0] + offset * dtype.itemsize for offset in self._offsets]
        return list(addresses) == wanted and all(map(lying_as, self._strided, strides))

    def fill(self, flat: Tensor, parameters: Sequence[Tensor]) -> None:
        if self._has_gaps:
            flat.zero_()
        torch._foreach_copy_(self.split(flat), list(parameters))

    def gather(self, parameters: Sequence[Tensor]) -> Tensor:
        """A copy in the op's type."""
        self.fill(flat := parameters[0].new_empty(self._size, dtype=self._dtype), parameters)
        return flat

    def split(self, flat: Tensor) -> list[Tensor]:
        """Tensors over its memory. Autograd does not know them for views of it, which is why they are quick to make."""
        return list(map(_reinterpret_tensor, repeat(flat), self.shapes, self._strides, self._offsets))

    def split_traceably(self, flat: Tensor) -> list[Tensor]:
        """As `split`, for autograd and compilers."""
        parts = flat.split_with_sizes([math.prod(shape) for _, shape in self._parts])
        return [parts[place].view(shape) for place, shape in zip(self._places, self.shapes, strict=True)]
