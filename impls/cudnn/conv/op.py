"""Convolution through cuDNN's graph API, with its bias, a residual add and a following activation fused."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from layerbench.impls.base import Plan
from layerbench.impls.cudnn.conv.graph import ConvPlan, GraphWork, Pass, Target
from layerbench.impls.cudnn.conv.planning import autotuned_plan, fastest, heuristic_plan
from layerbench.impls.cudnn.epilogue import Epilogue
from layerbench.impls.cudnn.flags import Flags
from layerbench.impls.cudnn.session import SessionOp, workspaces
from layerbench.impls.engine.backend import Array, Calls
from layerbench.impls.engine.counters import SLOT_BYTES
from layerbench.impls.engine.op import Buffer, Layout, Setting, Tensors, pass_life
from layerbench.impls.layers import Conv
from layerbench.impls.notes import Note

FUSED_ACTIVATIONS = ("relu", "tanh", "sigmoid")


def kernel_layout(setting: Setting[Conv]) -> Layout:
    """The kernel is stored with its filters outermost, as cuDNN's KRSC."""
    packed, axes = Layout.packed(setting.layer.weight_shapes(setting.input_shape)), setting.layer.axes
    kernel = replace(packed.slots["kernel"], order=(axes + 1, *range(axes + 1)))
    return Layout({**packed.slots, "kernel": kernel}, packed.size)


def plan_target(op: SessionOp) -> Target:
    return {"handle": op.handle.handle.value}


class PlannedOp(SessionOp):
    """An op that runs one of cuDNN's plans for each pass of a convolution."""

    def __init__(self, setting: Setting[Any], flags: Flags) -> None:
        super().__init__(setting)
        self._flags = flags
        self._plans: dict[Pass, ConvPlan] = {}
        self._counters: Array | None = None

    def _plan(self, ways: Mapping[Pass, Sequence[GraphWork]]) -> None:
        self._plans = {kind: self._choose(works) for kind, works in ways.items()}
        if not self.setting.training and all(0 < plan.workspace_bytes <= SLOT_BYTES for plan in self._plans.values()):
            self._counters = self.backend.counters.take()

    def _choose(self, works: Sequence[GraphWork]) -> ConvPlan:
        if self._flags.exhaustive_search:
            return autotuned_plan(works, self._flags, plan_target(self), self._time_plans)
        return heuristic_plan(works, self._flags, plan_target(self))

    def _time_plans(self, plans: Sequence[ConvPlan]) -> ConvPlan | None:
        """On buffers of its own, which are freed before the chain's are allocated."""
        backend = self.backend
        first, second, out = (backend.zeros(shape) for shape in plans[0].work.shapes[:3])
        extras = self._trial_extras()
        for size in sorted({plan.workspace_bytes for plan in plans}, reverse=True):
            with suppress(MemoryError):
                space = backend.zeros((max(size, 1),), "byte")
                break
        else:
            raise MemoryError("No plan's workspace fits in the GPU's free memory. Try a smaller batch.")
        fitting = (plan for plan in plans if plan.workspace_bytes <= size)
        return fastest(backend, {plan: list(self._run(plan, space, first, second, out, *extras)) for plan in fitting})

    def _trial_extras(self) -> list[Array]:
        """Buffers for what `_run` takes after the output."""
        return []

    def _run(self, plan: ConvPlan, space: Array, first: Array, second: Array, out: Array, *extras: Array) -> Calls:
        yield plan.bind(self.handle, space, first, second, out)

    def _pass(self, kind: Pass, tensors: Tensors, *arrays: Array) -> Calls:
        space = tensors.scratch[pass_life(kind)] if self._counters is None else self._counters
        return self._run(self._plans[kind], space, *arrays)

    def plans(self) -> Sequence[Plan]:
        return [
            Plan(kind, "+".join([plan.name, *plan.work.epilogue]), plan.workspace_bytes)
            for kind, plan in self._plans.items()
        ]


