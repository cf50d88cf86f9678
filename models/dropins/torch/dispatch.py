"""From the arguments of `nn.LSTM.forward` to a plan and back. Whatever is unusual or wrong is left to PyTorch."""

from collections.abc import Sequence
from operator import is_not
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad
from torch.nn.utils.rnn import PackedSequence

from layerbench.models.dropins.torch.decision import ShapePlan, Use, leave_to_torch
from layerbench.models.dropins.torch.device import is_capturing
from layerbench.models.dropins.torch.packing import as_returned
from layerbench.models.dropins.torch.plans import Plans, Recall
from layerbench.models.dropins.torch.precision import compute_type, rnn_precision
from layerbench.models.dropins.torch.resets import ResetsAndMask, step_flags
from layerbench.models.dropins.torch.stack import Arguments

MAX_STEPS, MAX_ROWS = 65535, 1 << 29
"""cuDNN's limit, and half that of our kernels, since a held module may pad a batch to twice its size."""
MAX_RECALLS = 1024
PLAIN = (Tensor, nn.Parameter)
STATES = (type(None), tuple, *PLAIN)
PROJECTED = leave_to_torch("layer", "We have no proj_size.")
TRANSFORMED = leave_to_torch("traced", "The call is being traced or transformed, or cuDNN is switched off.")
UNUSUAL = leave_to_torch("arguments", "The arguments are not plain tensors of the module's shapes, device and type.")
OTHER_TYPE = leave_to_torch("dtype", "We compute only in fp32, tf32, fp16 and bf16.")
OTHER_SIZE = leave_to_torch("size", "The input is empty or too long.")
PACKED_CAPTURE = leave_to_torch("capture", "A CUDA graph cannot hold the upload of a packed sequence's lengths.")


