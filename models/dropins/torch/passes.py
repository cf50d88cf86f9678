"""An op's forward and backward passes, on tensors from PyTorch's allocator.

Every call goes through here, so each line counts towards the host's time. What follows from sizes and strides is worked
out once, as a `Form`. A pass that is replayed then only allocates, and looks up its addresses.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerbench.impls.dtypes import DType
from layerbench.impls.layers import Shape
from layerbench.models.dropins.runner import ALIGNMENT, REMEMBERED_CALLS, Addresses, Copies, Runner
from layerbench.models.dropins.torch.device import allocator_and_stream
from layerbench.models.dropins.torch.strides import Strided, contiguous, lying_as, sequences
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

    def addresses(self) -> tuple[int, int]:
        lengths, _, flags = self
        return 0 if lengths is None else lengths.data_ptr(), 0 if flags is None else flags.data_ptr()


ALL_STEPS = Steps()


@dataclass(frozen=True, eq=False, slots=True)
class Form:
    """A call's tensors as the op needs them, and whether the caller's input and parameters must be copied for that.

    It stands for all that it was made from, so with the addresses it says just what a pass reads and writes.
    """

    steps: int
    batch_first: bool
    x: Strided
    y: Strided
    scratch: Strided
    spare: Strided | None
    copies_x: bool
    gathers: bool
    parameter_addresses: tuple[int, ...]


class Saved(NamedTuple):
    """What the backward pass reads of the forward one. `weights` starts at the op's flat buffer."""

    x: Tensor
    y: Tensor
    scratch: Tensor
    weights: Tensor


def dense(tensor: Tensor) -> Tensor:
    """Contiguous and aligned, as ops need it."""
    if tensor.is_contiguous() and not tensor.data_ptr() % ALIGNMENT:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _copy(target: Tensor, source: Tensor) -> None:
    if target is not source:
        target.copy_(source)


def _is_readable(tensor: Tensor, wanted: Strided) -> bool:
    return not tensor.data_ptr() % ALIGNMENT and lying_as(wanted, tensor.stride())


def _readable(tensor: Tensor, wanted: Strided) -> Tensor:
    if _is_readable(tensor, wanted):
        return tensor
    return tensor.new_empty_strided(*wanted[:2]).copy_(tensor)


