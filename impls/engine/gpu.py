"""The engine's backend on a GPU: CuPy's memory, cuBLAS's products and our own small kernels, on one stream."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np

from layerbench.impls.base import Unavailable, Unsupported
from layerbench.impls.capability import missing_type
from layerbench.impls.dtypes import DType, HostArray, from_bfloat16_bits, host_type, to_bfloat16_bits
from layerbench.impls.engine.backend import MAX_BLOCKS, THREADS, Array, Backend, Call, Calls, Kind, Pointwise
from layerbench.impls.engine.counters import Counters
from layerbench.impls.engine.lanes import Lanes, Task
from layerbench.impls.layers import Shape
from layerbench.impls.rounding import divide_up, next_power_of_two
from layerbench.impls.runtime import driver
from layerbench.impls.runtime.capture import frontier, move_frontier
from layerbench.impls.runtime.cublas import MIN_WORKSPACE_BYTES, WORKSPACE_BYTES, Cublas
from layerbench.impls.runtime.nvrtc import Binary, Defines, compile_file

POINTWISE_SOURCE = Path(__file__).with_name("pointwise.cu")
ADD_UP_SOURCE, ADDED_AT_ONCE, PACK_BYTES = Path(__file__).with_name("add_up.cu"), 4, 16
GRAPH_REPEATS = 16

_modules: dict[tuple[object, ...], tuple[driver.Module, bool]] = {}

# Imported with CuPy, so that no case's setup time includes it. If it is missing, the first call says so.
with suppress(Unavailable):
    driver.bindings()


def gpu_identity() -> list[object]:
    """The GPU's part of an autotune cache key: its name, and the versions of the driver and NVRTC."""
    runtime = cupy.cuda.runtime
    name = runtime.getDeviceProperties(runtime.getDevice())["name"].decode()
    return [name, runtime.driverGetVersion(), cupy.cuda.nvrtc.getVersion()]


def compute_capability() -> int:
    """Of the current GPU, such as 86 for 8.6."""
    return int(cupy.cuda.Device().compute_capability)


def architecture() -> str:
    # The "a" unlocks the instructions that only Hopper has.
    return f"sm_{compute_capability()}".replace("sm_90", "sm_90a")


def stored_types(dtype: DType) -> dict[Kind, type]:
    wide = host_type(dtype)
    value = {"fp16": np.float16, "bf16": np.uint16}.get(dtype, wide)
    return {"value": value, "wide": wide, "int": np.int32, "byte": np.uint8}


def to_stored(values: HostArray, stored: np.dtype[Any]) -> HostArray:
    return to_bfloat16_bits(values) if stored == np.uint16 else values.astype(stored, copy=False)


def from_stored(stored: HostArray) -> HostArray:
    if stored.dtype == np.uint16:
        return from_bfloat16_bits(stored)
    return stored.astype(np.float32) if stored.dtype == np.float16 else stored


