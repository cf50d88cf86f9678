"""Convolution, always as `conv2d` or `conv_transpose2d` in channels_last memory, which tensor cores read."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from layerbench.impls.dtypes import HostArray
from layerbench.impls.layers import Conv, ConvTranspose
from layerbench.impls.layouts import needed_padding, trims
from layerbench.impls.torch.part import TorchPart, as_image, channels_first, from_image


class TorchConv(TorchPart[Conv]):
    def build(self) -> None:
        self._window = window = self.layout.window()
        self._canonical = self.layer.weight_shapes(self.layout.shape)["kernel"]
        *_, channels, filters = self._canonical
        self.weights = {"kernel": self.parameter((filters, *window.size, channels))}
        if self.layer.bias:
            self.weights["bias"] = self.parameter((filters,))
        padding, self._extra = window.before, (0, 0, 0, 0)
        if replace(window, after=window.before).output != window.output:
            # conv2d pads both sides alike, so the rest takes a copy.
            (top, bottom), (left, right) = needed_padding(window)
            padding = down, across = min(top, bottom), min(left, right)
            self._extra = (left - across, right - across, top - down, bottom - down)
        self._geometry = window.stride, padding, window.dilation, self.layer.groups

    def to_held(self, values: HostArray) -> HostArray:
        if values.ndim == 1:
            return values
        return values.reshape(*self._window.size, *values.shape[-2:]).transpose(3, 2, 0, 1)

    def to_canonical(self, values: HostArray) -> HostArray:
        return values if values.ndim == 1 else values.transpose(2, 3, 1, 0).reshape(self._canonical)

    def _padded(self, x: Tensor) -> Tensor:
        return functional.pad(x, self._extra) if any(self._extra) else x

    def __call__(self, x: Tensor) -> Tensor:
        x = self._padded(as_image(x, self._window))
        y = functional.conv2d(x, self.weights["kernel"], self.weights.get("bias"), *self._geometry)
        return from_image(y, self.output_shape)

    def rectified(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """For inference on images on a GPU, with a bias: the ReLU of the output plus any residual."""
        x, kernel, bias = self._padded(x), self.weights["kernel"], self.weights["bias"]
        if residual is None:
            return torch.cudnn_convolution_relu(x, kernel, bias, *self._geometry)
        return torch.cudnn_convolution_add_relu(x, kernel, residual, 1, bias, *self._geometry)


class TorchConvTranspose(TorchPart[ConvTranspose]):
    def build(self) -> None:
        self._window = window = self.layout.window()
        self._canonical = self.layer.weight_shapes(self.layout.shape)["kernel"]
        *_, channels, filters = self._canonical
        self.weights = {"kernel": self.parameter((channels, *window.size, filters))}
        if self.layer.bias:
            self.weights["bias"] = self.parameter((filters,))
        self._padding, self._extra, self._kept = [], [], []
        for (before, after), stride, size in zip(trims(window), window.stride, window.image[1:3], strict=True):
            # PyTorch cuts both sides alike, and gives back less than a stride after. The rest takes a slice.
            padding = before if 0 <= before - after < stride else max(min(before, after), 0)
            self._padding.append(padding)
            self._extra.append(max(padding - after, 0))
            self._kept.append(slice(before - padding, before - padding + size))

    def to_held(self, values: HostArray) -> HostArray:
        if values.ndim == 1:
            return values
        return values.reshape(*self._window.size, *values.shape[-2:]).transpose(2, 3, 0, 1)

    def to_canonical(self, values: HostArray) -> HostArray:
        return values if values.ndim == 1 else values.transpose(2, 3, 0, 1).reshape(self._canonical)

    def __call__(self, x: Tensor) -> Tensor:
        window, kernel, bias = self._window, self.weights["kernel"], self.weights.get("bias")
        x = x if x.ndim == 4 else channels_first(x.reshape(window.output_image(x.shape[-1])))
        y = functional.conv_transpose2d(x, kernel, bias, window.stride, self._padding, self._extra, 1, window.dilation)
        if y.shape[2:] != window.image[1:3]:
            y = y[:, :, self._kept[0], self._kept[1]]
        return from_image(y, self.output_shape)
