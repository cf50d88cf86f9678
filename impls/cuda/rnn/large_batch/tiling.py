"""How the large-batch kernel divides a pass, what that needs of the GPU, and which ways are worth timing.

kernel.cu introduces the terms: slice, group and piece.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product, starmap

from layerbench.impls.cuda.rnn.tiling import MAX_REGISTERS, REGISTER_FILE, Limits, Recurrence
from layerbench.impls.dtypes import ITEM_BYTES
from layerbench.impls.layers import GATES
from layerbench.impls.rounding import divide_up, round_up

ROWS, THREADS = 64, 128
"""Of one warpgroup."""
MAX_WARPGROUPS = 4
MAX_WIDTH = 128
"""The most columns of one product in warpgroup_ptx.cuh."""
UNITS = (8, 16, 24, 32, 40, 48, 64)
WINDOWS = (16, 12, 8, 6, 4)
PIECE_BYTES = 16
LEAST_BATCH = 64
"""Sequences in both directions, below which wgmma's rows would be mostly empty."""


@dataclass(frozen=True)
class BatchCosts:
    """Cycles on an H100, fitted to what `benchmarks/checks/large_batches.py --tilings 8` prints.

    They typically miss a forward pass by a tenth, and a backward one by a third. A pair has one for each pass.
    """

    step: float = 620
    window: tuple[float, float] = (143, 214)
    unit_byte: float = 14.2
    """The cells' formulas, which cost twice as much in tf32 as in 16 bits."""
    stored_byte: float = 0.067
    narrow_byte: float = 0.037
    """More for each byte that is stored, where a lane's runs are 8 bytes long."""
    exchanged_byte: tuple[float, float] = (0.0126, 0.125)
    overlap: float = 0.5
    """The share of its arithmetic that each further warpgroup hides behind the others'."""


@dataclass(frozen=True)
class BatchTiling:
    """A block owns `units` hidden units, and each of its warpgroups `rows` sequences."""

    units: int
    warpgroups: int
    rows: int

    def __str__(self) -> str:
        return f"large-batch grid of {self.units} units and {self.warpgroups} × {self.rows} rows a block"


@dataclass(frozen=True)
class Plan:
    """What a thread spends its spare registers on: kernel.cu's WINDOW, CHUNK and AHEAD."""

    window: int
    chunk: int
    ahead: int


