"""A script in which Keras itself builds seeded random models, and saves each in every format with its outputs.

Its arguments are a folder, the number of random models, and the module: keras, or tf_keras for Keras 2.
"""

import importlib
import random
import sys
from pathlib import Path

import numpy as np

ACTIVATIONS = ("relu", "tanh", "sigmoid", "hard_sigmoid", "elu", "selu", "softsign", "softplus", "linear")


def bidirectional(k, mode, layer):
    # Keras 3 cannot make the mirror of a layer that goes backwards.
    config = layer.get_config() | {"go_backwards": False, "name": f"{layer.name}_mirror"}
    return k.Bidirectional(layer, mode, backward_layer=type(layer).from_config(config) if layer.go_backwards else None)


def chosen_models(keras):
    """Each option at least once: a name, an input shape and the layers."""
    k = keras.layers

    def frozen(model):
        model.trainable = False
        return model

    def functional(shape, *layers):
        x = y = keras.Input(shape)
        for layer in layers:
            y = layer(y)
        return keras.Model(x, y)

    def adapted(layer, shape):
        layer.adapt(np.random.default_rng(0).normal(3, 2, (20, *shape)).astype("float32"))
        return layer

    yield "twelve_dense", (3,), [k.Dense(3, "tanh", name=f"dense_{index}") for index in range(12)]
    yield "merges", (5, 3), [
        bidirectional(k, "sum", k.GRU(4, return_sequences=True)),
        bidirectional(k, "mul", k.LSTM(4, return_sequences=True, go_backwards=True)),
        bidirectional(k, "ave", k.SimpleRNN(3, return_sequences=True, activation="relu")),
        bidirectional(k, "concat", k.GRU(2, reset_after=False, recurrent_activation="hard_sigmoid", go_backwards=True)),
    ]  # fmt: skip
    yield "cells", (None, 3), [
        k.RNN(k.LSTMCell(4), return_sequences=True),
        k.GRU(3, use_bias=False, return_sequences=True, go_backwards=True, dropout=0.2),
        k.TimeDistributed(k.Dense(4, "elu")),
        k.TimeDistributed(k.BatchNormalization()),
        k.Bidirectional(k.RNN(k.GRUCell(2), return_sequences=True)),
        k.Softmax(),
    ]  # fmt: skip
    yield "tokens", (7,), [
        k.Embedding(11, 4), k.SpatialDropout1D(0.5), k.Conv1D(5, 2, padding="causal", dilation_rate=2),
        k.ZeroPadding1D((2, 1)), k.SeparableConv1D(4, 3, depth_multiplier=2), k.DepthwiseConv1D(2, padding="same"),
        k.AveragePooling1D(3, 2, "same"), k.GlobalMaxPooling1D(keepdims=True),
    ]  # fmt: skip
    yield "images", (11, 9, 3), [
        k.Resizing(11, 9), k.Rescaling(0.5, -1.0), k.RandomFlip(), k.ZeroPadding2D(((1, 0), (2, 1))),
        k.Conv2D(6, (3, 2), (2, 1), groups=3), k.BatchNormalization(scale=False), k.ReLU(),
        k.DepthwiseConv2D(3, 2, "same", depth_multiplier=2), k.BatchNormalization(center=False), k.ELU(),
        k.SeparableConv2D(4, 2, padding="same", use_bias=False), k.GlobalAveragePooling2D(keepdims=True),
    ]  # fmt: skip
    yield "normalized", (4,), [
        adapted(k.Normalization(), (4,)), k.GaussianNoise(1.0), k.Normalization(mean=[1, 2, 3, 4], variance=[4] * 4),
        adapted(k.Normalization(axis=None), (4,)), k.Normalization(mean=0.5, variance=2.0, invert=True), k.Dense(2),
    ]  # fmt: skip
    yield "nested", (4,), [
        keras.Sequential([keras.Input((4,)), k.Dense(4), k.BatchNormalization(), k.Dense(4, trainable=False),
                          functional((4,), k.BatchNormalization(), k.Dense(4, "tanh")), k.Dense(4)]),
        k.Dense(4),
        frozen(functional((4,), k.Dense(4), k.BatchNormalization(), k.Dense(4))),
    ]  # fmt: skip


