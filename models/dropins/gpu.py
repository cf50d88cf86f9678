"""The engine's GPU backend, working on a framework's streams and memory."""

import gc
import math
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache, partial

import cupy
import numpy as np

from layerbench.impls import auto
from layerbench.impls.base import Problem
from layerbench.impls.cuda.rnn.estimator import SOURCES, Estimator
from layerbench.impls.dtypes import DType
from layerbench.impls.engine.backend import Array, Call, Kind
from layerbench.impls.engine.engine import Engine
from layerbench.impls.engine.gpu import GpuBackend, gpu_identity
from layerbench.impls.engine.op import Op, Setting
from layerbench.impls.engine.placement import MakeOp
from layerbench.impls.layers import RNN, Shape
from layerbench.impls.runtime import driver
from layerbench.impls.runtime.cublas import WORKSPACE_BYTES, cublas_version
from layerbench.impls.runtime.nvrtc import read_source
from layerbench.impls.verify.check import VerificationData
from layerbench.models.dropins.device import Device, check_engine

RUNS_BEFORE_GRAPH = 4
"""Making a graph binds the calls again, which is wasted on addresses that come only once or twice."""
MAX_GRAPHS = 1024


@dataclass
class _Repeated:
    runs: int = 0
    replay: Call | None = None


@lru_cache(MAX_GRAPHS)
def _repeated(stream: int, key: Hashable) -> _Repeated:
    return _Repeated()


@contextmanager
def _borrowing() -> Iterator[None]:
    """Gives back the memory of trials."""
    try:
        yield
    finally:
        # Left to be collected later, the trials' handles could be destroyed in the middle of a graph's capture.
        gc.collect()
        cupy.get_default_memory_pool().free_all_blocks()


class Gpu(Device):
    """One backend follows the caller from stream to stream.

    A graph is usually captured on a stream that the warm-up never saw, and no library handle can be made by then.
    Work that keeps coming back at the same addresses is replayed from a graph of ours, in one launch.
    """

    backend: GpuBackend

    def __init__(self, index: int, dtype: DType) -> None:
        self._index, self._context = index, driver.call("cuDevicePrimaryCtxRetain", driver.call("cuDeviceGet", index))
        self._thread = threading.local()
        self.claim_thread()
        self.backend = GpuBackend(dtype, 0)
        self._lock = threading.RLock()
        self._stand_ins: dict[int, cupy.cuda.Stream] = {}
        self._workspaces: dict[int, Array] = {}
        self._op_streams: dict[Op, int] = {}
        self._move_to(0)

    def claim_thread(self) -> None:
        # The runtime gives a thread its context on demand, but the driver does not, and autograd's may have none yet.
        if not int(driver.call("cuCtxGetCurrent")):
            driver.call("cuCtxSetCurrent", self._context)
        self._thread.claimed = True

    def identity(self) -> object:
        return [gpu_identity(), cublas_version(), *map(read_source, SOURCES)]

    def estimator(self) -> Estimator:
        return Estimator.of_current_gpu()

    def check(self, problem: Problem, make_op: MakeOp, test_data: VerificationData | None) -> str | None:
        with _borrowing():
            return check_engine(Engine(problem, make_op), problem, test_data)

    def choose(self, problem: Problem, among: Sequence[str]) -> str:
        with _borrowing():
            # Only our own kernels' passes are replayed, and a race must not give them a graph alone.
            return auto.choose(problem, graph=list(among) == ["cuda"], among=among)

    def make_op(self, path: str, setting: Setting[RNN]) -> Op:
        return auto.PATHS[path].op(setting, graph=True)

    def view(self, address: int, shape: Shape, kind: Kind = "value") -> Array:
        dtype = np.dtype(self.backend.types[kind])
        memory = cupy.cuda.UnownedMemory(address, math.prod(shape) * dtype.itemsize, None, self._index)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))

    def _new_workspace(self) -> Array:
        return cupy.empty((WORKSPACE_BYTES,), np.uint8)

    def _move_to(self, stream: int, workspace: int = 0) -> None:
        if not workspace and stream not in self._workspaces:
            self._workspaces[stream] = self._new_workspace()
        memory = self.view(workspace, (WORKSPACE_BYTES,), "byte") if workspace else self._workspaces[stream]
        self.backend.move_to(stream, memory)
        self._place = stream, workspace

    def launch(self, stream: int, workspace: int, op: Op, bind: Callable[..., Sequence[Call]], *given: object) -> None:
        with self._lock:
            if (stream, workspace) != self._place:
                self._move_to(stream, workspace)
            if stream != self._op_streams.get(op):
                op.follow_stream()
                self._op_streams[op] = stream
            for call in bind(stream, *given):
                call()

    def run(self, stream: int, work: Callable[[int], None], key: Hashable = None) -> None:
        self.claim_thread()
        if key is None or driver.is_capturing(stream):
            work(stream)
            return
        with self._lock:
            repeated = _repeated(stream, key)
            repeated.runs += 1
            if repeated.runs == RUNS_BEFORE_GRAPH:
                repeated.replay = self._graph(stream, work)
            if repeated.replay:
                repeated.replay()
            else:
                work(stream)

    def replay(self, stream: int, key: Hashable) -> bool:
        replay = _repeated(stream, key).replay
        if replay is None or not hasattr(self._thread, "claimed") or (stream and driver.is_capturing(stream)):
            return False
        with self._lock:
            replay()
        return True

    def _graph(self, stream: int, work: Callable[[int], None]) -> Call | None:
        """Captured from a stream of our own, since the caller's may be the default one, or in use by other threads."""
        try:
            if stream not in self._stand_ins:
                self._stand_ins[stream] = cupy.cuda.Stream(non_blocking=True)
            stand_in = self._stand_ins[stream].ptr
            if stream in self._workspaces:
                self._workspaces[stand_in] = self._workspaces[stream]
            return driver.Graph(stand_in, [partial(self._work_on, stand_in, work)]).instantiate(stream)
        except (RuntimeError, MemoryError) as error:
            warnings.warn(f"layerbench launches this RNN's kernels one by one, with no graph. {error}", stacklevel=1)
            return None

    def _work_on(self, stream: int, work: Callable[[int], None]) -> None:
        work(stream)


@cache
def open_gpu(index: int, dtype: DType) -> Device:
    """The GPU of this CUDA index. Raises Unsupported for a type that it does not have."""
    # A new thread has no context yet, so it takes this GPU's and not the caller's current one.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(Gpu, index, dtype).result()
