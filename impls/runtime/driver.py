"""Kernels and graphs through the CUDA driver, by NVIDIA's cuda-bindings.

A launch's arguments are packed once, so running it is one C call.
"""

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import c_double, c_int64, c_void_p
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from layerbench.impls.base import Unavailable
from layerbench.impls.runtime.libraries import INSTALL_ADVICE, address
from layerbench.impls.runtime.types import Call

Dim = Sequence[int]
PORTABLE_CLUSTER = 8
DEVICE_ATTRIBUTES = {
    "multiprocessors": "MULTIPROCESSOR_COUNT",
    "major": "COMPUTE_CAPABILITY_MAJOR",
    "registers": "MAX_REGISTERS_PER_MULTIPROCESSOR",
    "shared_bytes": "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
    "clusters": "CLUSTER_LAUNCH",
}
LOAD_REMEDIES = {
    209: "Install the CUDA extra that supports this GPU: `layerbench doctor` names it",
    221: "Install the driver's libnvidia-ptxjitcompiler",
    222: "Upgrade NVIDIA's driver to one that is as new as NVRTC",
    223: "Unset CUDA_DISABLE_PTX_JIT and CUDA_DISABLE_JIT",
}
"""By the status with which the driver refuses sound code: no binary for the GPU, or PTX that it cannot compile."""


class CudaError(RuntimeError):
    pass


@cache
def bindings() -> Any:
    """Imported on first use, because the planners import this module on machines that have no CUDA packages."""
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise Unavailable(f"cuda-bindings cannot be imported ({error}). {INSTALL_ADVICE}") from error
    return driver


@cache
def library() -> ctypes.CDLL:
    """The driver through ctypes, for launching kernels and graphs, and for capture.py.

    Against a driver that does nothing, a launch costs the host 0.6 µs through ctypes or cuda-bindings 13.5, but 1.1 µs
    (0.9 µs for a graph) through cuda-bindings 12.8, which cupti-python pins for CUDA 12.
    """
    return ctypes.CDLL("libcuda.so.1")


def check(status: int, what: str) -> None:
    if status:
        name = bindings().CUresult(status).name
        if remedy := LOAD_REMEDIES.get(int(status)):
            raise Unavailable(f"The driver cannot load our kernels ({name}).", f"{remedy}.")
        raise CudaError(f"{what} failed with {name}")


def call(name: str, *arguments: object, what: str = "") -> Any:
    """Call a function of the driver, and return its last result. `what` names the call in an error."""
    results = getattr(bindings(), name)(*arguments)
    check(results[0], what or name)
    return results[-1]


def pointer(array: object) -> object:
    """A CuPy array's address in the bindings' own type, which they would otherwise convert to at every call."""
    return bindings().CUdeviceptr(address(array))


def on_stream(stream: int, name: str, *arguments: object) -> Call:
    """Bind a function of the driver whose last argument is a stream, such as a copy or a memset."""
    function, arguments = getattr(bindings(), name), (*arguments, bindings().CUstream(stream))

    def run() -> None:
        if status := function(*arguments)[0]:
            check(status, name)

    return run