class CudnnConv(PlannedOp):
    defers_weights = True

    def __init__(self, setting: Setting[Conv], flags: Flags) -> None:
        super().__init__(setting, flags)
        layer, self.layout = setting.layer, kernel_layout(setting)
        self._epilogue = epilogue = Epilogue(setting, layer.bias, FUSED_ACTIVATIONS, may_add=True)
        self.span = epilogue.span
        # cuDNN's tuned kernels fuse an add or an activation only with a bias.
        self._zero_bias = self.backend.zeros((layer.filters,)) if self.span > 1 and not layer.bias else None
        self.saved = ("x", "y") if epilogue.activation else ("x",)
        plain = GraphWork("forward", layer.window(setting.input_shape), layer.filters, layer.groups, self.backend.dtype)
        ways: dict[Pass, list[GraphWork]] = {"forward": [replace(plain, epilogue=one) for one in self._fusions()]}
        if setting.wants_dx:
            ways["data gradient"] = [replace(plain, kind="data gradient")]
        if setting.training:
            ways["weight gradient"] = [replace(plain, kind="weight gradient")]
        self._plan(ways)
        if apart := epilogue.unfused(self._plans["forward"].work.epilogue):
            why = "the search found no faster" if flags.exhaustive_search else "cuDNN has no tuned"
            self.fixed_notes = (
                Note("unfused", f"A convolution runs its {' and '.join(apart)} apart: {why} plan that fuses."),
            )

    def _fusions(self) -> list[tuple[str, ...]]:
        """What the forward pass might fuse, from the most to nothing."""
        activation, adds = self._epilogue.activation, self._epilogue.adds
        sums = ("add", "bias") if adds else ("bias",)
        fusions: list[tuple[str, ...]] = [(*sums, activation)] if activation else []
        # Every kernel that fuses a bias can fuse a ReLU too.
        if (adds or self._epilogue.has_bias) and activation != "relu":
            fusions.append(sums)
        return [*fusions, ()]

    def _trial_extras(self) -> list[Array]:
        shape = self.setting.output_shape
        return [self.backend.zeros(one) for one in (shape[-1:], shape)[: 1 + self._epilogue.adds]]

    def _run(self, plan: ConvPlan, space: Array, first: Array, second: Array, out: Array, *extras: Array) -> Calls:
        """A forward pass's `extras` are the bias and any residual."""
        yield plan.bind(self.handle, space, first, second, out, *(extras if plan.work.epilogue else ()))
        if plan.work.kind == "forward":
            yield from self._epilogue.finish(plan.work.epilogue, out, *extras)

    def _parts(self, flat: Array) -> tuple[Array, Array | None]:
        """The kernel as it is stored, and the bias."""
        slots = self.layout.slots
        kernel = flat[: math.prod(slots["kernel"].shape)]
        return kernel, slots["bias"].view(flat) if "bias" in slots else self._zero_bias

    def scratch(self, steps: int) -> Mapping[str, Buffer]:
        return {**self._epilogue.scratch(), **workspaces(self.plans())}

    def forward(self, tensors: Tensors) -> Calls:
        kernel, bias = self._parts(tensors.weights)
        return self._pass("forward", tensors, tensors.x, kernel, tensors.y, bias, *tensors.others)

    def backward(self, tensors: Tensors) -> Calls:
        (kernel, _), (_, dbias) = self._parts(tensors.weights), self._parts(tensors.dweights)
        yield from self._epilogue.backward(tensors, dbias)
        if tensors.dx is not None:
            yield from self._pass("data gradient", tensors, self._epilogue.gradient(tensors), kernel, tensors.dx)

    def weight_gradients(self, tensors: Tensors) -> Calls:
        dkernel, _ = self._parts(tensors.dweights)
        return self._pass("weight gradient", tensors, tensors.x, self._epilogue.gradient(tensors), dkernel)
