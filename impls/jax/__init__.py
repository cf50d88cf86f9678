"""JAX: the whole step is one function, compiled ahead of time.

Start with the `Jax` class below. layers.py maps each layer to its function.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from layerbench.impls.base import GRAD, Arrays, Implementation, Prepared, Problem
from layerbench.impls.dtypes import STORED_AS, DType, HostArray, host_type
from layerbench.impls.folding import Folding
from layerbench.impls.jax.conv import kernel_axes
from layerbench.impls.jax.joins import join
from layerbench.impls.jax.layers import apply_layer
from layerbench.impls.jax.pointwise import Named, folded, widen
from layerbench.impls.jax.rnn import apply_rnn
from layerbench.impls.layers import RNN, Conv, ConvTranspose, Flow, Join, Shape, prefixed, under
from layerbench.impls.layouts import LayerLayout, layouts, sequence_names
from layerbench.impls.notes import GRAPH_NEEDS_GPU, TF32_NEEDS_GPU, Note
from layerbench.impls.scopes import scoped
from layerbench.impls.tuning.device_lock import alone

# On a GPU, XLA's default for fp32 is TF32.
PRECISIONS: dict[DType, str] = {"fp64": "highest", "fp32": "highest", "tf32": "tensorfloat32"}
GRAPH_FLAG = "xla_gpu_enable_command_buffer"
GRAPH_COMMANDS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,CONVOLUTION"
"""The kinds of work that `graph` has XLA put in a CUDA graph."""


@dataclass(frozen=True)
class Jax(Implementation):
    """`unroll` is how many time steps one iteration of a `lax.scan` loop holds.

    XLA replays much of any step from CUDA graphs. `graph` adds the convolutions, which it would launch one by one.
    """

    supports_resets_and_masks = supports_branches = True

    unroll: int = 1
    graph: bool = False

    def __post_init__(self) -> None:
        if self.unroll < 1:
            raise ValueError(f"impl.unroll must be at least 1, not {self.unroll}. Try impl.unroll=1.")

    def unsupported(self, problem: Problem) -> str | None:
        if problem.dtype == "tf32" and problem.device == "cpu":
            return TF32_NEEDS_GPU
        return GRAPH_NEEDS_GPU if self.graph and problem.device == "cpu" else None

    def prepare(self, problem: Problem) -> Prepared:
        set_up(problem)
        # An option would override the environment's flag, with which a profile turns graphs off.
        graph = self.graph and GRAPH_FLAG not in os.environ.get("XLA_FLAGS", "")
        folding = Folding(problem)
        return Compiled(Program(folding.problem, self.unroll), folding, {GRAPH_FLAG: GRAPH_COMMANDS} if graph else None)


def set_up(problem: Problem) -> None:
    jax.config.update("jax_enable_x64", problem.dtype == "fp64")
    # A cache that the environment names would pass for a fast compiler.
    jax.config.update("jax_enable_compilation_cache", False)


class Program:
    """Each mode as a pure function of the weights, the inputs and dropout's key. `keras` has a subclass."""

    def __init__(self, problem: Problem, unroll: int = 1) -> None:
        self.problem, self.unroll = problem, unroll

    def __call__(self, weights: Named, inputs: Named, key: Array | None) -> tuple[Named, Array | None]:
        """The results, and the next step's key."""
        key, next_key = (None, None) if key is None else jax.random.split(key)
        return getattr(self, self.problem.mode)(weights, inputs, key), next_key

    @property
    def batch_first(self) -> bool:
        """A scan wants sequences time first, and a convolution batch first."""
        return not self.problem.network.recurrent

    def layer(
        self, layout: LayerLayout[Any], weights: Named, given: Sequence[Array], states: Named, key: Array | None
    ) -> tuple[Named, Named]:
        """`y` with any final states, and any new moving statistics."""
        if isinstance(layout.layer, Join):
            return {"y": join(layout, given)}, {}
        if isinstance(layout.layer, RNN):
            return apply_rnn(layout, weights, {"x": given[0]} | states, key, self.unroll), {}
        y, moved = apply_layer(layout, weights, given[0], key, self.problem.device, self.problem.dtype)
        return {"y": y}, moved

    def kernel_axes(self, prefix: str, layer: Conv | ConvTranspose) -> tuple[int, ...]:
        return kernel_axes(layer, self.problem.device)

    def held(self, weights: Arrays) -> Arrays:
        """The weights that the program takes, but for the order of their axes."""
        return weights if self.problem.training else folded(self.problem.network, weights)

    def canonical(self, name: str, values: HostArray) -> HostArray:
        """A result as the problem wants it, but for the order of its axes."""
        return values

    def notes(self) -> list[Note]:
        return []

    def _run(self, weights: Named, inputs: Named, key: Array | None) -> tuple[Named, Named]:
        """The outputs, and in training the new moving statistics."""
        placed = layouts(self.problem, self.batch_first)
        states: Named = {}
        statistics: Named = {}

        def apply(index: int, given: Sequence[Array]) -> Array:
            prefix, own_key = placed[index].prefix, None if key is None else jax.random.fold_in(key, index)
            outputs, moved = self.layer(placed[index], under(prefix, weights), given, under(prefix, inputs), own_key)
            y = outputs.pop("y")
            states.update(prefixed(prefix, outputs))
            statistics.update(prefixed(prefix, moved))
            return y

        y = Flow(self.problem.network_before_loss.sources)(inputs["x"], scoped(apply, jax.named_scope))
        return {"y": y} | states, statistics

    def _trainable(self, weights: Named) -> Named:
        names = self.problem.network.trainable_shapes()
        return {name: weight for name, weight in weights.items() if name in names}

    def forward(self, weights: Named, inputs: Named, key: Array | None) -> Named:
        return self._run(weights, inputs, key)[0]

    def forward_backward(self, weights: Named, inputs: Named, key: Array | None) -> Named:
        def outputs_of(trainable: Named, given: Named) -> Named:
            return self.forward(weights | trainable, inputs | given, key)

        tokens = self.problem.integer_inputs()
        given = {name: inputs[name] for name in self.problem.network.input_shapes() if name not in tokens}
        outputs, pull = jax.vjp(outputs_of, self._trainable(weights), given)
        of_weights, of_inputs = pull(under(GRAD, inputs))
        return {**outputs, **prefixed(GRAD, of_weights | of_inputs)}

    def _loss(self, y: Array, targets: Array) -> Array:
        if self.problem.loss == "mse":
            return jnp.square(y - targets).mean()
        # Unlike a gather, whose gradient is a scatter, a mask fuses with what is round it.
        chosen = targets[..., None] == jnp.arange(y.shape[-1])
        return -jnp.where(chosen, jax.nn.log_softmax(y), 0).sum(-1).mean()

    def train_step(self, weights: Named, inputs: Named, key: Array | None) -> Named:
        scale = self.problem.loss_scale

        def scaled_loss(trainable: Named) -> tuple[Array, Named]:
            outputs, statistics = self._run(weights | trainable, inputs, key)
            return scale * self._loss(widen(outputs["y"]), inputs["targets"]), statistics

        trainable = self._trainable(weights)
        (loss, statistics), gradients = jax.value_and_grad(scaled_loss, has_aux=True)(trainable)
        rate = inputs["learning_rate"] / scale
        updated = {name: (weight - rate * gradients[name]).astype(weight.dtype) for name, weight in trainable.items()}
        return {"loss": loss / scale, **updated, **statistics}