class GpuBackend(Backend):
    """The backend for the current GPU. CuPy has no bfloat16, so such values are held as uint16."""

    def __init__(self, dtype: DType, seed: int) -> None:
        if reason := missing_type(compute_capability(), dtype):
            raise Unsupported(reason)
        self.dtype, self._seed = dtype, seed
        self._cupy_stream = cupy.cuda.Stream(non_blocking=True)
        self.stream: int = self._cupy_stream.ptr
        self._device = cupy.cuda.Device()
        self._architecture = architecture()
        self._cache_hits: list[bool] = []
        self._workspace_bytes = 0
        self.types = stored_types(dtype)

    def move_to(self, stream: int, workspace: Array) -> None:
        """Bind later calls to a caller's stream, with its memory for cuBLAS. Only the first move allocates."""
        external = SimpleNamespace(__cuda_stream__=lambda: (0, stream))
        self._cupy_stream, self.stream = cupy.cuda.Stream.from_external(external), stream
        if "_cublas" in vars(self):
            self._cublas.move_to(stream, workspace)
        else:
            self._cublas = Cublas(self.dtype, stream, workspace)

    def compile(self, source: Path, defines: Defines) -> Binary:
        """A `.cu` file, compiled for this GPU and type. Several threads may call this at once."""
        return compile_file(source, self._architecture, self.dtype, defines)

    def _module_key(self, source: Path, defines: Defines) -> tuple[object, ...]:
        return self._device.id, self._architecture, self.dtype, source, *defines.items()

    def load_modules(self, source: Path, variants: Sequence[Defines]) -> None:
        """Those that are not loaded yet are compiled side by side."""
        missing = [defines for defines in variants if self._module_key(source, defines) not in _modules]
        with ThreadPoolExecutor() as pool:
            binaries = (pool.map if len(missing) > 1 else map)(partial(self.compile, source), missing)
            for defines, binary in zip(missing, binaries, strict=True):
                _modules[self._module_key(source, defines)] = driver.Module(binary.cubin), binary.was_cached

    def module(self, source: Path, defines: Defines) -> driver.Module:
        if (key := self._module_key(source, defines)) not in _modules:
            self.load_modules(source, [defines])
        module, was_cached = _modules[key]
        self._cache_hits.append(was_cached)
        return module

    def expect_products(self, largest_bytes: int) -> None:
        """Before the first product: keep cuBLAS's workspace in proportion to the matrices."""
        wanted = min(max(largest_bytes // 2 // 1024 * 1024, MIN_WORKSPACE_BYTES), WORKSPACE_BYTES)
        self._workspace_bytes = max(self._workspace_bytes, wanted)

    def each(self, kernel: driver.Kernel, count: int, *arguments: object) -> Call:
        """Launch a kernel that strides over `count` items, which is its first argument."""
        return kernel.bind(self.stream, [min(MAX_BLOCKS, divide_up(count, THREADS))], [THREADS], count, *arguments)

    @cached_property
    def small_kernels(self) -> driver.Module:
        return self.module(POINTWISE_SOURCE, {})

    @cached_property
    def _cublas(self) -> Cublas:
        return Cublas(self.dtype, self.stream, self.zeros((self._workspace_bytes or WORKSPACE_BYTES,), "byte"))

    @cached_property
    def _masks_drawn(self) -> Array:
        return self.zeros((1,), "int")

    def fill_bytes(self, target: Array, byte: int) -> Call:
        return driver.on_stream(self.stream, "cuMemsetD8Async", driver.pointer(target), byte, target.nbytes)

    def zeros(self, shape: Shape, kind: Kind = "value") -> Array:
        array = cupy.empty(shape, self.types[kind])
        if array.size:
            self.clear(array)()
        return array

    def upload(self, target: Array, values: HostArray) -> None:
        target.set(to_stored(values, target.dtype), self._cupy_stream)
        self.wait()

    def download(self, source: Array) -> HostArray:
        return from_stored(source.get(self._cupy_stream))

    def poison(self, target: Array) -> None:
        # All ones is a NaN in every float type.
        self.fill_bytes(target, 0xFF)()

    def wait(self) -> None:
        self._cupy_stream.synchronize()

    def clear(self, target: Array) -> Call:
        return self.fill_bytes(target, 0)

    def matmul(self, out: Array, a: Array, b: Array, accumulate: bool = False) -> Call:
        return self._cublas.matmul(out, a, b, accumulate)

    def pointwise(self, name: Pointwise, out: Array, *inputs: Array) -> Call:
        rows, columns = out.shape
        arguments: list[object] = [rows, columns, out, out.strides[0] // out.itemsize]
        for operand in inputs:
            # Its strides down and across, which are 0 where it is broadcast.
            steps = [
                stride // out.itemsize * (size > 1) for size, stride in zip(operand.shape, operand.strides, strict=True)
            ]
            arguments += [operand, *[0, *steps][-2:]]
        arguments += [None, 0, 0] * (3 - len(inputs))
        across = min(THREADS, next_power_of_two(columns))
        down = THREADS // across
        grid = [divide_up(columns, across), min(divide_up(rows, down), MAX_BLOCKS)]
        return self.small_kernels[f"pointwise_{name}"].bind(self.stream, grid, [across, down], *arguments)

    def add_up(self, out: Array, terms: Sequence[Array]) -> Calls:
        kernel, packs = self.module(ADD_UP_SOURCE, {})["add_up"], divide_up(out.nbytes, PACK_BYTES)
        for start in range(1, len(terms), ADDED_AT_ONCE - 1):
            some = [terms[0] if start == 1 else out, *terms[start : start + ADDED_AT_ONCE - 1]]
            yield self.each(kernel, packs, out.size, out, *some, *[None] * (ADDED_AT_ONCE - len(some)))

    def ones(self, out: Array) -> Call:
        return self.each(self.small_kernels["ones"], out.size, out)

    def add_to_sum(self, total: Array, term: Array) -> Call:
        """`total` is `wide`, so that many 16-bit terms can be summed."""
        return self.each(self.small_kernels["add_to_sum"], total.size, total, term)

    def narrow_sum(self, out: Array, total: Array) -> Call:
        return self.each(self.small_kernels["narrow_sum"], out.size, out, total)

    def resize(self, out: Array, source: Array) -> Call:
        """Copy between (a, b, c, d) arrays that differ in b and d, cropping or padding with zeros."""
        _, b, c, d = out.shape
        sizes = (b, source.shape[1], c, d, source.shape[3])
        return self.each(self.small_kernels["resize"], 32 * (out.size // d), out, source, *sizes)

    def sequence_mask(self, out: Array, lengths: Array) -> Call:
        return self.each(self.small_kernels["sequence_mask"], out.size, out, lengths, len(lengths))

    def flag_mask(self, out: Array, flags: Array, bit: int) -> Call:
        return self.each(self.small_kernels["flag_mask"], out.size, out, flags, bit)

    def dropout_mask(self, out: Array, rate: float) -> Calls:
        yield self.each(self.small_kernels["dropout_mask"], out.size, out, float(rate), self._seed, self._masks_drawn)
        yield self.small_kernels["count_mask"].bind(self.stream, [1], [1], self._masks_drawn)

    def restart_dropout(self, seed: int) -> None:
        self.upload(self._masks_drawn, np.array([seed]))

    def squared_error(self, loss: Array, dy: Array, y: Array, targets: Array, scale: float) -> Calls:
        # Blocks that are not launched leave their sums at zero.
        sums = self.zeros((MAX_BLOCKS,), "wide")
        yield self.each(self.small_kernels["squared_error"], y.size, sums, dy, y, targets, 2 * scale / y.size)
        yield self.small_kernels["scaled_sum"].bind(self.stream, [1], [THREADS], MAX_BLOCKS, loss, sums, 1 / y.size)

    def cross_entropy(self, loss: Array, dy: Array, logits: Array, labels: Array, scale: float) -> Calls:
        sums, rows = self.zeros((MAX_BLOCKS,), "wide"), labels.size
        arguments = (sums, dy, logits, labels, logits.shape[-1], scale / rows)
        yield self.each(self.small_kernels["cross_entropy"], 32 * rows, *arguments)
        yield self.small_kernels["scaled_sum"].bind(self.stream, [1], [THREADS], MAX_BLOCKS, loss, sums, 1 / rows)

    def descend(self, weights: Array, gradients: Array, rate: Array, scale: float) -> Call:
        return self.each(self.small_kernels["descend"], weights.size, weights, gradients, rate, 1 / scale)

    def side_by_side(self, lanes: Lanes) -> Calls:
        """The lanes overlap only in a graph. They divide cuBLAS's workspace either way, since it affects the bits."""
        if len(lanes.last) < 2:
            return super().side_by_side(lanes)
        # The tasks are bound by now, so if none has made cuBLAS's handle and workspace, none needs them.
        keep_to = self._cublas.keep_to if "_cublas" in vars(self) else lambda part, parts: None
        return iter([partial(self._run_lanes, self.stream, keep_to, lanes)])

    @staticmethod
    def _run_lanes(stream: int, keep_to: Callable[[int, int], None], lanes: Lanes) -> None:
        capturing, parts = driver.is_capturing(stream), {lane: part for part, lane in enumerate(lanes.last)}
        start, ends = frontier(stream) if capturing else [], dict[Task, list[int]]()
        try:
            for task in lanes.tasks:
                if capturing:
                    move_frontier(stream, [node for one in task.after for node in ends[one]] or start)
                keep_to(parts[task.lane], len(parts))
                for call in task.calls:
                    call()
                if capturing:
                    ends[task] = frontier(stream)
            if capturing:
                move_frontier(stream, [node for task in lanes.last.values() for node in ends[task]])
        finally:
            keep_to(0, 1)

    @cached_property
    def counters(self) -> Counters:
        return Counters(self)

    def capture(self, calls: Sequence[Call]) -> Call:
        graph = self.counters.graph if "counters" in vars(self) else driver.Graph
        return graph(self.stream, calls).instantiate()

    def device_seconds(self, calls: Sequence[Call]) -> float:
        """Run the calls, and give the time between the first's start and the last's end on the GPU."""
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        start.record(self._cupy_stream)
        for call in calls:
            call()
        end.record(self._cupy_stream)
        end.synchronize()
        return float(cupy.cuda.get_elapsed_time(start, end)) / 1e3

    def least_seconds(self, calls: Sequence[Call], trials: int) -> float:
        # Repeated in a graph, so that the cost of launching is not counted.
        repeats = max(1, min(GRAPH_REPEATS, int(1e-3 / self.device_seconds(calls))))
        replay = self.capture([*calls] * repeats)
        return min(self.device_seconds([replay]) for _ in range(trials)) / repeats

    def cache_was_warm(self) -> bool:
        return bool(self._cache_hits) and all(self._cache_hits)
