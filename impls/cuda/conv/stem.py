"""A stem in inference: a convolution of an image with few channels, with its activation and max pooling (stem.cu)."""

import math
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from layerbench.impls.cuda.basic.op import MAX_VALUES
from layerbench.impls.cuda.chip import Chip
from layerbench.impls.cuda.conv.work import MAX_POOL_PLACES, ConvWork
from layerbench.impls.engine.backend import Calls
from layerbench.impls.engine.gpu import GpuBackend
from layerbench.impls.engine.op import Layout, Op, Setting, Tensors
from layerbench.impls.layers import Conv2D, Pool, Window
from layerbench.impls.rounding import divide_up, round_up
from layerbench.impls.runtime.driver import Options
from layerbench.impls.runtime.nvrtc import Defines

SOURCE = Path(__file__).with_name("stem.cu")
THREADS, RESIDENT = 256, 2
"""A block computes as many pixels at a time as it has threads."""
MAX_CHANNELS, MAX_FILTERS, TILE_FILTERS = 4, 1024, 64
MAX_LOADS = 40
"""Of the patch, for each thread. They wait in registers."""
MAX_SHARED_BYTES = 99 << 10
"""What a block may have on every GPU that has the kernel's mma."""
LEAST_USE = 0.5
"""The share of the computed pixels that must be the output's own. Below it, the image is too small for the tile."""


@dataclass(frozen=True)
class Stem:
    """`work` is the convolution and its activation. A block takes `tile` pixels of `pool`'s output at a time."""

    work: ConvWork
    pool: Window
    span: int
    tile: tuple[int, int] = (1, 1)

    @property
    def filters(self) -> int:
        """Those of one block."""
        return round_up(divide_up(self.work.filters, divide_up(self.work.filters, TILE_FILTERS)), 16)

    @property
    def tiles(self) -> int:
        """Of one image."""
        return math.prod(map(divide_up, self.pool.output, self.tile))

    @property
    def sums(self) -> tuple[int, ...]:
        """The height and width of the convolution's pixels under a tile."""
        return _reach(self.pool, self.tile)

    @property
    def pixel(self) -> int:
        """The values that a pixel has in shared memory."""
        channels = self.work.window.image[3]
        return channels + channels * self.work.window.stride[1] % 2

    @property
    def pitch(self) -> int:
        """Of the patch, in values. A row of windows starts in the bank where the last would have gone on, or nearly."""
        (down, across), taps = self.work.window.stride, self.work.window.size[1]
        least = round_up((self.sums[1] - 1) * across * self.pixel + round_up(taps * self.pixel, 8), 2)
        return min(range(least, least + 64, 2), key=lambda one: (down * one - self.sums[1] * across * self.pixel) % 64)

    @property
    def shared_bytes(self) -> int:
        """As stem.cu has it."""
        (high, wide), lines = self.work.window.size, _reach(self.work.window, self.sums)[0]
        terms = round_up(high * round_up(wide * self.pixel, 8), 16)
        return round_up(2 * ((terms + 2) * self.filters + THREADS * (self.filters + 8) + lines * self.pitch), 16)

    def fits(self) -> bool:
        lines, width = _reach(self.work.window, self.sums)
        if math.prod(self.sums) > THREADS or lines > MAX_LOADS * (THREADS // (width * self.pixel)):
            return False
        return self.shared_bytes <= MAX_SHARED_BYTES

    def defines(self, chip: Chip) -> Defines:
        pool = self.pool
        numbers = {"POOL_TOP": pool.before[0], "POOL_LEFT": pool.before[1], "TILE_N": self.filters}
        numbers |= {"PIXEL": self.pixel, "PATCH_PITCH": self.pitch, "SHARED_BYTES": self.shared_bytes}
        pairs = {"POOL": pool.size, "POOL_STRIDE": pool.stride, "POOLED": pool.output, "TILE": self.tile}
        for name, (height, width) in pairs.items():
            numbers |= {f"{name}_H": height, f"{name}_W": width}
        launch = {"THREADS": THREADS, "MIN_BLOCKS": RESIDENT, "WARPGROUPS": int(chip.warpgroups)}
        return {**self.work.defines(), **{name: f"{number}u" for name, number in numbers.items()}, **launch}


def _reach(window: Window, outputs: tuple[int, ...]) -> tuple[int, ...]:
    """The height and width of the input that this many neighbouring outputs read."""
    return tuple((n - 1) * stride + size for n, stride, size in zip(outputs, window.stride, window.size, strict=True))


def plan_stem(setting: Setting[Any]) -> Stem | None:
    """The tile that covers the output in the fewest turns, or None if the layer is not for this kernel."""
    layer, shape = setting.layer, setting.output_shape
    if setting.training or setting.backend.dtype not in ("fp16", "bf16") or not isinstance(layer, Conv2D):
        return None
    work = ConvWork.of(setting, fuse=True)
    if work.adds or work.groups > 1 or work.window.dilation != (1, 1) or work.window.image[3] > MAX_CHANNELS:
        return None
    if work.filters % 8 or work.filters > MAX_FILTERS or max(map(math.prod, (shape, setting.input_shape))) > MAX_VALUES:
        return None
    stem = Stem(work, Pool("max", 1).window(shape), work.span)
    for span, following in enumerate(setting.following[: work.span], 2):
        if isinstance(following, Pool):
            window = following.window(shape)
            if following.kind == "max" and math.prod(window.size) <= MAX_POOL_PLACES:
                stem = Stem(work, window, max(span, work.span))
            break
    sizes = (range(1, min(size, 32) + 1) for size in stem.pool.output)
    tiled = (replace(stem, tile=(high, wide)) for high, wide in product(*sizes))
    best = next(filter(Stem.fits, sorted(tiled, key=lambda one: (one.tiles, -one.tile[1]))), None)
    return best if best and math.prod(work.window.output) >= LEAST_USE * THREADS * best.tiles else None


class StemOp(Op):
    def __init__(self, setting: Setting[Conv2D], stem: Stem, chip: Chip) -> None:
        assert isinstance(setting.backend, GpuBackend)
        self._backend, self._chip, self.stem = setting.backend, chip, stem
        self.span, self.layout = stem.span, Layout.packed(setting.layer.weight_shapes(setting.input_shape))

    def forward(self, tensors: Tensors) -> Calls:
        stem, weights = self.stem, self.layout.views(tensors.weights)
        kernel, options = (
            self._backend.module(SOURCE, stem.defines(self._chip))["conv_stem"],
            Options(stem.shared_bytes),
        )
        kernel.allow(options)
        across = divide_up(stem.work.filters, stem.filters)
        blocks = min(len(tensors.x) * stem.tiles, max(RESIDENT * self._chip.multiprocessors // across, 1))
        arguments = tensors.x, weights["kernel"], weights.get("bias"), tensors.y
        yield kernel.bind(self._backend.stream, [blocks, across], [THREADS], *arguments, options=options)

    def backward(self, tensors: Tensors) -> Calls:
        raise NotImplementedError("The stem kernel is built for inference only")
