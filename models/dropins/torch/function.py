"""An op, of one stacked layer or of all, as one node of autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import set_eval_frame

from layerbench.models.dropins.torch.passes import Passes, Steps, dense


def run_op(
    op: Passes, training: bool, steps: Steps, x: Tensor, initial: Sequence[Tensor], parameters: Sequence[Tensor]
) -> Sequence[Tensor]:
    """The output, and then the final states. `x` may have any layout and type."""
    initial = list(map(dense, initial))
    if op.is_cudnn and steps.lengths is None:
        # Left to itself, the op would upload these and wait, for each new length.
        steps = Steps(x.new_full((x.shape[1],), x.shape[0], dtype=torch.int32))
    if training:
        outputs: Sequence[Tensor] = _apply((op, steps, len(initial)), x, *initial, *parameters)  # type: ignore[no-untyped-call]
        return outputs
    x, weights, copies = op.stage(x, parameters)
    y, final = op.forward(x, initial, weights, steps, op.new_scratch(x), copies=copies)
    return y, *final


class RecurrenceFunction(torch.autograd.Function):
    """((op, steps, the number of initial states), x, *initial states, *parameters) -> (y, *final states)."""

    @staticmethod
    def forward(ctx: Any, job: tuple[Passes, Steps, int], x: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        op, steps, states = job
        parameters, scratch = others[states:], op.new_scratch(x)
        x, weights, copies = op.stage(x, parameters)
        y, final = op.forward(x, others[:states], weights, steps, scratch, copies=copies)
        ctx.save_for_backward(x, y, scratch, None if weights is parameters[0] else weights, *others)
        ctx.set_materialize_grads(False)
        ctx.job, ctx.spent = job, False
        return y, *final

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        # If a compiled function called for this backward pass, Dynamo would trace the frames below.
        tensors, dynamo = ctx.saved_tensors, set_eval_frame(None)
        try:
            if not torch.is_grad_enabled():
                return _gradients(ctx, tensors, given)
            with torch.no_grad():
                gradients = _gradients(ctx, tensors, given)
        finally:
            set_eval_frame(dynamo)
        # y leads to every input, so no derivative of these gradients can miss the refusal.
        sources = (tensors[1], *given)
        return tuple(one if one is None else _Final.apply(one, *sources) for one in gradients)  # type: ignore[no-untyped-call]


_apply = super(torch.autograd.Function, RecurrenceFunction).apply
"""Without the Python layer of `apply`, which is there for `torch.func`. Calls under that never come here."""


def _gradients(ctx: Any, tensors: tuple[Any, ...], given: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    op, steps, states = ctx.job
    x, y, scratch, weights = tensors[:4]
    initial, parameters = tensors[4 : 4 + states], tensors[4 + states :]
    if weights is None:
        # A hook on saved tensors may have handed the parameters back at other addresses.
        weights = parameters[0] if op.weights.in_place(parameters) else op.weights.gather(parameters)
    if ctx.spent:
        # The last backward overwrote the gates. Dropout lies outside this node, so forward gives the same ones again.
        scratch = op.new_scratch(x)
        y, _ = op.forward(x, initial, weights, steps, scratch)
    ctx.spent = True
    wants_dx, stored = ctx.needs_input_grad[1], parameters[0].dtype
    dx, dinitial, dweights = op.backward(x, initial, weights, steps, scratch, y, given, wants_dx, stored=stored)
    return None, dx, *dinitial, *op.weights.split(dweights)


def refuse_second_derivative(ctx: Any, *given: Any) -> None:
    raise NotImplementedError(
        "layerbench's RNNs, like cuDNN's, have no second derivative. "
        "Run the forward pass under torch.backends.cudnn.flags(enabled=False)."
    )


class _Final(torch.autograd.Function):
    """A gradient that may be used, but not differentiated.

    `once_differentiable` would let it pass for a constant whenever the incoming gradients are constants.
    """

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor | None) -> Tensor:
        return gradient.clone()

    backward = staticmethod(refuse_second_derivative)
