"""A Keras layer's call on the JAX backend."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from layerbench.impls.notes import Note
from layerbench.models.dropins.jax import choice
from layerbench.models.dropins.jax.functions import compute_type, describe, recur
from layerbench.models.dropins.jax.operands import Spec
from layerbench.models.dropins.keras.backend import Backend, LayerCall


class OnJax(Backend):
    holds_initial_state = True

    def run(self, call: LayerCall) -> tuple[Any, Sequence[Any]] | Note:
        cell, x, weights, initial, mask, training = call
        (batch, steps, inputs), dtype = x.shape, compute_type(x.dtype)
        spec, shape = Spec(describe(cell, weights, inputs, bool(initial))[0], dtype), (steps, batch, inputs)
        # Asked now, because Keras's own LSTM may have cuDNN, which is a better fallback than our scan.
        has_cudnn = cell == "lstm" and mask is None and x.dtype == jnp.float32 and "input_bias" in weights[0]
        found = choice.tracing_refusal(dtype, shape) or choice.find(spec, shape, training, mask is not None, has_cudnn)
        if isinstance(found, Note):
            return found
        if len(weights) == 2:
            return recur(cell, x, weights, initial, mask=mask)
        y, final = recur(cell, x, weights, [state[0] for state in initial], mask=mask)
        return y, [state[None] for state in final]

    def reset_gate_first(self, weights: Sequence[Any]) -> list[Any]:
        return [jnp.concatenate([r, z, n], axis=-1) for z, r, n in (jnp.split(one, 3, axis=-1) for one in weights)]

    def last_real_steps(self, mask: Any) -> Any:
        return jax.lax.cummax(mask * jnp.arange(1, mask.shape[1] + 1), axis=1)
