"""Which tilings are worth trying: all that fit the device, ranked by their estimated time."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, astuple, replace
from itertools import product

from layerbench.impls.base import refusal
from layerbench.impls.cuda.rnn.cost import Costs, cycles
from layerbench.impls.cuda.rnn.tiling import (
    MAX_CHUNKS,
    MAX_REGISTERS,
    STRIP_TILE_BYTES,
    Geometry,
    Limits,
    Recurrence,
    Route,
    Tiling,
)
from layerbench.impls.dtypes import ITEM_BYTES
from layerbench.impls.layers import GATES
from layerbench.impls.rounding import divide_up, round_up
from layerbench.impls.tuning.autotune_cache import AutotuneCache

REGISTER_SLICE_BYTES = 192 << 10
"""The most that a block's registers hold of the weights."""
WARP_COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12)
MAX_HIDDEN = 4096
"""Far past what any GPU's registers and shared memory hold. It spares the planner a pointless search."""
POLL_DELAY = 100
"""Autotuning nearly always picks this for a grid of one chunk, and mostly no delay for more chunks."""


def _slice_bytes(work: Recurrence, units: int) -> int:
    return units * work.hidden * GATES[work.cell] * ITEM_BYTES[work.dtype]


def _cuts(work: Recurrence, limits: Limits, most_slice_bytes: int) -> Iterator[tuple[Route, int, int, int]]:
    """Each way to share the hidden units: route, blocks, split and units."""
    most = limits.clusters[1]
    sizes = {round_up(divide_up(work.hidden, blocks), step) for blocks in range(1, most + 1) for step in (2, 4, 8, 16)}
    for units in sorted(sizes):
        blocks = divide_up(work.hidden, units)
        if _slice_bytes(work, units) > most_slice_bytes:
            break
        if blocks == 1:
            yield "local", 1, 1, units
            continue
        if blocks in limits.clusters:
            yield "cluster", blocks, 1, units
            if work.backward:
                yield "local", blocks, blocks, units
        for split in (1, 2, 4, 8):
            if split in limits.clusters and split < blocks:
                yield "global", round_up(blocks, split), split, units


