"""JAX: the whole step is one function, compiled ahead of time."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from layerbench.impls.base import GRAD, Arrays, Implementation, Prepared, Problem
from layerbench.impls.dtypes import DType, host_type
from layerbench.impls.jax.rnn import Named, apply_rnn, widen
from layerbench.impls.layers import Shape, prefixed, under

TYPES: dict[DType, Any] = {
    "fp64": jnp.float64,
    "fp32": jnp.float32,
    "tf32": jnp.float32,
    "fp16": jnp.float16,
    "bf16": jnp.bfloat16,
}
# On a GPU, XLA's default for fp32 is TF32.
PRECISIONS: dict[DType, str] = {"fp64": "highest", "fp32": "highest", "tf32": "tensorfloat32"}


@dataclass(frozen=True)
class Jax(Implementation):
    """`unroll` is how many time steps one turn of a `lax.scan` loop holds."""

    unroll: int = 1

    def __post_init__(self) -> None:
        if self.unroll < 1:
            raise ValueError(f"impl.unroll must be at least 1, not {self.unroll}. Try impl.unroll=1.")

    def unsupported(self, problem: Problem) -> str | None:
        if problem.dtype == "tf32" and problem.device == "cpu":
            return "TF32 exists only on a GPU. Try dtype=fp32."
        return None

    def prepare(self, problem: Problem) -> Prepared:
        jax.config.update("jax_enable_x64", problem.dtype == "fp64")  # type: ignore[no-untyped-call]
        # A cache that the environment names would pass for a fast compiler.
        jax.config.update("jax_enable_compilation_cache", False)  # type: ignore[no-untyped-call]
        return _Compiled(_Program(problem, self.unroll))


@dataclass(frozen=True)
class _Program:
    """Each mode as a pure function of the weights, the inputs and dropout's key."""

    problem: Problem
    unroll: int

    def __call__(self, weights: Named, inputs: Named, key: Array | None) -> tuple[Named, Array | None]:
        """The results, and the next step's key."""
        key, next_key = (None, None) if key is None else jax.random.split(key)
        return getattr(self, self.problem.mode)(weights, inputs, key), next_key

    def forward(self, weights: Named, inputs: Named, key: Array | None) -> Named:
        network, x = self.problem.network, inputs["x"]
        states: Named = {}
        for index, (prefix, layer, _) in enumerate(network.walk()):
            own_key = None if key is None else jax.random.fold_in(key, index)
            own_inputs = {"x": x} | under(prefix, inputs)
            outputs = apply_rnn(layer, under(prefix, weights), own_inputs, network.lengths, own_key, self.unroll)
            x = outputs.pop("y")
            states |= prefixed(prefix, outputs)
        return {"y": x} | states

    def forward_backward(self, weights: Named, inputs: Named, key: Array | None) -> Named:
        given = {name: inputs[name] for name in self.problem.network.input_shapes()}
        outputs, pull = jax.vjp(lambda weights, given: self.forward(weights, given, key), weights, given)
        of_weights, of_inputs = pull(under(GRAD, inputs))
        return {**outputs, **prefixed(GRAD, of_weights | of_inputs)}

    def train_step(self, weights: Named, inputs: Named, key: Array | None) -> Named:
        scale = self.problem.loss_scale

        def scaled_loss(weights: Named) -> Array:
            return scale * jnp.square(widen(self.forward(weights, inputs, key)["y"]) - inputs["targets"]).mean()

        loss, gradients = jax.value_and_grad(scaled_loss)(weights)
        rate = inputs["learning_rate"] / scale
        updated = {name: (weight - rate * gradients[name]).astype(weight.dtype) for name, weight in weights.items()}
        return {"loss": loss / scale} | updated


class _Compiled(Prepared):
    def __init__(self, program: _Program) -> None:
        self._problem = problem = program.problem
        # This raises where there is no such device, so a GPU case cannot end up on the CPU.
        self._device = jax.devices(problem.device)[0]
        self._updates = problem.mode == "train_step"
        self._weights: Named = {}
        self._inputs: Named = {}
        self._results: Named = {}
        with jax.default_device(self._device), jax.default_matmul_precision(PRECISIONS.get(problem.dtype)):
            self._key = jax.random.key(problem.seed) if problem.training and problem.network.has_dropout else None
            function = jax.jit(program, donate_argnums=(0,) if self._updates else ())
            weights, inputs = self._abstract(problem.network.weight_shapes()), self._abstract(problem.input_shapes())
            self._executable = function.lower(weights, inputs, self._key).compile()

    def _type(self, name: str) -> Any:
        return host_type(self._problem.dtype) if name == "learning_rate" else TYPES[self._problem.dtype]

    def _abstract(self, shapes: Mapping[str, Shape]) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            name: jax.ShapeDtypeStruct(shape, self._type(name))  # type: ignore[no-untyped-call]
            for name, shape in shapes.items()
        }

    def _put(self, arrays: Arrays) -> Named:
        # On a CPU JAX may adopt the array that it is given, and a donated one is overwritten: so give it a copy.
        return {name: jax.device_put(np.array(value, self._type(name)), self._device) for name, value in arrays.items()}

    def load(self, weights: Arrays, inputs: Arrays) -> None:
        # Arrays are immutable, so the old ones are freed first instead of being refilled.
        self._weights, self._inputs, self._results = {}, {}, {}
        self._weights, self._inputs = self._put(weights), self._put(inputs)
        jax.block_until_ready((self._weights, self._inputs))  # type: ignore[no-untyped-call]

    def step(self) -> None:
        self._results = {}  # Or two steps' results would be alive at once.
        self._results, self._key = self._executable(self._weights, self._inputs, self._key)
        if self._updates:
            self._weights = {name: self._results[name] for name in self._weights}

    def wait(self) -> None:
        jax.block_until_ready(self._results)  # type: ignore[no-untyped-call]

    def results(self) -> Arrays:
        return {name: np.array(value, host_type(self._problem.dtype)) for name, value in self._results.items()}

    def peak_bytes(self) -> int | None:
        # The allocator's own peak includes the scratch buffers of XLA's autotuner.
        sizes = self._executable.memory_analysis() if self._problem.device == "gpu" else None
        if sizes is None:
            return None
        held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
        return int(held - sizes.alias_size_in_bytes)
