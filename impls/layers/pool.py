"""Pooling over images and sequences."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Literal

from layerbench.impls.layers.layer import Layer, Shape, batch_axis
from layerbench.impls.layers.window import Padding, Size, Window


@dataclass(frozen=True)
class Pooling(Layer):
    """Padding is never the maximum, and does not count in an average. Of equal maxima, the first gets the gradient."""

    kind: Literal["max", "average"]

    def __post_init__(self) -> None:
        self._need_one_of("kind", ("max", "average"))

    @abstractmethod
    def window(self, input_shape: Shape) -> Window: ...


@dataclass(frozen=True)
class Pool(Pooling):
    """Over an image's height and width, or a sequence's time. The stride is by default the size."""

    size: Size = 2
    stride: Size | None = None
    padding: Padding = "valid"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._need_positive("size", "size" if self.stride is None else "stride")

    def window(self, input_shape: Shape) -> Window:
        self._need_rank(input_shape, 3, 4)
        window = Window.over(input_shape, self.size, self.stride or self.size, self.padding)
        if any(max(sides) >= size for size, *sides in zip(window.size, window.before, window.after, strict=True)):
            raise ValueError(f"With a padding of {self.padding}, a window would hold only padding. Use less.")
        return window

    def output_shape(self, input_shape: Shape) -> Shape:
        return self.window(input_shape).output_image(input_shape[-1])[-len(input_shape) :]


@dataclass(frozen=True)
class GlobalPool(Pooling):
    """Over a whole image or sequence: -> (batch, channels)."""

    def window(self, input_shape: Shape) -> Window:
        self._need_rank(input_shape, 3, 4)
        whole: Size = input_shape[0] if len(input_shape) == 3 else (input_shape[1], input_shape[2])
        return Window.over(input_shape, whole, whole, "valid")

    def output_shape(self, input_shape: Shape) -> Shape:
        self._need_rank(input_shape, 3, 4)
        return input_shape[batch_axis(input_shape)], input_shape[-1]
