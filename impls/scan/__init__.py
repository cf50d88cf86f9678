"""RNNs one time step after another, on NumPy or the GPU, at four levels of fusion.

| fusion   | matrix products                                  | pointwise work            |
|----------|--------------------------------------------------|---------------------------|
| none     | one for each gate and step, input and recurrent  | a kernel an operation     |
| gates    | one for each step, input and recurrent           | a kernel an operation     |
| sequence | one input product for all steps                  | a kernel an operation     |
| full     | one input product for all steps                  | one kernel a step         |

Weight gradients are taken after the loop at every level, since no step waits for them.
"""

from dataclasses import dataclass
from functools import partial

from layerbench.impls.base import Implementation, Prepared, Problem
from layerbench.impls.engine.backend import unsupported_type
from layerbench.impls.engine.engine import Engine
from layerbench.impls.scan.rnn import Fusion, ScanRnn


@dataclass(frozen=True)
class Scan(Implementation):
    fusion: Fusion = "full"
    graph: bool = False

    def unsupported(self, problem: Problem) -> str | None:
        if self.graph and problem.device == "cpu":
            return "A CUDA graph needs a GPU. Try impl.graph=false."
        return unsupported_type(problem.device, problem.dtype)

    def prepare(self, problem: Problem) -> Prepared:
        return Engine(problem, partial(ScanRnn, fusion=self.fusion), self.graph)
