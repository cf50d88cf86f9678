"""PyTorch: its own modules and autograd, run eagerly or replayed from a CUDA graph."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from layerbench.impls.base import GRAD, Arrays, Implementation, Prepared, Problem, Unsupported
from layerbench.impls.dtypes import DType, HostArray, host_type
from layerbench.impls.layers import Shape, prefixed, under
from layerbench.impls.torch.rnn import Packing, Recurrent

Named = dict[str, Tensor]
TYPES: dict[DType, torch.dtype] = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "tf32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}
SEQUENCES = {"x", "y", "targets", GRAD + "x", GRAD + "y"}
WARM_UP_STEPS = 3


@dataclass(frozen=True)
class Torch(Implementation):
    """`graph` captures the whole step, update included, in a CUDA graph."""

    graph: bool = False

    def unsupported(self, problem: Problem) -> str | None:
        if problem.device == "cpu" and problem.dtype == "tf32":
            return "TF32 exists only on a GPU. Try dtype=fp32."
        if problem.device == "cpu" and self.graph:
            return "A CUDA graph needs a GPU. Try impl.graph=false."
        if any(layer.skip_input for layer in problem.network.layers):
            return "PyTorch's RNNs have no skip input. Try impl=jax or impl=cudnn."
        return None

    def prepare(self, problem: Problem) -> Prepared:
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = problem.dtype == "tf32"
        torch.manual_seed(problem.seed)
        return _Modules(problem, self.graph)


class _Modules(Prepared):
    def __init__(self, problem: Problem, graph: bool) -> None:
        network, dtype = problem.network, TYPES[problem.dtype]
        device = torch.device("cuda" if problem.device == "gpu" else "cpu")
        self._problem, self._wide = problem, torch.promote_types(dtype, torch.float32)
        self._packing = None if network.lengths is None else Packing(network.lengths, network.input_shape[0])
        self._layers = {
            prefix: Recurrent(layer, shape, dtype, device, problem.training) for prefix, layer, shape in network.walk()
        }
        self._weights = {
            prefix + name: weight for prefix, layer in self._layers.items() for name, weight in layer.weights.items()
        }
        self._inputs = {
            name: torch.zeros(self._shape(name, shape), dtype=self._wide if name == "targets" else dtype, device=device)
            for name, shape in problem.input_shapes().items()
            if name != "learning_rate"
        }
        self._sources = dict(self._weights)
        if problem.mode == "forward_backward":
            self._sources |= {name: self._inputs[name].requires_grad_() for name in network.input_shapes()}
        # The step's loss is a mean over the real rows only; `results` adds the padding, where y is zero.
        self._real_share = math.prod(self._shape("y", network.output_shape)) / math.prod(network.output_shape)
        self._padding_loss = 0.0
        self._loss_gradient = torch.tensor(problem.loss_scale * self._real_share, dtype=self._wide, device=device)
        self._rate = 0.0
        # A graph would freeze a Python number, so it reads the rate from the device.
        self._device_rate = torch.zeros((), dtype=dtype, device=device) if graph else None
        self._results: Named = {}
        if problem.device == "gpu":
            # Flattening held the weights twice for a moment, which is no part of a step.
            torch.cuda.reset_peak_memory_stats()
        self._graph = self._capture() if graph else None

    def _shape(self, name: str, shape: Shape) -> Shape:
        return shape if self._packing is None else self._packing.shape(shape, name in SEQUENCES)

    def _capture(self) -> torch.cuda.CUDAGraph:
        side = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
        # What is set up on first use, such as cuDNN's dropout state, cannot be set up during capture.
        with torch.cuda.stream(side):
            for _ in range(WARM_UP_STEPS):
                self._work()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        try:
            # The outer context restores the stream, which a failed capture does not.
            with torch.cuda.stream(side), torch.cuda.graph(graph, stream=side):
                self._results = self._work()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise Unsupported(f"PyTorch cannot capture this step ({cause}). Try impl.graph=false.") from error
        return graph

    def _work(self) -> Named:
        # A stored bound method would be a cycle, whose collection could destroy this graph during a later capture.
        results: Named = getattr(self, "_" + self._problem.mode)()
        return results

    def _outputs(self) -> Named:
        x = self._inputs["x"]
        states: Named = {}
        for prefix, layer in self._layers.items():
            outputs = layer(x, under(prefix, self._inputs), self._packing)
            x = outputs.pop("y")
            states |= prefixed(prefix, outputs)
        return {"y": x} | states

    def _forward(self) -> Named:
        with torch.inference_mode():
            return self._outputs()

    def _forward_backward(self) -> Named:
        outputs = self._outputs()
        given = [self._inputs[GRAD + name] for name in outputs]
        gradients = torch.autograd.grad(list(outputs.values()), list(self._sources.values()), given)
        results = {name: output.detach() for name, output in outputs.items()}
        return results | {GRAD + name: gradient for name, gradient in zip(self._sources, gradients, strict=True)}

    def _train_step(self) -> Named:
        weights = list(self._weights.values())
        loss = torch.nn.functional.mse_loss(self._outputs()["y"].to(self._wide), self._inputs["targets"])
        gradients = torch.autograd.grad(loss, weights, self._loss_gradient)
        with torch.no_grad():
            if self._device_rate is None:
                # The call that torch.optim.SGD makes, without the optimizer's bookkeeping.
                torch._foreach_add_(weights, gradients, alpha=-self._rate)
            else:
                for weight, gradient in zip(weights, gradients, strict=True):
                    weight.addcmul_(gradient, self._device_rate, value=-1)
        return {"loss": loss.detach()} | self._weights

    def load(self, weights: Arrays, inputs: Arrays) -> None:
        for name, weight in self._weights.items():
            _fill(weight, weights[name].T)
        for name, tensor in self._inputs.items():
            values = inputs[name]
            _fill(tensor, values if self._packing is None else self._packing.pack(values, name in SEQUENCES))
        if self._problem.mode == "train_step":
            self._rate = float(inputs["learning_rate"]) / self._problem.loss_scale
            if self._device_rate is not None:
                self._device_rate.fill_(self._rate)
            if self._packing is not None:
                padding = self._packing.padding(inputs["targets"])
                self._padding_loss = np.square(padding, dtype=np.float64).sum() / inputs["targets"].size
        self.wait()

    def step(self) -> None:
        if self._graph is not None:
            self._graph.replay()
        else:
            self._results = {}  # Or two steps' results would be alive at once.
            self._results = self._work()

    def wait(self) -> None:
        if self._problem.device == "gpu":
            torch.cuda.synchronize()

    def results(self) -> Arrays:
        return {name: self._canonical(name, tensor) for name, tensor in self._results.items()}

    def _canonical(self, name: str, tensor: Tensor) -> HostArray:
        values: HostArray = tensor.detach().cpu().to(self._wide, copy=True).numpy()
        if name == "loss":
            return np.array(values * self._real_share + self._padding_loss, host_type(self._problem.dtype))
        if name.removeprefix(GRAD) in self._weights:
            return values.T
        return values if self._packing is None else self._packing.unpack(values, name in SEQUENCES)

    def notes(self) -> Sequence[str]:
        notes = [note for layer in self._layers.values() for note in layer.notes]
        if self._packing is not None:
            notes.append("Sequences are packed before the timed step, and unpacked after it.")
        return list(dict.fromkeys(notes))


def _fill(tensor: Tensor, values: HostArray) -> None:
    # Converting on the host keeps a temporary copy out of the GPU's peak.
    tensor.detach().copy_(torch.from_numpy(np.array(values, order="C")).to(tensor.dtype))