def random_layer(k, rng, shape):
    pick, activation = rng.choice, rng.choice(ACTIVATIONS)
    bias, padding = rng.random() < 0.8, "same" if min(shape[:-1], default=0) < 5 else rng.choice(("valid", "same"))

    def rnn():
        options = {"activation": activation, "use_bias": bias, "return_sequences": rng.random() < 0.7}
        options["go_backwards"], gate = rng.random() < 0.3, pick(("sigmoid", "hard_sigmoid"))
        return pick((
            lambda: k.SimpleRNN(rng.randint(1, 5), **options),
            lambda: k.LSTM(rng.randint(1, 5), recurrent_activation=gate, **options),
            lambda: k.GRU(rng.randint(1, 5), recurrent_activation=gate, reset_after=rng.random() < 0.5, **options),
        ))()  # fmt: skip

    def sizes(most):
        return tuple(rng.randint(1, most) for _ in shape[:-1])

    def windowed(stem):
        return getattr(k, f"{stem}{len(shape) - 1}D")

    def conv():
        step = {pick(("strides", "dilation_rate")): sizes(2)}
        return windowed("Conv")(
            rng.randint(1, 5), sizes(3), padding=padding, activation=activation, use_bias=bias, **step
        )

    choices = [
        lambda: k.Dense(rng.randint(2, 6), pick((activation, "softmax")), bias),
        lambda: k.BatchNormalization(epsilon=pick((1e-3, 0.1)), scale=bias, center=rng.random() < 0.7),
        lambda: pick((k.Activation(activation), k.Dropout(0.3))),
        lambda: k.Reshape(pick(((-1, shape[-1]), (-1, 1), (1, -1, 1), (-1,)))),
    ]
    if len(shape) > 1:
        choices += [conv, lambda: windowed(pick(("MaxPooling", "AveragePooling")))(sizes(3), sizes(2), padding)] * 2
        choices.append(lambda: pick((k.Flatten, windowed("GlobalMaxPooling"), windowed("GlobalAveragePooling")))())
    if len(shape) == 2 and shape[0] < 12:
        choices += [rnn, lambda: bidirectional(k, pick(("concat", "sum", "mul", "ave")), rnn())] * 3
    return pick(choices)()


def random_models(keras, count):
    for seed in range(count):
        rng = random.Random(seed)
        shape = rng.choice(((6,), (6, 3), (5, 2), (9, 8, 2)))
        y, layers = keras.Input(shape), []
        for _ in range(rng.randint(2, 5)):
            layers.append(random_layer(keras.layers, rng, tuple(y.shape[1:])))
            y = layers[-1](y)
        yield f"random_{seed}", shape, [*layers, keras.layers.Dense(3)]


def save(keras, folder, name, shape, layers, functional):
    rng = np.random.default_rng(len(name))
    x = y = keras.Input(shape)
    for layer in layers if functional else ():
        y = layer(y)
    model = keras.Model(x, y) if functional else keras.Sequential([x, *layers])
    # A Normalization keeps what `adapt` gave it.
    for weight in (one for layer in layers if not hasattr(layer, "adapt") for one in layer.weights):
        low = 0.2 if "variance" in weight.name else -0.6
        weight.assign(rng.uniform(low, low + 1.2, tuple(weight.shape)).astype("float32"))
    shape = (3, *(size or 4 for size in shape))
    inputs = rng.integers(0, 11, shape) if name == "tokens" else rng.normal(size=shape).astype("float32")
    if not name.startswith("random"):
        model.compile(keras.optimizers.Adam(), "mse")
        model.optimizer.build(model.trainable_variables)
    (folder := folder / name).mkdir(parents=True)
    np.savez(folder / "expected.npz", inputs=inputs, outputs=np.asarray(model(inputs, training=False)))
    for file in ("model.keras", "model.h5"):
        model.save(str(folder / file))
    model.save_weights(str(folder / "model.weights.h5"))
    (folder / "model.json").write_text(model.to_json())


def refused_models(keras):
    k = keras.layers
    x, masked = keras.Input((4, 2), batch_size=2), keras.Input((4, 2))
    shared, tokens = k.Dense(2, name="culprit"), keras.Input((4,))

    def dense():
        return k.Dense(2)(x)

    class Dense(k.Dense):
        def call(self, inputs):
            return 2 * super().call(inputs)

    yield "lambda", x, k.Lambda(lambda y: 2 * y, name="culprit")(x)
    yield "branches", x, k.Add(name="culprit")([dense(), dense()])
    yield "outputs", x, [dense(), k.Dense(2, name="culprit")(x)]
    yield "shared", x, shared(shared(x))
    yield "masking", masked, k.LSTM(2)(k.Masking(name="culprit")(masked))
    yield "mask_zero", tokens, k.GRU(2)(k.Embedding(5, 2, mask_zero=True, name="culprit")(tokens))
    yield "stateful", x, k.LSTM(2, stateful=True, name="culprit")(x)
    yield "states", x, k.GRU(2, return_state=True, name="culprit")(x)[1]
    yield "training", x, k.Dropout(0.5, name="culprit")(dense(), training=True)
    yield "lookalike", x, Dense(2, name="culprit")(x)
    yield "lora", x, k.Dense(2, lora_rank=1, name="culprit")(x)
    yield "quantized", x, k.Dense(2, dtype="int8_from_float32", name="culprit")(x)


def main(folder, count, module):
    keras, folder = importlib.import_module(module), Path(folder)
    for index, model in enumerate((*chosen_models(keras), *random_models(keras, int(count)))):
        save(keras, folder / "good", *model, functional=index % 2 == 0)
    if module == "keras":
        (folder / "refused").mkdir()
        for name, x, y in refused_models(keras):
            keras.Model(x, y).save(folder / "refused" / f"{name}.keras")
        for policy in ("mixed_float16", "mixed_bfloat16", "float16", "bfloat16", "float64"):
            layer = keras.layers.Dense(1, dtype=policy, kernel_initializer=keras.initializers.Constant(1.5))
            keras.Sequential([keras.Input((2,)), layer]).save(folder / f"{policy}.keras")


if __name__ == "__main__":
    main(*sys.argv[1:])
