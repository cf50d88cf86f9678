"""The GPU's primary context, which every framework shares, reached through the driver and no framework.

It uses ctypes and not cuda-bindings, because it also runs under an interpreter that has only NumPy and a framework.
"""

import ctypes
import os

from layerbench.impls.base import Unavailable

CUDA_ERROR_OUT_OF_MEMORY = 2
EMPTY_KERNEL = b".version 6.0\n.target sm_50\n.address_size 64\n.visible .entry empty() { ret; }\n"


def has_gpu_open() -> bool:
    """Whether this process has a context on the first GPU. Asking neither loads the driver nor starts it."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    flags, active = ctypes.c_uint(), ctypes.c_int()
    return not cuda.cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(active)) and bool(active.value)


class PrimaryContext:
    """Raises Unavailable without the CUDA driver."""

    def __init__(self) -> None:
        try:
            self._cuda = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise Unavailable(f"The CUDA driver cannot be loaded ({error}). Run layerbench doctor.") from None
        self.device, self._context = ctypes.c_int(), ctypes.c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", ctypes.byref(self.device), 0)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), self.device)

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._cuda, name)(*arguments):
            kind = MemoryError if status == CUDA_ERROR_OUT_OF_MEMORY else RuntimeError
            raise kind(f"{name} failed with CUDA error {status}")

    def call(self, name: str, *arguments: object) -> None:
        """Call the driver in this context, and leave the thread's own context as it was."""
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            self._call(name, *arguments)
        finally:
            self._call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))

    def synchronize(self) -> None:
        """Wait for the work on every stream."""
        self.call("cuCtxSynchronize")

    def run_empty_kernel(self) -> None:
        module, kernel = ctypes.c_void_p(), ctypes.c_void_p()
        self.call("cuModuleLoadData", ctypes.byref(module), EMPTY_KERNEL)
        self.call("cuModuleGetFunction", ctypes.byref(kernel), module, b"empty")
        self.call("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None)
        self.synchronize()
