"""Our kernels as two custom operators, forward and backward, which `torch.compile` puts in its graphs.

The kernels are chosen when an operator runs, since only then are the sizes known. Where ours cannot run, the forward
operator calls PyTorch's own RNN, and the backward one differentiates that. So a graph never depends on the choice.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor, nn

from layerbench.impls.engine.rnn_layout import ALIGNMENT, make_layout
from layerbench.impls.layers import RNN, Shape, StepFlag
from layerbench.impls.rounding import round_up
from layerbench.impls.torch.step_loop import step_by_step
from layerbench.models.dropins.runner import REMEMBERED_CALLS, SCRATCH_ALIGNMENT
from layerbench.models.dropins.torch.decision import ShapePlan, Use, decide, estimate, torch_forward
from layerbench.models.dropins.torch.dispatch import MAX_ROWS, OTHER_SIZE
from layerbench.models.dropins.torch.function import refuse_second_derivative
from layerbench.models.dropins.torch.passes import ALL_STEPS, Saved, Steps, dense
from layerbench.models.dropins.torch.plans import describe, report_compiled
from layerbench.models.dropins.torch.precision import compute_type, rnn_precision
from layerbench.models.dropins.torch.stack import Arguments
from layerbench.models.dropins.torch.weights import FlatWeights

UNSPENT = "layerbench_unspent"
"""An attribute of a scratch tensor's storage: the op and the form that filled it, until a backward pass spoils it."""


