"""An op's forward and backward passes, on tensors from PyTorch's allocator. Every call goes through here, so each line
counts towards the host's time."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from layerbench.impls.dtypes import DType
from layerbench.models.dropins.runner import ALIGNMENT, NO_COPIES, Addresses, Copies, Runner
from layerbench.models.dropins.torch.device import current_stream
from layerbench.models.dropins.torch.weights import FlatWeights

TYPES: dict[DType, torch.dtype] = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}
_address, _strides = Tensor.data_ptr, Tensor.stride


class Steps(NamedTuple):
    """Which steps are special: the sequences' lengths, on the device and on the host, or else a `StepFlag` for each."""

    lengths: Tensor | None = None
    host_lengths: tuple[int, ...] | None = None
    flags: Tensor | None = None


def dense(tensor: Tensor) -> Tensor:
    """Contiguous and aligned, as ops need it."""
    if tensor.is_contiguous() and not tensor.data_ptr() % ALIGNMENT:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _copy(target: Tensor, source: Tensor) -> None:
    if target is not source:
        target.copy_(source)


class Passes:
    """`x` is (time, batch, inputs), and it and the states are `dense` and of the op's type.

    `weights` starts at the op's flat buffer. `spare` is as in `Addresses`.
    """

    def __init__(self, runner: Runner) -> None:
        self.runner, setting = runner, runner.setting
        self.layer, self._batch = setting.layer, setting.input_shape[1]
        self._dtype = TYPES[setting.backend.dtype]
        self.weights = FlatWeights(runner.layout, self.layer.num_layers, self._dtype)
        self.is_cudnn = runner.path.startswith("cudnn")
        self._width = self.layer.directions * self.layer.hidden_size
        self._state_shapes = [self.layer.state_shape(setting.input_shape)] * len(self.layer.state_names)

    def new_scratch(self, x: Tensor) -> Tensor:
        return x.new_empty(self.runner.scratch_bytes(x.shape[0]), dtype=torch.uint8)

    def _place_for(self, tensor: Tensor) -> Tensor:
        """The tensor itself if the op can read it, and otherwise an empty one to copy it to."""
        if tensor.dtype is self._dtype and tensor.is_contiguous() and not tensor.data_ptr() % ALIGNMENT:
            return tensor
        return tensor.new_empty(tensor.shape, dtype=self._dtype)

    def stage(
        self, given: Tensor, parameters: Sequence[Tensor], in_place: bool = True
    ) -> tuple[Tensor, Tensor, Copies]:
        """From any input and parameters: `x`, `weights`, and the copies that fill them.

        With `in_place`, `weights` is the first parameter if they all lie as the op wants them.
        """
        x, gathers = self._place_for(given), not (in_place and self.weights.in_place(parameters))
        weights = x.new_empty(self.runner.layout.size) if gathers else parameters[0]
        if x is given and not gathers:
            return x, weights, NO_COPIES

        def before() -> None:
            _copy(x, given)
            if gathers:
                self.weights.fill(weights, parameters)

        sources = (given, *parameters) if gathers else (given,)
        key = (given.dtype, parameters[0].dtype, *map(_address, sources), *map(_strides, sources))
        return x, weights, Copies(key, before)

    def forward(
        self,
        x: Tensor,
        initial: Sequence[Tensor],
        weights: Tensor,
        special: Steps,
        scratch: Tensor,
        spare: int = 0,
        copies: Copies = NO_COPIES,
    ) -> tuple[Tensor, list[Tensor]]:
        """The output and the final states."""
        steps, (lengths, host_lengths, flags) = x.shape[0], special
        y, final = x.new_empty((steps, self._batch, self._width)), list(map(x.new_empty, self._state_shapes))
        at = Addresses(
            x.data_ptr(),
            y.data_ptr(),
            scratch.data_ptr(),
            weights.data_ptr(),
            0 if lengths is None else lengths.data_ptr(),
            0 if flags is None else flags.data_ptr(),
            tuple(map(_address, initial)),
            tuple(map(_address, final)),
            spare=spare,
        )
        self.runner.launch(current_stream(x), steps, at, host_lengths if self.is_cudnn else None, copies)
        return y, final

    def backward(
        self,
        x: Tensor,
        initial: Sequence[Tensor],
        weights: Tensor,
        special: Steps,
        scratch: Tensor,
        y: Tensor,
        given: Sequence[Tensor | None],
        wants_dx: bool,
        spare: int = 0,
        stored: torch.dtype | None = None,
    ) -> tuple[Tensor | None, list[Tensor], Tensor]:
        """The gradients of y and the final states -> those of x, the initial states and the flat weights.

        It spoils `scratch`. The weights' gradients are of the type `stored`, or else of the op's.
        """
        runner, (lengths, host_lengths, flags), shape = self.runner, special, x.shape
        source, dfinal = torch.zeros_like(y) if given[0] is None else given[0], []
        if given[1] is not None or given[-1] is not None:
            dfinal = [x.new_zeros(self._state_shapes[0]) if one is None else dense(one) for one in given[1:]]
        dx = torch.empty_like(x) if wants_dx or runner.needs_dx else None
        dinitial, dweights = list(map(torch.empty_like, initial)), x.new_empty(runner.layout.size)
        dy, copies = self._place_for(source), NO_COPIES
        returned = dweights if stored in (None, self._dtype) else torch.empty_like(dweights, dtype=stored)
        if dy is not source or returned is not dweights:
            key = (source.data_ptr(), source.stride(), returned.data_ptr(), stored)
            copies = Copies(key, partial(_copy, dy, source), partial(_copy, returned, dweights))
        at = Addresses(
            x.data_ptr(),
            y.data_ptr(),
            scratch.data_ptr(),
            weights.data_ptr(),
            0 if lengths is None else lengths.data_ptr(),
            0 if flags is None else flags.data_ptr(),
            tuple(map(_address, initial)),
            (),
            dy.data_ptr(),
            0 if dx is None else dx.data_ptr(),
            dweights.data_ptr(),
            tuple(map(_address, dinitial)),
            tuple(map(_address, dfinal)),
            spare,
        )
        runner.launch(current_stream(x), shape[0], at, host_lengths if self.is_cudnn else None, copies)
        return dx, dinitial, returned