class Passes:
    """The states are `dense` and of the op's type. The input and the parameters may have any strides and type."""

    def __init__(self, runner: Runner) -> None:
        self.runner, setting = runner, runner.setting
        self.layer, self._dtype = setting.layer, TYPES[setting.backend.dtype]
        self.weights = FlatWeights(runner.layout, self.layer.num_layers, self._dtype)
        self.is_cudnn = runner.path.startswith("cudnn")
        self._flat = contiguous((runner.layout.size,), self._dtype)
        self._state = contiguous(self.layer.state_shape(setting.input_shape), self._dtype)
        self._has_cell = len(self.layer.state_names) == 2

    def _make_form(
        self,
        batch_first: bool,
        saved_bytes: int,
        shape: Shape,
        strides: Shape,
        dtype: torch.dtype,
        misalignment: int,
        stored: torch.dtype,
        addresses: tuple[int, ...],
        parameter_strides: tuple[Shape, ...],
    ) -> Form:
        """Four arguments describe the input, and the last three the parameters."""
        runner, (_, batch, inputs), steps = self.runner, self.runner.setting.input_shape, shape[batch_first]
        widths = (inputs, self.layer.directions * self.layer.hidden_size)
        x, y = (sequences((steps, batch, width), batch_first, self._dtype) for width in widths)
        scratch, spare = contiguous((saved_bytes or runner.scratch_bytes(steps),), torch.uint8), None
        if saved_bytes:
            assert runner.scratch_bytes(steps) <= saved_bytes + runner.spare_bytes(steps)
            spare = contiguous((runner.spare_bytes(steps),), torch.uint8)
        copies_x = dtype is not self._dtype or misalignment > 0 or not lying_as(x, strides)
        gathers = saved_bytes > 0 or not self.weights.lie_in_place(stored, addresses, parameter_strides)
        return Form(steps, batch_first, x, y, scratch, spare, copies_x, gathers, addresses)

    def forward(
        self,
        given: Tensor,
        initial: Sequence[Tensor],
        parameters: Sequence[Tensor],
        special: Steps,
        batch_first: bool = False,
        saved_bytes: int = 0,
    ) -> tuple[Form, Saved, tuple[Tensor, ...]]:
        """The final states come last. `y` has its axes in the order of the input's, and lies with time first.

        With `saved_bytes`, the scratch has that size, and the weights are a copy even if they lie as the op wants them.
        """
        source = given.data_ptr()
        form = _form(
            self,
            batch_first,
            saved_bytes,
            given.shape,
            given.stride(),
            given.dtype,
            source % ALIGNMENT,
            parameters[0].dtype,
            tuple(map(_address, parameters)),
            tuple(map(_strides, parameters)),
        )
        empty, stream = allocator_and_stream(given)
        x, weights = empty(*form.x) if form.copies_x else given, empty(*self._flat) if form.gathers else parameters[0]
        saved = Saved(x, empty(*form.y), empty(*form.scratch), weights)
        final = (empty(*self._state), empty(*self._state)) if self._has_cell else (empty(*self._state),)
        spare = (empty(*form.spare),) if form.spare else ()
        key = (form, source, *special.addresses(), *map(_address, (*saved, *initial, *final, *spare)))
        if not self.runner.replay(stream, key):

            def before() -> None:
                _copy(x, given)
                if form.gathers:
                    self.weights.fill(weights, parameters)

            at = _addresses(saved, special, initial, spare, final=tuple(map(_address, final)))
            self._launch(stream, form, at, special, Copies(key, before))
        return form, saved, final

    def backward(
        self,
        form: Form,
        saved: Sequence[Tensor],
        initial: Sequence[Tensor],
        special: Steps,
        given: Sequence[Tensor | None],
        wants_dx: bool,
        stored: torch.dtype | None = None,
    ) -> tuple[Tensor | None, list[Tensor], Tensor]:
        """The gradients of y and the final states -> those of x, the initial states and the flat weights.

        It spoils the scratch. The weights' gradients are of the type `stored`, or else of the op's.
        """
        x, y, scratch, weights = saved
        empty, stream = allocator_and_stream(x)
        # A hook on saved tensors may have handed them back with other strides.
        saved = (_readable(x, form.x), _readable(y, form.y), scratch, weights)
        source, dfinal = empty(*form.y).zero_() if given[0] is None else given[0], []
        if given[1] is not None or given[-1] is not None:
            dfinal = [empty(*self._state).zero_() if one is None else dense(one) for one in given[1:]]
        dy = source if _is_readable(source, form.y) else empty(*form.y)
        dx = empty(*form.x) if wants_dx or self.runner.needs_dx else None
        dinitial, dweights = [empty(*self._state) for _ in initial], empty(*self._flat)
        returned = dweights if stored in (None, self._dtype) else empty(*self._flat[:2], stored)
        spare, to_dx = (empty(*form.spare),) if form.spare else (), 0 if dx is None else dx.data_ptr()
        tensors = (*saved, *initial, source, dy, dweights, returned, *dinitial, *dfinal, *spare)
        key = (form, source.stride(), stored, to_dx, *special.addresses(), *map(_address, tensors))
        if not self.runner.replay(stream, key):
            states = {"dinitial": tuple(map(_address, dinitial)), "dfinal": tuple(map(_address, dfinal))}
            at = _addresses(
                saved, special, initial, spare, dy=dy.data_ptr(), dx=to_dx, dweights=dweights.data_ptr(), **states
            )
            copies = Copies(key, partial(_copy, dy, source), partial(_copy, returned, dweights))
            self._launch(stream, form, at, special, copies)
        return dx, dinitial, returned

    def _launch(self, stream: int, form: Form, at: Addresses, special: Steps, copies: Copies) -> None:
        self.runner.launch(stream, form.steps, at, special.host_lengths if self.is_cudnn else None, copies)


_form = lru_cache(REMEMBERED_CALLS)(Passes._make_form)


def _addresses(
    saved: Sequence[Tensor], special: Steps, initial: Sequence[Tensor], spare: Sequence[Tensor], **others: Any
) -> Addresses:
    (x, y, scratch, weights), states = map(_address, saved), tuple(map(_address, initial))
    return Addresses(x, y, scratch, weights, *special.addresses(), states, spare=sum(map(_address, spare)), **others)
