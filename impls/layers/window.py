"""The geometry that convolution and pooling share."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, Self

from layerbench.impls.layers.layer import Shape

Pair = tuple[int, int]
Size = int | Pair
Padding = Literal["valid", "same", "causal"] | int | Pair | tuple[Pair, Pair]
"""For images: one number, (rows, columns) or ((top, bottom), (left, right)). For sequences: one, or (before, after).

`same` pads so that the output is the input divided by the stride, with any odd pixel after. `causal` pads only before.
"""


def _pair(size: Size, axes: int) -> Pair:
    given = size if isinstance(size, tuple) else (size,) * axes
    if len(given) != axes:
        raise ValueError(f"{size} does not fit a window over {axes} of the input's axes. Give one number for each.")
    return given[0], given[1] if axes == 2 else 1


def _explicit(padding: Any, axes: int) -> list[Pair]:
    each = padding if axes == 2 and isinstance(padding, tuple) else (padding,) * axes
    sides = [one if isinstance(one, tuple) else (one, one) for one in each]
    amounts = [amount for side in sides for amount in side]
    if (
        len(sides) != axes
        or len(amounts) != 2 * axes
        or not all(isinstance(n, Integral) and int(n) >= 0 for n in amounts)
    ):
        raise ValueError(f"The padding {padding!r} is not valid. Use valid, same, causal, or numbers from 0.")
    return [*sides, (0, 0)][:2]


@dataclass(frozen=True)
class Window:
    """A window that slides over an `image` of (batch, height, width, channels). Pairs are (down, across).

    A batch of sequences is the one image (1, time, batch, features), with a window one pixel wide.
    """

    image: tuple[int, int, int, int]
    size: Pair
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    before: Pair = (0, 0)
    after: Pair = (0, 0)

    @classmethod
    def over(cls, shape: Shape, size: Size, stride: Size, padding: Padding, dilation: Size = 1) -> Self:
        axes, (batch, height, width, channels) = len(shape) - 2, (1, *shape)[-4:]
        size, stride, dilation = (_pair(one, axes) for one in (size, stride, dilation))
        reach = [(taps - 1) * gap + 1 for taps, gap in zip(size, dilation, strict=True)]
        if padding == "same":
            totals = [max(r - 1 - (n - 1) % s, 0) for n, r, s in zip((height, width), reach, stride, strict=True)]
            sides = [(total // 2, total - total // 2) for total in totals]
        elif padding == "causal":
            sides = [(r - 1, 0) for r in reach]
        else:
            sides = _explicit(0 if padding == "valid" else padding, axes)
        (top, bottom), (left, right) = sides
        window = cls((batch, height, width, channels), size, stride, dilation, (top, left), (bottom, right))
        if min(window.output) < 1:
            spans = " × ".join(map(str, reach[:axes]))
            raise ValueError(
                f"A window of {spans} does not fit an input of shape {shape}. Pad it, or use a smaller one."
            )
        return window

    @property
    def output(self) -> Pair:
        """The output's height and width."""
        down, across = (
            (self.image[1 + i] + self.before[i] + self.after[i] - (self.size[i] - 1) * self.dilation[i] - 1)
            // self.stride[i]
            + 1
            for i in range(2)
        )
        return down, across

    def output_image(self, channels: int) -> tuple[int, int, int, int]:
        return (self.image[0], *self.output, channels)
