"""A cell's pointwise work as one call a step. NumPy cannot fuse, so the gates are worked on together and in place."""

from functools import partial

import numpy as np

from layerbench.impls.engine.backend import Array, Calls
from layerbench.impls.engine.cpu import sigmoid
from layerbench.impls.layers import RNN
from layerbench.impls.scan.step import Step, StepCell, StepGradient, split


class FusedCpuCell(StepCell):
    def __init__(self, layer: RNN, like: Array) -> None:
        self._cell, self._count = layer.cell, layer.gates
        # A sigmoid is a scaled tanh, so one tanh serves all four of an LSTM's gates.
        self._scale = np.repeat(np.array([0.5, 0.5, 1, 0.5], like.dtype), layer.hidden_size)
        self._shift = 1 - self._scale

    def forward(self, step: Step) -> Calls:
        yield partial(self._forward, step, split(step.gates, self._count))

    def backward(self, step: Step, gradient: StepGradient) -> Calls:
        yield partial(
            self._backward, step, gradient, split(step.gates, self._count), split(gradient.dgates, self._count)
        )

    def _forward(self, step: Step, parts: list[Array]) -> None:
        gates, recurrent, h = step.gates, step.recurrent, step.new[0]
        if step.input_bias is not None:
            gates += step.input_bias
        if step.recurrent_bias is not None:
            recurrent += step.recurrent_bias
        if self._cell == "gru":
            (r, z, n), width = parts, 2 * h.shape[1]
            both = gates[:, :width]
            sigmoid(both + recurrent[:, :width], both)
            if step.candidate is not None:
                step.candidate[...] = recurrent[:, width:]
            np.tanh(n + r * recurrent[:, width:], out=n)
            np.add(n, z * (step.old[0] - n), out=h)
        elif self._cell == "lstm":
            (i, f, g, o), c = parts, step.new[1]
            gates += recurrent
            gates *= self._scale
            np.tanh(gates, out=gates)
            gates *= self._scale
            gates += self._shift
            np.add(f * step.old[1], i * g, out=c)
            np.multiply(o, np.tanh(c), out=h)
        elif self._cell == "tanh":
            np.tanh(gates + recurrent, out=h)
        else:
            np.maximum(gates + recurrent, 0, out=h)
        if step.live is not None:
            for new, old in zip(step.new, step.old, strict=True):
                np.copyto(new, old, where=step.live == 0)

    def _backward(self, step: Step, gradient: StepGradient, parts: list[Array], dparts: list[Array]) -> None:
        dh, h, dgates = gradient.dstate[0] + gradient.dy, step.new[0], gradient.dgates
        direct: tuple[Array, ...] = (0,)
        if self._cell == "gru":
            (r, z, n), (dr, dz, dn) = parts, dparts
            direct = (dh * z,)
            np.multiply(dh - direct[0], 1 - n * n, out=dn)
            np.multiply(dn * step.candidate, r * (1 - r), out=dr)
            np.multiply(direct[0] * (step.old[0] - n), 1 - z, out=dz)
        elif self._cell == "lstm":
            (i, f, g, o), squashed = parts, np.tanh(step.new[1])
            dc = gradient.dstate[1] + dh * o * (1 - squashed * squashed)
            for out, a, b in zip(dparts, (dc, dc, dc, dh), (g, step.old[1], i, squashed), strict=True):
                np.multiply(a, b, out=out)
            dgates *= np.square(self._scale) - np.square(step.gates - self._shift)
            direct = (0, dc * f)
        else:
            np.multiply(dh, 1 - h * h if self._cell == "tanh" else h > 0, out=dgates)
        if step.live is not None:
            dgates *= step.live
        for carried, new in zip(gradient.dstate, direct, strict=True):
            np.copyto(carried, new, where=True if step.live is None else step.live != 0)
        if self._cell == "gru":
            gradient.drecurrent[...] = dgates
            gradient.drecurrent[:, -h.shape[1] :] *= parts[0]
