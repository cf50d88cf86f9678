"""A narrow MLP as one op of the engine."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from layerbench.impls.cuda.conv.tiling import Chip, divide_up
from layerbench.impls.cuda.mlp.levels import Level, find_levels
from layerbench.impls.dtypes import ITEM_BYTES
from layerbench.impls.engine.backend import Calls
from layerbench.impls.engine.driver import Options
from layerbench.impls.engine.gpu import GpuBackend
from layerbench.impls.engine.nvrtc import Defines
from layerbench.impls.engine.op import Buffer, Layout, Op, Setting, Tensors
from layerbench.impls.layers import ACTIVATIONS, BatchNorm, Dense, Network, Shape

SOURCE = Path(__file__).with_name("mlp.cu")
FRAGMENT_BYTES, INPUT_STEPS, ROW_BYTES = 256, 4, 144
"""As in plan.cuh."""
WARPS = 8
MAX_STAGES = 6
MAX_HELD_TILES = 26
"""Two neighbouring layers' tiles of 8 units, up to which a warp has the registers for 32 rows."""
PACKING_THREADS = 1 << 14


@dataclass(frozen=True)
class Shares:
    """`workers` of a block's `warps` each take 16 `row_tiles` rows. The others only copy weights."""

    row_tiles: int
    workers: int
    warps: int
    stages: int
    stage_bytes: int
    resident: int = 1


def _tiles(level: Level) -> int:
    return divide_up(level.units, 8)


def _units_bytes(levels: Sequence[Level]) -> int:
    return sum(3 * 8 * 4 * _tiles(level) for level in levels)


def choose_shares(levels: Sequence[Level], rows: int, chip: Chip) -> Shares:
    """A block takes as many rows as leaves work for every multiprocessor, and room for three stages."""
    tiles, room = [_tiles(level) for level in levels], chip.shared_bytes - _units_bytes(levels)
    wanted = divide_up(rows, 16 * chip.multiprocessors)
    roomy = all(sum(tiles[i : i + 2]) <= MAX_HELD_TILES for i in range(len(tiles)))
    row_tiles = 2 if roomy and wanted > WARPS else 1
    workers = min(WARPS, divide_up(wanted, 4 * row_tiles) * 4)
    while True:
        first = INPUT_STEPS * tiles[0] * FRAGMENT_BYTES + workers * 16 * row_tiles * ROW_BYTES
        # A later layer is best taken in one chunk.
        later = max(divide_up(level.inputs, 8) * _tiles(level) for level in levels[1:]) * FRAGMENT_BYTES
        stage_bytes = max(first, min(later, room // 4 // 128 * 128), max(tiles) * FRAGMENT_BYTES)
        if room >= 3 * stage_bytes or workers == 1:
            return Shares(row_tiles, workers, WARPS, min(room // stage_bytes, MAX_STAGES), stage_bytes)
        workers //= 2


def fusable_levels(setting: Setting[Dense]) -> list[Level]:
    """Empty unless the kernel applies, and does more than one layer's would."""
    if setting.training or setting.backend.dtype in ("fp32", "fp64"):
        return []
    levels = find_levels((setting.layer, *setting.following), setting.input_shape[-1])
    return levels if len(levels) > 1 else []


class MlpOp(Op):
    def __init__(self, setting: Setting[Dense], levels: Sequence[Level], chip: Chip) -> None:
        assert isinstance(setting.backend, GpuBackend)
        self._backend, self._levels, self.span = setting.backend, levels, levels[-1].end
        self._network = network = Network(setting.input_shape, (setting.layer, *setting.following)[: self.span])
        trainable = network.trainable_shapes()
        statistics: dict[str, Shape] = {k: v for k, v in network.weight_shapes().items() if k not in trainable}
        self.layout, self.statistics = Layout.packed(trainable), Layout.packed(statistics)
        self._rows = math.prod(setting.input_shape[:-1])
        self._warpgroups = chip.warpgroups
        self.shares = choose_shares(levels, self._rows, chip)
        step = 32 // ITEM_BYTES[setting.backend.dtype]
        fragments = sum(divide_up(level.inputs, step) * _tiles(level) for level in levels)
        self._packed_bytes = _units_bytes(levels) + fragments * FRAGMENT_BYTES

    @property
    def _shared_bytes(self) -> int:
        return _units_bytes(self._levels) + self.shares.stages * self.shares.stage_bytes

    def defines(self) -> Defines:
        slots, shares = {**self.layout.slots, **self.statistics.slots}, self.shares

        def offsets(index: int | None, *names: str) -> str:
            return ",".join(str(slots[key].offset if (key := f"{index}.{name}") in slots else -1) for name in names)

        def norm(index: int | None) -> str:
            layer = None if index is None else self._network.layers[index]
            epsilon = float(layer.epsilon) if isinstance(layer, BatchNorm) else 0.0
            return f"{{{offsets(index, 'gamma', 'beta', 'moving_mean', 'moving_variance')},{epsilon!r}}}"

        layers = [
            f"{{{one.inputs},{one.units},{ACTIVATIONS.index(one.activation)},{offsets(one.at, 'kernel', 'bias')},"
            f"{norm(one.before)},{norm(one.after)}}}"
            for one in self._levels
        ]
        return {
            **{"LAYERS": ",".join(layers), "DEPTH": len(layers), "PACKED_BYTES": self._packed_bytes},
            **{"ROW_TILES": shares.row_tiles, "WORKERS": shares.workers, "THREADS": 32 * shares.warps},
            **{"WARPGROUPS": int(self._warpgroups), "RESIDENT": shares.resident},
            **{"STAGES": shares.stages, "STAGE_BYTES": shares.stage_bytes, "SHARED_BYTES": self._shared_bytes},
        }

    def scratch(self, steps: int) -> Mapping[str, Buffer]:
        return {"packed": Buffer((self._packed_bytes,), "byte")}

    def refresh(self, tensors: Tensors) -> Calls:
        kernel = self._backend.module(SOURCE, self.defines())["mlp_pack"]
        yield self._backend.each(
            kernel, PACKING_THREADS, tensors.scratch["packed"], tensors.weights, tensors.statistics
        )

    def forward(self, tensors: Tensors) -> Calls:
        kernel, shares = self._backend.module(SOURCE, self.defines())["mlp_forward"], self.shares
        kernel.allow(options := Options(self._shared_bytes))
        blocks = divide_up(self._rows, 16 * shares.row_tiles * shares.workers)
        arguments = (self._rows, tensors.y, tensors.x, tensors.scratch["packed"])
        yield kernel.bind(self._backend.stream, [blocks], [32 * shares.warps], *arguments, options=options)

    def backward(self, tensors: Tensors) -> Calls:
        raise NotImplementedError("The MLP kernel is built for inference only")
