"""Batch norm through cuDNN's older calls, which alone have the spatial persistent mode."""

import math
from collections.abc import Mapping, Sequence
from ctypes import byref, c_double, c_int, c_size_t

import numpy as np

from layerbench.impls.base import Plan
from layerbench.impls.cudnn.flags import Flags
from layerbench.impls.cudnn.legacy import LegacyOp, Refused, as_image
from layerbench.impls.cudnn.library import Object, bind, call
from layerbench.impls.engine.backend import Array, Calls
from layerbench.impls.engine.op import Buffer, Layout, Setting, Tensors
from layerbench.impls.layers import BatchNorm
from layerbench.impls.notes import Note

MODES = {"spatial": 1, "spatial_persistent": 2}
NORM_ONLY = 0
READ_RAW_STATUS, FP_OVERFLOW = 0, 1007
OVERFLOW = Note(
    "precision",
    "Batch norm overflowed in cuDNN's spatial persistent mode, or was given values that are not finite.",
    "Try impl.batchnorm_spatial_persistent=false.",
)


class CudnnBatchNorm(LegacyOp):
    """For fp16, cuDNN wants gamma, beta and their gradients in float32, so they pass through wide copies."""

    needs_dx = True
    saved = ("x",)

    def __init__(self, setting: Setting[BatchNorm], flags: Flags) -> None:
        layer, shape = setting.layer, setting.input_shape
        if setting.backend.dtype == "bf16":
            raise Refused("has no bf16 batch norm")
        if setting.training and math.prod(shape[:-1]) == 1:
            raise Refused("has no variance for one row")
        super().__init__(setting)
        self.layout = Layout.packed(layer.weight_shapes(shape))
        self.statistics = Layout.packed(layer.statistic_shapes(shape))
        self._widens, self._epsilon = self.backend.dtype == "fp16", c_double(layer.epsilon)
        # The mode is one of training: inference has no sums to take.
        self._mode = "spatial_persistent" if flags.batchnorm_spatial_persistent and setting.training else "spatial"
        self._how = (self.handle, MODES[self._mode], NORM_ONLY)
        self._image, self._channels = image, channels = self.describe(as_image(shape)), Object("TensorDescriptor")
        call("DeriveBNTensorDescriptor", channels, image, MODES[self._mode])
        self._forward_bytes = self._backward_bytes = self._reserve_bytes = 0
        self._watched: dict[str, Array] = {}
        self._overflowed = False
        if setting.training:
            self._forward_bytes = self._size("ForwardTrainingExWorkspace", image, image, image, channels, None)
            self._backward_bytes = self._size("BackwardExWorkspace", image, image, image, None, image, channels, None)
            self._reserve_bytes = self._size("TrainingExReserveSpace", None, image)
            # Not scratch, since its padding must stay zero.
            self._wide_gradients = self.backend.zeros((self.layout.size,), "wide") if self._widens else None

    def _size(self, name: str, *descriptors: Object | None) -> int:
        size = c_size_t()
        call(f"GetBatchNormalization{name}Size", *self._how, *descriptors, byref(size))
        return size.value

    def scratch(self, steps: int) -> Mapping[str, Buffer]:
        buffers = {"wide": Buffer((self.layout.size,), "wide")} if self._widens else {}
        if self.setting.training:
            buffers |= dict.fromkeys(("mean", "inverse_deviation"), Buffer(self.setting.input_shape[-1:], "wide"))
            buffers["reserve"] = Buffer((max(self._reserve_bytes, 1),), "byte")
            buffers["forward"] = Buffer((max(self._forward_bytes, 1),), "byte", "forward")
            buffers["backward"] = Buffer((max(self._backward_bytes, 1),), "byte", "backward")
        return buffers

    def _widen(self, tensors: Tensors) -> Calls:
        if self._widens:
            yield self.backend.clear(tensors.scratch["wide"])
            yield self.backend.add_to_sum(tensors.scratch["wide"], tensors.weights)

    def _weights(self, tensors: Tensors) -> Sequence[Array]:
        """Gamma and beta."""
        return list(self.layout.views(tensors.scratch.get("wide", tensors.weights)).values())

    def _spaces(self, tensors: Tensors, name: str, size: int) -> tuple[object, ...]:
        return tensors.scratch[name], c_size_t(size), tensors.scratch["reserve"], c_size_t(self._reserve_bytes)

    def refresh(self, tensors: Tensors) -> Calls:
        if not self.setting.training:
            yield from self._widen(tensors)

    def forward(self, tensors: Tensors) -> Calls:
        x, y, weights = (self._image, tensors.x), (self._image, tensors.y), (self._channels, *self._weights(tensors))
        moving = self.statistics.views(tensors.statistics).values()
        if not self.setting.training:
            how = (self.handle, MODES[self._mode], self.one, self.zero)
            yield bind("BatchNormalizationForwardInference", *how, *x, *y, *weights, *moving, self._epsilon)
            return
        self._watched["statistics"] = tensors.statistics
        yield from self._widen(tensors)
        yield bind(
            "BatchNormalizationForwardTrainingEx",
            *(*self._how, self.one, self.zero, *x, None, None, *y, *weights),
            *(c_double(1 - self.setting.layer.momentum), *moving, self._epsilon),
            *(tensors.scratch["mean"], tensors.scratch["inverse_deviation"], None),
            *self._spaces(tensors, "forward", self._forward_bytes),
        )

    def backward(self, tensors: Tensors) -> Calls:
        gradients = self._watched["gradients"] = self._wide_gradients if self._widens else tensors.dweights
        x, dy, dx = ((self._image, one) for one in (tensors.x, tensors.dy, tensors.dx))
        yield bind(
            "BatchNormalizationBackwardEx",
            *(*self._how, self.one, self.zero, self.one, self.zero, *x, None, None, *dy, None, None, *dx),
            *(self._channels, *self._weights(tensors), *self.layout.views(gradients).values(), self._epsilon),
            *(tensors.scratch["mean"], tensors.scratch["inverse_deviation"], None),
            *self._spaces(tensors, "backward", self._backward_bytes),
        )
        if self._widens:
            yield self.backend.narrow_sum(tensors.dweights, gradients)

    def overflowed(self) -> bool:
        """Whether the persistent mode has overflowed so far. It waits for the GPU, and adds nothing to a step.

        Some of cuDNN's kernels raise a flag in the handle, and the others leave NaN or infinity in their sums.
        """
        if self._mode == "spatial_persistent" and not self._overflowed:
            self.backend.wait()
            status = c_int()
            call("QueryRuntimeError", self.handle, byref(status), READ_RAW_STATUS, None)
            finite = all(np.isfinite(self.backend.download(one)).all() for one in self._watched.values())
            self._overflowed = status.value == FP_OVERFLOW or not finite
        return self._overflowed

    def notes(self) -> list[str]:
        return [OVERFLOW] if self.overflowed() else []

    def plans(self) -> Sequence[Plan]:
        return [Plan("batch norm", self._mode, max(self._forward_bytes, self._backward_bytes))]
