"""PyTorch's modules, and functions on its tensors, which may launch Triton kernels."""

import inspect
import linecache
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import distributions
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from layerbench.harness.errors import UsageError
from layerbench.harness.subjects.adapters import torch_modules, torch_ops
from layerbench.harness.subjects.adapters.base import UNNAMED, Adapter, Factors, Input, Named, Seeds, Step, cast_type
from layerbench.harness.subjects.trees import leaves, map_leaves
from layerbench.impls.base import GRAD, Device, Mode, Unsupported
from layerbench.impls.dtypes import DType, HostArray
from layerbench.impls.notes import Note
from layerbench.impls.onnx_providers import provider_notes

SETTINGS = (
    (torch.backends.cudnn, "benchmark"),
    (torch.backends.cudnn, "allow_tf32"),
    (torch.backends.cuda.matmul, "allow_tf32"),
)
"""All that a recipe sets globally."""
DROPOUT_RATE = r"drop(out)?(_(p|prob|rate))?$"
ZEROED_PADDING = Note(
    "layout",
    "nn.TransformerEncoder may skip padded positions when it runs eagerly, and other variants then differ there.",
    "Build it with enable_nested_tensor=False, or mask its output.",
)


def _modules(model: Any) -> list[nn.Module]:
    return list(model.modules()) if isinstance(model, nn.Module) else []


