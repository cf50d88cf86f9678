"""The `jax` implementation's step, with `layerbench.jax` in the place of its scan."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from layerbench.impls.base import Problem
from layerbench.impls.jax import PRECISIONS, Compiled, Program
from layerbench.impls.jax.pointwise import Named
from layerbench.impls.layers import under, weight_prefix
from layerbench.impls.layouts import LayerLayout
from layerbench.jax import gru, lstm


class _ByDropIn(Program):
    def __call__(self, weights: Named, inputs: Named, key: Array | None) -> tuple[Named, Array | None]:
        with jax.default_matmul_precision(PRECISIONS.get(self.problem.dtype)):
            return super().__call__(weights, inputs, key)

    def layer(
        self, layout: LayerLayout[Any], weights: Named, given: Sequence[Array], states: Named, key: Array | None
    ) -> tuple[Named, Named]:
        layer, (x,), finals = layout.layer, given, []
        options = {"resets": layout.resets, "mask": layout.mask, "time_major": True}
        for depth in range(layer.num_layers):
            own = [under(weight_prefix(depth, direction), weights) for direction in range(layer.directions)]
            part = slice(2 * depth, 2 * depth + 2) if layer.bidirectional else depth
            initial: Any = [states[f"{name}0"][part] for name in layer.state_names if layer.states]
            if layer.cell == "lstm":
                x, final = lstm(x, own, initial or None, **options)
            else:
                x, *final = gru(x, own, *initial, **options)
            finals.append([state.reshape(layer.directions, *state.shape[-2:]) for state in final])
        named = zip(layer.state_names if layer.states else (), zip(*finals, strict=True), strict=False)
        return {"y": x} | {name: jnp.concatenate(parts) for name, parts in named}, {}


class DropIn(Compiled):
    """Called through `jit`, as users do. Ahead of time, JAX would dispatch it in Python, and the scans in C++."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(_ByDropIn(problem))

    def _compile(self, function: Any, *arguments: Any) -> Any:
        # This chooses the kernels, and logs any fallback.
        function.lower(*arguments)
        return function
