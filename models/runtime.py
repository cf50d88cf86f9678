"""Where a model runs: its implementation and device, and what stands in for a layer that the first cannot run."""

import ctypes
import warnings
from collections.abc import Sequence
from functools import cache, cached_property
from importlib import import_module
from typing import Any

from layerbench.impls.base import Device, Unavailable, Unsupported
from layerbench.impls.dtypes import ITEM_BYTES, DType
from layerbench.impls.engine.backend import Backend, unsupported_type
from layerbench.impls.engine.chain import Chain
from layerbench.impls.engine.devices import open_backend
from layerbench.impls.engine.engine import EngineImplementation
from layerbench.impls.engine.op import Op, Setting
from layerbench.impls.failures import is_out_of_memory
from layerbench.impls.layers import RNN, Network
from layerbench.impls.notes import Note, as_note

IMPLEMENTATIONS = ("auto", "cudnn", "cuda", "scan", "numpy")


@cache
def has_gpu() -> bool:
    try:
        # Importing CuPy takes a second, which a machine with no driver can save.
        ctypes.CDLL("libcuda.so.1")
        import cupy

        return bool(cupy.cuda.runtime.getDeviceCount())
    except (OSError, ImportError, RuntimeError):
        return False


def choose(impl: str | None) -> tuple[str, Device]:
    """The implementation's name and its device."""
    if impl not in (None, *IMPLEMENTATIONS):
        raise ValueError(f"A model cannot run on impl={impl!r}. Use one of {', '.join(IMPLEMENTATIONS)}.")
    if impl != "numpy" and has_gpu():
        return impl or "auto", "gpu"
    if impl in ("cudnn", "cuda"):
        raise ValueError(f"{impl} needs an NVIDIA GPU and CuPy. Use numpy, or see what `layerbench doctor` says.")
    return "scan" if impl == "scan" else "numpy", "cpu"


def _implementation(name: str) -> EngineImplementation:
    # A seed must repeat the run, which cuDNN's plans that add atomically would not. Steps are replayed from graphs.
    options = {"cudnn": {"deterministic": True}, "cuda": {"graph": True}}.get(name, {})
    implementation: EngineImplementation = getattr(import_module(f"layerbench.impls.{name}"), name.title())(**options)
    return implementation


class Runtime:
    """Makes a model's chains on one implementation, device and type.

    `layer_names` are those of a Keras file, if the model came from one. `notes` is what the user has been warned of.
    """

    def __init__(self, impl: str | None, dtype: DType, layer_names: Sequence[str] = ()) -> None:
        if dtype not in ITEM_BYTES:
            raise ValueError(f"dtype={dtype!r} is not a type. Use one of {', '.join(ITEM_BYTES)}.")
        self.impl, self.device = choose(impl)
        if unsupported_type(self.device, dtype):
            raise ValueError(f"{dtype} needs a GPU, and this model runs on the CPU. Use fp32 or fp64.")
        self.dtype = dtype
        self.layer_names = tuple(layer_names)
        self.notes: list[str] = []

    @cached_property
    def backend(self) -> Backend:
        try:
            return open_backend(self.device, self.dtype, 0)
        except Unsupported as error:
            if self.dtype != "tf32":
                raise ValueError(str(error)) from None
        self.warn(Note("precision", "This GPU has no TF32, so the model runs in fp32."))
        return open_backend(self.device, "fp32", 0)

    @cached_property
    def _chosen(self) -> EngineImplementation:
        return _implementation(self.impl)

    def warn(self, note: str) -> None:
        """Issues a warning and adds it to `notes`, unless the same note is there already."""
        if note not in self.notes:
            self.notes.append(note)
            warnings.warn(note, stacklevel=2)

    def chain(self, network: Network, training: bool, seed: int = 0) -> Chain:
        """The network's ops and buffers. `seed` is for dropout. Raises ValueError if a layer cannot run."""
        try:
            return Chain(self.backend, network, self._make_op, training, seed=seed)
        except (Unsupported, Unavailable) as error:
            raise ValueError(f"{self.impl} cannot run this model. {error}") from None
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise MemoryError(str(error)) from error
            raise

    def _make_op(self, setting: Setting[Any]) -> Op:
        """The chosen implementation's op for the layer. If it refuses, scan's op, with a warning."""
        layer, index = setting.layer, setting.index
        if self.impl in ("numpy", "scan"):
            return self._chosen.make_op(setting)
        if isinstance(layer, RNN) and layer.departure:
            reason = f"Neither cuDNN nor the persistent kernels have {layer.departure}."
        else:
            try:
                return self._chosen.make_op(setting)
            except Unsupported as error:
                # Its advice would name keys of `layerbench run`, which a model does not have.
                reason = as_note(error).cause
        op = _implementation("scan").make_op(setting)
        label = self.layer_names[index] if self.layer_names else f"{index} ({type(layer).__name__})"
        self.warn(Note("stand_in", f"Layer {label} runs on scan. {reason}"))
        return op
