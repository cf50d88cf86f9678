"""Cutting an image into its windows (im2col), and adding windows back into an image (col2im)."""

from collections.abc import Iterator
from itertools import product
from types import ModuleType

from layerbench.impls.layers import Window
from layerbench.impls.numpy.formula import Array


def _padded(xp: ModuleType, window: Window, like: Array, channels: int, fill: float) -> tuple[Array, Array]:
    """An image with its padding, and a view of it without."""
    (batch, height, width, _), (top, left), (bottom, right) = window.image, window.before, window.after
    padded = xp.full((batch, top + height + bottom, left + width + right, channels), fill, like.dtype)
    return padded, padded[:, top : top + height, left : left + width]


def _taps(window: Window, padded: Array) -> Iterator[Array]:
    """For each place in the window, a view of what it covers at every output pixel."""
    (height, width), (down, across) = window.output, window.stride
    for row, column in product(*map(range, window.size)):
        yield padded[:, row * window.dilation[0] :: down, column * window.dilation[1] :: across][:, :height, :width]


def _is_whole(window: Window) -> bool:
    """Whether one window covers each image, or each column of it, which needs no loop over its places."""
    unpadded = window.before == window.after == (0, 0) and window.dilation == (1, 1)
    columns = window.size[1] == window.stride[1] == 1
    return unpadded and window.size[0] == window.image[1] and (columns or window.size[1] == window.image[2])


def cut(xp: ModuleType, window: Window, x: Array, fill: float = 0.0) -> Array:
    """(output pixels, places in the window, channels)."""
    image, places = x.reshape(*window.image[:3], -1), window.size[0] * window.size[1]
    if _is_whole(window):
        windows = image.reshape(len(image), places, window.output[1], -1).swapaxes(1, 2)
    else:
        padded, inside = _padded(xp, window, x, image.shape[3], fill)
        inside[...] = image
        windows = xp.stack(list(_taps(window, padded)), axis=3)
    return windows.reshape(-1, places, image.shape[3])


def add_back(xp: ModuleType, window: Window, windows: Array) -> Array:
    """The transpose of `cut`."""
    windows = windows.reshape(window.image[0], *window.output, -1, window.image[3])
    if _is_whole(window):
        return windows.swapaxes(2, 3).reshape(window.image)
    padded, inside = _padded(xp, window, windows, window.image[3], 0.0)
    for place, covered in enumerate(_taps(window, padded)):
        covered += windows[:, :, :, place]
    return inside
