"""The engine's backend on a GPU: CuPy's memory, cuBLAS's products and our own small kernels, on one stream."""

from collections.abc import Mapping, Sequence
from ctypes import c_size_t, c_void_p
from functools import cached_property, partial
from pathlib import Path

import cupy
import numpy as np

from layerbench.impls.dtypes import DType, HostArray, from_bfloat16_bits, host_type, to_bfloat16_bits
from layerbench.impls.engine import driver
from layerbench.impls.engine.backend import Array, Backend, Call, Calls, Kind, Pointwise
from layerbench.impls.engine.cublas import WORKSPACE_BYTES, Cublas
from layerbench.impls.engine.libraries import address
from layerbench.impls.engine.nvrtc import compile_file
from layerbench.impls.layers import Shape

POINTWISE_SOURCE = Path(__file__).with_name("pointwise.cu")
THREADS = 256
MAX_BLOCKS = 2048


class GpuBackend(Backend):
    def __init__(self, dtype: DType, seed: int) -> None:
        self.dtype, self._seed = dtype, seed
        self._own_stream = cupy.cuda.Stream(non_blocking=True)
        self.stream: int = self._own_stream.ptr
        self._modules: dict[tuple[object, ...], driver.Module] = {}
        self._cache_hits: list[bool] = []
        wide = host_type(dtype)
        value = {"fp16": np.float16, "bf16": np.uint16}.get(dtype, wide)
        self.types: dict[Kind, type] = {"value": value, "wide": wide, "int": np.int32, "byte": np.uint8}

    def module(self, source: Path, defines: Mapping[str, int]) -> driver.Module:
        """A `.cu` file, compiled for this GPU and type."""
        key = (source, *defines.items())
        if key not in self._modules:
            binary = compile_file(source, f"sm_{cupy.cuda.Device().compute_capability}", self.dtype, defines)
            self._modules[key] = driver.Module(binary.cubin)
            self._cache_hits.append(binary.was_cached)
        return self._modules[key]

    def each(self, kernel: driver.Kernel, count: int, *arguments: object) -> Call:
        """Launch a kernel that strides over `count` items, which is its first argument."""
        return kernel.bind(self.stream, [min(MAX_BLOCKS, -(-count // THREADS))], [THREADS], count, *arguments)

    @cached_property
    def _kernels(self) -> driver.Module:
        return self.module(POINTWISE_SOURCE, {})

    @cached_property
    def _cublas(self) -> Cublas:
        return Cublas(self.dtype, self.stream, self.zeros((WORKSPACE_BYTES,), "byte"))

    @cached_property
    def _masks_drawn(self) -> Array:
        return self.zeros((1,), "int")

    def _fill_bytes(self, target: Array, byte: int) -> Call:
        arguments = (c_void_p(address(target)), byte, c_size_t(target.nbytes), c_void_p(self.stream))
        return partial(driver.call, "cuMemsetD8Async", *arguments)

    def zeros(self, shape: Shape, kind: Kind = "value") -> Array:
        array = cupy.empty(shape, self.types[kind])
        if array.size:
            self.clear(array)()
        return array

    def upload(self, target: Array, values: HostArray) -> None:
        stored = to_bfloat16_bits(values) if target.dtype == np.uint16 else values.astype(target.dtype, copy=False)
        target.set(stored, self._own_stream)
        self.wait()

    def download(self, source: Array) -> HostArray:
        stored: HostArray = source.get(self._own_stream)
        return (
            from_bfloat16_bits(stored)
            if stored.dtype == np.uint16
            else stored.astype(host_type(self.dtype), copy=False)
        )

    def poison(self, target: Array) -> None:
        # All ones is a NaN in every float type.
        self._fill_bytes(target, 0xFF)()

    def wait(self) -> None:
        self._own_stream.synchronize()

    def clear(self, target: Array) -> Call:
        return self._fill_bytes(target, 0)

    def matmul(self, out: Array, a: Array, b: Array, accumulate: bool = False) -> Call:
        return self._cublas.matmul(out, a, b, accumulate)

    def pointwise(self, name: Pointwise, out: Array, *inputs: Array) -> Call:
        rows, columns = out.shape
        arguments: list[object] = [rows, columns, out, out.strides[0] // out.itemsize]
        for operand in inputs:
            steps = [
                stride // out.itemsize * (size > 1) for size, stride in zip(operand.shape, operand.strides, strict=True)
            ]
            arguments += [operand, *[0, *steps][-2:]]
        arguments += [None, 0, 0] * (3 - len(inputs))
        across = min(THREADS, 1 << (columns - 1).bit_length())
        down = THREADS // across
        grid = [-(-columns // across), min(-(-rows // down), MAX_BLOCKS)]
        return self._kernels[f"pointwise_{name}"].bind(self.stream, grid, [across, down], *arguments)

    def ones(self, out: Array) -> Call:
        return self.each(self._kernels["ones"], out.size, out)

    def add_to_sum(self, total: Array, term: Array) -> Call:
        """`total` is `wide`, so that many 16-bit terms can be summed."""
        return self.each(self._kernels["add_to_sum"], total.size, total, term)

    def narrow_sum(self, out: Array, total: Array) -> Call:
        return self.each(self._kernels["narrow_sum"], out.size, out, total)

    def sequence_mask(self, out: Array, lengths: Array) -> Call:
        return self.each(self._kernels["sequence_mask"], out.size, out, lengths, len(lengths))

    def dropout_mask(self, out: Array, rate: float) -> Calls:
        yield self.each(self._kernels["dropout_mask"], out.size, out, float(rate), self._seed, self._masks_drawn)
        yield self._kernels["count_mask"].bind(self.stream, [1], [1], self._masks_drawn)

    def squared_error(self, loss: Array, dy: Array, y: Array, targets: Array, scale: float) -> Calls:
        # Blocks that are not launched leave their sums at zero.
        sums = self.zeros((MAX_BLOCKS,), "wide")
        yield self.each(self._kernels["squared_error"], y.size, sums, dy, y, targets, 2 * scale / y.size)
        yield self._kernels["scaled_sum"].bind(self.stream, [1], [THREADS], MAX_BLOCKS, loss, sums, 1 / y.size)

    def descend(self, weights: Array, gradients: Array, rate: Array, scale: float) -> Call:
        return self.each(self._kernels["descend"], weights.size, weights, gradients, rate, 1 / scale)

    def capture(self, calls: Sequence[Call]) -> Call:
        return driver.Graph(self.stream, calls).instantiate()

    def cache_was_warm(self) -> bool:
        return bool(self._cache_hits) and all(self._cache_hits)
