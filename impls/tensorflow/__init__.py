"""TensorFlow: Keras's RNNs and `tf.nn`'s fused ops, with the whole step in one `tf.function`.

Start with the `TensorFlow` class below. Each layer is run by a `TfPart` (part.py), which by_layer.py builds.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf

from layerbench.impls.base import GRAD, Arrays, Implementation, Prepared, Problem
from layerbench.impls.dtypes import STORED_AS, HostArray, host_type
from layerbench.impls.folding import Folding
from layerbench.impls.layers import RNN, Flow, Shape, prefixed, under
from layerbench.impls.layouts import sequence_names, swapped
from layerbench.impls.notes import TF32_NEEDS_GPU, Note
from layerbench.impls.scopes import scoped
from layerbench.impls.tensorflow.by_layer import make_parts
from layerbench.impls.tensorflow.part import Tensor, TfPart, summed_rows
from layerbench.impls.tensorflow.placement import host_notes

Named = dict[str, Tensor]


@dataclass(frozen=True)
class TensorFlow(Implementation):
    """`xla` compiles the step with XLA, which rules out cuDNN's RNN kernels."""

    supports_resets_and_masks = supports_branches = True

    xla: bool = False

    def unsupported(self, problem: Problem) -> str | None:
        if problem.device == "cpu" and problem.dtype == "tf32":
            return TF32_NEEDS_GPU
        if any(isinstance(layer, RNN) and layer.skip_input for layer in problem.network.layers):
            return Note("layer", "Keras's RNNs have no skip input.", "Try impl=jax or impl=cudnn.")
        return None

    def prepare(self, problem: Problem) -> Prepared:
        if (backend := keras.backend.backend()) != "tensorflow":
            raise RuntimeError(f"Keras is running on {backend}. Set KERAS_BACKEND=tensorflow.")
        # Told to use a GPU that it cannot see, TensorFlow would use the CPU without a word.
        if problem.device == "gpu" and not tf.config.list_logical_devices("GPU"):
            raise RuntimeError("TensorFlow sees no GPU. Try device=cpu, or `layerbench doctor` for the cause.")
        # Some bf16 ops, cuDNN's RNNs among them, compute in float32. TF32 is on by default, and is finer than bf16.
        tf.config.experimental.enable_tensor_float_32_execution(problem.dtype in ("tf32", "bf16"))
        return _Function(problem, self.xla)


