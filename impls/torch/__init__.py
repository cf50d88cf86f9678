"""PyTorch: its own modules and autograd, run eagerly or compiled, and perhaps replayed from a CUDA graph.

Start with the `Torch` class below. Each layer is run by a `TorchPart` (part.py), which by_layer.py builds.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from layerbench.impls.base import GRAD, Arrays, Implementation, Prepared, Problem, refusal
from layerbench.impls.dtypes import STORED_AS, HostArray, host_type
from layerbench.impls.folding import Folding
from layerbench.impls.layers import RNN, Flow, Shape, prefixed, under
from layerbench.impls.layouts import layouts, sequence_names, swapped
from layerbench.impls.notes import GRAPH_NEEDS_GPU, TF32_NEEDS_GPU, Note
from layerbench.impls.scopes import Scope, scoped
from layerbench.impls.torch.by_layer import make_parts
from layerbench.impls.torch.compiling import compiled, read_from_cache, refusing_failures
from layerbench.impls.torch.fused import fuse, fuses
from layerbench.impls.torch.part import TorchPart, channels_last, zeros
from layerbench.impls.torch.rnn import Packing, PaddedRecurrent, TorchRnn
from layerbench.impls.torch.sgd import Sgd
from layerbench.impls.tuning.device_lock import alone

Named = dict[str, Tensor]
TYPES: dict[str, torch.dtype] = {dtype: getattr(torch, name) for dtype, name in STORED_AS.items()}
WARM_UP_STEPS = 3


@dataclass(frozen=True)
class Torch(Implementation):
    """`compile` gives the layers and the loss to `torch.compile`. `graph` captures the whole step in a CUDA graph."""

    supports_resets_and_masks = supports_branches = True

    graph: bool = False
    compile: bool = False

    def unsupported(self, problem: Problem) -> str | None:
        if problem.device == "cpu" and problem.dtype == "tf32":
            return TF32_NEEDS_GPU
        if problem.device == "cpu" and self.graph:
            return GRAPH_NEEDS_GPU
        for layer in problem.network.layers:
            if isinstance(layer, RNN) and layer.skip_input:
                return Note("layer", "PyTorch's RNNs have no skip input.", "Try impl=jax or impl=cudnn.")
            if isinstance(layer, RNN) and layer.departure:
                return Note("layer", f"PyTorch's RNNs have no {layer.departure}.", "Try impl=jax or impl=scan.")
        if self.compile and problem.network.recurrent:
            return Note("option", "torch.compile does not compile PyTorch's RNNs.", "Try impl.compile=false.")
        return None

    def prepare(self, problem: Problem) -> Prepared:
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = problem.dtype == "tf32"
        torch.backends.cudnn.benchmark = True
        torch.manual_seed(problem.seed)
        return _Modules(problem, self.graph, self.compile)


class _Modules(Prepared):
    """The network's parts, with tensors that `load` refills in place, since a graph keeps their addresses."""

    def __init__(self, problem: Problem, graph: bool, compile: bool) -> None:
        self._folding = Folding(problem)
        problem = self._folding.problem
        network, dtype = problem.network, TYPES[problem.dtype]
        device = torch.device("cuda" if problem.device == "gpu" else "cpu")
        self._problem, self._wide = problem, torch.promote_types(dtype, torch.float32)
        only_rnns = all(isinstance(layer, RNN) for layer in network.layers)
        self._batch_first, self._sequences = not network.recurrent, sequence_names(network)
        packs = only_rnns and not network.has_resets_or_mask
        self._packing = Packing(network.lengths, network.input_shape[0]) if packs and network.lengths else None
        self._parts = make_parts(layouts(problem, self._batch_first), dtype, device, only_rnns)
        edges, calls = problem.network_before_loss.sources, list(self._parts.values())
        if fuses(problem) and not compile:
            edges, calls = fuse(network, calls)
        self._flow, self._in_order = Flow(edges), list(zip(self._parts, calls, strict=True))
        self._scope: Scope | None = None
        # Not a bound method, which would be a cycle: see `_work`.
        model = _Modules._loss if problem.mode == "train_step" else _Modules._outputs
        self._model: Callable[[_Modules], Any] = compiled(model) if compile else model
        self._weights: Named = {}
        self._statistics: Named = {}
        for prefix, part in self._parts.items():
            self._weights |= prefixed(prefix, part.weights)
            self._statistics |= prefixed(prefix, part.statistics)
        self._owners = {
            prefix + name: part for prefix, part in self._parts.items() for name in part.weights | part.statistics
        }
        self._classifies, integers = problem.loss == "cross_entropy", problem.integer_inputs()
        types = {"targets": self._wide} | dict.fromkeys(integers, torch.int64)
        self._inputs = {
            name: zeros(self._held_shape(name, shape), types.get(name, dtype), device)
            for name, shape in problem.input_shapes().items()
            if name != "learning_rate"
        }
        self._differentiated = dict(self._weights)
        if problem.mode == "forward_backward":
            self._differentiated |= {
                name: self._inputs[name].requires_grad_() for name in network.input_shapes() if name not in integers
            }
        # The step's loss is a mean over the real rows only; `results` adds the padding, where y is zero.
        self._real_share = math.prod(self._held_shape("y", network.output_shape)) / math.prod(network.output_shape)
        self._padding_loss = 0.0
        self._loss_gradient = torch.tensor(problem.loss_scale * self._real_share, dtype=self._wide, device=device)
        self._sgd = Sgd(list(self._weights.values()), device, graph, fused=not only_rnns)
        self._results: Named = {}
        if problem.device == "gpu":
            # Flattening held the weights twice for a moment, which is no part of a step.
            torch.cuda.reset_peak_memory_stats()
        self._tunes = problem.device == "gpu" and (network.convolves or compile)
        self._graph: torch.cuda.CUDAGraph | None = None
        with refusing_failures() if compile else nullcontext():
            if graph:
                # No step may come before: cuBLAS keeps a workspace for each stream, which would count in the peak.
                self._graph = self._capture()
            elif self._tunes:
                self._warm_up()
            elif compile:
                self._work()

    def _held_shape(self, name: str, shape: Shape) -> Shape:
        if self._packing is not None:
            return self._packing.shape(shape, name in self._sequences)
        return swapped(shape) if self._batch_first and name in self._sequences else shape

    def _warm_up(self) -> None:
        # cudnn.benchmark times its plans in the first step.
        with alone() if self._tunes else nullcontext():
            for _ in range(WARM_UP_STEPS):
                self._work()
            torch.cuda.synchronize()
        if self._tunes:
            # cudnn.benchmark and Inductor have tried plans with large workspaces, which later steps do not need.
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def _capture(self) -> torch.cuda.CUDAGraph:
        side = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
        # What is set up on first use, such as cuDNN's dropout state, cannot be set up during capture.
        with torch.cuda.stream(side):
            self._warm_up()
        graph = torch.cuda.CUDAGraph()
        try:
            # The outer context restores the stream, which a failed capture does not.
            with torch.cuda.stream(side), torch.cuda.graph(graph, stream=side):
                self._results = self._work()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise refusal("option", f"PyTorch cannot capture this step ({cause}).", "Try impl.graph=false.") from error
        return graph

    def _work(self) -> Named:
        # A stored bound method would be a cycle, whose collection could destroy this graph during a later capture.
        results: Named = getattr(self, "_" + self._problem.mode)()
        return results

    def _outputs(self) -> Named:
        states: Named = {}

        def apply(index: int, given: Sequence[Tensor]) -> Tensor:
            prefix, part = self._in_order[index]
            if isinstance(part, TorchRnn):
                outputs = part(given[0], under(prefix, self._inputs), self._packing)
            elif isinstance(part, PaddedRecurrent):
                outputs = part(given[0], under(prefix, self._inputs))
            else:
                return part(*given)
            y = outputs.pop("y")
            states.update(prefixed(prefix, outputs))
            return y

        return {"y": self._flow(self._inputs["x"], scoped(apply, self._scope) if self._scope else apply)} | states

    def _forward(self) -> Named:
        with torch.inference_mode():
            outputs: Named = self._model(self)
        return outputs

    def _forward_backward(self) -> Named:
        outputs = self._model(self)
        given = [self._inputs[GRAD + name] for name in outputs]
        gradients = torch.autograd.grad(list(outputs.values()), list(self._differentiated.values()), given)
        results = {name: output.detach() for name, output in outputs.items()}
        return results | {GRAD + name: gradient for name, gradient in zip(self._differentiated, gradients, strict=True)}

    def _loss(self) -> Tensor:
        y, targets = self._outputs()["y"].to(self._wide), self._inputs["targets"]
        if self._classifies:
            return functional.cross_entropy(channels_last(y).flatten(0, -2), targets.flatten())
        return functional.mse_loss(y, targets)

    def _train_step(self) -> Named:
        loss = self._model(self)
        if self._weights:
            self._sgd(torch.autograd.grad(loss, list(self._weights.values()), self._loss_gradient))
        return {"loss": loss.detach()} | self._weights | self._statistics

    def load(self, weights: Arrays, inputs: Arrays) -> None:
        weights = self._folding(weights)
        for name, weight in (self._weights | self._statistics).items():
            _fill(weight, self._owners[name].to_held(weights[name]))
        for part in set(self._owners.values()):
            if isinstance(part, TorchPart):
                part.refresh()
        for name, tensor in self._inputs.items():
            _fill(tensor, self._held(name, inputs[name]))
        if self._problem.mode == "train_step":
            self._sgd.set_rate(float(inputs["learning_rate"]) / self._problem.loss_scale)
            if self._packing is not None:
                padding = self._packing.padding(inputs["targets"])
                self._padding_loss = np.square(padding, dtype=np.float64).sum() / inputs["targets"].size
        self.wait()

    def step(self) -> None:
        if self._graph is not None:
            self._graph.replay()
        else:
            self._results = {}  # Or two steps' results would be alive at once.
            self._results = self._work()

    def wait(self) -> None:
        if self._problem.device == "gpu":
            torch.cuda.synchronize()

    def results(self) -> Arrays:
        return {name: self._canonical(name, tensor) for name, tensor in self._results.items()}

    def _held(self, name: str, values: HostArray) -> HostArray:
        """An input in PyTorch's layout."""
        if self._packing is not None:
            return self._packing.pack(values, name in self._sequences)
        if values.ndim == 4:
            return values.transpose(0, 3, 1, 2)
        return values.swapaxes(0, 1) if self._batch_first and name in self._sequences else values

    def _canonical(self, name: str, tensor: Tensor) -> HostArray:
        """A result in the layout of `impls/layers`."""
        values: HostArray = tensor.detach().cpu().to(self._wide, copy=True).numpy()
        if name == "loss":
            return np.array(values * self._real_share + self._padding_loss, host_type(self._problem.dtype))
        if owner := self._owners.get(name.removeprefix(GRAD)):
            return owner.to_canonical(values)
        if self._packing is not None:
            return self._packing.unpack(values, name in self._sequences)
        if values.ndim == 4:
            return values.transpose(0, 2, 3, 1)
        return values.swapaxes(0, 1) if self._batch_first and name in self._sequences else values

    def name_layers(self, scope: Scope) -> None:
        """From now on a step launches the graph's kernels one by one, so that a profiler sees whose they are."""
        self._scope, self._graph = scope, None

    def cache_was_warm(self) -> bool:
        return read_from_cache()

    def notes(self) -> Sequence[str]:
        notes = [note for part in self._parts.values() if not isinstance(part, TorchPart) for note in part.notes]
        if self._packing is not None:
            notes.append(Note("layout", "Sequences are packed before the timed step, and unpacked after it."))
        return list(dict.fromkeys(notes))


def _fill(tensor: Tensor, values: HostArray) -> None:
    # Converting the type and the strides on the host keeps a temporary copy out of the GPU's peak.
    target = tensor.detach()
    target.copy_(torch.empty_like(target, device="cpu").copy_(torch.from_numpy(np.array(values))))
