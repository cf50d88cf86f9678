"""The limits of common cards, and two ways to hold our kernels to them: by compiling only, and on another GPU."""

import re
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from unittest import mock

import cupy
import pytest
from cupy.cuda import nvrtc

from layerbench.impls.base import Problem
from layerbench.impls.cuda.rnn import tuning
from layerbench.impls.cuda.rnn.planner import shortlist
from layerbench.impls.engine import gpu
from layerbench.impls.layers import RNN, Activation, BatchNorm, Conv2D, Dense, Embedding, GlobalPool, MatMul, Pool
from layerbench.impls.runtime import driver
from layerbench.impls.runtime.nvrtc import compiler_options, read_source
from layerbench.models.networks import blur_mlp, mnist_cnn
from support import emulator
from support.networks import RELU, SOFTMAX, net

REGISTERS, DEFAULT_SHARED_BYTES = 1 << 16, 48 << 10


@dataclass(frozen=True)
class Card:
    """`shared_bytes` is the most that a block may ask for, as the CUDA programming guide lists it."""

    name: str
    capability: int
    multiprocessors: int
    shared_bytes: int

    def __str__(self):
        return self.name

    def attributes(self):
        """Clusters are left off even on Blackwell, since only the device can say how many it holds."""
        limits = {"multiprocessors": self.multiprocessors, "shared_bytes": self.shared_bytes, "registers": REGISTERS}
        return limits | {"major": self.capability // 10, "clusters": 0}

    def check_launch(self, name, grid, options):
        assert options.shared_bytes <= self.shared_bytes, f"{name} asks for too much shared memory"
        assert options.cluster == 1, f"{name} needs clusters"
        blocks = grid[0] * (*grid, 1)[1]
        assert not options.cooperative or blocks <= self.multiprocessors, f"{name}'s blocks cannot all be resident"


T4 = Card("T4", 75, 40, 64 << 10)
A100 = Card("A100", 80, 108, 163 << 10)
RTX_3090 = Card("RTX3090", 86, 82, 99 << 10)
RTX_4060 = Card("RTX4060", 89, 24, 99 << 10)
RTX_5080 = Card("RTX5080", 120, 84, 99 << 10)


def _problem(network, dtype, mode="forward_backward"):
    return Problem(network, dtype, mode, "gpu")


WIDEST_MLP = (*3 * (Dense(128), Activation("tanh")), Dense(7))
PRODUCTS = {
    "lstm": _problem(net((12, 20, 24), RNN("lstm", 512)), "fp16"),
    "gru": _problem(net((12, 37, 24), RNN("gru", 200, bidirectional=True)), "fp32"),
    "small_lstm": _problem(net((12, 300, 24), RNN("lstm", 48)), "bf16"),
    "tanh": _problem(net((12, 9, 24), RNN("tanh", 300)), "tf32"),
    "cnn": _problem(net((100, 28, 28, 1), *mnist_cnn()), "fp32", "train_step"),
    "conv": _problem(net((8, 30, 30, 64), Conv2D(128, 3, padding=1)), "tf32"),
    "large_tiles": _problem(net((2000, 700), MatMul(1500)), "fp16"),
    "mlp": _problem(net((9000, 625), *blur_mlp()), "tf32", "forward"),
    "mlp_of_one_row": _problem(net((1, 625), *blur_mlp()), "tf32", "forward"),
    "widest_mlp": _problem(net((20001, 1001), *WIDEST_MLP), "bf16", "forward"),
}
"""These reach the RNN, convolution and MLP kernels, at sizes that fill shared memory."""
BEFORE_AMPERE = {
    "cnn": PRODUCTS["cnn"],
    "large_tiles": PRODUCTS["large_tiles"],
    "mlp": _problem(net((900, 625), *blur_mlp()), "fp16", "forward"),
}
"""A T4 runs these on the tiled kernel."""
BASICS = {
    "batch_norm": _problem(net((8, 56, 56, 64), BatchNorm()), "fp16"),
    "max_pool": _problem(net((8, 56, 56, 64), Pool("max", 3, 2, 1)), "fp32"),
    "global_pool": _problem(net((2, 15, 9, 536), GlobalPool("average")), "fp16"),
    "embedding": _problem(net((37, 35, 1), Embedding(23, 8)), "fp32"),
    "softmax": _problem(net((2, 9000), SOFTMAX), "fp16"),
    "relu": _problem(net((7, 43), RELU), "fp64"),
}


@dataclass(frozen=True)
class Usage:
    registers: int
    static_shared_bytes: int


@cache
def _usages(source, options):
    """What ptxas reports of each kernel in a file."""
    program = nvrtc.createProgram(read_source(source), source.name, [], [])
    try:
        nvrtc.compileProgram(program, [*options, "--ptxas-options=-v"])
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    log = nvrtc.getProgramLog(program)
    nvrtc.destroyProgram(program)
    found = re.findall(r"entry function '(\w+)'.*?Used (\d+) registers(?:[^\n]*?(\d+) bytes smem)?", log, re.DOTALL)
    return {name: Usage(int(registers), int(shared or 0)) for name, registers, shared in found}


class _CompiledKernel:
    """Checks each launch as it is bound, and cannot be run."""

    def __init__(self, card, name, usage, launched):
        self._card, self._name, self._usage, self._launched, self._allowed = card, name, usage, launched, 0

    def allow(self, options):
        self._allowed = options.shared_bytes

    def bind(self, stream, grid, block, *arguments, options=None):
        options, threads = options or driver.Options(), block[0] * (*block, 1)[1]
        self._card.check_launch(self._name, grid, options)
        static = self._usage.static_shared_bytes
        assert options.shared_bytes <= max(self._allowed, DEFAULT_SHARED_BYTES - static)
        assert options.shared_bytes + static <= self._card.shared_bytes
        # Each of the four schedulers has a quarter of the registers, and hands them out in eights.
        assert -(-threads // 128) * 128 * -(-self._usage.registers // 8) * 8 <= REGISTERS, self._name
        self._launched.add(self._name)
        return lambda: None


@contextmanager
def compiling_for(card):
    """An engine that is made inside is compiled by NVRTC for the card. Gives the names of the kernels it binds."""
    launched = set()

    def module(backend, source, defines):
        usages = _usages(source, tuple(compiler_options(f"sm_{card.capability}", backend.dtype, defines)))
        return {name: _CompiledKernel(card, name, usage, launched) for name, usage in usages.items()}

    with (
        mock.patch.dict(emulator.ATTRIBUTES, card.attributes()),
        mock.patch.object(emulator.EmulatedBackend, "module", module),
        mock.patch.object(tuning, "choose_tiling", lambda work, limits: shortlist(work, limits, 1)[0]),
        emulator.emulating(),
    ):
        yield launched


@contextmanager
def pretending(card):
    """Our code sees the card's limits, and its kernels are PTX for the card's architecture. cuDNN sees the real GPU."""
    cupy.cuda.runtime.free(0)
    real = {name: driver.attribute(name) for name in ("multiprocessors", "shared_bytes")}
    if gpu.compute_capability() < card.capability or any(real[name] < card.attributes()[name] for name in real):
        pytest.skip(f"this GPU is smaller or older than a {card}")
    real_bind = driver.Kernel.bind

    def bind(kernel, stream, grid, block, *arguments, options=None):
        card.check_launch(kernel.name, grid, options or driver.Options())
        return real_bind(kernel, stream, grid, block, *arguments, options=options)

    patches = [
        (driver, "attribute", card.attributes().__getitem__),
        (driver.Kernel, "bind", bind),
        (gpu, "compute_capability", lambda: card.capability),
        (gpu, "architecture", lambda: f"compute_{card.capability}"),
    ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield
