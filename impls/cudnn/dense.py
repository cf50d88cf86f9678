"""Dense layers and bare products through cuBLASLt, with the bias and a following ReLU fused."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from layerbench.impls.base import Plan, refusal
from layerbench.impls.cudnn import cublaslt
from layerbench.impls.cudnn.cublaslt import Product, ProductPlan
from layerbench.impls.cudnn.epilogue import Epilogue
from layerbench.impls.cudnn.session import SessionOp, workspaces
from layerbench.impls.engine.backend import Array, Call, Calls
from layerbench.impls.engine.op import Buffer, Layout, Setting, Tensors, pass_life
from layerbench.impls.layers import Dense, MatMul
from layerbench.impls.notes import Note


class CudnnDense(SessionOp):
    def __init__(self, setting: Setting[Dense | MatMul]) -> None:
        super().__init__(setting)
        layer, dtype, self._lt = setting.layer, self.backend.dtype, cublaslt.LtObject()
        self.layout = Layout.packed(layer.weight_shapes(setting.input_shape))
        self._epilogue = epilogue = Epilogue(setting, "bias" in self.layout.slots, ["relu"])
        self.span = epilogue.span
        self._flips = flip_x, flip_kernel = (
            (layer.transpose_a, layer.transpose_b) if isinstance(layer, MatMul) else (False, False)
        )
        m, n = math.prod(setting.output_shape[:-1]), setting.output_shape[-1]
        k = math.prod(setting.input_shape) // m
        plain = Product(dtype, m, n, k, flip_x, flip_kernel)
        self._plans = {"forward": self._plan(replace(plain, epilogue=epilogue.steps), plain)}
        # A gradient is stored as its tensor is, so that of a flipped one is the transposed product.
        if setting.wants_dx:
            if flip_x:
                dx = Product(dtype, k, m, n, flip_kernel, True)
            else:
                dx = Product(dtype, m, k, n, False, not flip_kernel)
            self._plans["data gradient"] = self._plan(dx)
        if setting.training:
            dw = Product(dtype, n, k, m, True, flip_x) if flip_kernel else Product(dtype, k, n, m, not flip_x, False)
            self._plans["weight gradient"] = self._plan(dw)
        if apart := epilogue.unfused(self._plans["forward"].product.epilogue):
            self.fixed_notes = (
                Note("unfused", f"A dense layer runs its {' and '.join(apart)} apart, where cuBLASLt cannot fuse."),
            )

    def _plan(self, *products: Product) -> ProductPlan:
        """For the first of these that cuBLASLt has an algorithm for."""
        for product in products:
            if plan := cublaslt.plan_product(self._lt, product):
                return plan
        raise refusal(
            "library",
            f"cuBLASLt has no algorithm for a {product.m} × {product.n} × {product.k} product in {product.dtype}.",
            "Try impl=cuda.",
        )

    def _multiply(self, kind: str, tensors: Tensors, out: Array, a: Array, b: Array, bias: Array | None = None) -> Call:
        return self._plans[kind].bind(self.backend.stream, tensors.scratch[pass_life(kind)], out, a, b, bias)

    def scratch(self, steps: int) -> Mapping[str, Buffer]:
        return {**self._epilogue.scratch(), **workspaces(self.plans())}

    def forward(self, tensors: Tensors) -> Calls:
        weights = self.layout.views(tensors.weights)
        yield self._multiply("forward", tensors, tensors.y, tensors.x, weights["kernel"], weights.get("bias"))
        yield from self._epilogue.finish(self._plans["forward"].product.epilogue, tensors.y, weights.get("bias"))

    def backward(self, tensors: Tensors) -> Calls:
        (flip_x, flip_kernel), x, dsum = self._flips, tensors.x, self._epilogue.gradient(tensors)
        kernel, gradients = self.layout.views(tensors.weights)["kernel"], self.layout.views(tensors.dweights)
        yield from self._epilogue.backward(tensors, gradients.get("bias"))
        if tensors.dx is not None:
            yield self._multiply("data gradient", tensors, tensors.dx, *((kernel, dsum) if flip_x else (dsum, kernel)))
        operands = (dsum, x) if flip_kernel else (x, dsum)
        yield self._multiply("weight gradient", tensors, gradients["kernel"], *operands)

    def plans(self) -> Sequence[Plan]:
        return [Plan(kind, plan.name, plan.found.workspace_bytes) for kind, plan in self._plans.items()]
