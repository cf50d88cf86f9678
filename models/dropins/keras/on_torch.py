"""A Keras layer's call on the PyTorch backend."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from layerbench.impls.notes import Note, as_note
from layerbench.models.dropins.keras.backend import Backend, LayerCall
from layerbench.models.dropins.torch import dispatch, modules, resets


class OnTorch(Backend):
    """The call goes through one of our PyTorch modules, which holds the plans but no weights."""

    holds_initial_state = False

    def __init__(self) -> None:
        self._module: Any = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run(self, call: LayerCall) -> tuple[Any, Sequence[Any]] | Note:
        cell, x, weights, initial, mask, _ = call
        if self._module is None:
            self._module = _module_for(call)
        parameters = []
        for own in weights:
            parameters += [own["input_kernel"].T, own["recurrent_kernel"].T]
            if (bias := own.get("input_bias")) is not None:
                parameters += [bias, own["recurrent_bias"] if "recurrent_bias" in own else torch.zeros_like(bias)]
        hx = None if not initial else tuple(initial) if cell == "lstm" else initial[0]
        flags = None
        if mask is not None:
            # The weights' gradient multiplies a skipped step's input by zero, which would not remove a NaN.
            x, flags = torch.where(mask[..., None], x, 0), resets.checked(x, None, mask)
        if (outputs := dispatch.forward(self._module, self._module._plans, x, hx, flags, parameters)) is None:
            return as_note(self._module.last_choice.reason)
        y, final = outputs
        return y, final if cell == "lstm" else [final]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def reset_gate_first(self, weights: Sequence[Any]) -> list[Any]:
        order = _gate_order(weights[0].shape[-1], weights[0].device)
        return [one.index_select(-1, order) for one in weights]

    def last_real_steps(self, mask: Any) -> Any:
        return (mask * torch.arange(1, mask.shape[1] + 1, device=mask.device)).cummax(1).values


@cache
def _gate_order(width: int, device: torch.device) -> torch.Tensor:
    """To gather by it takes the host less time than to split and join. Autograd saves no tensor of inference mode."""
    with torch.inference_mode(False):
        return torch.arange(width, device=device).view(3, -1)[[1, 0, 2]].ravel()


def _module_for(call: LayerCall) -> Any:
    first = call.weights[0]
    sizes = len(first["input_kernel"]), len(first["recurrent_kernel"])
    options = {"bias": "input_bias" in first, "bidirectional": len(call.weights) == 2}
    if call.cell in ("lstm", "gru"):
        return getattr(modules, call.cell.upper())(*sizes, batch_first=True, device="meta", **options)
    return modules.RNN(*sizes, nonlinearity=call.cell, batch_first=True, device="meta", **options)
