"""Runs our kernels, and the Python around them, on the CPU: their own source, compiled by g++."""

import ctypes
import math
import random
import shutil
import sys
import timeit
import weakref
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import numpy as np
import pytest

from layerbench.impls.engine import engine
from layerbench.impls.engine.devices import open_backend
from layerbench.impls.engine.gpu import GpuBackend, from_stored, stored_types, to_stored
from layerbench.impls.runtime import driver
from support.emulator.build import compile_library

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="the emulator needs g++")
ATTRIBUTES = {"multiprocessors": 4, "major": 9, "registers": 1 << 16, "shared_bytes": 227 << 10, "clusters": 1}
DEFAULT_SHARED_BYTES = 48 << 10
MARGIN = 256
"""Bytes of NaN on each side of an array, which spoil a stray read and show a stray write."""


def _addresses(value):
    if isinstance(value, tuple):
        return tuple(map(_addresses, value))
    return value.ctypes.data if isinstance(value, np.ndarray) else value


class _Kernel:
    def __init__(self, library, name):
        self.name, self._function, self._allowed = name, library[f"run_{name}"], DEFAULT_SHARED_BYTES
        self._function.restype = ctypes.c_char_p

    def allow(self, options):
        assert options.shared_bytes <= ATTRIBUTES["shared_bytes"]
        self._allowed = options.shared_bytes

    def bind(self, stream, grid, block, *arguments, options=None):
        options = options or driver.Options()
        values = [driver._pack(_addresses(argument)) for argument in arguments]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        sizes = [0 if isinstance(value, ctypes.c_double) else ctypes.sizeof(value) for value in values]
        how = (*(*grid, 1, 1)[:3], *(*block, 1, 1)[:3], options.cluster, options.shared_bytes, options.cooperative)

        def run(_alive=(values, arguments)):
            assert options.shared_bytes <= self._allowed, f"{self.name} needs allow() for its shared memory"
            fault = self._function((ctypes.c_uint * 9)(*how), pointers, (ctypes.c_uint * (len(sizes) + 1))(*sizes, -1))
            assert not fault, f"{self.name} failed: {fault.decode()}"

        return run


class _Module(dict):
    def __init__(self, library):
        self._library = library

    def __missing__(self, name):
        return self.setdefault(name, _Kernel(self._library, name))


class EmulatedBackend(GpuBackend):
    """`GpuBackend` on NumPy's memory. Only what it asks of CuPy, cuBLAS and the driver is replaced."""

    def __init__(self, dtype, seed=0):
        self.dtype, self._seed, self.stream, self._cache_hits, self._workspace_bytes = dtype, seed, 0, [], 0
        self.types, self._allocations, self._random = stored_types(dtype), [], random.Random(seed)

    def load_modules(self, source, variants):
        pass

    def module(self, source, defines):
        return _Module(compile_library(source, self.dtype, tuple(defines.items())))

    def zeros(self, shape, kind="value"):
        size = math.prod(shape) * np.dtype(self.types[kind]).itemsize
        memory = np.full(size + 3 * MARGIN, 0xFF, np.uint8)
        start = MARGIN + -memory.ctypes.data % MARGIN
        memory[start : start + size] = 0
        self._allocations.append((weakref.ref(memory), start, start + size))
        return memory[start : start + size].view(self.types[kind]).reshape(shape)

    def wait(self):
        self._allocations = [one for one in self._allocations if one[0]() is not None]
        for alive, start, end in self._allocations:
            if (memory := alive()) is not None:
                intact = (memory[:start] == 0xFF).all() and (memory[end:] == 0xFF).all()
                assert intact, f"a kernel wrote outside an array of {end - start} bytes"

    def fill_bytes(self, target, byte):
        return partial(ctypes.memset, target.ctypes.data_as(ctypes.c_void_p), byte, target.nbytes)

    def upload(self, target, values):
        assert target.shape == np.shape(values), "CuPy does not broadcast an upload"
        target[...] = to_stored(np.asarray(values), target.dtype)

    def download(self, source):
        self.wait()
        return from_stored(source.copy())

    def matmul(self, out, a, b, accumulate=False):
        def run():
            total = from_stored(a) @ from_stored(b) + (from_stored(out) if accumulate else 0)
            out[...] = to_stored(total, out.dtype)

        return run

    def side_by_side(self, lanes):
        """Each run ranks the lanes at random, and a lane runs only when all those ahead of it must wait."""

        def run():
            lateness, done = {lane: self._random.random() for lane in lanes.last}, set()
            while ready := [task for task in lanes.tasks if task not in done and done.issuperset(task.after)]:
                done.add(task := min(ready, key=lambda task: lateness[task.lane]))
                for call in task.calls:
                    call()

        return iter([run]) if len(lanes.last) > 1 else lanes.in_order()

    def capture(self, calls):
        return lambda: [call() for call in calls]

    def device_seconds(self, calls):
        return timeit.timeit(self.capture(calls), number=1)

    def least_seconds(self, calls, trials):
        return self.device_seconds(calls)


@contextmanager
def emulating():
    """Modules that are already imported get an EmulatedBackend from `open_backend`, on any device."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(driver, "attribute", ATTRIBUTES.__getitem__))
        for name, module in list(sys.modules.items()):
            if name.startswith("layerbench.") and vars(module).get("open_backend") is open_backend:
                stack.enter_context(mock.patch.object(module, "open_backend", lambda _, *rest: EmulatedBackend(*rest)))
        yield


def emulated_engine(problem, make_op):
    with emulating():
        return engine.Engine(problem, make_op)
