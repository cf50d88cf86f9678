"""Pooling, by windows and over whole images or sequences."""

import math
from collections.abc import Mapping

from layerbench.impls.base import refusal
from layerbench.impls.cuda.basic.columns import Columns
from layerbench.impls.cuda.basic.op import MAX_VALUES, BasicOp, load, pack_width
from layerbench.impls.engine.backend import Array, Call, Calls
from layerbench.impls.engine.op import Buffer, Setting, Tensors
from layerbench.impls.layers import GlobalPool, Pool

BYTE_TAPS = 256
"""In a window of up to this many pixels, the place of the maximum fits in a byte."""


class PoolOp(BasicOp[Pool]):
    saved = ()

    def __init__(self, setting: Setting[Pool]) -> None:
        super().__init__(setting)
        window = self.layer.window(setting.input_shape)
        self._axes = list(zip(window.image[1:3], window.output, window.size, window.stride, window.before, strict=True))
        reaches = [pixels + 2 * size + stride for pixels, _, size, stride, _ in self._axes]
        if max(math.prod(window.size), *reaches) > MAX_VALUES:
            raise refusal(
                "size", f"Our pooling reaches at most {MAX_VALUES:,} pixels.", "Try a smaller size or stride."
            )
        self._width = pack_width(self.backend.dtype, window.image[3])
        self._maximum, self._large = self.layer.kind == "max", math.prod(window.size) > BYTE_TAPS
        self._module = load(
            self.backend, "pool", self._width, MAXIMUM=int(self._maximum), LARGE_WINDOW=int(self._large)
        )

    def scratch(self, steps: int) -> Mapping[str, Buffer]:
        taps = Buffer(self.setting.output_shape, "int" if self._large else "byte")
        return {"taps": taps} if self._maximum and self.setting.training else {}

    def _launch(self, name: str, out: Array, source: Array, tensors: Tensors) -> Call:
        axes, packs = [tuple(map(int, axis)) for axis in self._axes], out.shape[-1] // self._width
        arguments = (out, tensors.scratch.get("taps"), source, *axes, packs)
        return self.backend.each(self._module[name], out.size // self._width, *arguments)

    def forward(self, tensors: Tensors) -> Calls:
        yield self._launch("pool_forward", tensors.y, tensors.x, tensors)

    def backward(self, tensors: Tensors) -> Calls:
        yield self._launch("pool_backward", tensors.dx, tensors.dy, tensors)


class GlobalPoolOp(BasicOp[GlobalPool]):
    """Each image is a matrix of pixels by channels. A batch of sequences is one matrix, with a row for each step."""

    def __init__(self, setting: Setting[GlobalPool]) -> None:
        super().__init__(setting)
        shape, self._maximum = setting.input_shape, self.layer.kind == "max"
        if len(shape) == 3:
            groups, self._rows, columns = 1, shape[0], shape[1] * shape[2]
        else:
            groups, self._rows, columns = shape[0], shape[1] * shape[2], shape[3]
        self._columns = Columns(self.backend.dtype, groups, self._rows, columns)

    def scratch(self, steps: int) -> Mapping[str, Buffer]:
        buffers = {"parts": self._columns.scratch(2 if self._maximum else 1)}
        if self._maximum and self.setting.training:
            buffers["rows"] = Buffer(self.setting.output_shape, "int")
        return buffers

    def forward(self, tensors: Tensors) -> Calls:
        backend, columns, parts = self.backend, self._columns, tensors.scratch["parts"]
        if not self._maximum:
            return columns.sum(backend, tensors.y, tensors.x, parts, 1 / self._rows)
        module, targets = load(backend, "global_pool", columns.width), (tensors.y, tensors.scratch.get("rows"))
        return columns.reduce(backend.stream, module, "global_max", parts, [tensors.x], targets)

    def backward(self, tensors: Tensors) -> Calls:
        kernel = load(self.backend, "global_pool", self._columns.width)["global_pool_backward"]
        yield self._columns.visit(self.backend.stream, kernel, tensors.dx, tensors.dy, tensors.scratch.get("rows"))
