"""Functions on JAX's arrays, and Flax models. A Linen model's variables are its first input, and NNX holds its own."""

import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import tree_util

from layerbench.harness.errors import UsageError
from layerbench.harness.subjects.adapters.base import (
    SHORT_TYPES,
    Adapter,
    Factors,
    Input,
    Named,
    Seeds,
    Step,
    accelerate_notes,
    has_jax_for_gpu,
)
from layerbench.harness.subjects.trees import leaves
from layerbench.impls.base import GRAD, Device, Mode
from layerbench.impls.dtypes import DType, HostArray
from layerbench.impls.notes import Note

FROZEN_STATE = Note(
    "training",
    "The model is in training mode, but jit repeats its dropout masks and leaves its running statistics as they are.",
    "For inference, call model.eval() first. To train it, use nnx.jit.",
)
LINEN_CALL = "Give the unbound Linen model and its variables, as in race(model, variables, x)."


def _flax(model: Any, api: str) -> Any:
    """Flax's `linen` or `nnx`, if the model is one of its modules."""
    module = sys.modules.get(f"flax.{api}")
    return module if module and isinstance(model, module.Module) else None


def _nnx_modules(model: Any) -> list[Any]:
    nnx = _flax(model, "nnx")
    return [one for _, one in nnx.iter_graph(model) if isinstance(one, nnx.Module)] if nnx else []


def _dropouts(model: Any) -> list[tuple[Any, str]]:
    """Those of an NNX model that are on, each with the name of its rate."""
    return [
        (one, name)
        for one in _nnx_modules(model)
        for kind, name in (("Dropout", "rate"), ("MultiHeadAttention", "dropout_rate"))
        if isinstance(one, getattr(sys.modules["flax.nnx"], kind)) and getattr(one, name) and not one.deterministic
    ]


def _is_training(model: Any) -> bool:
    norms = [one for one in _nnx_modules(model) if isinstance(one, sys.modules["flax.nnx"].BatchNorm)]
    return bool(_dropouts(model)) or any(not one.use_running_average for one in norms)


