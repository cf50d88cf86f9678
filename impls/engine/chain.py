"""A network as ops over buffers that are allocated once."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from layerbench.impls.base import GRAD, Arrays
from layerbench.impls.dtypes import HostArray, host_type
from layerbench.impls.engine.backend import Array, Backend, Calls
from layerbench.impls.engine.lanes import Lanes, Task
from layerbench.impls.engine.memory import Memory, Wiring
from layerbench.impls.engine.op import Layout, Op, Tensors
from layerbench.impls.engine.placement import MakeOp, Placement, place_ops
from layerbench.impls.layers import Network, Shape
from layerbench.impls.rounding import round_up

ALIGNMENT = 128
"""Each op's weights start at a multiple of this many values, as libraries' fastest kernels need."""
DATA_LANE, WEIGHTS_LANE = range(2)


@dataclass(frozen=True)
class Stage:
    """An op with its buffers. It covers the layers from `index` to `last`.

    An `idle` stage launches nothing, because its output is a view of its input. Where several layers read
    the output, `branches` are the gradients that they give, of which `tensors.dy` is the sum.
    """

    index: int
    last: int
    op: Op
    tensors: Tensors
    backend: Backend
    idle: bool = False
    branches: tuple[Array, ...] = ()

    def forward(self) -> Calls:
        if not self.idle:
            yield from self.op.forward(self.tensors)

    def backward(self) -> Calls:
        if self.branches:
            yield from self.backend.add_up(self.tensors.dy, self.branches)
        if not (self.idle or self.op.passes_dy) and self.tensors.dy is not None:
            yield from self.op.backward(self.tensors)

    def weight_gradients(self) -> Calls:
        if self.tensors.dy is not None:
            yield from self.op.weight_gradients(self.tensors)


def _joined(layouts: Mapping[int, Layout]) -> tuple[Layout, dict[int, slice]]:
    """One layout with the network's names, and each op's part of it."""
    starts = [0, *accumulate(round_up(layout.size, ALIGNMENT) for layout in layouts.values())]
    slots, parts = {}, {}
    for start, (index, layout) in zip(starts, layouts.items(), strict=False):
        parts[index] = slice(start, start + layout.size)
        for name, slot in layout.slots.items():
            later, _, rest = name.partition(".")
            full_name = f"{index + int(later)}.{rest}" if later.removeprefix("-").isdigit() else f"{index}.{name}"
            slots[full_name] = replace(slot, offset=start + slot.offset)
    return Layout(slots, starts[-1]), parts


class Chain:
    """The caller fills `inputs`, runs the calls of `forward` and `backward`, and reads `outputs`.

    Both are named as in `Problem`: in training, `grad.y` is an input. With `all_gradients`, so are the gradients of the
    final states, and those of `x` and the initial states are outputs. All weights lie in the one buffer `weights`, as
    `layout` says, and their gradients likewise in `dweights`. Padding in either is zero, and stays so.

    `fold` is as for `place_ops`. Where a batch norm is folded, `read_weights` gives the folded weights.
    """

    def __init__(
        self,
        backend: Backend,
        network: Network,
        make_op: MakeOp,
        training: bool,
        all_gradients: bool = False,
        seed: int = 0,
        fold: bool = True,
    ) -> None:
        self.backend, self.network, self._all_gradients = backend, network, all_gradients
        self._places = places = place_ops(backend, network, make_op, training, all_gradients, seed, fold)
        self._shapes = network.shapes()
        self.layout, self._parts = _joined({place.index: place.op.layout for place in places})
        self.statistics_layout, self._statistics_parts = _joined({place.index: place.op.statistics for place in places})
        self.weights = backend.zeros((self.layout.size,))
        self.dweights = backend.zeros((self.layout.size,)) if training else None
        self.statistics = backend.zeros((self.statistics_layout.size,), "wide")
        self.inputs = {
            name: backend.zeros(shape, "int" if name == "x" and network.takes_tokens else "value")
            for name, shape in network.input_shapes().items()
        }
        self.outputs: dict[str, Array] = {}
        self.lengths = None
        if network.lengths is not None:
            self.lengths = backend.zeros((len(network.lengths),), "int")
            backend.upload(self.lengths, np.array(network.lengths))
        self._step_flags = None
        if network.flags_in_use:
            self._step_flags = backend.zeros(network.input_shape[:2], "int")
            backend.upload(self._step_flags, network.step_flags())
        memory = Memory(places, self._shapes, self.inputs["x"])
        self._lag = memory.lag
        self._input_branches = tuple(region.view(network.input_shape) for region in memory.branches)
        if memory.dx:
            self.outputs[GRAD + "x"] = memory.dx.view(network.input_shape)
        self.stages = [self._stage(place, wiring) for place, wiring in zip(places, memory.wirings, strict=True)]
        self.outputs["y"] = self.stages[-1].tensors.y
        if memory.dy:
            self.inputs[GRAD + "y"] = memory.dy.view(network.output_shape)

    def _stage(self, place: Placement, wiring: Wiring) -> Stage:
        backend, index, op, shape = self.backend, place.index, place.op, place.output_shape
        shapes = [self._shapes[source] for source in place.sources]
        x, *others = (region.view(one) for region, one in zip(wiring.inputs, shapes, strict=True))
        dx, *dothers = (region and region.view(one) for region, one in zip(wiring.gradients, shapes, strict=True))
        states = {f"{index}.{name}": one for name, one in place.setting.layer.state_shapes(x.shape).items()}
        gradients = states if self._all_gradients else {}

        def added(to: dict[str, Array], pattern: str, shapes: Mapping[str, Shape]) -> tuple[Array, ...]:
            return tuple(to.setdefault(pattern.format(name), backend.zeros(one)) for name, one in shapes.items())

        tensors = Tensors(
            x=x,
            y=wiring.y.view(shape),
            weights=self.weights[self._parts[index]],
            scratch={name: region.view(region.shape) for name, region in wiring.scratch.items()},
            lengths=self.lengths if place.setting.variable_lengths else None,
            host_lengths=self.network.lengths_at(index),
            initial=tuple(self.inputs[name + "0"] for name in states),
            final=added(self.outputs, "{}", states),
            dy=wiring.dy and wiring.dy.view(shape),
            dx=dx,
            dweights=None if self.dweights is None else self.dweights[self._parts[index]],
            dinitial=added(self.outputs, GRAD + "{}0", gradients),
            dfinal=added(self.inputs, GRAD + "{}", gradients),
            statistics=self.statistics[self._statistics_parts[index]],
            step_flags=self._step_flags,
            others=tuple(others),
            dothers=tuple(dothers),
            more_dy=wiring.more_dy and wiring.more_dy.view(shape),
        )
        branches = tuple(region.view(shape) for region in wiring.branches)
        return Stage(index, place.last, op, tensors, backend, place.idle, branches)

    def forward(self) -> Calls:
        for stage in self.stages:
            yield from stage.forward()

    def backward(self) -> Calls:
        """With branches, the weights' gradients have a lane of their own, since only the update needs them."""
        lanes, deferred = Lanes(), dict[int, Task]()
        for time, stage in enumerate(reversed(self.stages)):
            task = lanes.add(DATA_LANE, stage.backward(), deferred.get(time - self._lag - 1))
            if stage.op.defers_weights:
                deferred[time] = lanes.add(WEIGHTS_LANE if self._lag else DATA_LANE, stage.weight_gradients(), task)
        yield from self.backend.side_by_side(lanes)
        if self._input_branches:
            yield from self.backend.add_up(self.outputs[GRAD + "x"], self._input_branches)

    def refresh(self) -> Calls:
        """For inference: what must run once after the weights or statistics change. `load` runs it."""
        for stage in self.stages:
            yield from stage.op.refresh(stage.tensors)

    def load(self, weights: Arrays) -> None:
        """From arrays that are named and shaped as `Network.weight_shapes()`."""
        weights = {**weights, **{name: one for place in self._places for name, one in place.folded(weights).items()}}
        for target, layout in ((self.weights, self.layout), (self.statistics, self.statistics_layout)):
            if layout.size:
                self.backend.upload(target, layout.pack(weights, host_type(self.backend.dtype)))
        for call in self.refresh():
            call()

    def read_weights(self) -> dict[str, HostArray]:
        download = self.backend.download
        return self.layout.views(download(self.weights)) | self.statistics_layout.views(download(self.statistics))

    def read_gradients(self) -> dict[str, HostArray]:
        return self.layout.views(self.backend.download(self.dweights))