class _Function(Prepared):
    def __init__(self, problem: Problem, xla: bool) -> None:
        self._folding = Folding(problem)
        problem = self._folding.problem
        network, dtype = problem.network, STORED_AS[problem.dtype]
        self._problem, self._device = problem, f"/{problem.device.upper()}:0"
        self._wide = tf.as_dtype(host_type(problem.dtype))
        self._results: Named = {}
        # XLA generates its own kernels.
        self._may_leave_gpu = problem.device == "gpu" and not xla
        self._sequences, self._integers = sequence_names(network), problem.integer_inputs()
        with tf.device(self._device):
            self._parts = make_parts(problem, xla)
            self._weights = [(prefix, weight) for prefix, part in self._parts.items() for weight in part.weights]
            self._statistics = [
                (prefix, statistic)
                for prefix, part in self._parts.items()
                if isinstance(part, TfPart)
                for statistic in part.statistics
            ]
            # With its inputs in variables, a call has no arguments to check and convert.
            self._inputs = {
                name: self._input_variable(name, shape)
                for name, shape in problem.input_shapes().items()
                if name != "learning_rate"
            }
            self._rate = tf.Variable(tf.zeros((), dtype), trainable=False)
        with warnings.catch_warnings():
            # Keras warns that a layer does not pass its mask on, but each layer is handed the mask.
            warnings.filterwarnings("ignore", ".*does not support masking")
            self._function = tf.function(self._work, jit_compile=xla, autograph=False).get_concrete_function()

    def _input_variable(self, name: str, shape: Shape) -> Tensor:
        # TensorFlow keeps int32 variables on the host.
        dtype = "int64" if name in self._integers else STORED_AS[self._problem.dtype]
        return tf.Variable(tf.zeros(swapped(shape) if name in self._sequences else shape, dtype), trainable=False)

    def _swap(self, name: str, values: HostArray) -> HostArray:
        """Between time first and Keras's batch first, either way. Its users hold their data so, and pay nothing."""
        return values.swapaxes(0, 1) if name in self._sequences else values

    def _work(self) -> Named:
        with tf.device(self._device):
            inputs = {name: variable.value() for name, variable in self._inputs.items()}
            results: Named = getattr(self, "_" + self._problem.mode)(inputs)
            return results

    def _forward(self, inputs: Named) -> Named:
        network = self._problem.network_before_loss
        states: Named = {}
        mask = None if network.lengths is None else tf.sequence_mask(network.lengths, network.input_shape[0])

        def apply(index: int, given: Sequence[Tensor]) -> Tensor:
            part = self._parts.get(prefix := f"{index}.")
            if part is None:
                # The RNN before it has done its work.
                return given[0]
            if isinstance(part, TfPart):
                return part(*given)
            outputs = part(given[0], under(prefix, inputs), mask if network.lengths_at(index) else None)
            y = outputs.pop("y")
            states.update(prefixed(prefix, outputs))
            return y

        return {"y": Flow(network.sources)(inputs["x"], scoped(apply, tf.name_scope))} | states

    def _forward_backward(self, inputs: Named) -> Named:
        given = {name: inputs[name] for name in self._problem.network.input_shapes() if name not in self._integers}
        with tf.GradientTape() as tape:
            tape.watch(given)
            outputs = self._forward(inputs)
        of_inputs, of_weights = tape.gradient(
            list(outputs.values()),
            (given, [weight.variable for _, weight in self._weights]),
            [inputs[GRAD + name] for name in outputs],
        )
        return outputs | prefixed(GRAD, of_inputs) | {"weight_gradients": [summed_rows(one) for one in of_weights]}

    def _loss(self, y: Tensor, targets: Tensor) -> Tensor:
        if self._problem.loss == "cross_entropy":
            return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(targets, y))
        return tf.reduce_mean(tf.math.squared_difference(y, tf.cast(targets, self._wide)))

    def _train_step(self, inputs: Named) -> Named:
        with tf.GradientTape() as tape:
            loss = self._loss(tf.cast(self._forward(inputs)["y"], self._wide), inputs["targets"])
        scale = tf.constant(self._problem.loss_scale, self._wide)
        gradients = tape.gradient(loss, [weight.variable for _, weight in self._weights], scale)
        for (_, weight), gradient in zip(self._weights, gradients, strict=True):
            weight.descend(gradient, self._rate.value())
        return {"loss": loss}

    def load(self, weights: Arrays, inputs: Arrays) -> None:
        self._results, weights = {}, self._folding(weights)
        with tf.device(self._device):
            for prefix, weight in [*self._weights, *self._statistics]:
                weight.load(under(prefix, weights))
            for name, variable in self._inputs.items():
                variable.assign(self._swap(name, inputs[name]).astype(variable.dtype.as_numpy_dtype, order="C"))
            if self._problem.mode == "train_step":
                rate = np.array(inputs["learning_rate"] / self._problem.loss_scale)
                self._rate.assign(rate.astype(self._rate.dtype.as_numpy_dtype))
        self.wait()

    def step(self) -> None:
        self._results = {}  # Or two steps' results would be alive at once.
        self._results = self._function()

    def wait(self) -> None:
        # On a CPU the call itself waits.
        if self._problem.device == "gpu":
            with tf.device(self._device):
                tf.raw_ops.SyncDevice()

    def _host(self, tensor: Tensor) -> HostArray:
        return np.array(tensor.numpy(), host_type(self._problem.dtype))

    def results(self) -> Arrays:
        tensors = dict(self._results)
        gradients = tensors.pop("weight_gradients", ())
        results = {name: self._swap(name, self._host(tensor)) for name, tensor in tensors.items()}
        for index, (prefix, weight) in enumerate(self._weights):
            if self._problem.mode == "forward_backward":
                results |= prefixed(GRAD + prefix, weight.unload_gradient(self._host(gradients[index])))
            elif self._problem.mode == "train_step":
                results |= prefixed(prefix, weight.unload(self._host(weight.variable)))
        if self._problem.mode == "train_step":
            for prefix, statistic in self._statistics:
                results |= prefixed(prefix, statistic.unload(self._host(statistic.variable)))
        return results

    def notes(self) -> Sequence[str]:
        notes = [note for part in self._parts.values() for note in part.notes]
        return list(dict.fromkeys(notes + (host_notes(self._function.graph) if self._may_leave_gpu else [])))
