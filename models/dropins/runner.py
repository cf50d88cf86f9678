"""An RNN op, bound to the addresses of a framework's buffers and launched on its stream."""

import math
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple

from layerbench.impls.dtypes import ITEM_BYTES
from layerbench.impls.engine.backend import Array, Call
from layerbench.impls.engine.op import Buffer, Op, Setting, Tensors
from layerbench.impls.layers import RNN, Shape
from layerbench.models.dropins.device import Device

ALIGNMENT = 16
"""In bytes, of every address that an op is given."""
SCRATCH_ALIGNMENT = 512
REMEMBERED_CALLS = 4096
"""Of all runners together, since a program may have a runner for each of thousands of batch sizes."""
PASSING = ("ring_buffer", "dbias_partials", "carried_states")
"""Scratch buffers that hold nothing from one pass to the next. In training, only their sizes depend on the tiling."""


class Addresses(NamedTuple):
    """Where one pass's buffers are. Each is contiguous and aligned, and 0 or () stands for one that is absent.

    A name that begins with `d` is the gradient of the one without it. With `dy` the pass is the backward one, which
    reads all that the forward pass was given but `final`, and overwrites `scratch`.
    """

    x: int
    """(time, batch, inputs)."""
    y: int
    """(time, batch, directions * hidden)."""
    scratch: int
    """`Runner.scratch_bytes(time)` bytes. They need not be cleared."""
    weights: int
    """Flat, as `Runner.layout` says."""
    lengths: int = 0
    """(batch,) int32, each from 1 to time."""
    flags: int = 0
    """(time, batch) int32 of `StepFlag` bits."""
    initial: tuple[int, ...] = ()
    """(h0,) or (h0, c0), each (layers * directions, batch, hidden). Give them if and only if the layer has `states`."""
    final: tuple[int, ...] = ()
    dy: int = 0
    dx: int = 0
    dweights: int = 0
    dinitial: tuple[int, ...] = ()
    dfinal: tuple[int, ...] = ()
    spare: int = 0
    """If given, the scratch's last `Runner.spare_bytes(time)` are here instead. Each pass may have its own."""
    workspace: int = 0
    """If given, cuBLAS uses these `WORKSPACE_BYTES` and not the device's own, which it cannot allocate in a capture."""


class Copies(NamedTuple):
    """A framework's copies into a pass's buffers and out of them, which are replayed with the pass.

    They may not allocate. `key` must say just what they and the pass read and write. It is the key of `Runner.replay`.
    """

    key: Hashable = None
    before: Call = lambda: None
    after: Call = lambda: None


NO_COPIES = Copies()


class _Scratch(NamedTuple):
    """All the buffers as one allocation: where each lies, where the `PASSING` ones start, and the end."""

    places: dict[str, tuple[int, Buffer]]
    spare_start: int
    size: int


class Runner:
    """An op for one batch size. It takes any length, unless it was made for one step in inference.

    Binding its calls takes longer than running them, so they are kept by the addresses that they were bound to. A
    framework's allocator repeats its addresses from step to step. A kept call holds no buffer.
    """

    def __init__(self, device: Device, path: str, setting: Setting[RNN], op: Op) -> None:
        self.path, self.setting, self.layout, self.needs_dx = path, setting, op.layout, op.needs_dx
        self._device, self._op = device, op
        self.replay = device.replay

    def notes(self) -> Sequence[str]:
        return self._op.notes()

    def scratch_bytes(self, steps: int) -> int:
        """It may be 0."""
        return _scratch(self, steps).size

    def spare_bytes(self, steps: int) -> int:
        """The part of the scratch that the backward pass does not need from the forward one."""
        scratch = _scratch(self, steps)
        return scratch.size - scratch.spare_start

    def launch(
        self,
        stream: int,
        steps: int,
        at: Addresses,
        host_lengths: tuple[int, ...] | None = None,
        copies: Copies = NO_COPIES,
    ) -> None:
        """Queue one pass on the stream, without waiting. Only cuDNN needs `host_lengths`, a copy of the lengths."""

        def work(stream: int) -> None:
            copies.before()
            self._device.launch(stream, at.workspace, self._op, bind, self, steps, at, host_lengths)
            copies.after()

        self._device.run(stream, work, (copies.key or (self, steps, at)) if self.path == "cuda" else None)

    def _lay_out_scratch(self, steps: int) -> _Scratch:
        item_bytes = {"value": ITEM_BYTES[self._device.backend.dtype], "wide": 4, "int": 4, "byte": 1}
        size, spare_start, places = 0, 0, {}
        for name, buffer in sorted(self._op.scratch(steps).items(), key=lambda pair: pair[0] in PASSING):
            places[name] = size, buffer
            size += (math.prod(buffer.shape) * item_bytes[buffer.kind] // SCRATCH_ALIGNMENT + 1) * SCRATCH_ALIGNMENT
            spare_start = spare_start if name in PASSING else size
        return _Scratch(places, spare_start, size)

    def _bind(self, steps: int, at: Addresses, host_lengths: tuple[int, ...] | None) -> list[Call]:
        view, layer, (_, batch, inputs) = self._device.view, self.setting.layer, self.setting.input_shape
        x_shape, weights_shape = (steps, batch, inputs), (self.layout.size,)
        y_shape, state_shape = layer.output_shape(x_shape), layer.state_shape(x_shape)
        places, spare_start, _ = _scratch(self, steps)
        moved = at.spare - spare_start if at.spare else at.scratch

        def optional(address: int, shape: Shape) -> Array | None:
            return view(address, shape) if address else None

        def states(addresses: tuple[int, ...]) -> tuple[Array, ...]:
            return tuple(view(address, state_shape) for address in addresses)

        tensors = Tensors(
            x=view(at.x, x_shape),
            y=view(at.y, y_shape),
            weights=view(at.weights, weights_shape),
            scratch={
                name: view((moved if name in PASSING else at.scratch) + offset, buffer.shape, buffer.kind)
                for name, (offset, buffer) in places.items()
            },
            lengths=view(at.lengths, (batch,), "int") if at.lengths else None,
            host_lengths=host_lengths,
            step_flags=view(at.flags, (steps, batch), "int") if at.flags else None,
            initial=states(at.initial),
            final=states(at.final),
            dy=optional(at.dy, y_shape),
            dx=optional(at.dx, x_shape),
            dweights=optional(at.dweights, weights_shape),
            dinitial=states(at.dinitial),
            dfinal=states(at.dfinal),
        )
        return list(self._op.backward(tensors) if at.dy else self._op.forward(tensors))


_scratch = lru_cache(REMEMBERED_CALLS)(Runner._lay_out_scratch)


@lru_cache(REMEMBERED_CALLS)
def bind(stream: int, runner: Runner, steps: int, at: Addresses, host_lengths: tuple[int, ...] | None) -> list[Call]:
    """The stream is here only to tell the kept calls apart."""
    return runner._bind(steps, at, host_lengths)
