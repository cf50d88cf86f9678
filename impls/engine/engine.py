"""`Engine` turns a chain of ops, a loss and an update into one step that the harness can verify and time."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from layerbench.impls.base import GRAD, Arrays, Implementation, Plan, Prepared, Problem
from layerbench.impls.engine.backend import Call, Calls
from layerbench.impls.engine.chain import Chain
from layerbench.impls.engine.devices import open_backend
from layerbench.impls.engine.op import Op, Setting
from layerbench.impls.engine.placement import MakeOp, place_ops
from layerbench.impls.layers import prefixed

Transfers = Literal["none", "pageable", "pinned"]
LAYER_TRIALS = 3


class EngineImplementation(Implementation):
    """An implementation that runs on the engine. It provides ops, which `Model` and the drop-in modules use too."""

    supports_branches = True

    @abstractmethod
    def make_op(self, setting: Setting[Any]) -> Op:
        """An op for the setting's layer, and for any of those following that it fuses. Raises Unsupported."""


def autotune_ahead(problem: Problem, make_op: MakeOp) -> None:
    """Build the ops that `Engine` would on a GPU, and drop them, in order to fill the autotune cache."""
    backend = open_backend("gpu", problem.dtype, problem.seed)
    place_ops(backend, problem.network_before_loss, make_op, problem.training, problem.mode == "forward_backward")


class Engine(Prepared):
    """A problem that is ready to run. All memory is allocated here, and a step only runs calls that were bound here.

    With `graph`, a step replays those calls from a CUDA graph. With `transfers`, it also copies its inputs from
    pageable or pinned host memory, and its outputs back. An implementation adds notes of its own to `extra_notes`.
    `fold` is as for `place_ops`.
    """

    def __init__(
        self, problem: Problem, make_op: MakeOp, graph: bool = False, transfers: Transfers = "none", fold: bool = True
    ) -> None:
        self._problem = problem
        self.backend = backend = open_backend(problem.device, problem.dtype, problem.seed)
        all_gradients = problem.mode == "forward_backward"
        self.chain = chain = Chain(
            backend, problem.network_before_loss, make_op, problem.training, all_gradients, problem.seed, fold
        )
        self.stages, self.extra_notes = chain.stages, list[str]()
        self._inputs, self._outputs = dict(chain.inputs), dict(chain.outputs)
        if problem.mode == "train_step":
            del self._inputs[GRAD + "y"]
            kind: Literal["int", "value"] = "int" if "targets" in problem.integer_inputs() else "value"
            self._inputs["targets"] = backend.zeros(problem.input_shapes()["targets"], kind)
            self._inputs["learning_rate"], self._outputs["loss"] = backend.zeros((), "wide"), backend.zeros((), "wide")
        self._outputs = {name: output for name, output in self._outputs.items() if name in problem.result_shapes()}
        self._calls: Sequence[Call] = list(self._bind())
        if graph:
            # Libraries load their kernels at the first call, which they cannot do while it is being captured.
            self.step()
            self.wait()
            # The bound calls own buffers and descriptors that the graph still uses.
            self._bound, self._calls = self._calls, [backend.capture(self._calls)]
        self._on_host = {}
        if transfers != "none":
            from layerbench.impls.engine.transfers import HostCopy

            moved = {name: array for name, array in (self._inputs | self._outputs).items() if name != "learning_rate"}
            self._on_host = {name: HostCopy(backend, array, transfers == "pinned") for name, array in moved.items()}
            sent = [copy.send for name, copy in self._on_host.items() if name in self._inputs]
            self._calls = [*sent, *self._calls, *(self._on_host[name].fetch for name in self._outputs)]

    def _bind(self) -> Calls:
        backend, problem, chain = self.backend, self._problem, self.chain
        yield from chain.forward()
        if problem.mode == "train_step":
            loss = backend.cross_entropy if problem.loss == "cross_entropy" else backend.squared_error
            y, dy = chain.outputs["y"], chain.inputs[GRAD + "y"]
            yield from loss(self._outputs["loss"], dy, y, self._inputs["targets"], problem.loss_scale)
        if problem.training:
            yield from chain.backward()
        if problem.mode == "train_step" and chain.layout.size:
            yield backend.descend(chain.weights, chain.dweights, self._inputs["learning_rate"], problem.loss_scale)

    def load(self, weights: Arrays, inputs: Arrays) -> None:
        for name, target in self._inputs.items():
            if name in self._on_host:
                self._on_host[name].write(inputs[name])
            else:
                self.backend.upload(target, inputs[name])
        self.chain.load(weights)
        for output in self._outputs.values():
            self.backend.poison(output)
        self.wait()

    def step(self) -> None:
        for call in self._calls:
            call()

    def wait(self) -> None:
        self.backend.wait()

    def results(self) -> Arrays:
        results = {
            name: self._on_host[name].read() if name in self._on_host else self.backend.download(output)
            for name, output in self._outputs.items()
        }
        if self._problem.mode == "train_step":
            return results | self.chain.read_weights()
        return results | prefixed(GRAD, self.chain.read_gradients()) if self._problem.training else results

    def layer_seconds(self) -> Sequence[float]:
        seconds = [0.0] * len(self._problem.network.layers)
        for stage in self.stages:
            if calls := [*stage.forward(), *stage.backward(), *stage.weight_gradients()]:
                seconds[stage.index] = self.backend.least_seconds(calls, LAYER_TRIALS)
        return seconds

    def cache_was_warm(self) -> bool:
        return self.backend.cache_was_warm()

    def plans(self) -> Sequence[Plan]:
        return [replace(plan, layer=stage.index) for stage in self.stages for plan in stage.op.plans()]

    def notes(self) -> Sequence[str]:
        from_ops = [note for stage in self.stages if not stage.idle for note in stage.op.notes()]
        return list(dict.fromkeys([*from_ops, *self.extra_notes]))