def _batchings(work: Recurrence, resident: int) -> set[tuple[int, int]]:
    """Rows and chunks that spread the batch evenly over the groups that can run at once, in as few waves as will do."""
    most, batchings = 8 if work.dtype == "fp32" else 24, set()
    for chunks in range(1, MAX_CHUNKS + 1):
        for limit in (4, 8, 16, most):
            waves = divide_up(divide_up(work.batch, min(limit, most) * chunks) * work.directions, resident)
            rows = divide_up(work.batch, max(1, waves * resident // work.directions) * chunks)
            if rows <= most and rows * (chunks - 1) < work.batch:
                batchings.add((rows, chunks))
    return batchings


def _warp_shapes(whole: Geometry) -> Iterator[tuple[int, int]]:
    """Ways to divide a block's slice, other than those that only add idle warps or padding."""
    for warps_m, warps_k in product(range(1, max(WARP_COUNTS) + 1), repeat=2):
        warps, tiles, strips = warps_m * warps_k, divide_up(whole.tiles, warps_m), divide_up(whole.strips, warps_k)
        needed = divide_up(whole.tiles, tiles) * divide_up(whole.strips, strips)
        # Registers can be moved only among whole sets of four warps, which may be worth an idle one.
        if warps in WARP_COUNTS and warps in (needed, round_up(needed, 4)):
            yield warps_m, warps_k


def _placements(geometry: Geometry, with_shared: bool) -> Iterator[Geometry]:
    """The ways to place a tiling's weights that fit. More of them in shared memory leave more registers for polling."""
    work, tiling, limits = geometry.work, geometry.tiling, geometry.limits
    least = max(0, geometry.strips - MAX_REGISTERS // (8 * geometry.tiles))
    most = limits.shared_bytes // (tiling.product_warps * geometry.tiles * STRIP_TILE_BYTES) if with_shared else 0
    polled = 0
    for count in range(least, min(most, geometry.strips) + 1):
        placed = Geometry(work, replace(tiling, shared_strips=count), limits) if count else geometry
        if placed.fits() and placed.polled > polled:
            polled = placed.polled
            yield placed


def tilings(
    work: Recurrence, limits: Limits, with_shared: bool = False, least_slice_bytes: int = 0
) -> Iterator[Geometry]:
    """`with_shared` lets a part of the weights lie in shared memory. A block holds over `least_slice_bytes` of them."""
    for route, blocks, split, units in _cuts(work, limits, REGISTER_SLICE_BYTES + with_shared * limits.shared_bytes):
        whole = Geometry(work, Tiling(route, blocks, split, units, 1, 1, 1, 1), limits)
        if whole.resident_groups and _slice_bytes(work, units) > least_slice_bytes:
            for batching, warps in product(sorted(_batchings(work, whole.resident_groups)), _warp_shapes(whole)):
                tiling = Tiling(route, blocks, split, units, *batching, *warps)
                yield from _placements(Geometry(work, tiling, limits), with_shared)


def _likeness(a: Tiling, b: Tiling) -> float:
    """The share by which choosing `b` makes `a` look slower: the longer they agree, the less `a` has to add."""
    if (a.route, a.split) != (b.route, b.split):
        return 0.0
    agreements = (a.blocks == b.blocks, a.chunks == b.chunks, a.product_warps == b.product_warps, False)
    return 0.02 + 0.04 * agreements.index(False)


def _varied_best(geometries: Iterable[Geometry], count: int) -> list[Tiling]:
    """The most promising tilings, with variety enough to survive the estimate's errors."""
    ranked = sorted(((cycles(one), one.tiling) for one in geometries), key=lambda pair: pair[0])
    ranked = [pair for pair in ranked[:2000] if pair[0] <= 2 * ranked[0][0]]
    chosen: list[Tiling] = []
    while ranked and len(chosen) < count:
        best = min(ranked, key=lambda pair: pair[0] * (1 + sum(_likeness(pair[1], other) for other in chosen)))
        ranked.remove(best)
        chosen.append(best[1])
    return chosen


def shortlist(work: Recurrence, limits: Limits, count: int) -> list[Tiling]:
    """The tilings to time: `count`, and two more for a matrix that fills the GPU. Empty if none fits."""
    if work.hidden > MAX_HIDDEN:
        return []
    chosen = _varied_best(tilings(work, limits), count)
    if not chosen:
        return _varied_best(tilings(work, limits, with_shared=True), count)
    best = Geometry(work, chosen[0], limits)
    if best.tiling.route == "global" and best.groups > best.resident_groups == 1:
        # The batch takes several launches. With shared memory a group needs fewer blocks, so two may run at once.
        larger = tilings(work, limits, with_shared=True, least_slice_bytes=REGISTER_SLICE_BYTES)
        chosen += _varied_best(larger, min(count, 2))
    return chosen


def estimated_tiling(work: Recurrence, limits: Limits) -> Tiling:
    """The best by the cost model. Raises Unsupported. Listing takes tenths of a second, so this is kept on disk."""
    entry = AutotuneCache("estimates", [asdict(work), asdict(limits), astuple(Costs())])
    if (known := entry.recall(lambda stored: Tiling(**stored))) and Geometry(work, known, limits).fits():
        return known
    if not (found := shortlist(work, limits, 1)):
        sizes = f"hidden size {work.hidden} in {work.dtype}"
        raise refusal("size", f"The recurrent weights of {sizes} do not fit in this GPU's registers.")
    # Any others have weights in shared memory, which the cost model ranks better than they time.
    best = found[0]
    if best.route == "global" and best.chunks == 1:
        best = replace(best, poll_delay=POLL_DELAY)
    entry.remember(asdict(best))
    return best
