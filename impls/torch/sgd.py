"""The update of a `train_step`."""

from collections.abc import Sequence

import torch
from torch import Tensor


def _laid_out_as(weight: Tensor, gradient: Tensor) -> Tensor:
    """The gradient with its weight's strides, which the fused kernel demands. A copy only if the order differs."""
    order = torch.channels_last if weight.ndim == 4 else torch.contiguous_format
    return gradient.contiguous(memory_format=order).as_strided(weight.shape, weight.stride())


class Sgd:
    """The calls that `torch.optim.SGD` makes, without the optimizer's bookkeeping.

    A graph would freeze a Python number, so with `graph` the rate is read from the device. Then `fused` updates all
    weights of a type in one kernel, which pays when they are many and small.
    """

    def __init__(self, weights: list[Tensor], device: torch.device, graph: bool, fused: bool) -> None:
        self._weights, self._fused, self._rate = weights, fused, 0.0
        # One tensor of another type, such as batch norm's gamma, would send a whole list down the slow path.
        types = dict.fromkeys(weight.dtype for weight in weights)
        self._groups = [[index for index, weight in enumerate(weights) if weight.dtype == one] for one in types]
        self._device_rate = None
        if graph:
            self._device_rate = torch.zeros((), dtype=torch.float32 if fused else weights[0].dtype, device=device)

    def set_rate(self, rate: float) -> None:
        self._rate = rate
        if self._device_rate is not None:
            self._device_rate.fill_(rate)

    def __call__(self, gradients: Sequence[Tensor]) -> None:
        with torch.no_grad():
            for group in self._groups:
                self._update([self._weights[index] for index in group], [gradients[index] for index in group])

    def _update(self, weights: list[Tensor], gradients: list[Tensor]) -> None:
        if self._device_rate is None:
            torch._foreach_add_(weights, gradients, alpha=-self._rate)
        elif self._fused:
            torch._fused_sgd_(
                weights,
                [_laid_out_as(weight, gradient) for weight, gradient in zip(weights, gradients, strict=True)],
                [],
                weight_decay=0.0,
                momentum=0.0,
                lr=self._device_rate,
                dampening=0.0,
                nesterov=False,
                maximize=False,
                is_first_step=False,
            )
        else:
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.addcmul_(gradient, self._device_rate, value=-1)
