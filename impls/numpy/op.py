"""The plain RNN formulas as an op of the engine."""

from collections.abc import Mapping, Sequence

import numpy as np

from layerbench.impls.engine.backend import Array, Calls
from layerbench.impls.engine.op import Buffer, Layout, Op, Setting, Tensors
from layerbench.impls.numpy.rnn import Named, Stack


class NumpyRnn(Op):
    def __init__(self, setting: Setting) -> None:
        self._setting, layer = setting, setting.layer
        self.layout = Layout.packed(layer.weight_shapes(setting.input_shape))
        self._stack = Stack(np, layer, setting.training)
        self._dropped = range(1, layer.num_layers if setting.training and layer.dropout else 0)

    def scratch(self, steps: int) -> Mapping[str, Buffer]:
        shape = self._setting.layer.output_shape((steps, *self._setting.input_shape[1:]))
        return {f"dropout{depth}": Buffer(shape) for depth in self._dropped}

    def _named(self, states: Sequence[Array], suffix: str) -> Named:
        return {name + suffix: state for name, state in zip(self._setting.layer.state_names, states, strict=False)}

    def forward(self, tensors: Tensors) -> Calls:
        masks = {depth: tensors.scratch[f"dropout{depth}"][: len(tensors.x)] for depth in self._dropped}
        for mask in masks.values():
            yield from self._setting.backend.dropout_mask(mask, self._setting.layer.dropout)
        weights, inputs = self.layout.views(tensors.weights), {"x": tensors.x} | self._named(tensors.initial, "0")
        targets = {"y": tensors.y} | self._named(tensors.final, "")
        yield lambda: _store(targets, self._stack.forward(weights, inputs, tensors.lengths, masks))

    def backward(self, tensors: Tensors) -> Calls:
        given = {"y": tensors.dy} | self._named(tensors.dfinal, "")
        targets = self.layout.views(tensors.dweights) | self._named(tensors.dinitial, "0")
        if tensors.dx is not None:
            targets["x"] = tensors.dx
        yield lambda: _store(targets, self._stack.backward(given))


def _store(targets: Named, results: Named) -> None:
    for name, target in targets.items():
        target[...] = results[name]
