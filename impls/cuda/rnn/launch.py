"""Compiling and launching the persistent RNN kernel for one pass of one layer, under a given tiling.

This is the Python side of the kernel's interface: its macros (`defines`) and its arguments (`Buffers`).
"""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import NamedTuple

import numpy as np

from layerbench.impls.cuda.rnn.tiling import RING, ROUTE_CODES, Geometry, Recurrence, Tiling
from layerbench.impls.engine.backend import Array, Call, Calls
from layerbench.impls.engine.gpu import GpuBackend
from layerbench.impls.layers import GATES, StepFlag
from layerbench.impls.rounding import divide_up
from layerbench.impls.runtime.driver import Options
from layerbench.impls.runtime.nvrtc import CELL_CODES, Defines, codes

SOURCE = Path(__file__).parent / "recurrence.cu"
COMPILED_IN = ("blocks", "split", "units", "rows", "chunks", "warps_m", "warps_k", "shared_strips")
MAX_GRID_ROWS = 65535
FLAG_DEFINES = {f"FLAG_{flag.name}": flag.value for flag in StepFlag}


@dataclass(frozen=True)
class Buffers:
    """The pointers of `Arguments` in arguments.cuh, in the same order. It gives each one's shape and meaning."""

    recurrent_weights: Array
    input_bias: Array | None
    recurrent_bias: Array | None
    lengths: Array | None
    step_flags: Array | None
    gates: Array
    saved: Array | None
    entering_h: Array | None
    y: Array
    h0: Array | None = None
    c0: Array | None = None
    h: Array | None = None
    c: Array | None = None
    dy: Array | None = None
    dh: Array | None = None
    dc: Array | None = None
    dh0: Array | None = None
    dc0: Array | None = None
    dgates_at_h0: Array | None = None
    dbias_partials: Array | None = None
    carried_states: Array | None = None
    ring_buffer: Array | None = None


class Piece(NamedTuple):
    """The part of a sequence that one launch takes, as in arguments.cuh."""

    forward_start: int
    reverse_start: int
    resumes: bool


WHOLE = Piece(0, 0, False)


def kernel_name(work: Recurrence) -> str:
    return f"persistent_{work.cell}_{'backward' if work.backward else 'forward'}"


def layer_defines(work: Recurrence) -> Defines:
    """Neither the length nor the batch size is among them."""
    return {
        "CELL": CELL_CODES[work.cell],
        "HIDDEN": work.hidden,
        "DIRECTIONS": work.directions,
        "BACKWARD": int(work.backward),
        "TRAINING": int(work.training),
        "VARIABLE": int(work.variable_lengths),
        "STATES": int(work.states and work.backward),
        "FLAGGED": int(work.step_flags),
        **FLAG_DEFINES,
    }


def defines(geometry: Geometry) -> Defines:
    work, tiling, registers = geometry.work, geometry.tiling, geometry.registers
    return {
        "KERNEL": kernel_name(work),
        **layer_defines(work),
        **codes(ROUTE_CODES),
        "ROUTE": ROUTE_CODES[tiling.route],
        **{name.upper(): getattr(tiling, name) for name in COMPILED_IN},
        "IN_PIECES": int(work.share > 1 or not work.training),
        "CELL_WARPS": registers.cell_warps,
        "CELL_REGISTERS": registers.cell * registers.moved,
        "PRODUCT_REGISTERS": registers.product * registers.moved,
        "POLLED_STRIPS": geometry.polled,
        "RING": RING,
        # The fence came with clusters, in sm_90. So `clusters=False` runs the ring as an older GPU does.
        "ACQUIRE_FENCE": int(len(geometry.limits.clusters) > 1),
        "SHARED_BYTES": geometry.shared_bytes,
    }


