"""Which op covers which layers of a network. Fusion stops at forks and joins, but for a residual add."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from layerbench.impls.base import Arrays
from layerbench.impls.dtypes import HostArray
from layerbench.impls.engine.backend import Backend
from layerbench.impls.engine.op import Op, Setting
from layerbench.impls.folding import foldable, folded_weights
from layerbench.impls.layers import (
    INPUT,
    BatchNorm,
    Conv1D,
    Conv2D,
    Edges,
    Join,
    Network,
    Shape,
    residual_adds,
    sole_readers,
)

MakeOp = Callable[[Setting[Any]], Op]


@dataclass(frozen=True)
class Placement:
    """An op that covers the layers from `index` to `last`.

    `sources` are the layers whose outputs it reads, and `wanted` says which of those need a gradient. `norm` is a batch
    norm after the first layer that is folded into that layer's weights, so that the op knows nothing of it.
    `shortcut` is an earlier convolution that the op has taken in, and which therefore has no place of its own.
    """

    index: int
    last: int
    setting: Setting[Any]
    op: Op
    sources: tuple[int, ...]
    wanted: tuple[bool, ...]
    output_shape: Shape
    norm: BatchNorm | None = None
    shortcut: "Placement | None" = None

    @property
    def idle(self) -> bool:
        """Whether its output is a view of its input. The network's own input and output never share memory."""
        return (
            self.op.is_view and self.index > 0 and math.prod(self.output_shape) == math.prod(self.setting.input_shape)
        )

    def folded(self, weights: Arrays) -> dict[str, HostArray]:
        """The kernel and bias that do the batch norm's work too, from the network's weights and under its names."""
        own = folded_weights(self.index, self.norm, weights) if self.norm else {}
        return own | self.shortcut.folded(weights) if self.shortcut else own


def _run_ends(edges: Edges) -> list[int]:
    """For each layer, the last one that follows it with no fork or join between them."""
    sole, ends = sole_readers(edges), list(range(len(edges)))
    for index in reversed(range(1, len(edges))):
        if index in sole and len(edges[index]) == 1:
            ends[index - 1] = ends[index]
    return ends


def _shortcut(placements: list[Placement], edges: Edges, add: int) -> Placement | None:
    """The convolution, with nothing fused after it, that only this residual add reads."""
    for place in placements:
        if place.last in edges[add] and isinstance(place.setting.layer, Conv1D | Conv2D) and place.op.span == 1:
            return place if sum(place.last in sources for sources in edges) == 1 else None
    return None


def place_ops(
    backend: Backend,
    network: Network,
    make_op: MakeOp,
    training: bool,
    all_gradients: bool,
    seed: int = 0,
    fold: bool = True,
) -> list[Placement]:
    """The network's ops, in order. `all_gradients` is as for `Chain`.

    With `fold`, inference on a network with branches folds each batch norm into a convolution just before it.
    """
    layers, edges, shapes, flags = network.layers, network.sources, network.shapes(), network.flags_in_use
    ends, adds, branched = _run_ends(edges), residual_adds(network), network.edges is not None
    norms = foldable(network) if fold and not training else {}
    placements: list[Placement] = []
    has_gradient = {INPUT: training and all_gradients and not network.takes_tokens}
    for index, (_, layer, shape) in enumerate(network.walk()):
        if placements and index <= placements[-1].last:
            continue
        end, norm = ends[index], norms.get(index)
        following = layers[index + 1 : end + 1]
        if norm:
            assert isinstance(layer, Conv1D | Conv2D)
            layer, following = replace(layer, bias=True), following[1:]
        shortcut = _shortcut(placements, edges, end + 1) if end + 1 in adds else None
        setting = Setting(
            backend=backend,
            layer=layer,
            input_shape=shape,
            training=training,
            variable_lengths=network.lengths_at(index) is not None and not flags,
            seed=seed + index,
            following=following,
            wants_dx=any(has_gradient[source] for source in edges[index]),
            step_flags=flags,
            index=index,
            branched=branched,
            joined=tuple(shapes[source] for source in edges[index]) if isinstance(layer, Join) else (),
            residual=layers[end + 1 : ends[end + 1] + 1] if end + 1 in adds else (),
            shortcut=shortcut.setting if shortcut else None,
        )
        op = make_op(setting)
        last = index + op.span - 1 + (norm is not None)
        sources = edges[index] + (tuple(source for source in edges[end + 1] if source != end) if last > end else ())
        shortcut = shortcut if op.takes_shortcut else None
        if shortcut:
            placements.remove(shortcut)
            sources = edges[index] + shortcut.sources
        wanted = tuple(has_gradient[source] for source in sources)
        placements.append(Placement(index, last, setting, op, sources, wanted, shapes[last], norm, shortcut))
        # The gradient of these weights comes back through every later op.
        has_gradient[last] = training and (any(wanted) or op.layout.size > 0)
    return placements
