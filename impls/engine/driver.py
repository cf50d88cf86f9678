"""Kernels and graphs through the CUDA driver. A launch's arguments are packed once, so running it is one C call."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint, c_void_p
from functools import cache

from layerbench.impls.engine.backend import Call
from layerbench.impls.engine.libraries import address

Dim = Sequence[int]
CAPTURE_THREAD_LOCAL = 1


class CudaError(RuntimeError):
    pass


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def check(status: int, what: str) -> None:
    if status:
        name = c_char_p()
        _driver().cuGetErrorName(status, byref(name))
        raise CudaError(f"{what} failed with {(name.value or b'an unknown error').decode()}")


def call(name: str, *arguments: object) -> None:
    check(getattr(_driver(), name)(*arguments), name)


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


def _dim(sizes: Dim) -> ctypes.Array[c_uint]:
    return (c_uint * 3)(*[*sizes, 1, 1][:3])


def _pack(value: object) -> c_double | c_int64 | c_void_p:
    if isinstance(value, float):
        return c_double(value)
    return c_int64(value) if isinstance(value, int) else c_void_p(address(value))


class Kernel:
    def __init__(self, module: c_void_p, name: str) -> None:
        self.name, self.handle = name, c_void_p()
        check(_driver().cuModuleGetFunction(byref(self.handle), module, name.encode()), f"Finding kernel {name}")

    def bind(self, stream: int, grid: Dim, block: Dim, *arguments: object) -> Call:
        """An int may be declared as any integer type, a float must be a double, and None is a null pointer."""
        values = [_pack(argument) for argument in arguments]
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        config = byref(LaunchConfig(_dim(grid), _dim(block), 0, stream))
        launch, handle = _driver().cuLaunchKernelEx, self.handle

        def run(_alive: object = (values, arguments)) -> None:
            if status := launch(config, handle, pointers, None):
                check(status, f"Kernel {self.name}")

        return run


class Module:
    """A compiled file, loaded on the current context for the rest of the process."""

    def __init__(self, cubin: bytes) -> None:
        self._handle = c_void_p()
        self._kernels: dict[str, Kernel] = {}
        call("cuModuleLoadData", byref(self._handle), cubin)

    def __getitem__(self, name: str) -> Kernel:
        if name not in self._kernels:
            self._kernels[name] = Kernel(self._handle, name)
        return self._kernels[name]


class Graph:
    """Calls captured from a stream without being run."""

    def __init__(self, stream: int, calls: Sequence[Call]) -> None:
        self._stream, self._graph, self._executable = c_void_p(stream), c_void_p(), c_void_p()
        self._driver = _driver()
        call("cuStreamBeginCapture_v2", self._stream, c_int(CAPTURE_THREAD_LOCAL))
        try:
            for one in calls:
                one()
        finally:
            status = self._driver.cuStreamEndCapture(self._stream, byref(self._graph))
        check(status, "cuStreamEndCapture")

    def node_count(self) -> int:
        count = c_size_t()
        call("cuGraphGetNodes", self._graph, None, byref(count))
        return count.value

    def instantiate(self) -> Call:
        call("cuGraphInstantiateWithFlags", byref(self._executable), self._graph, c_int64(0))
        launch = self._driver.cuGraphLaunch

        def run() -> None:
            if status := launch(self._executable, self._stream):
                check(status, "cuGraphLaunch")

        return run

    def __del__(self) -> None:
        if self._executable:
            self._driver.cuGraphExecDestroy(self._executable)
        if self._graph:
            self._driver.cuGraphDestroy(self._graph)