def _operator(function: Callable[..., list[Tensor]]) -> Any:
    """As `torch.library.custom_op`, but without its checks in Python at every call."""
    name = f"layerbench::{function.__name__}"
    schema = torch.library.infer_schema(function, mutates_args=())
    torch.library.define(name, schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(name, "default", function)
    return getattr(torch.ops.layerbench, function.__name__).default


@cache
def _layer(spec: str, states: bool) -> RNN:
    """`spec` is a module's mode, hidden size, stacked layers, directions and biases, as in "LSTM 256 2 1 2"."""
    mode, hidden, layers, directions, biases = spec.split()
    return describe(mode, int(hidden), int(layers), directions == "2", biases == "2", states)


@cache
def _flat_weights(layer: RNN, inputs: int, dtype: torch.dtype) -> FlatWeights:
    return FlatWeights(make_layout(layer, (1, 1, inputs)), layer.num_layers, dtype)


def saved_bytes(layer: RNN, shape: Sequence[Any], item: int, flagged: bool) -> Any:
    """No less than what forward leaves in the scratch for backward, under any tiling. Time and batch may be symbols."""
    (steps, batch, inputs), layers = shape, layer.num_layers
    wide_inputs, hidden = round_up(int(inputs), 16 // item), round_up(layer.hidden_size, 16 // item)
    width = layer.directions * hidden
    # Each layer's gates and saved states, then the outputs between layers and two of their gradients.
    per_row = width * (layers * (layer.gates + (layer.gates > 1) + flagged) + layers - 1 + min(layers - 1, 2))
    per_sequence, fixed = layers * width * layer.gates, 0
    if (wide_inputs, hidden) != (inputs, layer.hidden_size):
        # A padded op copies the weights and whatever else it widens, and their gradients.
        per_row += 2 * (wide_inputs * (wide_inputs != inputs) + width * (hidden != layer.hidden_size))
        per_sequence += 4 * len(layer.state_names) * layers * width * (hidden != layer.hidden_size)
        fixed = 2 * layers * (width * layer.gates * (max(wide_inputs, width) + hidden + 2) + 4 * ALIGNMENT)
    return item * (steps * batch * per_row + batch * per_sequence + fixed) + (4 * layers + 18) * SCRATCH_ALIGNMENT


_plans: dict[tuple[object, ...], ShapePlan] = {}


@lru_cache(REMEMBERED_CALLS)
def _plan(
    spec: str, like_x: tuple[Shape, torch.device, torch.dtype], states: bool, flagged: bool, training: bool, _: str
) -> tuple[ShapePlan, FlatWeights, int]:
    """The plan, how it lays out the weights, and in training `saved_bytes`. The last argument is `rnn_precision()`."""
    (shape, device, stored), layer = like_x, _layer(spec, states)
    steps, batch, inputs = shape
    plan, dtype = OTHER_SIZE, compute_type(device, None, stored, stored)
    assert dtype
    if 0 < steps * batch <= MAX_ROWS:
        use = Use(device, dtype, None, training, False, states, flagged, False, steps == 1 and not training)
        if (key := (spec, use, batch, inputs)) not in _plans:
            # To fall back costs a second forward pass here, so PyTorch's own is no rival.
            _plans[key] = decide(partial(estimate, layer, use, tuple(shape), False), layer, use, held=False)
        plan = _plans[key]
    size = saved_bytes(layer, shape, stored.itemsize, flagged) if training else 0
    return plan, _flat_weights(layer, inputs, stored), size


def _plan_for(
    spec: str, x: Tensor, initial: Sequence[Tensor], flags: Tensor | None, training: bool
) -> tuple[ShapePlan, FlatWeights, int]:
    return _plan(spec, (x.shape, x.device, x.dtype), bool(initial), flags is not None, training, rnn_precision())


def _by_torch(
    spec: str, x: Tensor, initial: Sequence[Tensor], flat: Tensor, flags: Tensor | None, training: bool
) -> Sequence[Tensor]:
    layer = _layer(spec, bool(initial))
    parameters = _flat_weights(layer, x.shape[2], x.dtype).split_traceably(flat)
    # cuDNN warns that the weights do not lie as it wants them.
    with torch.autocast(x.device.type, enabled=False), warnings.catch_warnings(action="ignore"):
        if flags is None:
            return torch_forward(layer, Arguments(x, None, x.shape[0], x.shape[1], initial, parameters), training)
        named = {str(index): parameter for index, parameter in enumerate(parameters)}
        each = len(named) // (layer.num_layers * layer.directions)
        module = SimpleNamespace(**named, **vars(layer), mode=spec.split()[0], proj_size=0, training=False)
        module._all_weights = [list(named)[start : start + each] for start in range(0, len(named), each)]
        resets, mask = flags & StepFlag.RESET.value != 0, flags & StepFlag.SKIP.value == 0
        y, final = step_by_step(cast(nn.RNNBase, module), x, initial, resets, mask)
        return y, *final


@_operator
def rnn(
    x: Tensor, initial: list[Tensor], parameters: list[Tensor], flags: Tensor | None, spec: str, training: bool
) -> list[Tensor]:
    """y and the final states. In training the flat weights and the scratch follow, which backward needs."""
    (choice, stack), weights, size = _plan_for(spec, x, initial, flags, training)
    if list(map(Tensor.size, parameters)) != weights.shapes or {*map(Tensor.get_device, parameters)} != {
        x.get_device()
    }:
        raise ValueError("The RNN's parameters do not have its shapes, or are not on the device of its input.")
    report_compiled(_layer(spec, bool(initial)), x.shape[2], choice)
    initial, steps = list(map(dense, initial)), ALL_STEPS if flags is None else Steps(flags=dense(flags))
    if stack is None:
        gathered = weights.gather(parameters)
        outputs = [one.contiguous() for one in _by_torch(spec, dense(x), initial, gathered, flags, False)]
        return [*outputs, gathered, x.new_empty(size, dtype=torch.uint8)] if training else outputs
    (op,) = stack.ops
    # An operator's output may not be one of its inputs, so in training the weights are always copied.
    form, (_, y, scratch, flat), final = op.forward(x, initial, parameters, steps, saved_bytes=size)
    if not training:
        return [y, *final]
    setattr(scratch.untyped_storage(), UNSPENT, (op, form))
    return [y, *final, flat, scratch]


@torch.library.register_fake(rnn)  # type: ignore[untyped-decorator]
def _(
    x: Tensor, initial: list[Tensor], parameters: list[Tensor], flags: Tensor | None, spec: str, training: bool
) -> list[Tensor]:
    layer, shape = _layer(spec, bool(initial)), (x.shape[0], x.shape[1], int(x.shape[2]))
    outputs = [
        x.new_empty(layer.output_shape(shape)),
        *(x.new_empty(layer.state_shape(shape)) for _ in layer.state_names),
    ]
    if training:
        size = saved_bytes(layer, shape, x.itemsize, flags is not None)
        outputs += [x.new_empty(make_layout(layer, shape).size), x.new_empty(size, dtype=torch.uint8)]
    return outputs


@_operator
def rnn_backward(
    given: list[Tensor | None],
    x: Tensor,
    initial: list[Tensor],
    y: Tensor,
    flat: Tensor,
    scratch: Tensor,
    flags: Tensor | None,
    spec: str,
    wants_dx: bool,
) -> list[Tensor]:
    """From the gradients of y and the final states: those of the flat weights, the initial states, and x if wanted.

    It overwrites `scratch` without declaring that, since the compiler would then copy it. No result depends on it:
    a scratch that is spent, or a copy of one, is not read, and the forward pass runs again.
    """
    initial, flat = list(map(dense, initial)), dense(flat)
    steps, saved = ALL_STEPS if flags is None else Steps(flags=dense(flags)), Saved(x, y, scratch, flat)
    if unspent := vars(scratch.untyped_storage()).pop(UNSPENT, None):
        op, form = unspent
    elif stack := _plan_for(spec, x, initial, flags, True)[0].stack:
        (op,) = stack.ops
        form, saved, _ = op.forward(x, initial, op.weights.split(flat), steps)
    else:
        return _gradients_by_torch(spec, [flat, *initial, dense(x)], flags, given)[: None if wants_dx else -1]
    dx, dinitial, dweights = op.backward(form, saved, initial, steps, given, wants_dx)
    return [dweights, *dinitial] if dx is None else [dweights, *dinitial, dx]


def _gradients_by_torch(
    spec: str, sources: list[Tensor], flags: Tensor | None, given: Sequence[Tensor | None]
) -> list[Tensor]:
    # An operator runs below autograd, which has to be let in again.
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False), torch.enable_grad():
        flat, *initial, x = sources = [one.detach().requires_grad_() for one in sources]
        outputs = _by_torch(spec, x, initial, flat, flags, True)
        seeds = [torch.zeros_like(output) if one is None else one for output, one in zip(outputs, given, strict=True)]
        gradients = torch.autograd.grad(outputs, sources, seeds)
    return [one.clone(memory_format=torch.contiguous_format) for one in gradients]


@torch.library.register_fake(rnn_backward)  # type: ignore[untyped-decorator]
def _(
    given: list[Tensor | None],
    x: Tensor,
    initial: list[Tensor],
    y: Tensor,
    flat: Tensor,
    scratch: Tensor,
    flags: Tensor | None,
    spec: str,
    wants_dx: bool,
) -> list[Tensor]:
    return [one.new_empty(one.shape) for one in ([flat, *initial, x] if wants_dx else [flat, *initial])]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, initial, parameters, flags, ctx.spec, training = inputs
    assert training, "the operator saves nothing for backward unless it is told to"
    ctx.save_for_backward(x, output[0], *output[-2:], flags, *initial)
    ctx.mark_non_differentiable(*output[-2:])
    ctx.set_materialize_grads(False)
    ctx.stored, ctx.wants_dx = parameters[0].dtype, x.requires_grad


def _backward(ctx: Any, given: list[Tensor | None]) -> tuple[Any, ...]:
    x, y, flat, scratch, flags, *initial = ctx.saved_tensors
    dweights, *others = rnn_backward(given[:-2], x, initial, y, flat, scratch, flags, ctx.spec, ctx.wants_dx)
    weights = _flat_weights(_layer(ctx.spec, bool(initial)), int(x.shape[2]), x.dtype)
    dparameters = weights.split_traceably(dweights.to(ctx.stored))
    return others[-1] if ctx.wants_dx else None, others[: len(initial)], dparameters, None, None, None


torch.library.register_autograd(rnn, _backward, setup_context=_save)
torch.library.register_autograd(rnn_backward, refuse_second_derivative)
