"""Convolution over images and sequences."""

import math
from dataclasses import dataclass
from typing import ClassVar

from layerbench.impls.layers.layer import Layer, Shape
from layerbench.impls.layers.window import Padding, Size, Window


@dataclass(frozen=True)
class Conv(Layer):
    """A cross-correlation, as in every framework. The kernel is (*kernel_size, channels / groups, filters).

    Group g takes the g-th run of channels to the g-th run of filters.
    """

    axes: ClassVar[int]

    filters: int
    kernel_size: Size
    stride: Size = 1
    padding: Padding = "valid"
    dilation: Size = 1
    groups: int = 1
    bias: bool = True

    def __post_init__(self) -> None:
        self._need_positive("filters", "kernel_size", "stride", "dilation", "groups")

    def window(self, input_shape: Shape) -> Window:
        self._need_rank(input_shape, self.axes + 2)
        if input_shape[-1] % self.groups or self.filters % self.groups:
            raise ValueError(
                f"{self.groups} groups do not divide {input_shape[-1]} channels and {self.filters} filters. "
                "Use a number that divides both."
            )
        return Window.over(input_shape, self.kernel_size, self.stride, self.padding, self.dilation)

    def output_shape(self, input_shape: Shape) -> Shape:
        return self.window(input_shape).output_image(self.filters)[-len(input_shape) :]

    def weight_shapes(self, input_shape: Shape) -> dict[str, Shape]:
        kernel = (*self.window(input_shape).size[: self.axes], input_shape[-1] // self.groups, self.filters)
        return {"kernel": kernel, "bias": (self.filters,)} if self.bias else {"kernel": kernel}

    def multiplications(self, input_shape: Shape) -> int:
        return math.prod(self.output_shape(input_shape)[:-1]) * math.prod(self.weight_shapes(input_shape)["kernel"])


@dataclass(frozen=True)
class Conv1D(Conv):
    """(time, batch, channels) -> (new time, batch, filters)."""

    axes = 1


@dataclass(frozen=True)
class Conv2D(Conv):
    """(batch, height, width, channels) -> (batch, new height, new width, filters)."""

    axes = 2