def _held_axes(program: Program) -> dict[str, tuple[int, ...]]:
    """The order of axes of each tensor that is not held as it is given."""
    problem, axes = program.problem, {}
    for prefix, layer, _ in problem.network.walk():
        if isinstance(layer, Conv | ConvTranspose):
            axes[prefix + "kernel"] = axes[GRAD + prefix + "kernel"] = program.kernel_axes(prefix, layer)
    for name, shape in (problem.input_shapes() | problem.result_shapes()).items():
        if program.batch_first and name in sequence_names(problem.network):
            axes[name] = (1, 0, *range(2, len(shape)))
    return axes


class Compiled(Prepared):
    """`folding` is given if the program is of its problem. `options` are for XLA."""

    def __init__(self, program: Program, folding: Folding | None = None, options: dict[str, str] | None = None) -> None:
        self._program, self._folding, self._options = program, folding, options
        self._problem = problem = program.problem
        # This raises where there is no such device, so a GPU case cannot end up on the CPU.
        self._device = jax.devices(problem.device)[0]
        self._updates = problem.mode == "train_step"
        self._axes, network = _held_axes(program), problem.network
        # Folding batch norm renames weights, so stand-ins go through it to find what is held.
        blank = {name: np.broadcast_to(1.0, shape) for name, shape in network.weight_shapes().items()}
        shapes = {name: values.shape for name, values in program.held(blank).items()}
        wide = {"learning_rate", *shapes.keys() - network.trainable_shapes()}
        self._types: dict[str, Any] = dict.fromkeys(wide, host_type(problem.dtype))
        self._types |= dict.fromkeys(problem.integer_inputs(), np.int32)
        self._weights: Named = {}
        self._inputs: Named = {}
        self._results: Named = {}
        with jax.default_device(self._device), jax.default_matmul_precision(PRECISIONS.get(problem.dtype)):
            self._key = jax.random.key(problem.seed) if problem.training and problem.network.has_dropout else None
            function = jax.jit(program, donate_argnums=(0,) if self._updates else ())
            weights, inputs = self._abstract(shapes), self._abstract(problem.input_shapes())
            self._executable = self._compile(function, weights, inputs, self._key)

    def _compile(self, function: Any, *arguments: Any) -> Any:
        lowered, problem = function.lower(*arguments), self._problem
        # XLA times its candidates for each convolution as it compiles.
        with alone() if problem.device == "gpu" and problem.network.convolves else nullcontext():
            return lowered.compile(self._options)

    def _type(self, name: str) -> Any:
        return self._types.get(name, getattr(jnp, STORED_AS[self._problem.dtype]))

    def _abstract(self, shapes: Mapping[str, Shape]) -> dict[str, jax.ShapeDtypeStruct]:
        """The shapes and types that the program is compiled for."""
        held = {name: [shape[i] for i in self._axes.get(name, range(len(shape)))] for name, shape in shapes.items()}
        return {name: jax.ShapeDtypeStruct(shape, self._type(name)) for name, shape in held.items()}

    def _put(self, arrays: Arrays) -> Named:
        held = {name: value.transpose(self._axes[name]) for name, value in arrays.items() if name in self._axes}
        # On a CPU JAX may adopt the array that it is given, and a donated one is overwritten: so give it a copy.
        return {
            name: jax.device_put(np.array(held.get(name, value), self._type(name), order="C"), self._device)
            for name, value in arrays.items()
        }

    def load(self, weights: Arrays, inputs: Arrays) -> None:
        # Arrays are immutable, so the old ones are freed first instead of being refilled.
        self._weights, self._inputs, self._results = {}, {}, {}
        weights = self._folding(weights) if self._folding else weights
        self._weights, self._inputs = self._put(self._program.held(weights)), self._put(inputs)
        jax.block_until_ready((self._weights, self._inputs))

    def step(self) -> None:
        self._results = {}  # Or two steps' results would be alive at once.
        self._results, self._key = self._executable(self._weights, self._inputs, self._key)
        if self._updates:
            self._weights = {name: self._results[name] for name in self._weights}

    def wait(self) -> None:
        jax.block_until_ready(self._results)

    def results(self) -> Arrays:
        return {name: self._canonical(name, value) for name, value in self._results.items()}

    def _canonical(self, name: str, value: Array) -> HostArray:
        values = self._program.canonical(name, np.array(value, host_type(self._problem.dtype)))
        return values.transpose(np.argsort(self._axes[name])) if name in self._axes else values

    def notes(self) -> Sequence[str]:
        return self._program.notes()

    def peak_bytes(self) -> int | None:
        # The allocator's own peak includes the scratch buffers of XLA's autotuner.
        sizes = self._executable.memory_analysis() if self._problem.device == "gpu" else None
        if sizes is None:
            return None
        held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
        return int(held - sizes.alias_size_in_bytes)
