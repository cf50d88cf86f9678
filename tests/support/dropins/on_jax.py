"""Where `layerbench.jax` runs in a test: on the scan, on our kernels in the emulator, or on a GPU."""

import ctypes
import os
from contextlib import contextmanager, nullcontext
from functools import cache
from unittest import mock

# Other tests share the GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np
from jax._src import compiler

from layerbench.impls.jax import PRECISIONS
from layerbench.impls.notes import Note
from layerbench.impls.verify.check import BOUNDS, Tolerance, compare_tensor
from layerbench.models.dropins.jax import choice
from layerbench.models.dropins.jax.callback import Platform


class NoGpu(Platform):
    name = "cpu"

    def refusal(self):
        return Note("device", "There is no GPU.")


class Emulator(Platform):
    """XLA's CPU client makes the same callbacks, with no stream and with host addresses."""

    name, workspace_bytes = "cpu", 16

    def refusal(self):
        return None

    def open(self, dtype):
        return emulated_device(dtype)

    def stream(self, context):
        return 0

    def address(self, buffer):
        return np.asarray(buffer).ctypes.data

    def copy(self, stream, target, source, size):
        ctypes.memmove(target, source, size)


@cache
def emulated_device(dtype):
    from support.emulated_device import EmulatedDevice

    return EmulatedDevice(dtype)


PLATFORMS = {"cpu": NoGpu(), "emulator": Emulator(), "gpu": Platform()}


def _compiling_quickly():
    """Compiling for the CPU would be most of these tests' time. XLA_FLAGS would reach other tests' processes too."""
    get, quick = compiler.get_compile_options, {"xla_backend_optimization_level": 0}
    quick |= {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__[:2] == (0, 10) else {}
    return mock.patch.object(
        compiler, "get_compile_options", lambda *given, **named: get(*given, **named | {"env_options_overrides": quick})
    )


@contextmanager
def running_on(where, dtype="fp32"):
    """`where` is a platform or its name. It yields the list of the passes that our kernels have run since."""
    platform, passes = PLATFORMS.get(where, where), []
    stream, checked = platform.stream, choice.check

    def check(*arguments):
        before = len(passes)
        try:
            checked(*arguments)
        finally:
            del passes[before:]

    with (
        nullcontext() if where == "gpu" else _compiling_quickly(),
        mock.patch.object(choice, "PLATFORM", platform),
        mock.patch.object(choice, "LOG", {}),
        mock.patch.object(choice, "check", check),
        mock.patch.object(platform, "stream", lambda context: passes.append(None) or stream(context)),
        jax.default_device(platform.device()),
        jax.default_matmul_precision(PRECISIONS.get(dtype)),
    ):
        yield passes


def reasons():
    return {reason for _, reason in choice.LOG if reason}


def assert_close(got, expected, dtype="fp32"):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for (path, one), other in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(expected), strict=True):
        assert (one.shape, one.dtype) == (other.shape, other.dtype), path
        arrays = (np.asarray(array, np.float64) for array in (one, other))
        failure = compare_tensor(jax.tree_util.keystr(path), *arrays, BOUNDS[dtype], None, Tolerance()).failure
        assert failure is None, failure
