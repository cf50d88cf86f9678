"""For the tests of the drop-ins: a CPU in the place of the GPU."""

import ctypes
import math
from dataclasses import replace
from functools import cache

import numpy as np

from layerbench.impls.cuda.chip import Chip
from layerbench.impls.cuda.rnn.estimator import Estimator
from layerbench.impls.cuda.rnn.one_step import StepTiling, StepWork
from layerbench.impls.cuda.rnn.planner import shortlist
from layerbench.impls.cuda.rnn.tiling import Limits
from layerbench.models.dropins.device import Device, check_engine
from support.emulator import EmulatedBackend, emulated_engine

LIMITS = Limits({1: 2}, 200 << 10)


@cache
def _tiling(work):
    return shortlist(work, LIMITS, 1)[0]


class OneTiling(Estimator):
    """One tiling for all batches spares g++ some work."""

    def best(self, work):
        return StepTiling(1, 1, 2, 1, 1) if isinstance(work, StepWork) else _tiling(replace(work, batch=4))

    def compile(self, backend, work, tiling):
        pass


class EmulatedDevice(Device):
    """Our own kernels, emulated, on the host's memory. It lists the problems that it was asked to check or autotune."""

    def __init__(self, dtype):
        self.backend, self.searches, self.checks = EmulatedBackend(dtype, 0), [], []

    def claim_thread(self):
        pass

    def identity(self):
        return "emulator"

    def estimator(self):
        return OneTiling(LIMITS, Chip(2, LIMITS.shared_bytes))

    def check(self, problem, make_op, test_data):
        self.checks.append(problem)
        return check_engine(emulated_engine(problem, make_op), problem, test_data)

    def choose(self, problem, among):
        self.searches.append(problem)
        return among[0]

    def make_op(self, path, setting):
        estimator = self.estimator()
        return estimator.make_op(setting, False, [estimator.best(work) for work in estimator.works(setting, False)])

    def view(self, address, shape, kind="value"):
        dtype = np.dtype(self.backend.types[kind])
        memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
        return np.frombuffer(memory, dtype).reshape(shape)

    def launch(self, stream, workspace, op, bind, *arguments):
        for call in bind(stream, *arguments):
            call()
