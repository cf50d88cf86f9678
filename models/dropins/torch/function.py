"""An op, of one stacked layer or of all, as one node of autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import set_eval_frame

from layerbench.models.dropins.torch.passes import Passes, Steps, dense


def run_op(
    op: Passes,
    training: bool,
    steps: Steps,
    batch_first: bool,
    x: Tensor,
    initial: Sequence[Tensor],
    parameters: Sequence[Tensor],
) -> Sequence[Tensor]:
    """The output, and then the final states. `x` may have any strides and type."""
    if initial:
        initial = list(map(dense, initial))
    if op.is_cudnn and steps.lengths is None:
        # Left to itself, the op would upload these and wait, for each new length.
        steps = Steps(x.new_full((x.shape[not batch_first],), x.shape[batch_first], dtype=torch.int32))
    if training:
        outputs: Sequence[Tensor] = _apply((op, steps, len(initial), batch_first), x, *initial, *parameters)  # type: ignore[no-untyped-call]
        return outputs
    _, saved, final = op.forward(x, initial, parameters, steps, batch_first)
    return saved.y, *final


class RecurrenceFunction(torch.autograd.Function):
    """((op, steps, how many states, batch_first), x, *initial states, *parameters) -> (y, *final states)."""

    @staticmethod
    def forward(ctx: Any, job: tuple[Passes, Steps, int, bool], x: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        op, steps, states, batch_first = job
        ctx.form, (x, y, scratch, weights), final = op.forward(x, others[:states], others[states:], steps, batch_first)
        ctx.save_for_backward(x, y, scratch, weights if ctx.form.gathers else None, *others)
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
    (op, steps, states, batch_first), form = ctx.job, ctx.form
    saved, initial, parameters = tensors[:4], tensors[4 : 4 + states], tensors[4 + states :]
    if ctx.spent:
        # The last backward overwrote the gates. Dropout lies outside this node, so forward gives the same ones again.
        form, saved, _ = op.forward(saved[0], initial, parameters, steps, batch_first)
    elif not form.gathers:
        # A hook on saved tensors may have handed the parameters back at other addresses.
        moved = tuple(map(Tensor.data_ptr, parameters)) != form.parameter_addresses
        saved = (*saved[:3], op.weights.gather(parameters) if moved else parameters[0])
    ctx.spent = True
    wants_dx, stored = ctx.needs_input_grad[1], parameters[0].dtype
    dx, dinitial, dweights = op.backward(form, saved, initial, steps, given, wants_dx, stored)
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
