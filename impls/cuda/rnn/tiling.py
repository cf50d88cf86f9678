"""How one pass of a recurrent layer is divided among blocks and warps.

A `Recurrence` is the work, a `Tiling` is one way to divide it, and `Limits` describe the GPU. From those three,
`Geometry` derives the registers and shared memory needed, and whether they fit. geometry.cuh derives the same sizes in
the kernel, and recurrence.cu introduces the terms: group, cell, vector, product warp and cell warp.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

from layerbench.impls.dtypes import ITEM_BYTES, DType
from layerbench.impls.layers import GATES, Cell
from layerbench.impls.rounding import divide_up, round_up

Route = Literal["local", "cluster", "global"]
ROUTE_CODES: dict[Route, int] = {route: code for code, route in enumerate(get_args(Route))}
RING = 8
"""The steps that the global route's ring holds."""
PREFETCH_DEPTH = 4
"""How many turns ahead the cell warps prefetch their inputs."""
MAX_CHUNKS = 4
STRIP_TILE_BYTES = 16 * 64
REGISTER_FILE = 65536
MAX_REGISTERS = 255


@dataclass(frozen=True)
class Limits:
    """What a GPU offers the kernel.

    `clusters[n]` is how many clusters of n blocks can be resident at once, with one block on each multiprocessor.
    `shared_bytes` is the most that a block may have. `moves_registers` says whether there is `setmaxnreg`.
    """

    clusters: Mapping[int, int]
    shared_bytes: int
    moves_registers: bool = False


@dataclass(frozen=True)
class Recurrence:
    """One pass of one layer: all that a kernel is compiled for, apart from its tiling.

    In a wavefront it runs in pieces, and `share` layers divide the GPU's multiprocessors among themselves.
    """

    cell: Cell
    hidden: int
    batch: int
    directions: int
    dtype: DType
    backward: bool = False
    training: bool = False
    variable_lengths: bool = False
    states: bool = False
    step_flags: bool = False
    share: int = 1

    @property
    def sums_per_cell(self) -> int:
        """How many sums a cell reads from the product at each step."""
        return 1 if self.backward else GATES[self.cell]

    @property
    def values_per_cell(self) -> int:
        """How many values a cell adds to the vector at each step."""
        return GATES[self.cell] if self.backward else 1

    @property
    def gate_values(self) -> int:
        """How many values the gates of one step have."""
        return self.directions * self.batch * GATES[self.cell] * self.hidden

    @property
    def bias_gates(self) -> int:
        """As BIAS_GATES in arguments.cuh: a GRU's candidate gate keeps its two biases apart."""
        return 4 if self.cell == "gru" else GATES[self.cell]


@dataclass(frozen=True)
class Tiling:
    """A group of `blocks` blocks owns `chunks` × `rows` sequences, and each block the cells of `units` hidden units.

    `route` is how the vector reaches the blocks. With `split` > 1, a cluster of that many blocks shares its outputs,
    and each multiplies a part of the vector. Inside a block, warps divide the outputs (m) and the vector (k).
    On the global route, polling waits `poll_delay` cycles after the block has published. -1 is no wait.
    `shared_strips` of each warp's strips of weights lie in shared memory, for a matrix that the registers cannot hold.
    """

    route: Route
    blocks: int
    split: int
    units: int
    rows: int
    chunks: int
    warps_m: int
    warps_k: int
    poll_delay: int = -1
    shared_strips: int = 0

    @property
    def product_warps(self) -> int:
        return self.warps_m * self.warps_k

    @property
    def cluster(self) -> int:
        return self.blocks if self.route == "cluster" else self.split

    def __str__(self) -> str:
        place = "grid" if self.route == "global" else "cluster" if self.blocks > 1 else "block"
        split = f" split {self.split} ways" if self.split > 1 else ""
        size = f"{self.blocks} × {self.units} units{split}, {self.chunks} × {self.rows} rows"
        delayed = f", polling after {self.poll_delay} cycles" if self.poll_delay >= 0 else ""
        shared = f", {self.shared_strips} strips in shared memory" if self.shared_strips else ""
        return f"{place} of {size}, {self.warps_m} × {self.warps_k} warps{shared}{delayed}"


@dataclass(frozen=True)
class Registers:
    """How a block's registers are shared. `moved` says that the cell warps hand some to the product warps."""

    cell_warps: int
    cell: int
    product: int
    moved: bool


