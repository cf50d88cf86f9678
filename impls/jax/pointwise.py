"""The layers that leave each value in its place."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from layerbench.impls.base import Arrays
from layerbench.impls.dtypes import HostArray
from layerbench.impls.layers import LEAKY_SLOPE, Activation, ActivationName, BatchNorm, LayerNorm, Merge, Network
from layerbench.impls.layouts import LayerLayout

Named = dict[str, Array]


def _leaky_relu(x: Array, slope: float = LEAKY_SLOPE) -> Array:
    # JAX's own has the derivative 1 at zero, where the other frameworks' have the slope. After a ReLU that shows.
    return jnp.where(x > 0, x, slope * x)


FUNCTIONS: dict[ActivationName, Callable[[Array], Array]] = {
    "linear": lambda x: x,
    "relu": jax.nn.relu,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "softmax": jax.nn.softmax,
    "hard_sigmoid": jax.nn.hard_sigmoid,
    "hard_sigmoid_v2": lambda x: jax.nn.hard_sigmoid(1.2 * x),
    "elu": jax.nn.elu,
    "selu": jax.nn.selu,
    "softsign": jax.nn.soft_sign,
    "softplus": jax.nn.softplus,
    "relu6": jax.nn.relu6,
    "leaky_relu": _leaky_relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
}


def widen(x: Array) -> Array:
    """At least fp32. Inside a fused kernel the conversion moves no memory."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


@jax.custom_vjp
def add_bias(x: Array, bias: Array) -> Array:
    """A plain sum, which XLA fuses into the product before it. Only the bias's gradient is summed in fp32."""
    return x + bias


def _add_bias_backward(_: None, dy: Array) -> tuple[Array, Array]:
    return dy, widen(dy).sum(tuple(range(dy.ndim - 1))).astype(dy.dtype)


add_bias.defvjp(lambda x, bias: (x + bias, None), _add_bias_backward)


def activate(layer: Activation, x: Array) -> Array:
    if layer.name == "leaky_relu":
        return _leaky_relu(x, layer.slope)
    # These are exact in any type, and a conversion could keep XLA from fusing into the product before them.
    return FUNCTIONS[layer.name](x if layer.name in ("linear", "relu", "relu6") else widen(x)).astype(x.dtype)


def drop(x: Array, rate: float, key: Array) -> Array:
    kept = jax.random.bernoulli(key, 1 - rate, x.shape)
    return jnp.where(kept, widen(x) / (1 - rate), 0).astype(x.dtype)


def folded(network: Network, weights: Arrays) -> dict[str, HostArray]:
    """For inference: each batch norm's four weights as a `scale` and a `shift`, which XLA can fuse into a product."""
    result = dict(weights)
    for prefix, layer, _ in network.walk():
        if isinstance(layer, BatchNorm):
            names = ("gamma", "beta", "moving_mean", "moving_variance")
            gamma, beta, mean, variance = (result.pop(prefix + name) for name in names)
            scale = gamma / np.sqrt(variance + layer.epsilon)
            result |= {prefix + "scale": scale, prefix + "shift": beta - mean * scale}
    return result


def batch_norm(layout: LayerLayout[BatchNorm], weights: Named, x: Array) -> tuple[Array, Named]:
    """The output, and in training the new moving statistics. Inference takes `folded` weights."""
    layer, wide, axes = layout.layer, widen(x), tuple(range(x.ndim - 1))
    if not layout.training:
        return (wide * weights["scale"] + weights["shift"]).astype(x.dtype), {}
    mean = wide.mean(axes)
    variance = jnp.square(wide - mean).mean(axes)
    batch = {"moving_mean": mean, "moving_variance": variance * (layout.rows / max(layout.rows - 1, 1))}
    moved = {name: weights[name] + (1 - layer.momentum) * (batch[name] - weights[name]) for name in batch}
    scale = jax.lax.rsqrt(variance + layer.epsilon) * widen(weights["gamma"])
    return ((wide - mean) * scale + widen(weights["beta"])).astype(x.dtype), moved


def layer_norm(layer: LayerNorm, weights: Named, x: Array) -> Array:
    normal = jax.nn.standardize(widen(x), epsilon=layer.epsilon)
    return (normal * widen(weights["gamma"]) + widen(weights["beta"])).astype(x.dtype)


def merge(layer: Merge, x: Array) -> Array:
    first, second = jnp.split(x, 2, -1)
    if layer.mode == "multiply":
        return first * second
    return first + second if layer.mode == "sum" else (first + second) / 2