def _type_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _is_fp8(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() == 1


class _Fp8:
    """Unpickles as the tensor. PyTorch cannot load its own pickle of one."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.detach()

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor.view, (self._tensor.view(torch.uint8), self._tensor.dtype)


def _cast(tensor: Tensor, device: str | torch.device, dtype: str | None) -> Tensor:
    return tensor.to(device, getattr(torch, cast_type(_type_name(tensor), dtype)))


def _flatten_rnns(model: Any) -> None:
    """A copy of an RNN has its weights apart, and cuDNN would gather them at every call."""
    for module in _modules(model):
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


def _dropout_rates(model: Any) -> Iterator[tuple[nn.Module, str]]:
    """Each attribute that makes a module drop values. Libraries have their own names, such as `attention_dropout`."""
    # A frozen TorchScript module has no `training`.
    for module in (one for one in _modules(model) if getattr(one, "training", False)):
        has_p = isinstance(module, nn.modules.dropout._DropoutNd) or type(module).__name__ == "StochasticDepth"
        for name, rate in vars(module).items():
            if (re.search(DROPOUT_RATE, name) or (has_p and name == "p")) and isinstance(rate, float) and rate:
                yield module, name


def _takes_gradients(kind: type) -> bool:
    """Whether a method of a user's class turns autograd on, as one does that gives forces from an energy."""
    methods = () if kind.__module__.startswith("torch.") else filter(inspect.isfunction, vars(kind).values())
    used = [
        set(inspect.unwrap(method).__code__.co_names)
        for method in methods
        if hasattr(inspect.unwrap(method), "__code__")
    ]
    return any("enable_grad" in names or {"autograd", "grad"} <= names for names in used)


@contextmanager
def _settings(values: list[bool]) -> Iterator[None]:
    before = [getattr(owner, name) for owner, name in SETTINGS]
    for (owner, name), value in zip(SETTINGS, values, strict=True):
        setattr(owner, name, value)
    try:
        yield
    finally:
        for (owner, name), value in zip(SETTINGS, before, strict=True):
            setattr(owner, name, value)


def _triton_kernel(function: Any, lines: list[str]) -> Any:
    """Triton reads a kernel's source, which for a notebook's cell is in no file."""
    file = function.__code__.co_filename
    linecache.cache[file] = (0, None, lines, file)
    return __import__("triton").jit(function)


class PyTorch(Adapter):
    name = "torch"
    modules = ("torch", "triton", "torchvision")

    def is_array(self, value: Any) -> bool:
        return type(value) in (Tensor, nn.Parameter)

    def is_dense(self, array: Any) -> bool:
        return array.layout == torch.strided and not (array.is_nested or array.is_quantized or _is_fp8(array))

    def on_gpu(self, array: Any) -> bool:
        return bool(array.is_cuda)

    def devices(self) -> tuple[Device, ...]:
        return ("cpu", "gpu") if torch.version.cuda else ("cpu",)

    def as_input(self, array: Any) -> Input:
        if array.is_meta:
            raise UsageError("An input is on the meta device, and so has no values. Give it on the CPU or the GPU.")
        like = Input.of(self.to_host(array), _type_name(array), array.stride(), array.requires_grad)
        return like.strided(array.stride())

    def parameters(self, model: Any, held: list[Any]) -> Named:
        if isinstance(model, nn.Module):
            # torch.compile's wrapper adds to the names.
            return {name.replace("_orig_mod.", ""): one for name, one in model.named_parameters()}
        trained = [one for one in held if isinstance(one, Tensor) and one.requires_grad]
        return {f"{UNNAMED}{index}": one for index, one in enumerate(trained)}

    def traits(self, model: Any) -> set[str]:
        modules = _modules(model)
        found = {
            "module": modules,
            "conv": [one for one in modules if isinstance(one, nn.Conv2d | nn.ConvTranspose2d)],
            "rnn": [one for one in modules if isinstance(one, nn.LSTM | nn.GRU | nn.RNN)],
            "dropout": list(_dropout_rates(model)),
            "complex": modules and any(one.is_complex() for one in (*model.parameters(), *model.buffers())),
            "autograd": any(map(_takes_gradients, {kind for one in modules for kind in type(one).__mro__})),
            "default_fp64": torch.get_default_dtype() == torch.float64,
            "onnxruntime": (exports := all(map(find_spec, ("onnxruntime", "onnxscript")))),
            "onnxruntime_gpu": exports and any(distributions(name="onnxruntime-gpu")),
        }
        return {trait for trait, holders in found.items() if holders}

    def detach(self, value: Any) -> Any:
        if not self.is_array(value):
            return None
        if value.is_meta:
            raise UsageError("The model has a tensor on the meta device, with no values. Load its weights first.")
        values = _Fp8(value.cpu()) if _is_fp8(value) else value.detach().cpu()
        return values, value.is_cuda, isinstance(value, nn.Parameter), value.requires_grad

    def reduce(self, value: Any) -> Any:
        if (triton := sys.modules.get("triton")) and type(value) is triton.JITFunction:
            return _triton_kernel, (value.fn, inspect.findsource(value.fn)[0])
        if self.is_array(value) and _is_fp8(value):
            return _Fp8(value).__reduce__()
        reduced = torch_modules.reduce_module(value)
        return torch_ops.reduce_op(value) if reduced is NotImplemented else reduced

    def registered(self, content: bytes, classes: Sequence[type]) -> list[Any]:
        return torch_ops.named_in(content)

    def restore(self, detached: Any, to_gpu: Callable[[bool], bool], dtype: str | None) -> Any:
        values, was_on_gpu, is_parameter, requires_grad = detached
        values = _cast(values, "cuda" if to_gpu(was_on_gpu) else "cpu", dtype)
        return nn.Parameter(values, requires_grad) if is_parameter else values.requires_grad_(requires_grad)

    def moved(self, call: Any, to_gpu: bool, dtype: str | None) -> Any:
        def move(_: str, leaf: Any) -> Any:
            return _cast(leaf, "cuda" if to_gpu else leaf.device, dtype) if isinstance(leaf, Tensor) else leaf

        return map_leaves(move, call, "")

    def bring_home(self, model: Any, run_recipe: Callable[[Any], Any]) -> Any:
        now = [getattr(owner, name) for owner, name in SETTINGS]
        own = torch_modules.copy_module(model) if isinstance(model, nn.Module) else model
        _flatten_rnns(own)
        with _settings(now):
            fast = run_recipe(own)
            chosen = [getattr(owner, name) for owner, name in SETTINGS]
        # A replayed graph ignores the settings, and a call under any others would not be the one that was verified.
        return fast if chosen == now else _settings(chosen)(lambda *args, **kwargs: fast(*args, **kwargs))

    @contextmanager
    def keeping_settings(self) -> Iterator[None]:
        dtype, now = torch.get_default_dtype(), [getattr(owner, name) for owner, name in SETTINGS]
        try:
            with _settings(now), torch.set_grad_enabled(torch.is_grad_enabled()):
                yield
        finally:
            torch.set_default_dtype(dtype)

    def watch(self, model: Any) -> list[Note]:
        notes: list[Note] = []

        def look(encoder: nn.Module, args: tuple[Any, ...], kwargs: Named) -> None:
            padding = args[2] if len(args) > 2 else kwargs.get("src_key_padding_mask")
            if isinstance(padding, Tensor) and not (encoder.training or torch.is_grad_enabled()) and padding.any():
                notes[:] = [ZEROED_PADDING]

        for module in _modules(model):
            if isinstance(module, nn.TransformerEncoder) and getattr(module, "use_nested_tensor", False):
                module.register_forward_pre_hook(look, with_kwargs=True)
        return notes

    def set_up(self, model: Any, dtype: DType, mode: Mode, with_dropout: bool, widened: bool) -> None:
        torch.set_grad_enabled(mode != "forward")
        # A tensor that the model makes for itself must be as wide as those that it is given.
        torch.set_default_dtype(torch.float64 if widened else torch.float32)
        _flatten_rnns(model)
        for module, name in [] if with_dropout else list(_dropout_rates(model)):
            setattr(module, name, 0.0)

    def to_host(self, array: Any) -> HostArray:
        values = array.detach().cpu()
        values = values.to_padded_tensor(0) if values.is_nested else values.to_dense()
        if values.dtype == torch.bfloat16 or values.is_quantized or _is_fp8(values):
            values = values.dequantize() if values.is_quantized else values.float()
        host: HostArray = values.numpy(force=True)
        return host

    def place(self, values: HostArray, like: Input, dtype: str, on_gpu: bool) -> Any:
        if like.strides:
            memory = torch.zeros(like.span, dtype=getattr(torch, dtype), device="cuda" if on_gpu else "cpu")
            return self.refill(memory.as_strided(values.shape, like.strides).detach(), values)
        ordered = torch.from_numpy(np.array(values.transpose(like.order), order="C")).to(getattr(torch, dtype))
        return ordered.to("cuda" if on_gpu else "cpu").permute(np.argsort(like.order).tolist()).detach()

    def refill(self, array: Any, values: HostArray) -> Any:
        # PyTorch refuses to write along an axis that is broadcast.
        once = tuple(slice(None if stride else 1) for stride in array.stride())
        array.detach()[once].copy_(torch.from_numpy(np.array(values[once])).to(array.dtype))
        return array

    def forward_backward(
        self, call: Callable[[Named], Any], parameters: Named, wanted: list[str], seeds: Seeds
    ) -> Step:
        parameters = {name: one for name, one in parameters.items() if one.requires_grad}
        names, starts = [GRAD + name for name in (*wanted, *parameters)], dict[str, Tensor]()

        def step(arrays: Named) -> tuple[Any, Named]:
            sources = [*(arrays[name].requires_grad_() for name in wanted), *parameters.values()]
            outputs = call(arrays)
            ends = {name: one for name, one in leaves(outputs, "y") if isinstance(one, Tensor) and one.requires_grad}
            if not ends:
                raise Unsupported(Note("mode", "No output has a gradient.", "Try mode=forward."))
            for name in ends.keys() - starts.keys():
                end = ends[name]
                starts[name] = torch.from_numpy(seeds(name, tuple(end.shape), end.is_complex())).to(end)
            given = [starts[name] for name in ends]
            gradients = torch.autograd.grad([*ends.values()], sources, given, allow_unused=True, materialize_grads=True)
            return outputs, dict(zip(names, gradients, strict=True))

        return step

    def wait(self, outputs: Any, on_gpu: bool) -> None:
        if on_gpu:
            torch.cuda.synchronize()

    def wait_as_caller(self, outputs: Any, on_gpu: bool) -> None:
        if on_gpu:
            torch.cuda.current_stream().synchronize()

    def perturb(self, parameters: Named, factors: Factors) -> None:
        for name, parameter in parameters.items():
            parameter.detach().mul_(torch.from_numpy(factors(name, tuple(parameter.shape))).to(parameter))

    def notes(self, model: Any, variant: str) -> list[Note]:
        notes, words = [], variant.split("+")
        norms = [one for one in _modules(model) if isinstance(one, nn.modules.batchnorm._BatchNorm) and one.training]
        if not torch.is_grad_enabled() and (norms or any(_dropout_rates(model))):
            notes.append(Note("training", "The model is in training mode.", "To time inference, pass model.eval()."))
        # Where Dynamo gives up a whole function, as at an RNN, it counts no break.
        if breaks := [*_compiler_counts("graph_break"), *_compiler_counts("unimplemented")]:
            causes = "; ".join(dict.fromkeys(cause.strip().partition("\n")[0][:100] for cause in breaks))
            if {"compile", "max_autotune"} & set(words) and not _compiler_counts("stats").get("unique_graphs"):
                raise Unsupported(Note("fallback", f"torch.compile compiled nothing. It stopped at: {causes}."))
            notes.append(Note("graph_break", f"torch.compile broke the graph at: {causes}."))
        if "graph" in words and _compiler_counts("inductor").get("cudagraph_skips"):
            raise Unsupported(Note("fallback", "torch.compile did not put all of this model in CUDA graphs."))
        if "accelerate" in words:
            choices: list[Any] = [
                module.last_choice for module in _modules(model) if getattr(module, "last_choice", None)
            ]
            notes += [Note("chosen", f"An RNN ran on {one}.") for one in choices]
            if not any(one.paths for one in choices):
                raise Unsupported(
                    Note(
                        "fallback",
                        "accelerate left every RNN to PyTorch." + "".join(f" {one.reason}" for one in choices[:1]),
                    )
                )
        return notes

    def check(self, made: Named, traits: list[str]) -> list[Note]:
        if "session" not in made:
            return []
        return provider_notes(made["session"], made["providers"])

    def cache_was_warm(self) -> bool:
        return bool(_compiler_counts("inductor").get("fxgraph_cache_hit"))


def _compiler_counts(group: str) -> dict[str, int]:
    """Importing Dynamo takes seconds, which a row that has not used it can save."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    return dict(dynamo.counters[group]) if dynamo else {}