class BatchGeometry:
    """The sizes that follow from a tiling on a device. `inputs` is the input's width if the kernel multiplies it."""

    def __init__(self, work: Recurrence, inputs: int, tiling: BatchTiling, limits: Limits) -> None:
        self.work, self.inputs, self.tiling, self.limits = work, inputs, tiling, limits
        self.item, self.gates = ITEM_BYTES[work.dtype], GATES[work.cell]
        self.slices = divide_up(work.hidden, tiling.units)
        self.threads = THREADS * tiling.warpgroups
        self.batch_groups = divide_up(work.batch, tiling.rows * tiling.warpgroups)
        self.groups = self.batch_groups * work.directions
        self.resident_groups = limits.clusters[1] // self.slices
        # One wgmma takes 32 bytes of each row, and the input is read 64 bytes at a time.
        self.pieces = self.slices * tiling.units * self.item // 32
        self.input_pieces = 2 * divide_up(inputs * self.item, 64)
        boxes = self.slices if work.backward else 1
        self.ring_bytes = 2 * boxes * self.pieces * PIECE_BYTES * self.threads
        biases = 0 if work.backward else 4 * work.bias_gates * tiling.units
        self.shared_bytes = 32 * (self.input_pieces + self.pieces) * self.gates * tiling.units + biases

    def _registers(self, plan: Plan) -> int:
        """About what a thread needs. `cells` registers hold a float for each of its cells, and `words` a value."""
        work, cells, words = self.work, self.tiling.units // 2, self.tiling.units * self.item // 8
        skips = work.step_flags or work.variable_lengths
        keeps_h = skips or work.cell == "gru"
        held = 32 + 8 * (skips + work.backward) + cells * ((work.cell == "lstm") + keeps_h)
        if not work.backward:
            projected = 0 if self.inputs else self.gates * words // 2
            return held + work.bias_gates * cells + max(8 * plan.window, projected, 36)
        # Backward has three phases: the cells' formulas, the products, and gathering the parts of dh.
        run_words, operands, dh = words // self._runs, self.gates * words, cells * (not keeps_h)
        reads = run_words * (6 if self.gates > 1 else 2)
        stepping = max(operands + reads, min(plan.ahead + 1, self._runs) * reads + dh) + 24
        gathering = plan.ahead * reads + dh + 8 * plan.window
        return held + work.bias_gates * self._runs // 2 + max(stepping, operands + plan.chunk * cells, gathering)

    @property
    def _runs(self) -> int:
        """How many runs of cells a lane has in both its sequences, as cells_of_lane.cuh cuts them."""
        size = self.tiling.units * self.item // 4
        return 2 * size // (16 if size % 16 == self.work.hidden * self.item % 16 == 0 else 8)

    @cached_property
    def plan(self) -> Plan | None:
        """The first that the registers allow, in the order of its fields."""
        most = min(MAX_REGISTERS, REGISTER_FILE // self.threads // 8 * 8)
        # Two windows are under way at once, so a larger one than half of the pieces gains nothing.
        half = round_up(divide_up(max(self.pieces, self.input_pieces), 2), 2)
        chunks = min(self.slices, MAX_WIDTH // self.tiling.units) if self.work.backward else 1
        aheads = self._runs if self.work.backward else 1
        options = product((min(window, half) for window in WINDOWS), range(chunks, 0, -1), range(aheads, 0, -1))
        return next((plan for plan in starmap(Plan, options) if self._registers(plan) <= most), None)

    def fits(self) -> bool:
        """A lane reads its units 8 bytes at a time or more, and the input 16."""
        work = self.work
        return (
            self.limits.moves_registers
            and work.dtype in ("fp16", "bf16", "tf32")
            and self.tiling.units * self.item % 32 == work.hidden * self.item % 8 == self.inputs * self.item % 16 == 0
            and self.shared_bytes <= self.limits.shared_bytes
            and self.resident_groups > 0
            and self.plan is not None
        )

    def cycles(self) -> float:
        """Roughly, for a step. The warpgroups' arithmetic partly overlaps, and their traffic does not."""
        assert self.plan
        costs, tiling, work, pieces = BatchCosts(), self.tiling, self.work, self.input_pieces + self.pieces
        span = tiling.units * self.item
        windows = divide_up(self.pieces, self.plan.window) + divide_up(self.input_pieces, self.plan.window)
        waiting = costs.step + costs.window[work.backward] * windows
        arithmetic = pieces * max(self.gates * tiling.units, 32) / 2 + costs.unit_byte * span
        arrays = (self.gates + 2) * (work.training + work.backward) + self.gates * (not (self.inputs or work.backward))
        stored = arrays * span * (costs.stored_byte + costs.narrow_byte * (self._runs * 32 > span))
        traffic = tiling.rows * (stored + 32 * pieces * costs.exchanged_byte[work.backward])
        busy = tiling.warpgroups * (arithmetic + traffic) - (tiling.warpgroups - 1) * costs.overlap * arithmetic
        return divide_up(self.groups, self.resident_groups) * (waiting + busy)


def geometries(work: Recurrence, inputs: int, limits: Limits) -> Iterator[BatchGeometry]:
    """All that fit, or none for a small batch.

    Each spreads the batch evenly over the groups that can run at once, in the fewest launches.
    """
    if work.batch * work.directions < LEAST_BATCH:
        return
    for units, warpgroups in product(UNITS, range(1, MAX_WARPGROUPS + 1)):
        full = BatchGeometry(work, inputs, BatchTiling(units, warpgroups, ROWS), limits)
        if full.fits():
            groups = round_up(full.groups, full.resident_groups) // work.directions
            rows = round_up(divide_up(work.batch, groups * warpgroups), 2)
            yield BatchGeometry(work, inputs, BatchTiling(units, warpgroups, rows), limits)


def shortlist(work: Recurrence, inputs: int, limits: Limits, count: int) -> list[BatchGeometry]:
    """The most promising."""
    return sorted(geometries(work, inputs, limits), key=BatchGeometry.cycles)[:count]
