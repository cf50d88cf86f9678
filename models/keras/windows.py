"""Keras's convolution, padding and pooling layers."""

from typing import Any, Literal

from layerbench.impls.layers import Conv1D, Conv2D, GlobalPool, Pool, Reshape
from layerbench.models.keras.builder import Builder
from layerbench.models.keras.errors import shown
from layerbench.models.keras.node import Node

TENSORFLOW_PADDING = ("tensorflow", "jax", "torch", "numpy", "openvino")
"""The backends on which `same` means what it does here."""


def _axes(builder: Builder, node: Node) -> int:
    node.need("data_format", "channels_last", "tf")
    axes = int(node.kind[-2])
    if len(builder.sample) != axes + 1:
        raise node.refusal(f"gets an input of shape {builder.sample}", "Save the model again.")
    return axes


def _sizes(node: Node, key: str, axes: int, default: Any = None) -> tuple[int, ...]:
    value = node.get(key, default)
    sizes = value if isinstance(value, tuple) else (value,) * axes
    if len(sizes) != axes or not all(isinstance(size, int) and size > 0 for size in sizes):
        raise node.unsupported(key)
    return sizes


def _ours(each_axis: tuple[Any, ...]) -> Any:
    """One value for a sequence, and a pair for an image."""
    return each_axis if len(each_axis) == 2 else each_axis[0]


def _pads_like_tensorflow(builder: Builder) -> bool:
    origin = builder.origin
    return origin.backend in TENSORFLOW_PADDING or (origin.backend is None and origin.version[:1] != (1,))


def _other_backend(builder: Builder, node: Node) -> Exception:
    backend = shown(builder.origin.backend) if builder.origin.backend else "which the file does not name"
    return node.refusal(f"has padding='same', and its backend ({backend}) may pad unlike TensorFlow")


def _padding(builder: Builder, node: Node, reach: list[int], strides: tuple[int, ...]) -> Any:
    node.need("padding", "valid", "same", *["causal"] * (len(reach) == 1))
    padding = node.get("padding", "valid")
    if padding == "valid" and builder.padding:
        (_, padding), builder.padding = builder.padding, None
    elif padding == "same" and not _pads_like_tensorflow(builder):
        centred = max(strides) == 1 and all(size % 2 for size in reach)
        if not centred and builder.origin.backend != "theano":
            raise _other_backend(builder, node)
        # Theano pads half a window before, whatever the stride.
        return padding if centred else _ours(tuple((size // 2, (size - 1) // 2) for size in reach))
    return padding


def convolution(builder: Builder, node: Node) -> None:
    """A depthwise one has a group for each channel, and a separable one is that and then a 1 × 1."""
    axes, channels, bias = _axes(builder, node), builder.features(node), node.flag("use_bias", True)
    node.need("rank", axes)
    size = _sizes(node, "kernel_size", axes)
    strides, dilation = (_sizes(node, key, axes, 1) for key in ("strides", "dilation_rate"))
    padding = _padding(builder, node, [(n - 1) * gap + 1 for n, gap in zip(size, dilation, strict=True)], strides)
    window, conv = (_ours(size), _ours(strides), padding, _ours(dilation)), Conv1D if axes == 1 else Conv2D

    def biased(filters: int) -> dict[str, tuple[int, ...]]:
        return {"bias": (filters,)} if bias else {}

    if node.kind.startswith("Conv"):
        layer = conv(node.get("filters"), *window, node.get("groups", 1), bias)
        arrays = builder.ask(node, {"kernel": (*size, channels // layer.groups, layer.filters)} | biased(layer.filters))
        builder.add(node, layer, lambda: arrays)
        return builder.activate(node)
    if builder.origin.backend == "theano":
        raise node.refusal("comes from Theano, whose depthwise kernels are not converted")
    node.need("groups", 1)
    multiplier, separable = node.get("depth_multiplier", 1), node.kind.startswith("Separable")
    wide = channels * multiplier
    filters = node.get("filters") if separable else wide
    shapes = {"depthwise_kernel": (*size, channels, multiplier)}
    if separable:
        shapes["pointwise_kernel"] = (*(1,) * axes, wide, filters)
    arrays = builder.ask(node, shapes | biased(filters))

    def own_bias(last: bool) -> dict[str, Any]:
        return {"bias": arrays["bias"]} if bias and last else {}

    builder.add(
        node,
        conv(wide, *window, channels, bias and not separable),
        lambda: {"kernel": arrays["depthwise_kernel"].reshape(*size, 1, wide)} | own_bias(not separable),
    )
    if separable:
        builder.add(node, conv(filters, 1, bias=bias), lambda: {"kernel": arrays["pointwise_kernel"]} | own_bias(True))
    return builder.activate(node)


def zero_padding(builder: Builder, node: Node) -> None:
    builder.need_no_padding()
    axes, amounts = _axes(builder, node), node.get("padding")
    if axes == 2 and isinstance(amounts, tuple) and len(amounts) == 4:
        amounts = amounts[:2], amounts[2:]
    builder.padding = node, amounts


def _kind(node: Node) -> Literal["max", "average"]:
    return "max" if "Max" in node.kind else "average"


def pooling(builder: Builder, node: Node) -> None:
    axes = _axes(builder, node)
    size = _sizes(node, "pool_size", axes, 2)
    node.need("padding", "valid", "same")
    if (padding := node.get("padding", "valid")) == "same" and not _pads_like_tensorflow(builder):
        raise _other_backend(builder, node)
    builder.add(node, Pool(_kind(node), _ours(size), _ours(_sizes(node, "strides", axes, size)), padding))


def global_pooling(builder: Builder, node: Node) -> None:
    axes = _axes(builder, node)
    builder.add(node, GlobalPool(_kind(node)))
    if node.flag("keepdims", False):
        builder.add(node, Reshape((*(1,) * axes, builder.features(node))))
