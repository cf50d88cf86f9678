"""Cells as a graph of single operations, each a kernel of its own."""

from collections.abc import Sequence

from layerbench.impls.engine.backend import Array, Backend, Calls, activation_pair
from layerbench.impls.layers import RNN, cell_activations
from layerbench.impls.scan.step import ResetFirstCell, Step, StepCell, StepGradient, split

TEMPORARIES = 4


class UnfusedCell(StepCell):
    """`temporaries` are (batch, hidden) each."""

    def __init__(self, backend: Backend, layer: RNN, temporaries: Sequence[Array]) -> None:
        self._do, self._cell, self._temporaries = backend.pointwise, layer.cell, temporaries
        (self._gate, self._gate_grad), (self._squash, self._squash_grad) = map(activation_pair, cell_activations(layer))

    def forward(self, step: Step) -> Calls:
        do = self._do
        for product, bias in ((step.gates, step.input_bias), (step.recurrent, step.recurrent_bias)):
            if bias is not None:
                yield do("add", product, product, bias)
        if self._cell == "lstm":
            yield from self._lstm(step)
        elif self._cell == "gru":
            yield from self._gru(step)
        else:
            yield do("add", step.gates, step.gates, step.recurrent)
            yield do(self._squash, step.new[0], step.gates)
        if step.live is not None:
            for new, old in zip(step.new, step.old, strict=True):
                yield do("select", new, step.live, new, old)

    def _lstm(self, step: Step) -> Calls:
        do, spare, (h, c), (i, f, g, o) = self._do, self._temporaries[0], step.new, split(step.gates, 4)
        yield do("add", step.gates, step.gates, step.recurrent)
        for gate in (i, f, o):
            yield do(self._gate, gate, gate)
        yield do(self._squash, g, g)
        yield do("multiply", c, f, step.old[1])
        yield do("multiply", spare, i, g)
        yield do("add", c, c, spare)
        yield do(self._squash, spare, c)
        yield do("multiply", h, o, spare)

    def _gru(self, step: Step) -> Calls:
        do, spare = self._do, self._temporaries[0]
        (r, z, n), (br, bz, bn) = split(step.gates, 3), split(step.recurrent, 3)
        for gate, recurrent in ((r, br), (z, bz)):
            yield do("add", gate, gate, recurrent)
            yield do(self._gate, gate, gate)
        if step.candidate is not None:
            yield do("copy", step.candidate, bn)
        yield do("multiply", spare, r, bn)
        yield do("add", n, n, spare)
        yield do(self._squash, n, n)
        yield do("subtract", spare, step.old[0], n)
        yield do("multiply", spare, z, spare)
        yield do("add", step.new[0], n, spare)

    def backward(self, step: Step, gradient: StepGradient) -> Calls:
        do, dh = self._do, self._temporaries[0]
        yield do("add", dh, gradient.dstate[0], gradient.dy)
        if step.live is not None:
            carried, spent = gradient.dstate[0], self._temporaries[1]
            yield do("multiply", dh, dh, step.live)
            # The gradient is left standing only for the sequences that have ended.
            yield do("multiply", spent, carried, step.live)
            yield do("subtract", carried, carried, spent)
        if self._cell == "lstm":
            yield from self._lstm_backward(step, gradient)
        elif self._cell == "gru":
            yield from self._gru_backward(step, gradient)
        else:
            yield do(self._squash_grad, gradient.dgates, dh, step.new[0])

    def _lstm_backward(self, step: Step, gradient: StepGradient) -> Calls:
        do, (dh, dc, squashed, spare), carried = self._do, self._temporaries, gradient.dstate[1]
        (i, f, g, o), (di, df, dg, d_o) = split(step.gates, 4), split(gradient.dgates, 4)
        yield do(self._squash, squashed, step.new[1])
        yield do("multiply", dc, dh, o)
        yield do(self._squash_grad, dc, dc, squashed)
        yield do("add", dc, dc, carried)
        if step.live is not None:
            yield do("multiply", dc, dc, step.live)
        for out, gate, a, b in ((di, i, dc, g), (df, f, dc, step.old[1]), (dg, g, dc, i), (d_o, o, dh, squashed)):
            yield do("multiply", spare, a, b)
            yield do(self._squash_grad if gate is g else self._gate_grad, out, spare, gate)
        yield do("multiply", carried if step.live is None else dc, dc, f)
        if step.live is not None:
            yield do("select", carried, step.live, dc, carried)

    def _gru_backward(self, step: Step, gradient: StepGradient) -> Calls:
        do, (dh, direct, spare, _), carried = self._do, self._temporaries, gradient.dstate[0]
        (r, z, n), (dr, dz, dn) = split(step.gates, 3), split(gradient.dgates, 3)
        dbr, dbz, dbn = split(gradient.drecurrent, 3)
        direct = carried if step.live is None else direct
        yield do("multiply", direct, dh, z)
        yield do("subtract", spare, dh, direct)
        yield do(self._squash_grad, dn, spare, n)
        yield do("multiply", dbn, dn, r)
        yield do("multiply", spare, dn, step.candidate)
        yield do(self._gate_grad, dr, spare, r)
        yield do("subtract", spare, step.old[0], n)
        yield do("multiply", spare, spare, dh)
        yield do(self._gate_grad, dz, spare, z)
        yield do("copy", dbr, dr)
        yield do("copy", dbz, dz)
        if step.live is not None:
            yield do("add", carried, carried, direct)


class UnfusedResetFirst(UnfusedCell, ResetFirstCell):
    def reset(self, step: Step) -> Calls:
        do, (r, z, _), (br, bz, _) = self._do, split(step.gates, 3), split(step.recurrent, 3)
        for bias in (step.input_bias, step.recurrent_bias):
            if bias is not None:
                yield do("add", step.gates, step.gates, bias)
        for gate, recurrent in ((r, br), (z, bz)):
            yield do("add", gate, gate, recurrent)
            yield do(self._gate, gate, gate)
        yield do("multiply", step.candidate, r, step.old[0])

    def forward(self, step: Step) -> Calls:
        do, spare, (_, z, n), (h,) = self._do, self._temporaries[0], split(step.gates, 3), step.new
        yield do("add", n, n, split(step.recurrent, 3)[2])
        yield do(self._squash, n, n)
        yield do("subtract", spare, step.old[0], n)
        yield do("multiply", spare, z, spare)
        yield do("add", h, n, spare)
        if step.live is not None:
            yield do("select", h, step.live, h, step.old[0])

    def _gru_backward(self, step: Step, gradient: StepGradient) -> Calls:
        do, (dh, direct, spare, _), carried = self._do, self._temporaries, gradient.dstate[0]
        (_, z, n), (_, dz, dn) = split(step.gates, 3), split(gradient.dgates, 3)
        direct = carried if step.live is None else direct
        yield do("multiply", direct, dh, z)
        yield do("subtract", spare, dh, direct)
        yield do(self._squash_grad, dn, spare, n)
        yield do("subtract", spare, step.old[0], n)
        yield do("multiply", spare, spare, dh)
        yield do(self._gate_grad, dz, spare, z)
        if step.live is not None:
            yield do("add", carried, carried, direct)

    def reset_backward(self, step: Step, gradient: StepGradient, dreset: Array) -> Calls:
        do, spare, r, carried = self._do, self._temporaries[0], split(step.gates, 3)[0], gradient.dstate[0]
        yield do("multiply", spare, dreset, step.old[0])
        yield do(self._gate_grad, split(gradient.dgates, 3)[0], spare, r)
        yield do("multiply", spare, dreset, r)
        yield do("add", carried, carried, spare)
