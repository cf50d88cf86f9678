"""The two named networks, for `layerbench run` and `layerbench train`."""

from layerbench.impls.layers import Activation, BatchNorm, Conv2D, Dense, Flatten, Layer, Pool

MNIST_SHAPE = (28, 28, 1)
BLUR_SHAPE = (625,)


def mnist_cnn() -> tuple[Layer, ...]:
    """Two stages of convolution, ReLU and max-pooling, then the probabilities of ten digits."""
    stages = [(Conv2D(filters, 3, padding=1), Activation("relu"), Pool("max", 2)) for filters in (32, 64)]
    return (*stages[0], *stages[1], Flatten(), Dense(10), Activation("softmax"))


def blur_mlp() -> tuple[Layer, ...]:
    """A narrow, deep MLP that scores an image's sharpness from 25 × 25 values of its spectrum."""
    hidden = [layer for units in (*[100] * 7, 20) for layer in (Dense(units), Activation("relu"), BatchNorm())]
    return (*hidden, Dense(1), Activation("sigmoid"))
