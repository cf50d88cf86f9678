"""Compiling and launching the large-batch kernel for one pass of one layer, under a given tiling."""

from dataclasses import asdict
from pathlib import Path

from layerbench.impls.cuda.rnn.large_batch.tiling import BatchGeometry, BatchTiling
from layerbench.impls.cuda.rnn.launch import WHOLE, Buffers, Grid, PassKernel, Piece, layer_defines
from layerbench.impls.engine.backend import Array, Calls
from layerbench.impls.engine.gpu import GpuBackend
from layerbench.impls.runtime.driver import Options
from layerbench.impls.runtime.nvrtc import Defines

SOURCE = Path(__file__).with_name("kernel.cu")


def defines(geometry: BatchGeometry) -> Defines:
    work, tiling = geometry.work, geometry.tiling
    assert geometry.plan
    return {
        "KERNEL": f"large_batch_{work.cell}_{'backward' if work.backward else 'forward'}",
        **layer_defines(work),
        "SLICES": geometry.slices,
        "UNITS": tiling.units,
        "WARPGROUPS": tiling.warpgroups,
        "INPUTS": geometry.inputs,
        **{name.upper(): size for name, size in asdict(geometry.plan).items()},
        "SHARED_BYTES": geometry.shared_bytes,
    }


class LargeBatchKernel(PassKernel):
    """With `inputs` it is a forward pass that starts from the layer's input, and is launched by `run_from`."""

    tiling: BatchTiling

    def __init__(self, backend: GpuBackend, geometry: BatchGeometry) -> None:
        self.tiling, self.inputs = geometry.tiling, geometry.inputs
        grid = Grid(
            geometry.slices,
            geometry.threads,
            geometry.groups,
            at_once=min(geometry.groups, geometry.resident_groups),
            options=Options(geometry.shared_bytes, cooperative=True),
            bias_parts=geometry.batch_groups * geometry.threads // 32,
            ring_bytes=geometry.ring_bytes,
            ring_fill=0,
        )
        super().__init__(backend, geometry.work, SOURCE, defines(geometry), grid)

    def run(self, steps: int, buffers: Buffers, piece: Piece = WHOLE) -> Calls:
        assert not self.inputs
        return self._launches(steps, buffers, piece, self.tiling.rows, None, None)

    def run_from(self, x: Array, input_weights: Array, buffers: Buffers) -> Calls:
        assert x.shape[2] == self.inputs
        return self._launches(len(x), buffers, WHOLE, self.tiling.rows, x, input_weights)
