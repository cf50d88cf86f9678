"""Functions on TensorFlow's tensors, and the base of a Keras model on that backend."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from layerbench.harness.subjects.adapters.base import Adapter, Factors, Input, Named, Seeds, Step
from layerbench.harness.subjects.trees import leaves
from layerbench.impls.base import GRAD, Device
from layerbench.impls.dtypes import HostArray

TF32 = tf.config.experimental


@contextmanager
def _tf32(enabled: bool) -> Iterator[None]:
    before = TF32.tensor_float_32_execution_enabled()
    TF32.enable_tensor_float_32_execution(enabled)
    try:
        yield
    finally:
        TF32.enable_tensor_float_32_execution(before)


class TensorFlow(Adapter):
    name = "tensorflow"
    modules = ("tensorflow",)

    def is_array(self, value: Any) -> bool:
        return isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value)

    def on_gpu(self, array: Any) -> bool:
        return "GPU" in array.device

    def devices(self) -> tuple[Device, ...]:
        return ("cpu", "gpu") if tf.config.list_physical_devices("GPU") else ("cpu",)

    def as_input(self, array: Any) -> Input:
        return Input.of(self.to_host(array), array.dtype.name, range(array.ndim, 0, -1))

    def bring_home(self, model: Any, run_recipe: Callable[[Any], Any]) -> Any:
        with _tf32(now := TF32.tensor_float_32_execution_enabled()):
            fast, chosen = run_recipe(model), TF32.tensor_float_32_execution_enabled()
        return fast if chosen == now else _tf32(chosen)(lambda *args, **kwargs: fast(*args, **kwargs))

    def keeping_settings(self) -> Any:
        return _tf32(TF32.tensor_float_32_execution_enabled())

    def to_host(self, array: Any) -> HostArray:
        return np.asarray(array.numpy(), np.float32 if array.dtype == tf.bfloat16 else None)

    def place(self, values: HostArray, like: Input, dtype: str, on_gpu: bool) -> Any:
        with tf.device("GPU:0" if on_gpu else "CPU:0"):
            return tf.identity(np.array(values, tf.as_dtype(dtype).as_numpy_dtype))

    def refill(self, array: Any, values: HostArray) -> Any:
        with tf.device(array.device):
            return tf.identity(np.array(values, array.dtype.as_numpy_dtype))

    def forward_backward(self, call: Callable[..., Any], parameters: Named, wanted: list[str], seeds: Seeds) -> Step:
        # A tape in eager mode would add Python's time to every step, so a skilled user would always trace this.
        @tf.function(autograph=False)  # type: ignore[untyped-decorator]
        def both(arrays: Named) -> Named:
            sources = {name: arrays[name] for name in wanted} | parameters
            with tf.GradientTape() as tape:
                tape.watch([arrays[name] for name in wanted])
                outputs = {name: one for name, one in leaves(call(arrays), "y") if isinstance(one, tf.Tensor)}
            ends = {name: one for name, one in outputs.items() if one.dtype.is_floating or one.dtype.is_complex}
            starts = [
                tf.cast(seeds(name, tuple(one.shape), one.dtype.is_complex), one.dtype) for name, one in ends.items()
            ]
            gradients = tape.gradient([*ends.values()], sources, starts, unconnected_gradients="zero")
            return outputs | {GRAD + name: tf.convert_to_tensor(one) for name, one in gradients.items()}

        return lambda arrays: (None, both(arrays))

    def wait(self, outputs: Any, on_gpu: bool) -> None:
        if on_gpu:
            tf.test.experimental.sync_devices()

    def perturb(self, parameters: Named, factors: Factors) -> None:
        for name, parameter in parameters.items():
            parameter.assign(parameter * tf.cast(factors(name, tuple(parameter.shape)), parameter.dtype))
