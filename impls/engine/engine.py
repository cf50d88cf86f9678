"""Chains ops into a step, and fills the contract for being measured."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from layerbench.impls.base import GRAD, Arrays, Prepared, Problem
from layerbench.impls.engine.backend import Array, Backend, Call, Calls, open_backend
from layerbench.impls.engine.op import Op, Setting, Tensors
from layerbench.impls.layers import Layer, prefixed, under


@dataclass(frozen=True)
class Stage:
    prefix: str
    op: Op
    tensors: Tensors


def layer_settings(problem: Problem, backend: Backend) -> list[Setting]:
    variable = problem.network.lengths is not None
    return [
        Setting(backend, layer, shape, problem.training, variable, problem.seed + index)
        for index, (_, layer, shape) in enumerate(problem.network.walk())
    ]


class Engine(Prepared):
    """Allocates everything once. A step only runs calls that were bound here, or replays their graph."""

    def __init__(self, problem: Problem, make_op: Callable[[Setting], Op], graph: bool = False) -> None:
        self._problem, network = problem, problem.network
        self.backend = backend = open_backend(problem.device, problem.dtype, problem.seed)
        self._inputs = {
            name: backend.zeros(shape, "value" if shape else "wide") for name, shape in problem.input_shapes().items()
        }
        self._outputs: dict[str, Array] = {}
        self.stages: list[Stage] = []
        self.remarks: list[str] = []
        lengths = None
        if network.lengths is not None:
            lengths = backend.zeros((network.batch_size,), "int")
            backend.upload(lengths, np.array(network.lengths))
        x, dx = self._inputs["x"], None
        if problem.mode == "forward_backward":
            dx = self._outputs[GRAD + "x"] = backend.zeros(network.input_shape)
        for index, ((prefix, layer, _), setting) in enumerate(
            zip(network.walk(), layer_settings(problem, backend), strict=True)
        ):
            op = make_op(setting)
            tensors = self._allocate(prefix, layer, op, x, dx, lengths, last=index == len(network.layers) - 1)
            self.stages.append(Stage(prefix, op, tensors))
            x, dx = tensors.y, tensors.dy
        self._outputs["y"] = x
        self._calls: Sequence[Call] = list(self._bind())
        if graph:
            # Libraries load their kernels at the first call, which they cannot do while it is being captured.
            self.step()
            self.wait()
            # The bound calls own buffers and descriptors that the graph still uses.
            self._bound, self._calls = self._calls, [backend.capture(self._calls)]

    def _allocate(
        self, prefix: str, layer: Layer, op: Op, x: Array, dx: Array | None, lengths: Array | None, last: bool
    ) -> Tensors:
        backend, problem = self.backend, self._problem
        names = [prefix + name for name in layer.state_names] if layer.states else []
        given_gradients = problem.mode == "forward_backward"

        def output(name: str) -> Array:
            return self._outputs.setdefault(name, backend.zeros(layer.state_shape(x.shape)))

        dy = None
        if problem.training:
            dy = self._inputs[GRAD + "y"] if last and given_gradients else backend.zeros(layer.output_shape(x.shape))
        return Tensors(
            x=x,
            y=backend.zeros(layer.output_shape(x.shape)),
            weights=backend.zeros((op.layout.size,)),
            scratch={name: backend.zeros(buffer.shape, buffer.kind) for name, buffer in op.scratch(len(x)).items()},
            lengths=lengths,
            host_lengths=problem.network.lengths,
            initial=tuple(self._inputs[name + "0"] for name in names),
            final=tuple(output(name) for name in names),
            dy=dy,
            dx=backend.zeros(x.shape) if dx is None and problem.training and op.needs_dx else dx,
            dweights=backend.zeros((op.layout.size,)) if problem.training else None,
            dinitial=tuple(output(GRAD + name + "0") for name in names if given_gradients),
            dfinal=tuple(self._inputs[GRAD + name] for name in names if given_gradients),
        )

    def _bind(self) -> Calls:
        backend, problem, last = self.backend, self._problem, self.stages[-1].tensors
        for stage in self.stages:
            yield from stage.op.forward(stage.tensors)
        if problem.mode == "train_step":
            loss = self._outputs["loss"] = backend.zeros((), "wide")
            yield from backend.squared_error(loss, last.dy, last.y, self._inputs["targets"], problem.loss_scale)
        if problem.training:
            for stage in reversed(self.stages):
                yield from stage.op.backward(stage.tensors)
        if problem.mode == "train_step":
            rate = self._inputs["learning_rate"]
            for stage in self.stages:
                yield backend.descend(stage.tensors.weights, stage.tensors.dweights, rate, problem.loss_scale)

    def load(self, weights: Arrays, inputs: Arrays) -> None:
        for name, target in self._inputs.items():
            self.backend.upload(target, inputs[name])
        for stage in self.stages:
            self.backend.upload(stage.tensors.weights, stage.op.layout.pack(under(stage.prefix, weights)))
        for output in self._outputs.values():
            self.backend.poison(output)
        self.wait()

    def step(self) -> None:
        for call in self._calls:
            call()

    def wait(self) -> None:
        self.backend.wait()

    def results(self) -> Arrays:
        wanted, download = self._problem.result_shapes(), self.backend.download
        results = {name: download(output) for name, output in self._outputs.items() if name in wanted}
        for stage in self.stages if self._problem.training else ():
            updated = self._problem.mode == "train_step"
            flat = download(stage.tensors.weights if updated else stage.tensors.dweights)
            results |= prefixed(stage.prefix if updated else GRAD + stage.prefix, stage.op.layout.views(flat))
        return results

    def cache_was_warm(self) -> bool:
        return self.backend.cache_was_warm()

    def notes(self) -> Sequence[str]:
        return [*(note for stage in self.stages for note in stage.op.notes()), *self.remarks]
