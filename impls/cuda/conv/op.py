"""A convolution, dense layer or matrix product, with what it fuses, as an op of the engine."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from layerbench.impls.base import Unsupported, refusal
from layerbench.impls.cuda.basic.op import MAX_VALUES
from layerbench.impls.cuda.chip import Chip
from layerbench.impls.cuda.conv.tiling import VERSIONS, ConvTiling, Version, choose_tiling, for_latency
from layerbench.impls.cuda.conv.work import PASSES, ConvWork, Pass, Product, Sizes
from layerbench.impls.dtypes import DType
from layerbench.impls.engine.backend import Array, Calls
from layerbench.impls.engine.gpu import GpuBackend
from layerbench.impls.engine.op import Buffer, Layout, Op, Setting, Tensors, pass_life, pass_scratch
from layerbench.impls.layers import Dense, MatMul
from layerbench.impls.notes import Note
from layerbench.impls.rounding import divide_up, power_of_two_up_to
from layerbench.impls.runtime.driver import Options
from layerbench.impls.runtime.nvrtc import Defines, codes

Kernel = Version | Literal["best"]
SOURCE = Path(__file__).with_name("conv.cu")
MAX_GROUPS = 65535
SUM_THREADS = 256
NARROW_GROUP = 4
"""Groups with fewer results across than this would leave a tile nearly empty."""


def no_tensor_cores(dtype: DType) -> str | None:
    if dtype in ("fp32", "fp64"):
        return Note("dtype", f"Our tensor-core kernels have no {dtype}.", "Try dtype=tf32 or impl.kernel=tiled.")
    return None


def _version(kernel: Kernel, sizes: Sizes, dtype: DType, chip: Chip) -> Version:
    if kernel != "best":
        return kernel
    if sizes.groups > 1 and sizes.n < NARROW_GROUP and sizes.m > sizes.k:
        return "naive"
    return "tiled" if no_tensor_cores(dtype) or not chip.ampere else "tensor_core"


@dataclass(frozen=True)
class ConvLaunch:
    """One pass, ready to compile. If `early`, its kernels may start before the one before them has ended."""

    name: str
    work: ConvWork
    which: Pass
    sizes: Sizes
    tiling: ConvTiling
    shared_bytes: int
    early: bool

    @property
    def adders(self) -> int:
        """The threads that share one result's partial sums: a power of two that leaves each eight or more."""
        return min(32, power_of_two_up_to(self.tiling.splits // 8))

    @property
    def partial_sums(self) -> int:
        return self.tiling.splits * self.sizes.groups * self.sizes.m * self.sizes.n if self.tiling.splits > 1 else 0

    def defines(self) -> Defines:
        tiling, sizes = self.tiling, self.sizes
        return {
            **self.work.defines(),
            "KERNEL": self.name,
            "SUM_KERNEL": self.name + "_sums",
            "ADDERS": self.adders,
            "EARLY": int(self.early),
            **codes(PASSES),
            **codes(VERSIONS),
            "PASS": PASSES.index(self.which),
            "VERSION": VERSIONS.index(tiling.version),
            "SHARED_BYTES": self.shared_bytes,
            "TILE_M": tiling.m,
            "TILE_N": tiling.n,
            "TILE_K": tiling.k,
            "AHEAD": tiling.ahead,
            "PATCH": tiling.patch,
            "WARPS_M": tiling.warps_m,
            "WARPS_N": tiling.warps_n,
            "WARPS_K": tiling.warps_k,
            "SPLITS": tiling.splits,
            "SHARE": f"{tiling.share}u",
            "THREADS": tiling.threads,
            "MIN_BLOCKS": tiling.resident,
            "LEFT_RUN": sizes.left_run,
            "RIGHT_RUN": sizes.right_run,
        }

    def bind(self, backend: GpuBackend, arguments: tuple[Array | None, ...]) -> Calls:
        module, tiling, sizes = backend.module(SOURCE, self.defines()), self.tiling, self.sizes
        kernel, options = module[self.name], Options(self.shared_bytes, early=self.early)
        kernel.allow(options)
        grid = [tiling.blocks(sizes), tiling.splits, sizes.groups]
        yield kernel.bind(backend.stream, grid, [tiling.threads], arguments, options=options)
        if tiling.splits > 1:
            grid = [divide_up(sizes.m * sizes.n, SUM_THREADS // self.adders), 1, sizes.groups]
            options = Options(8 * SUM_THREADS, early=self.early)
            yield module[self.name + "_sums"].bind(backend.stream, grid, [SUM_THREADS], arguments, options=options)


def plan_launches(
    setting: Setting[Any], work: ConvWork, passes: Sequence[Pass], chip: Chip, kernel: Kernel
) -> dict[Pass, ConvLaunch]:
    """Raises Unsupported for what the kernels cannot take."""
    dtype, weights = setting.backend.dtype, Layout.packed(setting.layer.weight_shapes(setting.input_shape))
    if max(weights.size, *map(math.prod, (setting.input_shape, setting.output_shape))) > MAX_VALUES:
        raise refusal("size", f"Our kernels take tensors of at most {MAX_VALUES:,} values.", "Try a smaller batch.")
    if work.groups > MAX_GROUPS:
        raise refusal("size", f"Our kernels take at most {MAX_GROUPS:,} groups.", "Try impl=cudnn.")
    if kernel == "tensor_core" and (reason := no_tensor_cores(dtype)):
        raise Unsupported(reason)
    if kernel == "tensor_core" and not chip.ampere:
        raise refusal(
            "device", "Our tensor-core kernels need compute capability 8.0 or later.", "Try impl.kernel=tiled."
        )
    launches: dict[Pass, ConvLaunch] = {}
    family = "matmul" if isinstance(setting.layer, Dense | MatMul) else "conv"
    for which in passes:
        sizes = work.sizes(which, dtype)
        tiling = choose_tiling(_version(kernel, sizes, dtype, chip), sizes, dtype, chip)
        tiling = tiling if setting.training else for_latency(tiling, sizes, dtype, chip)
        name = f"{family}_{which}_{tiling.version}"
        early = chip.early_launch and not setting.training and tiling.version != "naive"
        launches[which] = ConvLaunch(name, work, which, sizes, tiling, tiling.shared_bytes(sizes, dtype), early)
    return launches


class ConvOp(Op):
    defers_weights = True

    def __init__(self, setting: Setting[Product], chip: Chip, kernel: Kernel, fuse: bool) -> None:
        assert isinstance(setting.backend, GpuBackend)
        self._backend, self._training = setting.backend, setting.training
        self._work = work = ConvWork.of(setting, fuse)
        self.span, self.layout = work.span, Layout.packed(setting.layer.weight_shapes(setting.input_shape))
        self.saved = ("x", "y") if work.span > 1 else ("x",)
        wanted = {"forward": True, "data": setting.training and setting.wants_dx, "weights": setting.training}
        passes = [which for which in PASSES if wanted[which]]
        self.launches = plan_launches(setting, work, passes, chip, kernel)

    def scratch(self, steps: int) -> Mapping[str, Buffer]:
        splits: dict[str, int] = {
            which: launch.partial_sums for which, launch in self.launches.items() if launch.partial_sums
        }
        buffers = pass_scratch(splits, "wide")
        if self._training and self._work.places > 1:
            buffers["winners"] = Buffer((self._work.windows, self._work.filters), "byte")
        return buffers

    def _bind(self, which: Pass, tensors: Tensors, result: Array, dbias: Array | None = None) -> Calls:
        weights, scratch = self.layout.views(tensors.weights), tensors.scratch
        given = (tensors.x, weights["kernel"], weights.get("bias"), tensors.y, tensors.dy, scratch.get("winners"))
        partial_sums, residual = scratch.get(pass_life(which)), tensors.others[0] if self._work.adds else None
        return self.launches[which].bind(self._backend, (*given, result, dbias, partial_sums, residual))

    def forward(self, tensors: Tensors) -> Calls:
        self._backend.load_modules(SOURCE, [launch.defines() for launch in self.launches.values()])
        return self._bind("forward", tensors, tensors.y)

    def backward(self, tensors: Tensors) -> Calls:
        if tensors.dx is not None:
            yield from self._bind("data", tensors, tensors.dx)

    def weight_gradients(self, tensors: Tensors) -> Calls:
        gradients = self.layout.views(tensors.dweights)
        return self._bind("weights", tensors, gradients["kernel"], gradients.get("bias"))
