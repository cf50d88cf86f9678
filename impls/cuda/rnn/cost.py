"""The autotuner's cost model: about how many cycles a step of the RNN kernel takes under a tiling.

Thousands of tilings fit a GPU, and only a few can be compiled and timed. The model need only rank the best among those.
It adds up a step's three phases (the product, the cells' work and the vector's travel), which overlap if there are
several chunks.
"""

import math
from dataclasses import dataclass

from layerbench.impls.cuda.rnn.tiling import STRIP_TILE_BYTES, Geometry, Limits, Recurrence
from layerbench.impls.dtypes import ITEM_BYTES
from layerbench.impls.rounding import divide_up

LIBRARY_LAUNCH = 7000
"""The cycles of one direction's step in cuDNN's standard algorithm, at the least, on an H100 from a CUDA graph."""
LIBRARY_PRODUCTS = {"fp16": 970, "bf16": 970, "tf32": 485, "fp32": 90}
"""The multiplications that it then does on each multiprocessor in a cycle."""
LARGE_PRODUCT = 1.5
"""How many times as fast it multiplies when all steps are in one product."""
MEMORY_BYTES = 15
"""What a multiprocessor reads or writes in a cycle, when all of them do."""
SMALL_PRODUCT = 1.8e6
"""The cycles, summed over the multiprocessors, of a product that is too small to keep a GPU busy."""
LIGHT_STEP = 2e7
"""The multiplications of a step that leaves room on the GPU for other work."""


@dataclass(frozen=True)
class Costs:
    """Cycles, fitted to the timings of many tilings on an H100 and an H200 by benchmarks/checks/fit_costs.py."""

    # Multiplying, and handing the sums over.
    product: float = 53
    mma: float = 8.5
    fma: float = 1.1
    fold: float = 2.1
    fragment: float = 2.7
    broadcast: float = 1.8
    sum_kib: float = 29
    sent_sum_kib: float = 67
    send: float = 3.5
    # The cell warps' work.
    cell: float = 120
    cell_repeat: float = 100
    source: float = 3.8
    cell_traffic: float = 240
    # The vector's travel within a cluster.
    cluster: float = 220
    piece: float = 0.93
    # Its travel on the global route.
    ring: float = 580
    poll: float = 240
    early_poll: float = 620
    polled_kib: float = 9.8
    crowded_kib: float = 9.5
    narrow_store: float = 180
    split_ring: float = 62


def _overlapped(a: float, b: float) -> float:
    """Two things that overlap, but never perfectly."""
    return float((a**3 + b**3) ** (1 / 3))


def _multiplying(geometry: Geometry, costs: Costs) -> float:
    tiling, warps = geometry.tiling, geometry.tiling.product_warps
    # A warp alone on its scheduler cannot keep it busy.
    per_scheduler, pieces = max(divide_up(warps, 4), 1.2), geometry.tiles * geometry.strips
    # Shared memory serves 128 bytes a cycle.
    weights = warps * geometry.tiles * tiling.shared_strips * STRIP_TILE_BYTES / 128
    if geometry.work.dtype == "fp32":
        arithmetic = per_scheduler * tiling.rows * (8 * costs.fma * pieces + costs.fold * geometry.tiles)
        arithmetic += costs.broadcast * warps * geometry.strips * tiling.rows + weights
    else:
        reading = costs.fragment * warps * geometry.strips * divide_up(tiling.rows, 2) * (tiling.route != "global")
        arithmetic = _overlapped(per_scheduler * 2 * costs.mma * pieces * geometry.columns, reading + weights)
    sum_kib = geometry.sources * tiling.rows * geometry.sums_per_row / 256
    if tiling.split == 1:
        return costs.product + arithmetic + costs.sum_kib * sum_kib
    runs = geometry.tiles * (1 if geometry.tiles % 2 == 0 and geometry.sums_per_row % 4 == 0 else 2)
    sending = costs.send * runs * min(tiling.rows, 2) * geometry.columns
    return costs.product + arithmetic + costs.sent_sum_kib * sum_kib + sending


def cycles(geometry: Geometry, costs: Costs = Costs()) -> float:
    work, tiling = geometry.work, geometry.tiling
    cell_warps = geometry.registers.cell_warps
    repeats = divide_up(geometry.cells, 32 * cell_warps) * (1.3 if cell_warps > 4 else 1)
    multiplying = _multiplying(geometry, costs)
    stepping = costs.cell + repeats * (
        costs.cell_repeat + costs.source * geometry.sources * (1 + (work.sums_per_cell > 1))
    )
    travel = costs.cluster * (tiling.cluster > 1)
    vector_bytes, span = geometry.k * geometry.item * tiling.rows, tiling.units * work.values_per_cell * geometry.item
    if tiling.route == "cluster":
        stepping += costs.piece * vector_bytes / math.gcd(span, 16)
    elif tiling.route == "global":
        crowd = min(geometry.groups, geometry.resident_groups) * tiling.blocks / geometry.limits.clusters[1]
        transfer = vector_bytes * tiling.warps_m / 1024 * (costs.polled_kib + costs.crowded_kib * crowd)
        batches = divide_up(geometry.strips, geometry.polled)
        if tiling.chunks > 2:
            multiplying = _overlapped(multiplying, costs.early_poll + costs.poll * (batches - 1) + transfer)
        else:
            multiplying += costs.poll * batches + transfer
        travel += costs.ring + costs.narrow_store * (span % 32 != 0)
        multiplying += costs.split_ring * (tiling.split > 2)
    turn = _overlapped(multiplying, stepping + costs.cell_traffic * repeats)
    waves = divide_up(geometry.groups, geometry.resident_groups)
    return waves * _overlapped(tiling.chunks * turn * (tiling.chunks > 1), multiplying + stepping + travel)


def input_cycles(work: Recurrence, inputs: int, limits: Limits) -> float:
    """About what cuBLAS takes for one step's share of the input's product."""
    multiplying = work.gate_values * inputs / (LARGE_PRODUCT * LIBRARY_PRODUCTS[work.dtype])
    moving = (work.gate_values + work.batch * inputs) * ITEM_BYTES[work.dtype] / MEMORY_BYTES
    return max(multiplying, moving) / limits.clusters[1]


def library_cycles(work: Recurrence, limits: Limits) -> float:
    """About what a step takes in a library that launches a product and a pointwise kernel for it."""
    each = work.hidden / LIBRARY_PRODUCTS[work.dtype] + 3 * ITEM_BYTES[work.dtype] / MEMORY_BYTES
    return work.directions * LIBRARY_LAUNCH + work.gate_values * each / limits.clusters[1]


def gains_by_branching(work: Recurrence, steps: int, layers: int) -> bool:
    """Whether the gradients' products should run beside each other, and beside the loop of the layer below.

    Large ones only compete, and in 32 bits they lose up to a tenth by dividing cuBLAS's workspace.
    """
    step = work.gate_values * work.hidden
    small = steps * step / (LARGE_PRODUCT * LIBRARY_PRODUCTS[work.dtype]) <= SMALL_PRODUCT
    return small or (layers > 1 and step <= LIGHT_STEP)
