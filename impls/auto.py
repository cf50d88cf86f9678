"""`auto`: runs each layer on whichever of our implementations is fastest for it on this GPU.

A path is one way to run a layer: our kernels, one of cuDNN's algorithms, or the scan. The first time that it meets a
layer, `choose` times the paths, verifies the fastest against the float64 reference, and stores its name in the autotune
cache. Start with the `Auto` class at the end.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path as FilePath
from typing import Any

import cupy
import numpy as np

from layerbench.impls.base import Implementation, Mode, Prepared, Problem, Unavailable, refusal
from layerbench.impls.cuda import Cuda, fused_span
from layerbench.impls.cuda.conv.pointwise import fusable_shortcut
from layerbench.impls.cuda.conv.work import Product
from layerbench.impls.cudnn import Cudnn
from layerbench.impls.cudnn.descriptors import ALGORITHMS
from layerbench.impls.cudnn.library import cudnn_version
from layerbench.impls.cudnn.rnn.op import CudnnRnn
from layerbench.impls.cudnn.rnn.persistence import dynamic_is_hopeless
from layerbench.impls.engine.chain import Stage
from layerbench.impls.engine.engine import Engine, EngineImplementation, autotune_ahead
from layerbench.impls.engine.gpu import gpu_identity
from layerbench.impls.engine.op import Op, Setting
from layerbench.impls.engine.placement import MakeOp
from layerbench.impls.failures import is_out_of_memory, warn_left_out
from layerbench.impls.layers import INPUT, RNN, Activation, Add, BatchNorm, Conv, ConvTranspose, Layer, Network, Pooling
from layerbench.impls.notes import Note
from layerbench.impls.rounding import next_power_of_two
from layerbench.impls.runtime.cublas import cublas_version
from layerbench.impls.runtime.nvrtc import read_source
from layerbench.impls.scan import Scan
from layerbench.impls.scan.rnn import ScanRnn
from layerbench.impls.tuning.autotune_cache import AutotuneCache
from layerbench.impls.tuning.ranking import Ranking, prepare, rank
from layerbench.impls.tuning.timer import Sampling
from layerbench.impls.verify.check import verify
from layerbench.impls.verify.testdata import draw, solve

TRIAL_S = 0.02
SOURCES = sorted(FilePath(__file__).with_name("cuda").rglob("*.cu"))
NAMED_LAYERS = 3
"""How many of the layers that one op fuses are named in the note on what was chosen."""
CPU_REFERENCE_WORK, CPU_REFERENCE_INPUTS = 1e8, 1e6
"""Up to this many multiplications and input values, NumPy gives the reference before CuPy has compiled its kernels."""


@dataclass(frozen=True)
class Path:
    """One way to run a layer. `implementation` runs it alone for timing, and `make_op` builds it in a network.

    `make_graph_op` takes its place in a network that is replayed from a CUDA graph, if that makes a difference.
    """

    implementation: Callable[..., Implementation]
    make_op: MakeOp
    make_graph_op: MakeOp | None = None

    def op(self, setting: Setting[Any], graph: bool) -> Op:
        return ((graph and self.make_graph_op) or self.make_op)(setting)


PATHS: dict[str, Path] = {
    "cuda": Path(Cuda, Cuda().make_op, Cuda(graph=True).make_op),
    "cuda unfused": Path(partial(Cuda, fuse=False), Cuda(fuse=False).make_op),
    "cudnn": Path(partial(Cudnn, exhaustive_search=True), Cudnn(exhaustive_search=True).make_op),
    **{f"cudnn {name}": Path(partial(Cudnn, name), partial(CudnnRnn, algorithm=name)) for name in ALGORITHMS},
    "scan": Path(partial(Scan, "full"), partial(ScanRnn, fusion="full")),
}
RNN_PATHS = ("cuda", *(f"cudnn {name}" for name in ALGORITHMS), "scan")
DYNAMIC = "cudnn persist_dynamic"


def _key(problem: Problem, graph: bool, among: Sequence[str]) -> list[Any]:
    network, shape = problem.network, problem.network.input_shape
    # Sequence lengths share a cache entry up to the next power of two.
    bucketed = (next_power_of_two(shape[0]), *shape[1:]) if len(shape) == 3 else shape
    work = [repr(network.layers), bucketed, network.lengths is not None, int(network.flags_in_use), problem.mode]
    work += [network.edges] if network.edges else []
    try:
        cudnn = cudnn_version()
    except Unavailable:
        cudnn = None
    libraries = [gpu_identity(), cudnn, cublas_version(), [read_source(source) for source in SOURCES]]
    return [work, problem.dtype, graph, sorted(among), libraries]


def _autotune(problem: Problem, graph: bool, among: Sequence[str]) -> tuple[str, Ranking[str]]:
    if DYNAMIC in among and len(among) > 1 and dynamic_is_hopeless(problem):
        among = [name for name in among if name != DYNAMIC]
    weights, inputs = draw(problem)

    def make(name: str) -> Prepared:
        prepared = prepare(PATHS[name].implementation(graph=graph), problem)
        prepared.load(weights, inputs)
        return prepared

    ranking = rank(among, make, Sampling("latency" if problem.network.recurrent else "throughput", TRIAL_S))
    if ranking.seconds:
        large = problem.network.multiplications() > CPU_REFERENCE_WORK or inputs["x"].size > CPU_REFERENCE_INPUTS
        test_data = solve(problem, weights, inputs, cupy if large else np)
        if name := ranking.winner(lambda name: verify(make(name), problem, test_data).failure):
            return name, ranking
    if failures := ranking.failures():
        raise next(iter(failures.values()))
    reasons = [f"{name}: {error}" for name, error in ranking.refusals.items()]
    reasons += [f"{name} was wrong: {failure}." for name, failure in ranking.wrong.items()]
    missing = not ranking.wrong and all(isinstance(error, Unavailable) for error in ranking.refusals.values())
    cause = f"Nothing can run this layer. {' '.join(reasons)}"
    raise Unavailable(cause) if missing else refusal("layer", cause)


def choose(problem: Problem, graph: bool, among: Sequence[str] = RNN_PATHS) -> str:
    """The name of the fastest correct path in `among`, for a network that is one layer or a few that fuse.

    It autotunes only if the cache has no entry, and sequence lengths share an entry up to the next power of two. Every
    call warns of the paths that failed when the entry was made.
    """
    # A train_step leaves out the input's gradient, which is much of a first convolution's work.
    has_update = problem.network.trainable_shapes() and not problem.network.recurrent
    mode: Mode = "forward_backward" if problem.training and not has_update else problem.mode
    trial = Problem(problem.network.without_dropout(), problem.dtype, mode, "gpu")
    autotune_cache = AutotuneCache("paths", _key(trial, graph, among))
    name, notes = autotune_cache.recall(lambda stored: (str(stored["path"]), list(stored["notes"]))) or ("", [])
    if name not in among:
        name, ranking = _autotune(trial, graph, among)
        notes = ranking.failure_notes(str)
        # Another program may have held the memory, and the path that ran out of it may be the fastest.
        if not any(map(is_out_of_memory, ranking.failures().values())):
            autotune_cache.remember({"path": name, "notes": notes})
        cupy.get_default_memory_pool().free_all_blocks()
    for note in notes:
        warn_left_out(note)
    return name


def _paths_for(setting: Setting[Any], span: int) -> Sequence[str]:
    if isinstance(setting.layer, RNN):
        return ["scan"] if setting.layer.departure else ["cuda", "scan"] if setting.step_flags else RNN_PATHS
    if not isinstance(setting.layer, Product | ConvTranspose | Pooling | BatchNorm):
        return ["cuda"]
    return ["cuda", "cudnn", "cuda unfused"] if span > 1 else ["cuda", "cudnn"]


def _branched_trial(setting: Setting[Any], span: int) -> Network | None:
    """Where a path fuses more than it would in a chain: a network with branches to time and verify that in.

    A network has one input, so a second copy of the layers makes the other branch.
    """
    layer, shape = setting.layer, setting.input_shape
    branch: tuple[Layer, ...]
    other: tuple[Layer, ...]
    if isinstance(layer, Conv) and setting.ends_in_residual:
        branch, rest = (layer,), [one for one in setting.residual[1:2] if isinstance(one, Activation)]
        # The ReLU keeps the copy from being fused as a shortcut, where the real network has none that can be.
        other = branch if fusable_shortcut(setting) else (layer, Activation("relu"))
    elif isinstance(layer, BatchNorm) and span > 1:
        branch, rest = (layer, *setting.following[:1]), [] if setting.following else [Activation("relu")]
        other = branch
    else:
        return None
    layers, add = (*other, *branch, Add(), *rest), len(other) + len(branch)
    edges: list[tuple[int, ...]] = [(index - 1,) for index in range(len(layers))]
    edges[len(other)], edges[add] = (INPUT,), (len(other) - 1, add - 1)
    return Network(shape, layers, edges=tuple(edges))


def _describe(stage: Stage, path: str, layers: Sequence[Layer]) -> str:
    if len(layers) == 1:
        return path
    covered = layers[stage.index : stage.last + 1]
    names = " + ".join(type(layer).__name__ for layer in covered[:NAMED_LAYERS])
    return f"{path} for {names} …" if len(covered) > NAMED_LAYERS else f"{path} for {names}"


@dataclass(frozen=True)
class Auto(EngineImplementation):
    """Picks a path for each op of a network. `graph` replays the step from a CUDA graph.

    `paths` is not an option of the config. The autotuning process fills it with a path for each op, through
    `candidates`, so that the measured process does no timing of its own.
    """

    supports_resets_and_masks = True

    graph: bool = True
    paths: Sequence[str] = ()
    _settled: dict[object, str] = field(default_factory=dict, init=False, compare=False, repr=False)

    def unsupported(self, problem: Problem) -> str | None:
        return Note("device", "auto runs only on a GPU.", "Try device=gpu.") if problem.device == "cpu" else None

    def path_for(self, setting: Setting[Any]) -> str:
        """The path for the setting's layer. Layers that our kernels would fuse are timed together, and share a path."""
        dtype, layers = setting.backend.dtype, (setting.layer, *setting.following)
        place = (dtype, setting.training, setting.input_shape, layers)
        if place in self._settled:
            return self._settled[place]
        span = fused_span(setting)
        among = _paths_for(setting, span)
        if len(among) == 1:
            return among[0]
        recurrent, shape = isinstance(setting.layer, RNN), setting.input_shape
        lengths = None
        if recurrent and setting.variable_lengths:
            lengths = tuple(shape[0] - row * shape[0] // shape[1] for row in range(shape[1]))
        mode: Mode = "forward" if not setting.training else "forward_backward" if setting.wants_dx else "train_step"
        if trial := _branched_trial(setting, span):
            # The later layers are left to our kernels, unless this path takes them in.
            return choose(Problem(trial, dtype, mode, "gpu"), self.graph, ["cuda", "cudnn"])
        network = Network(shape, layers[:span], lengths).with_flags(setting.step_flags)
        name = choose(Problem(network, dtype, mode, "gpu"), self.graph, among)
        for index, (_, _, later_shape) in list(enumerate(network.walk()))[1:]:
            self._settled[dtype, setting.training, later_shape, layers[index:]] = name
        return name

    def make_op(self, setting: Setting[Any]) -> Op:
        return PATHS[self.path_for(setting)].op(setting, self.graph)

    def _op_maker(self, taken: dict[int, str]) -> MakeOp:
        """A `make_op` that also puts each op's path in `taken`, under its layer's index."""

        def make_op(setting: Setting[Any]) -> Op:
            taken[setting.index] = self.paths[len(taken)] if self.paths else self.path_for(setting)
            return PATHS[taken[setting.index]].op(setting, self.graph)

        return make_op

    def candidates(self, problem: Problem) -> Sequence[Mapping[str, Any]]:
        taken: dict[int, str] = {}
        autotune_ahead(problem, self._op_maker(taken))
        return [{"paths": list(taken.values())}]

    def prepare(self, problem: Problem) -> Prepared:
        taken: dict[int, str] = {}
        engine = Engine(problem, self._op_maker(taken), self.graph)
        stages = (stage for stage in engine.stages if not stage.idle)
        chosen = [_describe(stage, taken[stage.index], problem.network.layers) for stage in stages]
        if problem.network.edges:
            chosen = [f"{choice} (×{count})" if count > 1 else choice for choice, count in Counter(chosen).items()]
        engine.extra_notes.append(Note("chosen", f"auto chose {', '.join(chosen)}."))
        return engine
