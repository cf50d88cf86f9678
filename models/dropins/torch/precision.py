"""The type that PyTorch's own RNNs would compute in."""

import warnings
from functools import cache, partial

import torch

from layerbench.impls.capability import AMPERE
from layerbench.impls.dtypes import DType

NAMES: dict[torch.dtype | None, DType] = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
rnn_precision = partial(torch._C._get_fp32_precision_getter, "cuda", "rnn")
"""`torch.backends.cudnn.rnn.fp32_precision`, which also follows `allow_tf32`."""


@cache
def _under_autocast(
    device: torch.device, autocast: torch.dtype, x: torch.dtype, weights: torch.dtype
) -> torch.dtype | None:
    """Found by trying, because cuDNN's RNNs have a rule of their own: they may take fp16 where bf16 was asked for."""
    sequence = torch.zeros((1, 1, 8), dtype=x, device=device)
    parameters = [torch.zeros(shape, dtype=weights, device=device) for shape in ((32, 8), (32, 8), (32,), (32,))]
    with torch.autocast(device.type, autocast), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        try:
            return torch.lstm(sequence, (sequence, sequence), parameters, True, 1, 0.0, False, False, False)[0].dtype
        except RuntimeError:
            return None


@cache
def _has_tf32(device: torch.device) -> bool:
    """PyTorch allows TF32 by default, and on a GPU before Ampere then computes in true fp32."""
    return device.type != "cuda" or 10 * torch.cuda.get_device_capability(device)[0] >= AMPERE


def compute_type(
    device: torch.device, autocast: torch.dtype | None, x: torch.dtype, weights: torch.dtype
) -> DType | None:
    """None for a type that we lack. `autocast` is that of the region that the caller is in."""
    name = NAMES.get(_under_autocast(device, autocast, x, weights) if autocast else x if x == weights else None)
    allows_tf32 = name == "fp32" and rnn_precision() == "tf32"
    return "tf32" if allows_tf32 and _has_tf32(device) else name
