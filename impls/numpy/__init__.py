"""Plain formulas: the CPU baseline and, in float64, the reference."""

from dataclasses import dataclass

from layerbench.impls.base import Implementation, Prepared, Problem
from layerbench.impls.engine.backend import unsupported_type
from layerbench.impls.engine.engine import Engine
from layerbench.impls.numpy.op import NumpyRnn


@dataclass(frozen=True)
class Numpy(Implementation):
    def unsupported(self, problem: Problem) -> str | None:
        if problem.device == "gpu":
            return "numpy runs only on a CPU. Try device=cpu."
        return unsupported_type(problem.device, problem.dtype)

    def prepare(self, problem: Problem) -> Prepared:
        return Engine(problem, NumpyRnn)
