"""A cell's pointwise work as one kernel a step."""

from pathlib import Path

from layerbench.impls.engine.backend import Array, Calls
from layerbench.impls.engine.gpu import GpuBackend
from layerbench.impls.engine.nvrtc import CELL_CODES
from layerbench.impls.layers import Cell
from layerbench.impls.scan.step import Step, StepCell, StepGradient

SOURCE = Path(__file__).with_name("cells.cu")


def _pair(state: tuple[Array, ...]) -> tuple[Array, Array | None]:
    return state[0], state[1] if len(state) > 1 else None


class FusedGpuCell(StepCell):
    def __init__(self, backend: GpuBackend, cell: Cell, training: bool) -> None:
        self._each, self._training = backend.each, training
        self._kernels = backend.module(SOURCE, {"CELL": CELL_CODES[cell]})

    def forward(self, step: Step) -> Calls:
        h = step.new[0]
        products = (step.gates, step.recurrent, step.input_bias, step.recurrent_bias)
        states = (*_pair(step.old), *_pair(step.new), step.candidate, step.live)
        yield self._each(self._kernels["cell_forward"], h.size, h.shape[1], self._training, *products, *states)

    def backward(self, step: Step, gradient: StepGradient) -> Calls:
        h, dy = step.new[0], gradient.dy
        saved = (step.gates, *_pair(step.old), _pair(step.new)[1], step.candidate, step.live)
        gradients = (dy, dy.strides[0] // dy.itemsize, *_pair(gradient.dstate), gradient.dgates, gradient.drecurrent)
        yield self._each(self._kernels["cell_backward"], h.size, h.shape[1], *saved, *gradients)
