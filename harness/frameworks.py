"""What a worker must know of each framework: how to start it on a device, and how to read its memory."""

import importlib
import sys
from importlib import metadata

from layerbench.impls.base import Device

DISTRIBUTIONS = {"cupy": "cupy", "jax": "jax", "tensorflow": "tensorflow", "torch": "torch"}


def worker_environment(framework: str, device: Device) -> dict[str, str]:
    """Set before the framework is imported. Preallocation is off, so that the driver's figure shows real use."""
    environment = {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "TF_CPP_MIN_LOG_LEVEL": "2",
        "KERAS_BACKEND": "tensorflow",
        # With one platform named, JAX fails where it would otherwise fall back to the CPU.
        "JAX_PLATFORMS": "cuda" if device == "gpu" else "cpu",
        # CUDA then numbers GPUs as NVML does.
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    }
    return environment | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
