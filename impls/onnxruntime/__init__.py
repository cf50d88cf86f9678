"""ONNX Runtime, for inference: the network as an ONNX graph whose weights are constants, with every optimisation on.

Start with the `OnnxRuntime` class below. graph.py builds the graph, and nodes.py has each layer's nodes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime

from layerbench.impls.base import Arrays, Implementation, Prepared, Problem
from layerbench.impls.dtypes import ITEM_BYTES, STORED_AS, host_type
from layerbench.impls.layers import RNN
from layerbench.impls.notes import GRAPH_NEEDS_GPU, TF32_NEEDS_GPU, Note
from layerbench.impls.onnx_providers import provider_notes
from layerbench.impls.onnxruntime.graph import Model, build_model
from layerbench.impls.tuning.device_lock import alone

MAX_WEIGHT_BYTES = 2_000_000_000
"""A protocol buffer holds under 2 GiB."""
WARM_UP_STEPS = 3
"""In these, cuDNN's plans are timed, and then any CUDA graph is captured."""


@dataclass(frozen=True)
class OnnxRuntime(Implementation):
    """`graph` replays the step from a CUDA graph. `nhwc` has the CUDA provider put channels last, and is autotuned."""

    supports_branches = True

    graph: bool = False
    nhwc: bool = False

    def unsupported(self, problem: Problem) -> str | None:
        if problem.training:
            return Note("mode", "ONNX Runtime runs only inference.", "Try mode=forward.")
        if problem.dtype in ("fp64", "bf16"):
            return Note("dtype", f"ONNX Runtime lacks most ops in {problem.dtype}.", "Try dtype=fp32 or dtype=fp16.")
        if problem.device == "cpu" and (problem.dtype == "tf32" or self.graph):
            return GRAPH_NEEDS_GPU if self.graph else TF32_NEEDS_GPU
        for layer in problem.network.layers:
            if isinstance(layer, RNN) and (lacking := "skip input" if layer.skip_input else layer.departure):
                return Note("layer", f"Our ONNX graphs have no {lacking}.", "Try impl=jax or impl=scan.")
        values = sum(np.prod(shape, dtype=float) for shape in problem.network.weight_shapes().values())
        if values * ITEM_BYTES[problem.dtype] > MAX_WEIGHT_BYTES:
            return Note("size", "An ONNX graph holds at most 2 GB of weights.", "Try a smaller size.")
        return None

    def candidates(self, problem: Problem) -> Sequence[Mapping[str, Any]]:
        return [{"nhwc": False}, {"nhwc": True}] if problem.network.convolves and problem.device == "gpu" else ()

    def prepare(self, problem: Problem) -> Prepared:
        cuda = {"use_tf32": problem.dtype == "tf32", "enable_cuda_graph": self.graph, "prefer_nhwc": self.nhwc}
        on_gpu = ("CUDAExecutionProvider", {key: int(value) for key, value in cuda.items()})
        return _Session(problem, on_gpu if problem.device == "gpu" else "CPUExecutionProvider")


class _Session(Prepared):
    """The inputs and the outputs are bound to buffers on the device, so that a step neither allocates nor copies."""

    def __init__(self, problem: Problem, provider: Any) -> None:
        self._problem, self._providers = problem, [provider]
        self._device = "cuda" if problem.device == "gpu" else "cpu"
        self._types = dict.fromkeys(problem.integer_inputs(), "int32")
        # So that the time to make a session counts as compiling. Equal constants would be merged.
        shapes = problem.network.weight_shapes()
        self._open({name: np.broadcast_to(1.0 + index, shape) for index, (name, shape) in enumerate(shapes.items())})

    def _open(self, weights: Arrays) -> None:
        self._session: Any = None
        self._binding: Any = None
        self._weights, self._buffers = weights, dict[str, Any]()
        options = onnxruntime.SessionOptions()
        if self._device == "cuda":
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        content, self._model = build_model(self._problem, weights)
        self._session = onnxruntime.InferenceSession(content, options, self._providers, enable_fallback=False)
        self._notes = provider_notes(self._session, self._providers)
        self._binding = self._session.io_binding()
        self._bind(self._model)
        if self._device == "cuda":
            with alone():
                for _ in range(WARM_UP_STEPS):
                    self.step()
                self.wait()

    def _type(self, name: str) -> str:
        return self._types.get(name, STORED_AS[self._problem.dtype])

    def _bind(self, model: Model) -> None:
        for ports, bind in ((model.inputs, "bind_ortvalue_input"), (model.outputs, "bind_ortvalue_output")):
            for name, value in ports.items():
                zeros = np.zeros(value.held_shape, self._type(name))
                self._buffers[name] = onnxruntime.OrtValue.ortvalue_from_numpy(zeros, self._device, 0)
                getattr(self._binding, bind)(value.name, self._buffers[name])

    def load(self, weights: Arrays, inputs: Arrays) -> None:
        # Only as constants can the weights be packed, and batch norm be folded into them.
        if not all(np.array_equal(values, self._weights[name]) for name, values in weights.items()):
            self._open(dict(weights))
        for name, value in self._model.inputs.items():
            self._buffers[name].update_inplace(
                np.array(inputs[name].transpose(value.order), self._type(name), order="C")
            )
        self._binding.synchronize_inputs()

    def step(self) -> None:
        self._session.run_with_iobinding(self._binding)

    def wait(self) -> None:
        if self._device == "cuda":
            self._binding.synchronize_outputs()

    def results(self) -> Arrays:
        wide = host_type(self._problem.dtype)
        return {
            name: np.array(self._buffers[name].numpy(), wide).transpose(np.argsort(value.order))
            for name, value in self._model.outputs.items()
        }

    def notes(self) -> Sequence[str]:
        widened = self._problem.dtype == "fp16" and self._device == "cpu"
        return self._notes + [Note("precision", "On most CPUs, ONNX Runtime computes fp16 in float32.")] * widened
