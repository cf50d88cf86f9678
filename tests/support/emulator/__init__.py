"""Runs our persistent kernels, and the Python around them, on the CPU: their own source, compiled by g++."""

import ctypes
import re
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np

from layerbench.impls.engine.cpu import CpuBackend
from layerbench.impls.engine.driver import Options
from layerbench.impls.engine.nvrtc import TYPE_CODES

HERE = Path(__file__).parent


@cache
def _compile(source, dtype, defines):
    def included(match):
        return "" if match[1].endswith(("types.cuh", "ptx.cuh")) else f'#include "{source.parent / match[1]}"'

    text = re.sub(r'#include "(.+)"', included, source.read_text())
    flags = [f"-D{name}={value}" for name, value in (("DTYPE", TYPE_CODES[dtype]), *defines)]
    # A misaligned wide access faults on a GPU, so it must here.
    flags += ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error", "-fno-strict-aliasing"]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        command = [
            "g++",
            "-std=c++17",
            "-shared",
            "-fPIC",
            "-fno-gnu-unique",
            "-Wl,-Bsymbolic",
            "-w",
            f"-I{HERE}",
            *flags,
        ]
        text = f'#include "device.hpp"\n{text}\n#include "entry.hpp"\n'
        subprocess.run([*command, "-o", library, "-x", "c++", "-"], input=text, text=True, check=True)
        return ctypes.CDLL(str(library))


class _Kernel:
    def __init__(self, function):
        self._function = function
        function.restype = ctypes.c_bool

    def allow(self, options):
        pass

    def bind(self, stream, grid, block, *arguments, options=None):
        options = options or Options()
        flat = arguments[0] if isinstance(arguments[0], tuple) else arguments
        packed = (ctypes.c_int64 * len(flat))(*(a.ctypes.data if isinstance(a, np.ndarray) else a or 0 for a in flat))

        def run():
            finished = self._function(packed, *[*grid, 1][:2], block[0], options.cluster, options.shared_bytes)
            assert finished, "the kernel trapped or hung"

        return run


class _Module:
    def __init__(self, library):
        self._library = library

    def __getitem__(self, name):
        return _Kernel(self._library.run_bias_gradients if "bias" in name else self._library.run_recurrence)


class EmulatedBackend(CpuBackend):
    """For fp32, tf32 and fp16."""

    stream = 0

    def zeros(self, shape, kind="value"):
        zeros = super().zeros(shape, kind)
        return zeros.astype(np.float16) if (kind, self.dtype) == ("value", "fp16") else zeros

    def download(self, source):
        return source.astype(np.float32)

    def matmul(self, out, a, b, accumulate=False):
        return lambda: np.copyto(out, a.astype(np.float32) @ b.astype(np.float32) + (out if accumulate else 0))

    def fill_bytes(self, target, byte):
        return partial(target.fill, byte)

    def resize(self, out, source):
        shared = tuple(map(slice, np.minimum(out.shape, source.shape)))
        return lambda: (out.fill(0), np.copyto(out[shared], source[shared]))

    def each(self, kernel, count, *arguments):
        return kernel.bind(0, [1], [32], count, *arguments)

    def module(self, source, defines):
        return _Module(_compile(source, self.dtype, tuple(defines.items())))
