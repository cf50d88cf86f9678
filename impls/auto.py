"""For each layer: time our kernels, cuDNN's algorithms and the scan, and remember the fastest that verifies."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import cupy
import numpy as np

from layerbench.impls import cuda
from layerbench.impls.base import Implementation, Mode, Prepared, Problem, Unavailable, Unsupported
from layerbench.impls.check import verify
from layerbench.impls.choices import Choices
from layerbench.impls.cuda.launch import SOURCE
from layerbench.impls.cudnn import Cudnn
from layerbench.impls.cudnn.descriptors import ALGORITHMS
from layerbench.impls.cudnn.library import cudnn_version
from layerbench.impls.cudnn.rnn import CudnnRnn
from layerbench.impls.engine.cublas import cublas_version
from layerbench.impls.engine.engine import Engine
from layerbench.impls.engine.gpu import gpu_identity
from layerbench.impls.engine.nvrtc import read_source
from layerbench.impls.engine.op import Op, Setting
from layerbench.impls.examples import draw, solve
from layerbench.impls.layers import Network
from layerbench.impls.ranking import prepare, rank
from layerbench.impls.scan import Scan
from layerbench.impls.scan.rnn import ScanRnn
from layerbench.impls.timer import Sampling

TRIAL = Sampling(budget_s=0.02)
CPU_REFERENCE_WORK = 1e8
"""Multiplications up to which NumPy has the reference before CuPy would have compiled its own kernels."""


@dataclass(frozen=True)
class Path:
    """A way to run a layer: whole, for a trial, and as an op."""

    implementation: Callable[..., Implementation]
    make_op: Callable[[Setting], Op]


PATHS: dict[str, Path] = {
    "cuda": Path(cuda.Cuda, cuda.make_op),
    **{f"cudnn {name}": Path(partial(Cudnn, name), partial(CudnnRnn, algorithm=name)) for name in ALGORITHMS},
    "scan": Path(partial(Scan, "full"), partial(ScanRnn, fusion="full")),
}


def length_bucket(steps: int) -> int:
    """Lengths share a choice up to the next power of two."""
    return 1 << (steps - 1).bit_length()


def _key(problem: Problem, graph: bool, among: Sequence[str]) -> list[Any]:
    (layer,), (steps, *others) = problem.network.layers, problem.network.input_shape
    work = [asdict(layer), length_bucket(steps), others, problem.network.lengths is not None, problem.training]
    try:
        cudnn = cudnn_version()
    except Unavailable:
        cudnn = None
    libraries = [gpu_identity(), cudnn, cublas_version(), read_source(SOURCE)]
    return [work, problem.dtype, graph, sorted(among), libraries]


def _search(problem: Problem, graph: bool, among: Sequence[str]) -> str:
    weights, inputs = draw(problem)

    def make(name: str) -> Prepared:
        prepared = prepare(PATHS[name].implementation(graph=graph), problem)
        prepared.load(weights, inputs)
        return prepared

    ranking = rank(among, make, TRIAL)
    refusals = [f"{name}: {error}" for name, error in ranking.refusals.items()]
    work = math.prod(problem.network.input_shape[:2]) * sum(weight.size for weight in weights.values())
    example = solve(problem, weights, inputs, cupy if work > CPU_REFERENCE_WORK else np)
    for name in ranking.fastest_first():
        if not (failure := verify(make(name), problem, example).failure):
            return name
        refusals.append(f"{name} was wrong: {failure}.")
    raise Unsupported(f"Nothing can run this layer. {' '.join(refusals)}")


def choose(problem: Problem, graph: bool, among: Sequence[str] = tuple(PATHS)) -> str:
    """The name of the best path for a problem of one layer. Only the first call for a bucket of lengths searches."""
    mode: Mode = "forward_backward" if problem.training else "forward"
    trial = Problem(problem.network.without_dropout(), problem.dtype, mode, "gpu")
    choices = Choices("paths", _key(trial, graph, among))
    if (name := choices.recall(str) or "") not in among:
        name = _search(trial, graph, among)
        choices.remember(name)
        cupy.get_default_memory_pool().free_all_blocks()
    return name


@dataclass(frozen=True)
class Auto(Implementation):
    """`paths` names a path for each layer. It is what a search gives, and not an option of the config."""

    graph: bool = True
    paths: Sequence[str] = ()

    def unsupported(self, problem: Problem) -> str | None:
        return "auto runs only on a GPU. Try device=gpu." if problem.device == "cpu" else None

    def _choose(self, problem: Problem) -> Sequence[str]:
        layers = [Network(shape, (layer,), problem.network.lengths) for _, layer, shape in problem.network.walk()]
        return self.paths or [choose(replace(problem, network=layer), self.graph) for layer in layers]

    def candidates(self, problem: Problem) -> Sequence[Mapping[str, Any]]:
        return [{"paths": self._choose(problem)}]

    def prepare(self, problem: Problem) -> Prepared:
        paths = self._choose(problem)
        remaining = iter(paths)
        engine = Engine(problem, lambda setting: PATHS[next(remaining)].make_op(setting), self.graph)
        engine.remarks.append(f"auto chose {', '.join(paths)}.")
        return engine