def trial_buffers(backend: GpuBackend, work: Recurrence, steps: int) -> Buffers:
    """Zeroed buffers to time a kernel on. The caller adds those whose size depends on the kernel."""
    gates, state = GATES[work.cell], work.directions * work.batch * work.hidden
    lengths = backend.zeros((work.batch,), "int")
    backend.upload(lengths, np.full(work.batch, steps))
    sizes = {
        "recurrent_weights": work.directions * gates * work.hidden**2,
        "gates": steps * gates * state,
        "dgates_at_h0": gates * state,
        "h0": state,
    }
    sizes |= dict.fromkeys(("saved", "entering_h", "y", "dy"), steps * state)
    arrays = {name: backend.zeros((size,)) for name, size in sizes.items()}
    flags = backend.zeros((steps, work.batch), "int")
    return Buffers(input_bias=None, recurrent_bias=None, lengths=lengths, step_flags=flags, **arrays)


@dataclass(frozen=True)
class Grid:
    """A pass's `groups` of `blocks` blocks, of which one launch takes `at_once`.

    Each group exchanges its vector through `ring_bytes` of global memory, which start as `ring_fill`. The backward pass
    leaves the biases' gradients in `bias_parts` parts.
    """

    blocks: int
    threads: int
    groups: int
    at_once: int
    options: Options
    bias_parts: int
    ring_bytes: int
    ring_fill: int


class PassKernel:
    """A compiled kernel that runs one pass of a layer, on the `Arguments` of arguments.cuh.

    It needs a `ring_buffer` of `ring_bytes`, and the backward pass `dbias_partials` of the shape `bias_partials`.
    """

    tiling: object
    poll_delay = -1

    def __init__(self, backend: GpuBackend, work: Recurrence, source: Path, macros: Defines, grid: Grid) -> None:
        self._backend, self.work, self._grid = backend, work, grid
        self._module = backend.module(source, macros)
        self._kernel = self._module[str(macros["KERNEL"])]
        self._kernel.allow(grid.options)
        self.ring_bytes = grid.at_once * grid.ring_bytes
        self.bias_partials = grid.bias_parts, work.directions * work.bias_gates * work.hidden

    def _launches(self, steps: int, buffers: Buffers, piece: Piece, *others: object) -> Calls:
        backend, grid = self._backend, self._grid
        pointers = [getattr(buffers, field.name) for field in fields(buffers)]
        for first in range(0, grid.groups, grid.at_once):
            count = min(grid.at_once, grid.groups - first)
            if grid.ring_bytes:
                assert buffers.ring_buffer is not None
                yield backend.fill_bytes(buffers.ring_buffer[: count * grid.ring_bytes], grid.ring_fill)
            arguments = (steps, self.work.batch, first, self.poll_delay, *piece, *pointers)
            shape = [grid.blocks, count], [grid.threads]
            yield self._kernel.bind(backend.stream, *shape, arguments, *others, options=grid.options)

    def run(self, steps: int, buffers: Buffers, piece: Piece = WHOLE) -> Calls:
        return self._launches(steps, buffers, piece)

    def bias_gradients(self, sums: Array, input_bias: Array | None, recurrent_bias: Array | None) -> Call:
        parts, count = sums.shape
        grid, block = [divide_up(count, 32)], [32, min(32, divide_up(parts, 8))]
        kernel = self._module["rnn_bias_gradients"]
        return kernel.bind(self._backend.stream, grid, block, count, parts, sums, input_bias, recurrent_bias)


class PersistentKernel(PassKernel):
    tiling: Tiling

    def __init__(self, backend: GpuBackend, geometry: Geometry) -> None:
        self.tiling = tiling = geometry.tiling
        self.poll_delay = tiling.poll_delay
        # Blocks that poll for each other must all be running. A cooperative launch is refused where they cannot be.
        polls = tiling.route == "global"
        grid = Grid(
            tiling.blocks,
            geometry.threads,
            geometry.groups,
            at_once=min(geometry.groups, geometry.resident_groups if polls else MAX_GRID_ROWS),
            options=Options(geometry.shared_bytes, tiling.cluster, cooperative=polls),
            bias_parts=geometry.batch_groups * tiling.rows,
            ring_bytes=geometry.ring_bytes,
            ring_fill=0xFF,
        )
        super().__init__(backend, geometry.work, SOURCE, defines(geometry), grid)
