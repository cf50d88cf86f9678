"""What a network is: frozen layer descriptions, and the one layout of weights that every implementation is given.

Vectors are `[batch, features]`, sequences `[time, batch, features]` and images `[batch, height, width, channels]`.
Kernels end in `(inputs, outputs)`. A network's tensors are named `<layer index>.<name in the layer>`.

Start with layer.py, the base class, then registry.py, the list of layers, and network.py, a chain of them or a
graph, whose connections edges.py describes.
"""

# Everything that is imported here is exported.
# mypy: implicit-reexport
# ruff: noqa: F401, F403
from layerbench.impls.layers.conv import Conv, ConvTranspose
from layerbench.impls.layers.edges import INPUT, Edges, Flow, plain_edges, sole_readers
from layerbench.impls.layers.joins import Join
from layerbench.impls.layers.layer import L, Layer, Shape, batch_axis
from layerbench.impls.layers.masks import Packing
from layerbench.impls.layers.network import Network, prefixed, residual_adds, under
from layerbench.impls.layers.pointwise import ACTIVATIONS, LEAKY_SLOPE, LINEAR, NEEDS_INPUT, ActivationName
from layerbench.impls.layers.pool import Pooling
from layerbench.impls.layers.rearrange import Reshaping
from layerbench.impls.layers.registry import *
from layerbench.impls.layers.registry import LAYERS
from layerbench.impls.layers.resize import Framing
from layerbench.impls.layers.rnn import (
    CELL_ACTIVATIONS,
    GATES,
    Bias,
    Cell,
    StepFlag,
    cell_activations,
    resets_first,
    weight_prefix,
)
from layerbench.impls.layers.symbols import Input, Symbol, trace
from layerbench.impls.layers.window import Window, image_of
