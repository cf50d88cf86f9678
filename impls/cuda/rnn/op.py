"""A stack of RNN layers as an op: cuBLAS products around one persistent kernel for each layer and pass.

Forward, one product computes `x @ input_kernel` for all steps and both directions, and the kernel runs the recurrence.
Backward, the kernel leaves the gates' gradients, and products turn those into the input's and the weights' gradients.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from layerbench.impls.cuda.rnn.cost import gains_by_branching
from layerbench.impls.cuda.rnn.large_batch.launch import LargeBatchKernel
from layerbench.impls.cuda.rnn.launch import Buffers, PassKernel, Piece
from layerbench.impls.cuda.rnn.tiling import Recurrence
from layerbench.impls.dtypes import ITEM_BYTES
from layerbench.impls.engine.backend import Array, Calls
from layerbench.impls.engine.op import Buffer, Layout, Setting, Tensors
from layerbench.impls.engine.rnn_layout import KINDS, make_layout
from layerbench.impls.engine.stack import Level, StackedOp, rows
from layerbench.impls.layers import RNN, under, weight_prefix
from layerbench.impls.notes import Note

PIECE_STEPS, PIECE_BYTES = 256, 32 << 20
"""The least that a piece of a sequence holds in inference. Each piece costs two launches and a load of the weights."""
WHOLE_PIECES = 3
"""Gates of up to this many times `PIECE_BYTES` are held whole."""
LAYERED = ("ring_buffer", "carried_states", "dbias_partials", "dgates_at_h0")
"""Scratch buffers whose first axis has an entry for each stacked layer, or one that they all use."""


def recurrences(setting: Setting[RNN], share: int = 1) -> list[Recurrence]:
    """The forward pass, and in training the backward one."""
    layer, batch = setting.layer, setting.input_shape[1]
    forward = Recurrence(
        layer.cell,
        layer.hidden_size,
        batch,
        layer.directions,
        setting.backend.dtype,
        training=setting.training,
        variable_lengths=setting.variable_lengths,
        # With flags, backward finds h0 among the entering states that forward saved.
        states=layer.states and not setting.step_flags,
        step_flags=bool(setting.step_flags),
        share=share,
    )
    return [forward, replace(forward, backward=True)] if setting.training else [forward]


def input_widths(setting: Setting[RNN]) -> list[int]:
    """For each stacked layer, the width of the input that it multiplies, or 0 if it has no input kernel."""
    shapes = setting.layer.weight_shapes(setting.input_shape)
    names = [weight_prefix(depth, 0) + "input_kernel" for depth in range(setting.layer.num_layers)]
    return [shapes[name][0] if name in shapes else 0 for name in names]


def both_directions(layout: Layout, flat: Array, depth: int, layer: RNN) -> dict[str, Array]:
    """Each kind of weight as (directions * gates * hidden, inputs), or None where the layer lacks it."""
    views: dict[str, Array] = dict.fromkeys(KINDS)
    for kind, slot in under(weight_prefix(depth, 0), layout.slots).items():
        size = layer.directions * math.prod(slot.shape)
        views[kind] = flat[slot.offset : slot.offset + size].reshape(layer.directions * slot.shape[-1], -1)
    return views


def level_states(layer: RNN, depth: int, tensors: Tensors) -> dict[str, Array]:
    """One stacked layer's part of each state and state's gradient that there is, under the kernels' names."""
    part = slice(depth * layer.directions, (depth + 1) * layer.directions)
    kinds = {"{}0": tensors.initial, "{}": tensors.final, "d{}": tensors.dfinal, "d{}0": tensors.dinitial}
    return {
        kind.format(name): state[part]
        for kind, states in kinds.items()
        for name, state in zip(layer.state_names, states, strict=False)
    }