class Geometry:
    """The sizes that follow from a tiling on a device.

    A block's slice of the matrix is `m` × `k`, and its cells read `sums_per_row` sums for each sequence, each of
    which is added up from `sources` parts. A warp holds `tiles` of 16 outputs by `strips` of 64 bytes, and multiplies
    them by `columns` of 8 sequences. Of all the `groups` of blocks, `resident_groups` can run at once.
    """

    def __init__(self, work: Recurrence, tiling: Tiling, limits: Limits) -> None:
        self.work, self.tiling, self.limits, self.item = work, tiling, limits, ITEM_BYTES[work.dtype]
        self.sums_per_row = work.sums_per_cell * tiling.units
        self.m, self.k = (
            tiling.split * self.sums_per_row,
            tiling.blocks * work.values_per_cell * tiling.units // tiling.split,
        )
        self.tiles = divide_up(self.m, 16 * tiling.warps_m)
        self.strips = divide_up(self.k * self.item, 64 * tiling.warps_k)
        self.columns = divide_up(tiling.rows, 8)
        self.cells = tiling.rows * tiling.units
        self.sources = tiling.split * tiling.warps_k
        self.vector_bytes = tiling.warps_k * self.strips * tiling.rows * 64
        self.batch_groups = divide_up(work.batch, tiling.rows * tiling.chunks)
        self.groups = self.batch_groups * work.directions
        self.resident_groups = limits.clusters.get(tiling.cluster, 0) * tiling.cluster // tiling.blocks // work.share
        self.ring_bytes = RING * tiling.chunks * tiling.split * self.vector_bytes if tiling.route == "global" else 0

    def _product_registers(self, polled: int) -> int:
        """About what a product thread needs if it polls this many strips at once."""
        tiling = self.tiling
        if self.work.dtype == "fp32":
            sums, polling = 2 * self.tiles * tiling.rows + 12, 4 * divide_up(polled * tiling.rows, 8)
        else:
            overlapped = polled < self.strips or tiling.chunks > 2
            sums, polling = max(16, 4 * self.tiles * self.columns), 4 * polled * self.columns * (1 + overlapped)
        addresses = 11 + (tiling.split > 1) * self.tiles * (1 + self.tiles % 2)
        # Weights from shared memory pass through a few registers, or a whole strip's if several rows reuse them.
        passing = 8 * (self.tiles if self.work.dtype == "fp32" or self.columns > 1 else min(self.tiles, 2))
        weights = 8 * self.tiles * (self.strips - tiling.shared_strips) + passing * (tiling.shared_strips > 0)
        return weights + sums + addresses + (polling + 4 if tiling.route == "global" else 8)

    def _register_splits(self) -> Iterator[Registers]:
        """The ways to share a block's registers between the two kinds of warp, with the most cell warps first."""
        warps, most = self.tiling.product_warps, divide_up(self.cells, 32)
        per_cell = 12 + 2 * self.tiling.chunks + GATES[self.work.cell] * (3 + self.work.backward)
        per_cell += 2 * self.work.step_flags
        for cell_warps in dict.fromkeys(divide_up(most, divide_up(most, limit)) for limit in (8, 4, 2)):
            needed = 32 + per_cell * divide_up(most, cell_warps)
            # Each of a multiprocessor's four schedulers has a quarter of the registers, and hands them out in eights.
            rounds = divide_up(warps + cell_warps, 4)
            even = REGISTER_FILE // (128 * rounds) // 8 * 8
            if needed <= min(even, MAX_REGISTERS):
                yield Registers(cell_warps, min(even, MAX_REGISTERS), min(even, MAX_REGISTERS), moved=False)
            cell, cell_rounds = round_up(needed, 8), divide_up(cell_warps, 4)
            if self.limits.moves_registers and warps % 4 == 0 and cell < even < MAX_REGISTERS:
                product = (even * rounds - cell * cell_rounds) // (warps // 4) // 8 * 8
                yield Registers(4 * cell_rounds, cell, min(product, MAX_REGISTERS // 8 * 8), moved=True)

    @cached_property
    def _plan(self) -> tuple[Registers, int] | None:
        splits = list(self._register_splits())
        for batches in (1, 2, 3, 4, 8) if self.tiling.route == "global" else (1,):
            polled = divide_up(self.strips, batches)
            needed = self._product_registers(polled)
            if registers := next((split for split in splits if split.product >= needed), None):
                return registers, polled
        return None

    @property
    def registers(self) -> Registers:
        assert self._plan
        return self._plan[0]

    @property
    def polled(self) -> int:
        """How many strips a warp polls at once on the global route."""
        assert self._plan
        return self._plan[1]

    @property
    def threads(self) -> int:
        return 32 * (self.tiling.product_warps + self.registers.cell_warps)

    @property
    def shared_bytes(self) -> int:
        work, tiling, slots = self.work, self.tiling, 2 * self.tiling.chunks
        vectors = slots * self.vector_bytes
        if tiling.route == "global":
            vectors = (work.dtype == "fp32") * tiling.product_warps * self.polled * tiling.rows * 64
        sums = slots * self.sources * tiling.rows * (round_up(self.sums_per_row + 12, 16) - 12) * 4
        inputs = (6 if GATES[work.cell] > 1 else 2) if work.backward else GATES[work.cell]
        cell_words = (PREFETCH_DEPTH * (inputs + work.step_flags) + work.values_per_cell) * round_up(
            self.cells, 32 * self.registers.cell_warps
        )
        weights = tiling.product_warps * tiling.shared_strips * self.tiles * STRIP_TILE_BYTES
        return vectors + sums + 4 * cell_words + 3 * 8 * slots + weights

    def fits(self) -> bool:
        tiling, k_bytes = self.tiling, self.k * self.item
        # Only the data keeps polling warps in step, so each must have some. They wait for 16 bytes of it at a time.
        all_work = (tiling.warps_k - 1) * self.strips * 64 < k_bytes and (tiling.warps_m - 1) * self.tiles * 16 < self.m
        return (
            (tiling.route != "global" or (all_work and k_bytes % 16 == 0))
            and self.resident_groups > 0
            and self._plan is not None
            and self.shared_bytes <= self.limits.shared_bytes
        )
