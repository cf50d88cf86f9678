"""A module's plans: one for each use and batch size. No length is a reason for another."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

from torch import nn

from layerbench.impls.layers import RNN, Cell, Shape
from layerbench.impls.rounding import next_power_of_two
from layerbench.models.dropins.torch.decision import (
    PathChoice,
    ShapePlan,
    Use,
    autotune,
    decide,
    estimate,
    leave_to_torch,
)
from layerbench.models.dropins.torch.device import is_capturing
from layerbench.models.dropins.torch.stack import Arguments, Stack

CELLS: dict[str, Cell] = {"LSTM": "lstm", "GRU": "gru", "RNN_TANH": "tanh", "RNN_RELU": "relu"}
CAPTURING = leave_to_torch("capture", "A CUDA graph is being captured, and this shape was not warmed up.")


def describe(mode: str, hidden: int, layers: int, bidirectional: bool, bias: bool, states: bool = False) -> RNN:
    """The layer for these attributes of a module."""
    return RNN(CELLS[mode], hidden, layers, bool(bidirectional), "double" if bias else "none", states=states)


def _describe(module: nn.RNNBase, states: bool) -> RNN:
    return describe(module.mode, module.hidden_size, module.num_layers, module.bidirectional, module.bias, states)


class Recall(NamedTuple):
    """A call's plan, for any later call whose tensors `fit`: they have the same types, sizes, strides and devices."""

    fit: Callable[..., bool]
    choice: PathChoice
    stack: Stack


class Plans:
    """`held` are the paths that the module is held to. With `autotunes`, each use's first batch size is autotuned."""

    def __init__(self, held: Sequence[str] = (), autotunes: bool = False) -> None:
        self.held, self.autotunes = tuple(held), autotunes
        self.last: PathChoice | None = None
        self.assigned: dict[tuple[Use, int], ShapePlan] = {}
        self.recalls: dict[tuple[object, ...], Recall] = {}
        self._autotuned: dict[Use, dict[int, ShapePlan]] = {}
        self._shapes: list[Shape] = []

    def __reduce__(self) -> tuple[Any, ...]:
        # Plans hold this process's kernels and handles.
        return Plans, (self.held, True) if self.autotunes else (self.held,)

    def parameter_shapes(self, module: nn.RNNBase) -> list[Shape]:
        """In PyTorch's order. An op would read past the end of a parameter that was replaced by a smaller one."""
        if not self._shapes:
            shapes = _describe(module, False).weight_shapes((1, 1, module.input_size))
            self._shapes = [shape[::-1] for shape in shapes.values()]
        return self._shapes

    def find(self, module: nn.RNNBase, use: Use, arguments: Arguments) -> ShapePlan:
        if plan := self.assigned.get((use, arguments.batch)):
            return plan
        if is_capturing(arguments.x):
            return CAPTURING
        plan = self.assigned[use, arguments.batch] = self._decide(_describe(module, use.states), use, arguments)
        return plan

    def _decide(self, layer: RNN, use: Use, arguments: Arguments) -> ShapePlan:
        batch, held, autotuned = arguments.batch, bool(self.held), self._autotuned.setdefault(use, {})
        if set(self.held) <= {"cuda"} and (autotuned or not self.autotunes):
            shape = (arguments.steps, batch, arguments.x.shape[-1])
            return decide(partial(estimate, layer, use, shape, not held), layer, use, held)
        # cuDNN's algorithms are verified for one batch size. Others are padded to it, or else to a power of two.
        fitting = [size for size in autotuned if batch <= size <= 2 * batch]
        size = min(fitting, default=next_power_of_two(batch) if autotuned else batch)
        if not fitting:
            autotuned[size] = decide(partial(autotune, layer, use, size, arguments, self.held), layer, use, held)
        return autotuned[size]


_compiled: dict[tuple[object, ...], WeakSet[nn.RNNBase]] = {}


def _likeness(layer: RNN, inputs: int) -> tuple[object, ...]:
    return layer.cell, inputs, layer.hidden_size, layer.bidirectional, layer.bias


def watch_compiled(module: nn.RNNBase) -> None:
    """A compiled graph does not know its module. So it reports to all that were compiled and have the same sizes."""
    _compiled.setdefault(_likeness(_describe(module, False), module.input_size), WeakSet()).add(module)


def report_compiled(layer: RNN, inputs: int, choice: PathChoice) -> None:
    """`layer` may be only the first of a module's stacked layers."""
    for module in _compiled.get(_likeness(layer, inputs), ()):
        if plans := vars(module).get("_plans"):
            plans.last = PathChoice(choice.paths[:1] * module.num_layers, choice.reason, choice.notes)


# Pickles keep the name that the first release gave them, wherever this file lies.
Plans.__module__ = "layerbench.models.torch.plans"