class CudaRnn(StackedOp):
    """Backward overwrites the gates that forward saved, so it can follow each forward only once.

    `projecting_for` may give a forward kernel that multiplies an input of a given width itself, in place of cuBLAS.
    `share` is as in `Recurrence`.
    """

    def __init__(
        self,
        setting: Setting[RNN],
        kernel_for: Callable[[Recurrence], PassKernel],
        projecting_for: Callable[[Recurrence, int], LargeBatchKernel | None] = lambda work, inputs: None,
        share: int = 1,
    ) -> None:
        super().__init__(setting)
        self.kernels = [kernel_for(work) for work in recurrences(setting, share)]
        self.layout = make_layout(self.layer, setting.input_shape)
        self._projecting = {
            depth: kernel
            for depth, inputs in enumerate(input_widths(setting))
            if inputs and (kernel := projecting_for(self.kernels[0].work, inputs))
        }
        self._all_project = len(self._projecting) == self.layer.num_layers

    def notes(self) -> Sequence[str]:
        passes = list(zip(("Forward", "Backward"), self.kernels, strict=False))[self._all_project :]
        notes = [f"Forward kernel for {one.inputs} inputs: a {one.tiling}." for one in self._projecting.values()]
        notes += [f"{name} kernel: a {kernel.tiling}." for name, kernel in passes]
        return [Note("kernel", note) for note in dict.fromkeys(notes)]

    def _owner(self, depth: int) -> str:
        """The prefix of a stacked layer's scratch. In inference they all use the same."""
        return f"l{depth}." if self.setting.training else "l."

    def _steps_at_once(self, steps: int) -> int:
        """How many steps' gates are held. They are up to four times the size of y, and only training needs them all."""
        step_bytes = math.prod(self.setting.output_shape[1:]) * self.layer.gates * ITEM_BYTES[self.backend.dtype]
        if self.setting.training or steps * step_bytes <= WHOLE_PIECES * PIECE_BYTES:
            return steps
        return min(steps, max(PIECE_STEPS, PIECE_BYTES // step_bytes))

    def level_scratch(self, steps: int) -> Mapping[str, Buffer]:
        layer, training, batch = self.layer, self.setting.training, self.setting.input_shape[1]
        width = layer.directions * layer.hidden_size
        held = steps if self._all_project else self._steps_at_once(steps)
        own = {"gates": Buffer((held, batch, layer.gates * width))} if training or not self._all_project else {}
        if training and layer.gates > 1:
            own["saved"] = Buffer((steps, batch, width))
        if training and self.setting.step_flags:
            own["entering_h"] = Buffer((steps, batch, width))
        buffers = {
            self._owner(depth) + name: buffer for depth in range(layer.num_layers) for name, buffer in own.items()
        }
        share = self.kernels[0].work.share
        rings = [kernel.ring_bytes for kernel in (*self.kernels, *self._projecting.values())]
        buffers["ring_buffer"] = Buffer((share, max(rings)), "byte")
        if held < steps or share > 1:
            shape = (share, layer.directions, batch, 2, layer.hidden_size)
            buffers["carried_states"] = Buffer(shape, "wide")
        if training:
            buffers["dbias_partials"] = Buffer((layer.num_layers, *self.kernels[1].bias_partials), "wide")
        if training and self.kernels[1].work.states:
            gates = layer.gates * layer.hidden_size
            buffers["dgates_at_h0"] = Buffer((layer.num_layers, layer.directions, batch, gates))
        return buffers

    def _weights(self, level: Level, flat: Array) -> dict[str, Array]:
        return both_directions(self.layout, flat, level.depth, self.layer)

    def _buffers(self, level: Level, tensors: Tensors) -> Buffers:
        weights, scratch = self._weights(level, tensors.weights), tensors.scratch
        own = {name: array[: len(level.x)] for name, array in under(self._owner(level.depth), scratch).items()}
        layered = {name: scratch[name][level.depth % len(scratch[name])] for name in LAYERED if name in scratch}
        return Buffers(
            recurrent_weights=weights["recurrent_kernel"],
            input_bias=weights["input_bias"],
            recurrent_bias=weights["recurrent_bias"],
            lengths=tensors.lengths,
            step_flags=tensors.step_flags,
            gates=own.get("gates"),
            saved=own.get("saved"),
            entering_h=own.get("entering_h"),
            y=level.y,
            dy=level.dy,
            **layered,
            **level_states(self.layer, level.depth, tensors),
        )

    def _each_gate(self, gates: Array) -> list[Array]:
        hidden = self.layer.hidden_size
        return [gates[:, start : start + hidden] for start in range(0, gates.shape[1], hidden)]

    def _project(self, gates: Array, x: Array, kernel: Array | None) -> Calls:
        if kernel is None:
            yield from (self.backend.pointwise("copy", gate, rows(x)) for gate in self._each_gate(gates))
        else:
            yield self.backend.matmul(gates, rows(x), kernel.T)

    def level_forward(self, level: Level, tensors: Tensors) -> Calls:
        buffers, kernel = self._buffers(level, tensors), self._weights(level, tensors.weights)["input_kernel"]
        if projecting := self._projecting.get(level.depth):
            yield from projecting.run_from(level.x, kernel, buffers)
            return
        steps, width = len(level.x), self.layer.gates * self.layer.hidden_size
        for done in range(0, steps, len(buffers.gates)):
            count = min(len(buffers.gates), steps - done)
            gates, starts = rows(buffers.gates[:count]), (done, steps - done - count)
            if self.layer.bidirectional and starts[0] != starts[1]:
                for direction, start in enumerate(starts):
                    own = slice(direction * width, (direction + 1) * width)
                    x = level.x[start : start + count]
                    yield from self._project(gates[:, own], x, None if kernel is None else kernel[own])
            else:
                yield from self._project(gates, level.x[done : done + count], kernel)
            yield from self.kernels[0].run(count, buffers, Piece(*starts, resumes=done > 0))

    def level_backward(self, level: Level, tensors: Tensors) -> Calls:
        buffers = self._buffers(level, tensors)
        yield from self.kernels[1].run(len(level.x), buffers)
        if level.depth:
            yield from self._input_gradient(level, tensors, buffers)
        if not gains_by_branching(self.kernels[1].work, len(level.x), self.layer.num_layers):
            yield from chain(*self._branches(level, tensors))

    def level_branches(self, level: Level, tensors: Tensors) -> Sequence[Calls]:
        gains = gains_by_branching(self.kernels[1].work, len(level.x), self.layer.num_layers)
        return self._branches(level, tensors) if gains else ()

    def _branches(self, level: Level, tensors: Tensors) -> list[Calls]:
        buffers = self._buffers(level, tensors)
        # No layer waits for the gradient of the first one's input.
        unawaited = [] if level.depth or level.dx is None else [self._input_gradient(level, tensors, buffers)]
        return [*unawaited, *self._weight_gradients(level, tensors, buffers)]

    def _input_gradient(self, level: Level, tensors: Tensors, buffers: Buffers, steps: slice = slice(None)) -> Calls:
        assert level.dx is not None
        dx, dgates = rows(level.dx[steps]), rows(buffers.gates[steps])
        if (kernel := self._weights(level, tensors.weights)["input_kernel"]) is not None:
            yield self.backend.matmul(dx, dgates, kernel)
        else:
            first, *others = self._each_gate(dgates)
            yield self.backend.pointwise("copy", dx, first)
            yield from (self.backend.pointwise("add", dx, dx, gate) for gate in others)

    def _weight_gradients(self, level: Level, tensors: Tensors, buffers: Buffers) -> list[Calls]:
        """Branches that can run side by side."""
        gradients, directions = self._weights(level, tensors.dweights), range(self.layer.directions)
        recurrent = [self._recurrent_gradient(gradients["recurrent_kernel"], buffers, one) for one in directions]
        return [self._other_gradients(gradients, level, buffers), *recurrent]

    def _other_gradients(self, gradients: Mapping[str, Array], level: Level, buffers: Buffers) -> Calls:
        if self.layer.bias != "none":
            biases = gradients["input_bias"], gradients["recurrent_bias"]
            yield self.kernels[1].bias_gradients(buffers.dbias_partials, *biases)
        if gradients["input_kernel"] is not None:
            yield self.backend.matmul(gradients["input_kernel"], rows(buffers.gates).T, rows(level.x))

    def _recurrent_gradient(self, both: Array, buffers: Buffers, direction: int) -> Calls:
        """Each step's old state is its neighbour's output, or h0 at the start of a sequence.

        Resets and masks break that rule, so with them the forward pass has saved the old states.
        """
        backend, hidden, gates = self.backend, self.layer.hidden_size, self.layer.gates
        target = both[direction * gates * hidden : (direction + 1) * gates * hidden]

        def own(sequence: Array) -> Array:
            width = sequence.shape[2] // self.layer.directions
            return rows(sequence)[:, direction * width : (direction + 1) * width]

        if buffers.entering_h is not None:
            stepped, old = slice(None), buffers.entering_h
        elif direction:
            stepped, old = slice(None, -1), buffers.y[1:]
        else:
            stepped, old = slice(1, None), buffers.y[:-1]
        if not len(old):
            yield backend.clear(target)
        elif self.layer.cell == "gru":
            yield backend.matmul(target[: 2 * hidden], own(buffers.gates[stepped])[:, : 2 * hidden].T, own(old))
            assert buffers.saved is not None
            yield backend.matmul(target[2 * hidden :], own(buffers.saved[stepped]).T, own(old))
        else:
            yield backend.matmul(target, own(buffers.gates[stepped]).T, own(old))
        if buffers.h0 is not None and buffers.dgates_at_h0 is not None:
            yield backend.matmul(target, buffers.dgates_at_h0[direction].T, buffers.h0[direction], accumulate=True)