def _with_wide_carry(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
    """A Linen cell makes its first state in its `param_dtype`, and a scan cannot then widen it."""
    for module in (context.module, getattr(context.module, "cell", None)):
        if hasattr(module, "initialize_carry") and hasattr(module, "param_dtype"):
            object.__setattr__(module, "param_dtype", jnp.float64)
    return method(*args, **kwargs)


def _register_node(kind: type, flatten: Any, unflatten: Any) -> None:
    if kind not in tree_util._registry:
        jax.tree_util.register_pytree_node(kind, flatten, unflatten)


class _NodeClass:
    """Registers a pytree's class as it is unpickled. JAX knows nothing of a class that has travelled by value."""

    def __init__(self, kind: type) -> None:
        self._kind = kind

    def __reduce__(self) -> tuple[Any, ...]:
        entry = tree_util._registry[self._kind]
        return _register_node, (self._kind, entry.to_iter, entry.from_iter)


class Jax(Adapter):
    name = "jax"
    modules = ("jax", "jaxlib", "flax", "equinox")

    def is_array(self, value: Any) -> bool:
        return isinstance(value, jax.Array) and not jnp.issubdtype(value.dtype, jax.dtypes.prng_key)

    def on_gpu(self, array: Any) -> bool:
        return any(device.platform != "cpu" for device in array.devices())

    def devices(self) -> tuple[Device, ...]:
        return ("cpu", "gpu") if has_jax_for_gpu() else ("cpu",)

    def as_input(self, array: Any) -> Input:
        return Input.of(self.to_host(array), array.dtype.name, range(array.ndim, 0, -1))

    def parameters(self, model: Any, held: list[Any]) -> Named:
        if not (nnx := _flax(model, "nnx")):
            return {}
        paths = jax.tree.leaves_with_path(nnx.state(model, nnx.Param))
        return {jax.tree_util.keystr(path[:-1], simple=True, separator="."): one for path, one in paths}

    def own_dtype(self, model: Any) -> DType | None:
        stated = (
            getattr(one, "dtype", None) for one in (model, *_nnx_modules(model), *self.parameters(model, []).values())
        )
        names = {getattr(getattr(one, "dtype", one), "name", one) for one in stated if one is not None}
        return next((dtype for name, dtype in SHORT_TYPES.items() if name in names), None)

    def traits(self, model: Any) -> set[str]:
        found = {"linen": _flax(model, "linen"), "nnx": _flax(model, "nnx"), "dropout": _dropouts(model)}
        found["rnn"] = [one for one in _nnx_modules(model) if type(one) is found["nnx"].RNN]
        return {trait for trait, holders in found.items() if holders}

    def traits_in_use(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> set[str]:
        """A Linen module makes its parts as it is called."""
        found = set()

        def watch(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
            found.update(["rnn"] * isinstance(context.module, linen.RNN))
            return method(*args, **kwargs)

        if linen := _flax(model, "linen"):
            if args and not isinstance(args[0], Mapping):
                raise UsageError(f"The first input is not a dict of variables. {LINEN_CALL}")
            # If it fails, the reference will say why.
            with suppress(Exception), linen.intercept_methods(watch):
                jax.eval_shape(lambda: model.apply(*args, **kwargs))
        return found

    def reduce(self, value: Any) -> Any:
        """JAX's own compiled functions go by name. A copy of `jnp.tanh` would not be known as that by `accelerate`."""
        if _flax(value, "linen") and value.scope is not None:
            raise UsageError(f"{type(value).__name__} is bound, and so cannot be sent to a worker. {LINEN_CALL}")
        if type(value) is not type(jnp.tanh):
            return NotImplemented
        home, name = str(getattr(value, "__module__", "")), getattr(value, "__name__", "")
        is_own = home.startswith("jax.") and getattr(sys.modules.get(home), name, None) is value
        return (pkgutil.resolve_name, (f"{home}:{name}",)) if is_own else NotImplemented

    def registered(self, content: bytes, classes: Sequence[type]) -> list[Any]:
        # These packages' classes are registered already, and Flax registers each subclass as it is made.
        nodes = [kind for kind in classes if kind in tree_util._registry and kind.__module__ != "builtins"]
        homes = {kind: {base.__module__.partition(".")[0] for base in kind.__mro__} for kind in nodes}
        return [_NodeClass(kind) for kind in nodes if homes[kind].isdisjoint(("flax", "jax", "collections"))]

    def bring_home(self, model: Any, run_recipe: Callable[[Any], Any]) -> Any:
        return run_recipe(nnx.clone(model) if (nnx := _flax(model, "nnx")) else model)

    @contextmanager
    def keeping_settings(self) -> Iterator[None]:
        before = {name: getattr(jax.config, name) for name in ("jax_enable_x64", "jax_enable_compilation_cache")}
        try:
            yield
        finally:
            for name, value in before.items():
                jax.config.update(name, value)

    def allow(self, dtype: DType) -> None:
        jax.config.update("jax_enable_x64", dtype == "fp64")

    def in_float64(self, model: Any) -> Any:
        linen = _flax(model, "linen")
        return linen and linen.intercept_methods(_with_wide_carry)(lambda *args, **kwargs: model.apply(*args, **kwargs))

    def check_widened(self, call: Callable[[], Any]) -> None:
        program = ""
        with suppress(Exception):
            program = str(jax.make_jaxpr(call)())
        if "random_bits" in program:
            raise ValueError("JAX draws other random numbers from the same key")

    def set_up(self, model: Any, dtype: DType, mode: Mode, with_dropout: bool, widened: bool) -> None:
        for module, name in [] if with_dropout else _dropouts(model):
            setattr(module, name, 0.0)
        # A cache that the environment names would pass for a fast compiler.
        jax.config.update("jax_enable_compilation_cache", False)

    def to_host(self, array: Any) -> HostArray:
        return np.asarray(array, np.float32 if array.dtype == jnp.bfloat16 else None)

    def place(self, values: HostArray, like: Input, dtype: str, on_gpu: bool) -> Any:
        return jnp.array(np.asarray(values, jnp.dtype(dtype))).block_until_ready()

    def refill(self, array: Any, values: HostArray) -> Any:
        return jnp.array(np.asarray(values, array.dtype)).block_until_ready()

    def forward_backward(self, call: Callable[..., Any], parameters: Named, wanted: list[str], seeds: Seeds) -> Step:
        def split(chosen: Named, arrays: Named) -> tuple[Named, Named]:
            own = {"parameters": [chosen[name] for name in parameters]} if parameters else {}
            results = call(arrays | {name: chosen[name] for name in wanted}, **own)
            outputs = {name: leaf for name, leaf in leaves(results, "y") if isinstance(leaf, jax.Array)}
            return {name: one for name, one in outputs.items() if jnp.issubdtype(one.dtype, jnp.inexact)}, outputs

        # Taking a gradient traces the function again at every call, so a skilled user would always compile this.
        @jax.jit
        def both(arrays: Named, own: Named, starts: Named) -> Named:
            chosen = {name: arrays[name] for name in wanted} | own
            _, pull, outputs = jax.vjp(lambda chosen: split(chosen, arrays), chosen, has_aux=True)
            # JAX's complex gradients are the conjugates of PyTorch's and TensorFlow's.
            return {**outputs, **{GRAD + name: jnp.conj(gradient) for name, gradient in pull(starts)[0].items()}}

        starts: Named = {}

        def step(arrays: Named) -> tuple[Any, Named]:
            if not starts:
                for name, output in jax.eval_shape(split, arrays | parameters, arrays)[0].items():
                    start = seeds(name, output.shape, output.dtype.kind == "c")
                    starts[name] = jnp.asarray(start.conj(), output.dtype)
            return None, both(arrays, parameters, starts)

        return step

    def wait(self, outputs: Any, on_gpu: bool) -> None:
        jax.block_until_ready(outputs)

    def notes(self, model: Any, variant: str) -> list[Note]:
        words = variant.split("+")
        notes = [FROZEN_STATE] if "jit" in words and _is_training(model) else []
        if "accelerate" not in words:
            return notes
        from layerbench.models.dropins.jax.choice import LOG

        return notes + accelerate_notes(LOG)

    def perturb(self, parameters: Named, factors: Factors) -> None:
        for name, parameter in parameters.items():
            parameters[name] = (parameter * factors(name, parameter.shape)).astype(parameter.dtype)
