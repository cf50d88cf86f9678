"""The memory of the tensors between ops, and of their short-lived scratch: when each is in use, and where it lies.

Time is counted in ops. Of n, op k runs forward at time k, and backward at time 2n - 1 - k.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from layerbench.impls.engine.arena import pack
from layerbench.impls.engine.backend import Array, Backend, Kind
from layerbench.impls.engine.placement import Placement
from layerbench.impls.layers import INPUT, Shape

LAG = 4
"""In a network with branches, an op's `weight_gradients` may run beside the backward passes of this many more ops."""


@dataclass(eq=False)
class Region:
    """A tensor's memory, which its views share. It is written at time `first`, and read until `last`."""

    shape: Shape
    first: float
    last: float = 0
    kind: Kind = "value"
    array: Array = None

    def read_at(self, time: float) -> "Region":
        self.last = max(self.last, time)
        return self

    def view(self, shape: Shape) -> Array:
        return self.array.reshape(shape)


@dataclass
class Wiring:
    """An op's tensors. `gradients` has one for each of `inputs`, or None if that is not wanted.

    At a fork, `dy` is the sum of the `branches`, which are the gradients from each reader of the output. An op that
    sums two itself has them as `dy` and `more_dy`.
    """

    inputs: list[Region]
    y: Region
    dy: Region | None = None
    more_dy: Region | None = None
    branches: list[Region] = field(default_factory=list)
    gradients: list[Region | None] = field(default_factory=list)
    scratch: dict[str, Region] = field(default_factory=dict)


class Memory:
    """The regions of a whole network, each with its flat `array`. `wirings` has each op's.

    `dy` is the gradient of the output. `dx` is that of the input, and is the sum of `branches` if there are any.
    """

    def __init__(self, placements: Sequence[Placement], shapes: dict[int, Shape], x: Array) -> None:
        setting = placements[0].setting
        self._backend, self._branched, self.lag = setting.backend, setting.branched, LAG if setting.branched else 0
        self._regions: list[Region] = []
        self.wirings: list[Wiring] = []
        outputs = {INPUT: Region(x.shape, -1, array=x)}
        for time, place in enumerate(placements):
            inputs = [outputs[source].read_at(time) for source in place.sources]
            outputs[place.last] = inputs[0] if place.idle else self._region(place.output_shape, time)
            scratch = self._scratch(place, time, 2 * len(placements) - 1 - time)
            self.wirings.append(Wiring(inputs, outputs[place.last], gradients=[None] * len(inputs), scratch=scratch))
        self.wirings[-1].y.read_at(math.inf)
        self.dy: Region | None = None
        self.dx: Region | None = None
        self.branches: list[Region] = []
        if setting.training:
            self._wire_backward(placements, shapes)
        passing = [region for wiring in self.wirings for region in wiring.scratch.values() if region.array is None]
        _share_an_arena(self._backend, passing + self._regions if self._branched else passing)
        if not self._branched:
            _allocate_for_chain(self._backend, self._regions, setting.training)

    def _region(self, shape: Shape, time: float) -> Region:
        self._regions.append(Region(shape, time, time))
        return self._regions[-1]

    def _scratch(self, place: Placement, forward: int, backward: int) -> dict[str, Region]:
        spans = {"forward": (forward, forward), "backward": (backward, backward), "step": (-1, math.inf)}
        spans["weights"], regions = (backward, backward + self.lag), {}
        for name, buffer in place.op.scratch(place.setting.input_shape[0]).items():
            own = self._backend.zeros(buffer.shape, buffer.kind) if buffer.life == "step" else None
            regions[name] = Region(buffer.shape, *spans[buffer.life], buffer.kind, own)
        return regions

    def _sum(self, parts: list[Region], time: float) -> tuple[Region, list[Region]]:
        """A gradient, and the parts to add up for it if there are several."""
        for part in parts:
            part.read_at(time)
        return (parts[0], []) if len(parts) == 1 else (self._region(parts[0].shape, time), parts)

    def _wire_backward(self, placements: Sequence[Placement], shapes: dict[int, Shape]) -> None:
        # The caller may fill it once, before any step.
        self.dy = self._region(placements[-1].output_shape, -1).read_at(math.inf)
        arrived: dict[int, list[Region]] = defaultdict(list, {placements[-1].last: [self.dy]})
        for time, (place, wiring) in enumerate(zip(placements[::-1], self.wirings[::-1], strict=True), len(placements)):
            op = place.op
            if not (any(place.wanted) or op.layout.size):
                continue
            parts, until = arrived.pop(place.last), time + self.lag * op.defers_weights
            if op.sums_dy and len(parts) == 2:
                wiring.more_dy = parts.pop().read_at(time)
            wiring.dy, wiring.branches = self._sum(parts, time)
            wiring.dy.read_at(until)
            shared = wiring.dy if place.idle or op.passes_dy else None
            if shared is None:
                saved = {"x": wiring.inputs[:1], "others": wiring.inputs[1:], "y": [wiring.y]}
                for region in (region for name in op.saved for region in saved[name]):
                    region.read_at(until)
                shared = self._region(place.output_shape, time) if op.shares_dx else None
            for position, (source, wanted) in enumerate(zip(place.sources, place.wanted, strict=True)):
                if wanted or op.needs_dx:
                    wiring.gradients[position] = gradient = shared or self._region(shapes[source], time)
                    arrived[source] += [gradient] if wanted else []
        if arrived[INPUT]:
            self.dx, self.branches = self._sum(arrived[INPUT], 2 * len(placements))
            self.dx.read_at(math.inf)


def _share_an_arena(backend: Backend, regions: Sequence[Region]) -> None:
    """One allocation, whose bytes serve again once their last reader has run."""
    types = {kind: backend.zeros((0,), kind).dtype for kind in {region.kind for region in regions}}
    sizes = [math.prod(region.shape) * types[region.kind].itemsize for region in regions]
    offsets, total = pack(sizes, [(region.first, region.last) for region in regions])
    arena = backend.zeros((total,), "byte")
    for region, offset, size in zip(regions, offsets, sizes, strict=True):
        region.array = arena[offset : offset + size].view(types[region.kind])


def _allocate_for_chain(backend: Backend, regions: Sequence[Region], training: bool) -> None:
    """A chain shares buffers only in inference, and only between tensors of one shape."""
    holders: list[Region] = []
    for region in regions:
        free = (one for one in holders if one.last < region.first and one.shape == region.shape)
        if not training and (former := next(free, None)):
            holders.remove(former)
            region.array = former.array
        else:
            region.array = backend.zeros((math.prod(region.shape),))
        holders.append(region)
