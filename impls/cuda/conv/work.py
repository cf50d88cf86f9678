"""What one fused kernel covers, and the matrix product that each of its passes is."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal, Self, get_args

from layerbench.impls.dtypes import ITEM_BYTES, DType
from layerbench.impls.engine.op import Setting
from layerbench.impls.layers import LINEAR, NEEDS_INPUT, Activation, Conv, Dense, MatMul, Pool, Window
from layerbench.impls.runtime.nvrtc import Defines, activation_defines

Product = Conv | Dense | MatMul
Pass = Literal["forward", "data", "weights"]
PASSES: tuple[Pass, ...] = get_args(Pass)
MAX_POOL_PLACES = 16


@dataclass(frozen=True)
class Sizes:
    """`m` × `n` sums of `k` terms for each group. An operand's run is how many of its values one load can take.

    `pooled_rows` rows of sums make one of results.
    """

    m: int
    n: int
    k: int
    groups: int
    left_run: int
    right_run: int
    left_along_k: bool
    right_along_k: bool
    pooled_rows: int


def _fusion(setting: Setting[Product]) -> tuple[bool, Activation, tuple[int, int], int]:
    """Whether a residual add can join the layer, the activation and pooling window that can, and the layers in all."""
    adds = isinstance(setting.layer, Conv) and setting.ends_in_residual
    activation, pool, span = LINEAR, (1, 1), 1 + adds
    for following in setting.residual[1:2] if adds else setting.following[:2]:
        if isinstance(following, Activation) and following.name != "softmax" and activation == LINEAR:
            # The kernel saves only the activation's output.
            if setting.training and following.name in NEEDS_INPUT:
                break
            activation = following
        elif isinstance(following, Pool) and isinstance(setting.layer, Conv) and pool == (1, 1) and not adds:
            window = following.window(setting.output_shape)
            apart = window.stride == window.size and window.before == window.after == (0, 0)
            if following.kind != "max" or not apart or math.prod(window.size) > MAX_POOL_PLACES:
                break
            # The kernel takes the maximum first, which needs an activation that never falls.
            if activation.name in NEEDS_INPUT:
                break
            pool = window.size
        else:
            break
        span += 1
    return adds, activation, pool, span


@dataclass(frozen=True)
class ConvWork:
    """A convolution, then an activation, then max pooling over windows that do not overlap.

    In place of the pooling, a residual add may come before the activation.
    """

    window: Window
    filters: int
    groups: int = 1
    bias: bool = False
    x_flipped: bool = False
    w_flipped: bool = False
    activation: Activation = LINEAR
    pool: tuple[int, int] = (1, 1)
    span: int = 1
    adds: bool = False

    @classmethod
    def of(cls, setting: Setting[Product], fuse: bool) -> Self:
        layer, shape = setting.layer, setting.input_shape
        adds, activation, pool, span = _fusion(setting) if fuse else (False, LINEAR, (1, 1), 1)
        make = partial(cls, activation=activation, pool=pool, span=span, adds=adds)
        if isinstance(layer, Conv):
            return make(layer.window(shape), layer.filters, groups=layer.groups, bias=layer.bias)
        # A matrix product is a 1 × 1 convolution of 1 × 1 images.
        *rows, units = setting.output_shape
        dots = Window((math.prod(rows), 1, 1, math.prod(shape) // math.prod(rows)), (1, 1))
        if isinstance(layer, Dense):
            return make(dots, units, bias=layer.bias)
        return make(dots, units, x_flipped=layer.transpose_a, w_flipped=layer.transpose_b)

    @property
    def places(self) -> int:
        """The pixels of a pooling window."""
        return math.prod(self.pool)

    @property
    def windows(self) -> int:
        """The pixels of the pooled output."""
        return self.window.image[0] * math.prod(
            n // size for n, size in zip(self.window.output, self.pool, strict=True)
        )

    def sizes(self, which: Pass, dtype: DType) -> Sizes:
        """As operands.cuh has them."""
        image, taps, pixels = self.window.image, math.prod(self.window.size), self.windows * self.places
        channels, filters = image[3] // self.groups, self.filters // self.groups
        x_run, w_run, dy_run = (
            math.gcd(extent, 16 // ITEM_BYTES[dtype])
            for extent in (pixels if self.x_flipped else channels, channels if self.w_flipped else filters, filters)
        )
        if which == "forward":
            along_k = (not self.x_flipped, self.w_flipped)
            return Sizes(pixels, filters, taps * channels, self.groups, x_run, w_run, *along_k, self.places)
        if which == "data":
            along_k = (True, not self.w_flipped)
            return Sizes(math.prod(image[:3]), channels, taps * filters, self.groups, dy_run, w_run, *along_k, 1)
        return Sizes(taps * channels + self.bias, filters, pixels, self.groups, x_run, dy_run, self.x_flipped, False, 1)

    def defines(self) -> Defines:
        window = self.window
        pairs = {"TAPS": window.size, "STRIDE": window.stride, "DILATION": window.dilation, "OUT": window.output}
        numbers = dict(zip(("IMAGES", "HEIGHT", "WIDTH", "CHANNELS"), window.image, strict=True))
        for name, (height, width) in (*pairs.items(), ("POOL", self.pool)):
            numbers |= {f"{name}_H": height, f"{name}_W": width}
        numbers |= {"TOP": window.before[0], "LEFT": window.before[1], "FILTERS": self.filters, "GROUPS": self.groups}
        flags = {"BIAS": self.bias, "ADDS": self.adds, "X_FLIPPED": self.x_flipped, "W_FLIPPED": self.w_flipped}
        return {
            **{name: f"{number}u" for name, number in numbers.items()},
            **{name: int(flag) for name, flag in flags.items()},
            **activation_defines(self.activation.name, self.activation.slope),
        }
