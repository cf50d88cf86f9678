"""Launches that work down the columns of matrices. columns.cuh says how."""

from collections.abc import Sequence

from layerbench.impls.cuda.basic.op import load, pack_width
from layerbench.impls.dtypes import ITEM_BYTES, DType
from layerbench.impls.engine.backend import MAX_BLOCKS, THREADS, Array, Call, Calls
from layerbench.impls.engine.gpu import GpuBackend
from layerbench.impls.engine.op import Buffer, Life
from layerbench.impls.rounding import divide_up
from layerbench.impls.runtime.driver import Kernel, Module

REDUCING_BLOCKS = 512
"""Enough to keep memory busy, and few enough to join quickly. It is the same on every GPU, and so are the results."""
REDUCING_ROWS, PASSING_ROWS = 8, 4
"""A thread gets about this many rows before more blocks are used."""
WHOLE_ROW_PACKS, JOINED_COLUMNS = 64, 8


class Columns:
    """The geometry for `groups` contiguous matrices."""

    def __init__(self, dtype: DType, groups: int, rows: int, columns: int) -> None:
        self.width, self._rows, self._results = pack_width(dtype, columns), rows, groups * columns
        packs = columns // self.width
        across = packs if packs <= WHOLE_ROW_PACKS else min(packs, 32 * max(1, THREADS // 32 // rows))
        self._matrices, self._block = (groups, rows, packs), [across, min(THREADS // across, rows)]
        self._strips = groups * divide_up(packs, across)
        self.parts = self._parts(REDUCING_ROWS, REDUCING_BLOCKS)

    def _parts(self, rows_each: int, blocks: int) -> int:
        return max(1, min(divide_up(self._rows, self._block[1] * rows_each), blocks // self._strips))

    def scratch(self, members: int = 1, life: Life = "step") -> Buffer:
        """For a reduction whose sum has this many members."""
        return Buffer((self.parts * self._results * members if self.parts > 1 else 1,), "wide", life)

    def reduce(
        self,
        stream: int,
        module: Module,
        name: str,
        scratch: Array,
        sources: Sequence[Array],
        *rest: object,
        join: str = "",
    ) -> Calls:
        """Runs the kernel `name`, and `<name>_join` if there are several parts. Both take the `rest`.

        `join` is the name of another kernel whose `_join` it shares.
        """
        grid = [self._strips, self.parts]
        yield module[name].bind(stream, grid, self._block, self._matrices, scratch, *sources, *rest)
        if self.parts > 1:
            grid, block = [divide_up(self._results, JOINED_COLUMNS)], [JOINED_COLUMNS, THREADS // JOINED_COLUMNS]
            yield module[f"{join or name}_join"].bind(stream, grid, block, self._matrices, self.parts, scratch, *rest)

    def visit(self, stream: int, kernel: Kernel, *arguments: object) -> Call:
        grid = [self._strips, self._parts(PASSING_ROWS, MAX_BLOCKS)]
        return kernel.bind(stream, grid, self._block, self._matrices, *arguments)

    def sum(self, backend: GpuBackend, out: Array, source: Array, scratch: Array, scale: float = 1.0) -> Calls:
        assert scratch.size >= self.scratch().shape[0]
        module = load(backend, "sums", self.width)
        return self.reduce(backend.stream, module, "column_sums", scratch, [source], out, scale)


def column_sums_scratch(rows: int, columns: int) -> Buffer:
    """What `column_sums` needs for a matrix of this shape, in any type."""
    return max((Columns(dtype, 1, rows, columns).scratch() for dtype in ITEM_BYTES), key=lambda buffer: buffer.shape)


def column_sums(backend: GpuBackend, out: Array, matrix: Array, scratch: Array) -> Calls:
    """Sums a contiguous (..., columns) array, which starts at a multiple of 16 bytes, into (columns,).

    The sums are taken in the wide type and in a fixed order.
    """
    columns = matrix.shape[-1]
    return Columns(backend.dtype, 1, matrix.size // columns, columns).sum(backend, out, matrix, scratch)
