"""Builds the PyTorch object, or part, that runs each layer of a network."""

from typing import Any

import torch

from layerbench.impls import layers
from layerbench.impls.dispatch import class_for
from layerbench.impls.layouts import LayerLayout
from layerbench.impls.torch import masks, pool, rearrange, resize  # noqa: F401  (they define more parts)
from layerbench.impls.torch.conv import TorchConv
from layerbench.impls.torch.dense import TorchDense
from layerbench.impls.torch.joins import TorchJoin
from layerbench.impls.torch.part import TorchPart
from layerbench.impls.torch.pointwise import TorchActivation, TorchBatchNorm
from layerbench.impls.torch.rnn import LoopedRecurrent, PaddedRecurrent, TorchRnn

AnyPart = TorchPart[Any] | TorchRnn | PaddedRecurrent


def make_parts(
    layouts: list[LayerLayout[Any]], dtype: torch.dtype, device: torch.device, packed: bool
) -> dict[str, AnyPart]:
    """Each layer's part, under its prefix. With `packed`, sequences of several lengths come packed already."""

    def make(layout: LayerLayout[Any]) -> AnyPart:
        if not isinstance(layout.layer, layers.RNN):
            return class_for(layout.layer, TorchPart, "torch")(layout, dtype, device)
        if layout.network.has_resets_or_mask:
            return LoopedRecurrent(layout, dtype, device)
        recurrent = TorchRnn(layout.layer, layout.shape, dtype, device, layout.training)
        return recurrent if packed or layout.lengths is None else PaddedRecurrent(recurrent, layout, device)

    parts = {layout.prefix: make(layout) for layout in layouts}
    sole = layers.sole_readers(layouts[0].network.sources)
    spare = False
    for index, part in enumerate(parts.values()):
        spare = spare and index in sole
        if spare and isinstance(part, TorchActivation):
            part.overwrite_input()
        if not (isinstance(part, TorchActivation) and part.layer == layers.LINEAR):
            # Backward reads none of these outputs. A sequence's is a view, and writing to one makes autograd copy it.
            kinds = TorchConv | TorchDense | TorchBatchNorm | TorchJoin
            spare = isinstance(part, kinds) and len(part.output_shape) != 3
    return parts
