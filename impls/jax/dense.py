"""The layers that are one matrix."""

from jax import Array

from layerbench.impls.jax.pointwise import Named, add_bias, widen
from layerbench.impls.layers import MatMul


def dense(weights: Named, x: Array) -> Array:
    y = x @ weights["kernel"]
    return add_bias(y, weights["bias"]) if "bias" in weights else y


def matmul(layer: MatMul, weights: Named, x: Array) -> Array:
    kernel = weights["kernel"]
    return (x.T if layer.transpose_a else x) @ (kernel.T if layer.transpose_b else kernel)


def embed(weights: Named, tokens: Array) -> Array:
    table = weights["embeddings"]
    # Widened, so that a frequent token's gradient is not summed in 16 bits.
    return widen(table).at[tokens[..., 0]].get(mode="promise_in_bounds").astype(table.dtype)
