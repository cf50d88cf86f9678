"""Small networks with branches, which between them have every join and every way for a gradient to fork."""

from layerbench.impls.layers import (
    RNN,
    Activation,
    Add,
    BatchNorm,
    Concatenate,
    Conv2D,
    Dense,
    Dropout,
    Embedding,
    Flatten,
    GlobalPool,
    LastStep,
    Mask,
    Multiply,
    Network,
    Pack,
    Pad,
    Pool,
    Reshape,
    Unpack,
)

RELU, TANH = Activation("relu"), Activation("tanh")


def graph(shape, *steps, lengths=None):
    """Each step is a layer that reads the one before it, or a tuple of a layer and its sources."""
    steps = [step if isinstance(step, tuple) else (step, index - 1) for index, step in enumerate(steps)]
    return Network(shape, tuple(step[0] for step in steps), lengths, edges=[step[1:] for step in steps])


def _block(first):
    layer = Conv2D(8, 3, padding=1, bias=False)
    return layer, BatchNorm(), RELU, layer, BatchNorm(), (Add(), first + 4, first - 1), RELU


BLOCKS = graph((3, 5, 4, 8), *_block(0), *_block(7), *_block(14))
"""Three of ResNet-18's blocks."""
BRANCHED = {
    "residual": graph(
        (4, 7, 5, 8),
        *(Conv2D(8, 3, padding=1, bias=False), BatchNorm(), (Add(), 1, -1), RELU),
        *(Conv2D(16, 1, 2), (Conv2D(16, 3, 2, 1), 3), BatchNorm(), (Add(), 4, 6), RELU),
        *(GlobalPool("average"), Dense(5), Activation("softmax")),
    ),
    "concatenated": graph(
        (3, 6, 5, 3),
        *(Conv2D(4, 3, padding=1), TANH, (Pool("average", 3, 1, "same"), 0), (Concatenate(), 1, -1, 2)),
        *(Conv2D(3, 1), (Concatenate(1), 4, -1), (Concatenate(-2), 5, 5)),
    ),
    "masked_tokens": graph(
        (9, 4, 1),
        *(Embedding(3, 4), (Mask(), -1), (Pack(), 0, 1), RNN("gru", 6), (Unpack(), 3, 1)),
        *((Mask(normalize=True), 1), (Multiply(), 4, 5), (Add(), 4, 6)),
    ),
    "masked_padding": graph((4, 3, 8), Pad((2, 1)), Mask(), (Pack(), 0, 1), Dense(2), (Unpack(), 3, 1)),
    "squeeze_excite": graph(
        (3, 5, 7, 6),
        *(Conv2D(10, 1), GlobalPool("average"), Dense(10), Activation("sigmoid"), Reshape((1, 1, 10))),
        *((Multiply(), 0, 4), (Conv2D(1, 1), 0), (Add(), 6, 5, 4)),
    ),
    "forked_views": graph(
        (5, 2, 3, 2),
        *(Flatten(), Dense(12), Dropout(0.0), Dense(12), (Activation("linear"), 2), (Multiply(), 3, 4, 3)),
        *((Add(), 5, 0, 1, 1), Dropout(0.0)),
    ),
    "two_rnns": graph(
        (9, 4, 1),
        *(Embedding(13, 6), RNN("gru", 6), (Add(), 0, 1), RNN("lstm", 5), LastStep()),
        *((LastStep(), 3), (LastStep(), 2), (Concatenate(), 4, 5, 6), Dense(3)),
        lengths=(9, 1, 6, 3),
    ),
    "gated_steps": graph((6, 3, 4), Dense(1), (Multiply(), -1, 0), (Concatenate(1), 1, -1), Dense(2)),
}
