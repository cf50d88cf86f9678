"""From PyTorch's devices and streams to ours."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch._C._dynamo.guards import _empty_strided_cpu, _empty_strided_cuda  # type: ignore[attr-defined]

from layerbench.impls.base import Unavailable
from layerbench.impls.dtypes import DType
from layerbench.impls.layers import Shape
from layerbench.impls.notes import Note
from layerbench.models.dropins.device import Device, needing_cupy


@cache
def open_device(device: torch.device, dtype: DType) -> Device:
    """Raises Unavailable."""
    if device.type != "cuda" or torch.version.hip:
        raise Unavailable(Note("device", "The tensors are not on an NVIDIA GPU."))
    with needing_cupy():
        from layerbench.models.dropins.torch.gpu import TorchGpu
    return TorchGpu(device.index, dtype)


def _empty_on(device: torch.device, sizes: Shape, strides: Shape, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(sizes, strides, dtype=dtype, device=device)


def allocator_and_stream(tensor: torch.Tensor) -> tuple[Callable[..., torch.Tensor], int]:
    """For the tensor's device. The allocator takes the members of a `Strided`."""
    if (index := tensor.get_device()) < 0:
        return _empty_strided_cpu, 0
    # Inductor's allocator takes half the time of the public one, and the public `current_stream` builds an object.
    empty = _empty_strided_cuda if index == torch._C._cuda_getDevice() else partial(_empty_on, tensor.device)
    return empty, torch._C._cuda_getCurrentRawStream(index)


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def is_capturing(tensor: torch.Tensor) -> bool:
    """Whether work is going into a CUDA graph, where nothing may be timed or waited for."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