def is_transformed() -> bool:
    """Whether something needs to see PyTorch's own operators. Switching cuDNN off is the usual way to ask for them."""
    return (
        not torch._C._get_cudnn_enabled()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def _parameters(module: nn.RNNBase) -> list[Any]:
    """Those that PyTorch's own forward would use."""
    # By name, since parametrizations and `functional_call` replace the attributes.
    own: dict[str, Any] = module._parameters
    named = [own[name] if name in own else getattr(module, name, None) for name in module._flat_weights_names]
    # Some code for weight dropout leaves the attributes, and writes to this list instead.
    if any(map(is_not, named, module._flat_weights)):
        references = zip(module._flat_weight_refs, named, strict=True)
        if all(reference is None or reference() is one for reference, one in references):
            return module._flat_weights
    return named


def suits(state: torch.dtype, x: torch.dtype, autocast: torch.dtype | None) -> bool:
    """Whether PyTorch takes a state of this type with such an input."""
    return state == x or (autocast is not None and state.is_floating_point and state.itemsize <= 4)


def read(
    module: nn.RNNBase, given: Any, hx: Any, flags: ResetsAndMask | None, parameters: Sequence[Tensor] | None
) -> Arguments | None:
    """Time first, batched, and with the states in the order of the packed rows."""
    x, batch_sizes, order, _ = given if isinstance(given, PackedSequence) else (given, None, None, None)
    if type(x) not in PLAIN or x.is_nested or x.layout != torch.strided:
        return None
    shape, unbatched = x.shape, False
    if len(shape) not in (2, 3) or shape[-1] != module.input_size:
        return None
    if batch_sizes is not None:
        if len(shape) != 2 or not len(batch_sizes):
            return None
        steps, batch = len(batch_sizes), int(batch_sizes[0])
    elif len(shape) == 2:
        x, steps, batch, unbatched = x.unsqueeze(1), shape[0], 1, True
    elif module.batch_first:
        x, steps, batch = x.transpose(0, 1), shape[1], shape[0]
    else:
        steps, batch, _ = shape

    initial: Sequence[Tensor] = ()
    if hx is not None:
        # Dynamo cannot trace a union of types in PyTorch 2.9.
        if module.mode == "LSTM" and not (isinstance(hx, (tuple, list)) and len(hx) == 2):
            return None
        initial, passes = hx if module.mode == "LSTM" else (hx,), module.num_layers * (1 + module.bidirectional)
        expected = (passes, module.hidden_size) if unbatched else (passes, batch, module.hidden_size)
        if any(type(state) not in PLAIN or state.shape != expected or state.device != x.device for state in initial):
            return None
        if unbatched:
            initial = [state.unsqueeze(1) for state in initial]
        elif order is not None:
            initial = [state.index_select(1, order) for state in initial]
    parameters = parameters or _parameters(module)
    if flags and any(one is not None and type(one) is not Tensor for one in flags):
        return None
    return Arguments(x, batch_sizes, steps, batch, initial, parameters, flags and step_flags(module, given, flags))


def _autocast_type(x: Tensor) -> torch.dtype | None:
    kind = "cuda" if x.is_cuda else x.device.type
    return torch.get_autocast_dtype(kind) if not x.is_meta and torch.is_autocast_enabled(kind) else None


def _plan(module: nn.RNNBase, plans: Plans, arguments: Arguments, dropout: float) -> ShapePlan:
    x, batch_sizes, steps, batch, initial, parameters, flags = arguments
    device, stored, wants_gradients = x.device, getattr(parameters[0], "dtype", None), x.requires_grad
    for parameter, shape in zip(parameters, plans.parameter_shapes(module), strict=True):
        if type(parameter) not in PLAIN or parameter.shape != shape:
            return UNUSUAL
        if parameter.dtype is not stored or parameter.device != device:
            return UNUSUAL
        wants_gradients = wants_gradients or parameter.requires_grad
    autocast = _autocast_type(x) if torch._C._is_any_autocast_enabled() else None
    for state in initial:
        if not suits(state.dtype, x.dtype, autocast):
            return UNUSUAL
        wants_gradients = wants_gradients or state.requires_grad
    if not (dtype := compute_type(device, autocast, x.dtype, parameters[0].dtype)):
        return OTHER_TYPE
    if steps > MAX_STEPS or not 0 < steps * batch <= MAX_ROWS:
        return OTHER_SIZE
    if batch_sizes is not None and is_capturing(x):
        return PACKED_CAPTURE
    # A checkpoint may run first without gradients. One plan for both runs makes them draw the same masks.
    training = (wants_gradients and torch.is_grad_enabled()) or dropout > 0
    packed, flagged, one_step = batch_sizes is not None, flags is not None, steps == 1 and not training
    use = Use(device, dtype, autocast, training, packed, bool(initial), flagged, dropout > 0, one_step)
    return plans.find(module, use, arguments)


def _remember(plans: Plans, occasion: tuple[object, ...], tensors: Sequence[Tensor], plan: ShapePlan) -> Recall:
    assert plan.stack
    sizes: list[Any] = [list(one.shape) for one in tensors]
    strides: list[Any] = [list(one.stride()) for one in tensors]
    # This is the check that `torch.compile` makes of its inputs. It takes a tenth of the time of ours, in Python.
    guards = TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    if len(plans.recalls) == MAX_RECALLS:
        plans.recalls.clear()
    recall = plans.recalls[occasion] = Recall(guards.check, plan.choice, plan.stack)
    return recall


def forward(
    module: nn.RNNBase,
    plans: Plans,
    given: Any,
    hx: Any,
    flags: ResetsAndMask | None,
    parameters: Sequence[Tensor] | None = None,
) -> tuple[Any, Any] | None:
    """What the module's forward returns, or None if PyTorch's own is to run. `parameters` stand in for its own."""
    if module.proj_size or is_transformed() or torch._C._is_tracing() or torch._C._len_torch_dispatch_stack():
        plans.last = (PROJECTED if module.proj_size else TRANSFORMED).choice
        return None
    parameters = parameters or _parameters(module)
    dropout = module.dropout if module.training and module.num_layers > 1 else 0.0
    initial = () if hx is None else hx if type(hx) is tuple else (hx,)
    tensors, occasion, recall = (given, *initial, *parameters), None, None
    if flags is None and type(given) is Tensor:
        # All that a plan depends on beside the tensors. Their size is there so that several shapes can be kept.
        autocast = torch._C._is_any_autocast_enabled() and _autocast_type(given)
        settings = (torch.is_grad_enabled(), autocast, rnn_precision(), module.batch_first, dropout > 0)
        recall = plans.recalls.get(occasion := (given.numel(), type(hx), len(tensors), *settings))
    if recall is None or not recall.fit(*tensors):
        if (arguments := read(module, given, hx, flags, parameters)) is None:
            plans.last = UNUSUAL.choice
            return None
        plans.last, stack = plan = _plan(module, plans, arguments, dropout)
        if stack is None:
            return None
        if occasion is None or given.dim() != 3 or stack.batch != arguments.batch or type(hx) not in STATES:
            return as_returned(module, given, *stack(arguments, dropout))
        recall = _remember(plans, occasion, tensors, plan)
    plans.last = recall.choice
    outputs = recall.stack.run(given, initial, parameters, dropout, bool(module.batch_first))
    return outputs[0], outputs[1:] if len(outputs) == 3 else outputs[1]
