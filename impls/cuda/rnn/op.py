"""A stack of RNN layers as an op: cuBLAS products around one persistent kernel for each layer and pass.

Forward, one product computes `x @ input_kernel` for all steps and both directions, and the kernel runs the recurrence.
Backward, the kernel leaves the gates' gradients, and products turn those into the input's and the weights' gradients.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from layerbench.impls.cuda.rnn.large_batch.launch import LargeBatchKernel
from layerbench.impls.cuda.rnn.launch import Buffers, PassKernel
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


def recurrences(setting: Setting[RNN]) -> list[Recurrence]:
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
    """

    def __init__(
        self,
        setting: Setting[RNN],
        kernel_for: Callable[[Recurrence], PassKernel],
        projecting_for: Callable[[Recurrence, int], LargeBatchKernel | None] = lambda work, inputs: None,
    ) -> None:
        super().__init__(setting)
        self.kernels = [kernel_for(work) for work in recurrences(setting)]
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
        return steps if self.setting.training else min(steps, max(PIECE_STEPS, PIECE_BYTES // step_bytes))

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
        buffers |= self.kernels[-1].scratch()
        rings = [kernel.scratch()["ring_buffer"] for kernel in (*self.kernels, *self._projecting.values())]
        buffers["ring_buffer"] = max(rings, key=lambda ring: ring.shape)
        if held < steps:
            buffers["carried_states"] = Buffer((layer.directions, batch, 2, layer.hidden_size), "wide")
        if training and self.kernels[1].work.states:
            buffers["dgates_at_h0"] = Buffer((layer.directions, batch, layer.gates * layer.hidden_size))
        return buffers

    def _buffers(self, level: Level, tensors: Tensors, weights: Mapping[str, Array | None]) -> Buffers:
        own = {name: array[: len(level.x)] for name, array in under(self._owner(level.depth), tensors.scratch).items()}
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
            dgates_at_h0=tensors.scratch.get("dgates_at_h0"),
            dbias_partials=tensors.scratch.get("dbias_partials"),
            carried_states=tensors.scratch.get("carried_states"),
            ring_buffer=tensors.scratch["ring_buffer"],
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
        weights = both_directions(self.layout, tensors.weights, level.depth, self.layer)
        buffers, kernel = self._buffers(level, tensors, weights), weights["input_kernel"]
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
            yield from self.kernels[0].run(count, buffers, starts)

    def level_backward(self, level: Level, tensors: Tensors) -> Calls:
        weights = both_directions(self.layout, tensors.weights, level.depth, self.layer)
        gradients = both_directions(self.layout, tensors.dweights, level.depth, self.layer)
        backend, buffers = self.backend, self._buffers(level, tensors, weights)
        dgates = rows(buffers.gates)
        yield from self.kernels[1].run(len(level.x), buffers)
        if self.layer.bias != "none":
            yield self.kernels[1].bias_gradients(
                buffers.dbias_partials, gradients["input_bias"], gradients["recurrent_bias"]
            )
        if weights["input_kernel"] is not None:
            yield backend.matmul(gradients["input_kernel"], dgates.T, rows(level.x))
            if level.dx is not None:
                yield backend.matmul(rows(level.dx), dgates, weights["input_kernel"])
        elif level.dx is not None:
            dx, (first, *others) = rows(level.dx), self._each_gate(dgates)
            yield backend.pointwise("copy", dx, first)
            yield from (backend.pointwise("add", dx, dx, gate) for gate in others)
        for direction in range(self.layer.directions):
            yield from self._recurrent_gradient(gradients["recurrent_kernel"], buffers, direction)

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