def attribute(name: str) -> int:
    """One of DEVICE_ATTRIBUTES, for the current device."""
    which = getattr(bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{DEVICE_ATTRIBUTES[name]}")
    return int(call("cuDeviceGetAttribute", which, call("cuCtxGetDevice")))


@dataclass(frozen=True)
class Options:
    """A cooperative launch fails unless all of its blocks can run at once.

    An `early` kernel may start before the one before it has ended, and must wait for that itself. It needs sm_90.
    """

    shared_bytes: int = 0
    cluster: int = 1
    cooperative: bool = False
    early: bool = False


def _config(stream: int, grid: Dim, block: Dim, options: Options) -> Any:
    cuda, attributes = bindings(), []
    if options.cooperative:
        attributes.append(cooperative := cuda.CUlaunchAttribute())
        cooperative.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        cooperative.value.cooperative = 1
    if options.early:
        attributes.append(early := cuda.CUlaunchAttribute())
        early.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
    if options.cluster > 1:
        attributes.append(cluster := cuda.CUlaunchAttribute())
        cluster.id, size = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, cluster.value.clusterDim
        size.x, size.y, size.z = options.cluster, 1, 1
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1, 1)[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = (*block, 1, 1)[:3]
    config.sharedMemBytes, config.hStream = options.shared_bytes, stream
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def _pack(value: object) -> c_double | ctypes.Array[c_int64]:
    if isinstance(value, float):
        return c_double(value)
    members = value if isinstance(value, tuple) else (value,)
    return (c_int64 * len(members))(*(one if isinstance(one, int) else address(one) or 0 for one in members))


class Kernel:
    def __init__(self, module: object, name: str) -> None:
        self.name, self.handle = name, call("cuModuleGetFunction", module, name.encode(), what=f"Finding kernel {name}")

    def allow(self, options: Options) -> None:
        """Lift the default limits on shared memory and on a cluster's size."""
        limits = bindings().CUfunction_attribute
        shared_bytes = limits.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call("cuFuncSetAttribute", self.handle, shared_bytes, options.shared_bytes)
        if options.cluster > PORTABLE_CLUSTER:
            call("cuFuncSetAttribute", self.handle, limits.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)

    def resident_clusters(self, options: Options) -> int:
        """0 for a size of cluster that the device refuses."""
        config = _config(0, [options.cluster], [32], options)
        status, count = bindings().cuOccupancyMaxActiveClusters(self.handle, config)
        return 0 if status else int(count)

    def bind(self, stream: int, grid: Dim, block: Dim, *arguments: object, options: Options | None = None) -> Call:
        """An int may be declared as any integer type, a float must be a double, and None is a null pointer.

        A tuple is a struct of 64-bit members.
        """
        values = [_pack(argument) for argument in arguments]
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        config = _config(stream, grid, block, options or Options())
        launch, how, handle = library().cuLaunchKernelEx, c_void_p(config.getPtr()), c_void_p(int(self.handle))

        def run(_alive: object = (values, arguments, config)) -> None:
            if status := launch(how, handle, pointers, None):
                check(status, f"Kernel {self.name}")

        return run


class Module:
    """A compiled file, loaded on the current context for the rest of the process."""

    def __init__(self, cubin: bytes) -> None:
        self._find = cache(partial(Kernel, call("cuModuleLoadData", cubin)))

    def __getitem__(self, name: str) -> Kernel:
        return self._find(name)


def is_capturing(stream: int) -> bool:
    """The default stream never is."""
    return bool(stream and int(call("cuStreamIsCapturing", stream)))


class Graph:
    """Calls captured from a stream without being run."""

    def __init__(self, stream: int, calls: Sequence[Call]) -> None:
        self._stream, cuda = stream, bindings()
        call("cuStreamBeginCapture", stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            for one in calls:
                one()
        finally:
            status, self._graph = cuda.cuStreamEndCapture(stream)
            if not status:
                weakref.finalize(self, cuda.cuGraphDestroy, self._graph)
        check(status, "cuStreamEndCapture")

    @property
    def handle(self) -> int:
        return int(self._graph)

    def node_count(self) -> int:
        return int(call("cuGraphGetNodes", self._graph))

    def instantiate(self, on: int | None = None) -> Call:
        """It is launched on the stream `on`, or else on the one that it was captured from."""
        executable = call("cuGraphInstantiate", self._graph, 0)
        weakref.finalize(self, bindings().cuGraphExecDestroy, executable)
        launch, handle = library().cuGraphLaunch, c_void_p(int(executable))
        stream = c_void_p(self._stream if on is None else on)

        def run(_alive: object = self) -> None:
            if status := launch(handle, stream):
                check(status, "cuGraphLaunch")

        return run
