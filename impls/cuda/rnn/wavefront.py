"""A stack in one direction as a wavefront: each layer works on a piece of the sequence while the next takes the last.

At a small batch a layer's time is the latency of its steps, and it needs only a part of the GPU. So the layers divide
the GPU among themselves. They overlap only in a CUDA graph.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from layerbench.impls.base import Unsupported
from layerbench.impls.cuda.rnn.cost import cycles, input_cycles
from layerbench.impls.cuda.rnn.launch import Buffers, PassKernel, Piece
from layerbench.impls.cuda.rnn.op import CudaRnn, input_widths, recurrences
from layerbench.impls.cuda.rnn.planner import estimated_tiling
from layerbench.impls.cuda.rnn.tiling import Geometry, Limits, Recurrence
from layerbench.impls.engine.backend import Calls
from layerbench.impls.engine.lanes import Lanes, Task
from layerbench.impls.engine.op import Setting, Tensors
from layerbench.impls.engine.stack import rows
from layerbench.impls.layers import RNN
from layerbench.impls.notes import Note
from layerbench.impls.rounding import divide_up

LAUNCH_STEPS = 14
"""A piece's launches, and its load of the weights, take about as long as this many steps."""
LEAST_SPEEDUP = 1.1
"""What the estimate must promise for a wavefront to be used."""
SHALLOW = 4
"""A deeper stack gets no more pieces, and no lanes for its products, since its graph would be slow to launch."""


def piece_count(steps: int, layers: int) -> int:
    """More pieces fill the pipeline sooner, but each has its launches."""
    return max(1, min(steps, round(math.sqrt((min(layers, SHALLOW) - 1) * steps / LAUNCH_STEPS))))


def estimated_speedup(setting: Setting[RNN], limits: Limits) -> float:
    """Of a wavefront over one layer after another. It is 0 where there can be none."""
    layer, steps = setting.layer, setting.input_shape[0]
    layers, count = layer.num_layers, piece_count(steps, layer.num_layers)
    if layer.bidirectional or count == 1:
        return 0.0
    in_turn = as_wave = 0.0
    for whole, shared in zip(recurrences(setting), recurrences(setting, layers), strict=True):
        try:
            alone, beside = (cycles(Geometry(one, estimated_tiling(one, limits), limits)) for one in (whole, shared))
        except Unsupported:
            return 0.0
        products = sum(input_cycles(whole, inputs, limits) for inputs in input_widths(setting))
        in_turn += (steps + LAUNCH_STEPS) * layers * alone + steps * products
        as_wave += (count + layers - 1) * (steps / count + LAUNCH_STEPS) * max(beside, layers * products)
    return in_turn / as_wave


class Wavefront(CudaRnn):
    def __init__(self, setting: Setting[RNN], kernel_for: Callable[[Recurrence], PassKernel]) -> None:
        assert not setting.layer.bidirectional
        super().__init__(setting, kernel_for, share=setting.layer.num_layers)

    def notes(self) -> Sequence[str]:
        count = len(self._pieces(self.setting.input_shape[0]))
        return [Note("kernel", f"The layers run as a wavefront, in {count} pieces."), *super().notes()]

    def _pieces(self, steps: int) -> list[slice]:
        layers, held = self.layer.num_layers, self._steps_at_once(steps)
        size = divide_up(steps, piece_count(steps, layers))
        if held < steps:
            # The gates that are held must have room for a piece of each layer, and for the next one's product.
            size = max(1, min(size, held // (layers + 1)))
        return [slice(start, min(start + size, steps)) for start in range(0, steps, size)]

    def forward(self, tensors: Tensors) -> Calls:
        levels, pieces, lanes = list(self._levels(tensors)), self._pieces(len(tensors.x)), Lanes()
        for level in levels:
            if level.mask is not None:
                yield from self.backend.dropout_mask(level.mask, self._dropout)
        buffers = [self._buffers(level, tensors) for level in levels]
        size, held = pieces[0].stop, len(buffers[0].gates)
        slots = len(pieces) if held == len(tensors.x) else held // size
        # What last wrote each slot's outputs, and so last read its gates.
        done: dict[int, Task] = {}
        for index, steps in enumerate(pieces):
            slot, count = index % slots, steps.stop - steps.start
            for level, whole in zip(levels, buffers, strict=True):
                own = _from_step(whole, slot * size)
                kernel = self._weights(level, tensors.weights)["input_kernel"]
                product = [
                    *self._dropped(level, level.x, level.undropped, steps),
                    *self._project(rows(own.gates[:count]), level.x[steps], kernel),
                ]
                projected = lanes.add(self._product_lane(level.depth), product, done.get(slot))
                loop = self.kernels[0].run(count, own, Piece(steps.start, 0, resumes=index > 0))
                done[slot] = lanes.add(level.depth, loop, projected)
        yield from self.backend.side_by_side(lanes)

    def _product_lane(self, depth: int) -> int:
        return depth + self.layer.num_layers * (self.layer.num_layers <= SHALLOW)

    def backward(self, tensors: Tensors) -> Calls:
        levels, pieces, lanes = list(self._levels(tensors))[::-1], self._pieces(len(tensors.x)), Lanes()
        buffers = [self._buffers(level, tensors) for level in levels]
        for index, steps in enumerate(reversed(pieces)):
            arrived = None
            for level, whole in zip(levels, buffers, strict=True):
                piece = Piece(steps.start, 0, resumes=index > 0)
                loop = self.kernels[1].run(steps.stop - steps.start, _from_step(whole, steps.start), piece)
                looped = lanes.add(level.depth, loop, arrived)
                if level.dx is not None:
                    product = [
                        *self._input_gradient(level, tensors, whole, steps),
                        *self._dropped(level, level.dx, level.dx, steps),
                    ]
                    arrived = lanes.add(self._product_lane(level.depth), product, looped)
        for level, whole in zip(levels, buffers, strict=True):
            looped = lanes.last[level.depth]
            others, recurrent = self._weight_gradients(level, tensors, whole)
            lanes.add(level.depth, recurrent)
            lanes.add(self._product_lane(level.depth), others, looped)
        return self.backend.side_by_side(lanes)


def _from_step(buffers: Buffers, step: int) -> Buffers:
    """With the arrays that begin at a piece moved to this step."""
    arrays = {name: getattr(buffers, name) for name in ("gates", "saved", "dy")}
    return replace(buffers, **{name: one[step:] for name, one in arrays.items() if one is not None})
