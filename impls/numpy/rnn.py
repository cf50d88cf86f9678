"""The RNN formulas, written plainly. `xp` is NumPy, or CuPy when a large reference is worked out on the GPU."""

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from layerbench.impls.layers import RNN, Cell, prefixed, under, weight_prefix

Array = Any
Named = dict[str, Array]
State = tuple[Array, ...]
# From the new state's gradient: the gradients of a, of b, and of the old state apart from its path through b.
CellBackward = Callable[[State], tuple[Array, Array, State]]


def _sigmoid(xp: ModuleType, x: Array) -> Array:
    return 0.5 * xp.tanh(0.5 * x) + 0.5


def _lstm(xp: ModuleType, a: Array, b: Array, state: State) -> tuple[State, CellBackward]:
    i, f, g, o = xp.split(a + b, 4, axis=1)
    i, f, g, o = _sigmoid(xp, i), _sigmoid(xp, f), xp.tanh(g), _sigmoid(xp, o)
    c = f * state[1] + i * g
    squashed = xp.tanh(c)

    def backward(gradient: State) -> tuple[Array, Array, State]:
        dh, dc = gradient
        dc = dc + dh * o * (1 - squashed * squashed)
        parts = [dc * g * i * (1 - i), dc * state[1] * f * (1 - f), dc * i * (1 - g * g), dh * squashed * o * (1 - o)]
        da = xp.concatenate(parts, axis=1)
        return da, da, (0.0, dc * f)

    return (o * squashed, c), backward


def _gru(xp: ModuleType, a: Array, b: Array, state: State) -> tuple[State, CellBackward]:
    (ar, az, an), (br, bz, bn) = xp.split(a, 3, axis=1), xp.split(b, 3, axis=1)
    r, z = _sigmoid(xp, ar + br), _sigmoid(xp, az + bz)
    n = xp.tanh(an + r * bn)

    def backward(gradient: State) -> tuple[Array, Array, State]:
        (dh,) = gradient
        dn = dh * (1 - z) * (1 - n * n)
        dr, dz = dn * bn * r * (1 - r), dh * (state[0] - n) * z * (1 - z)
        return xp.concatenate([dr, dz, dn], axis=1), xp.concatenate([dr, dz, dn * r], axis=1), (dh * z,)

    return ((1 - z) * n + z * state[0],), backward


def _ungated(xp: ModuleType, cell: Cell, total: Array, flip_within: float) -> tuple[State, CellBackward]:
    h = xp.tanh(total) if cell == "tanh" else xp.maximum(total, 0)

    def backward(gradient: State) -> tuple[Array, Array, State]:
        slope = 1 - h * h if cell == "tanh" else (total > 0) ^ (abs(total) < flip_within)
        da = gradient[0] * slope
        return da, da, (0.0,)

    return (h,), backward


def _step(
    xp: ModuleType, cell: Cell, a: Array, b: Array, state: State, flip_within: float
) -> tuple[State, CellBackward]:
    if cell == "lstm":
        return _lstm(xp, a, b, state)
    if cell == "gru":
        return _gru(xp, a, b, state)
    return _ungated(xp, cell, a + b, flip_within)


class _Direction:
    """One direction of one stacked layer, run on construction."""

    def __init__(self, stack: "Stack", weights: Named, x: Array, state: State, reverse: bool) -> None:
        xp, layer, live = stack.xp, stack.layer, stack.live
        self.stack, self.weights, self.rows = stack, weights, x.reshape(-1, x.shape[2])
        self.order = range(len(x))[:: -1 if reverse else 1]
        self.tape: dict[int, tuple[Array, CellBackward]] = {}
        a = self.rows @ weights["input_kernel"] if "input_kernel" in weights else xp.tile(self.rows, layer.gates)
        a = (a + weights.get("input_bias", 0.0)).reshape(*x.shape[:2], -1)
        self.y = xp.empty((*x.shape[:2], layer.hidden_size), x.dtype)
        for t in self.order:
            b = state[0] @ weights["recurrent_kernel"] + weights.get("recurrent_bias", 0.0)
            new, backward = _step(xp, layer.cell, a[t], b, state, stack.flip_within)
            if stack.training:
                self.tape[t] = state[0], backward
            self.y[t] = new[0] if live is None else new[0] * live[t]
            state = new if live is None else tuple(xp.where(live[t], n, s) for n, s in zip(new, state, strict=True))
        self.final = state

    def backward(self, dy: Array, gradient: State) -> tuple[Array, State, Named]:
        """The gradients of the input, the initial state and the weights."""
        xp, live, weights = self.stack.xp, self.stack.live, self.weights
        da, db = (xp.empty((*dy.shape[:2], weights["recurrent_kernel"].shape[1]), dy.dtype) for _ in "ab")
        for t in reversed(self.order):
            total = (gradient[0] + dy[t], *gradient[1:])
            da[t], db[t], direct = self.tape[t][1](total if live is None else tuple(g * live[t] for g in total))
            old = (direct[0] + db[t] @ weights["recurrent_kernel"].T, *direct[1:])
            gradient = (
                old if live is None else tuple(xp.where(live[t], o, g) for o, g in zip(old, gradient, strict=True))
            )
        da, db = da.reshape(len(self.rows), -1), db.reshape(len(self.rows), -1)
        previous = xp.concatenate([self.tape[t][0] for t in range(len(dy))])
        gradients = {"recurrent_kernel": previous.T @ db, "input_bias": da.sum(0), "recurrent_bias": db.sum(0)}
        if "input_kernel" in weights:
            gradients["input_kernel"], dx = self.rows.T @ da, da @ weights["input_kernel"].T
        else:
            dx = da.reshape(len(da), self.stack.layer.gates, -1).sum(1)
        return dx.reshape(*dy.shape[:2], -1), gradient, {name: gradients[name] for name in weights}


class Stack:
    """One pass through an `RNN`: `forward`, and then `backward` if `training`.

    `flip_within` makes the backward pass treat each ReLU whose input is that near zero as if it had the other sign.
    """

    def __init__(self, xp: ModuleType, layer: RNN, training: bool, flip_within: float = 0.0) -> None:
        self.xp, self.layer, self.training, self.flip_within = xp, layer, training, flip_within
        self.live: Array | None = None
        self._passes: list[list[_Direction]] = []
        self._masks: Mapping[int, Array] = {}

    def forward(self, weights: Named, inputs: Named, lengths: Array | None, masks: Mapping[int, Array]) -> Named:
        """`x` and any initial states -> `y` and the final states. `masks[depth]` is dropout on that layer's input."""
        xp, layer, x = self.xp, self.layer, inputs["x"]
        self.live = None if lengths is None else (xp.arange(len(x))[:, None] < lengths)[:, :, None]
        self._masks, self._passes = masks, []
        for depth in range(layer.num_layers):
            x = x * masks[depth] if depth in masks else x
            passes = []
            for direction in range(layer.directions):
                state = self._state(inputs, "0", x, depth, direction)
                passes.append(
                    _Direction(self, under(weight_prefix(depth, direction), weights), x, state, direction > 0)
                )
            x = xp.concatenate([one.y for one in passes], axis=2)
            self._passes.append(passes)
        finals = [one.final for passes in self._passes for one in passes]
        return {"y": x} | self._stacked(finals, "")

    def backward(self, gradients: Named) -> Named:
        """The gradients of `y` and of any final states -> those of `x`, the initial states and the weights."""
        dy = gradients["y"]
        result: Named = {}
        initials: list[State] = []
        for depth, passes in reversed(list(enumerate(self._passes))):
            dx = 0.0
            for direction, part in reversed(list(enumerate(self.xp.split(dy, len(passes), axis=2)))):
                final = self._state(gradients, "", dy, depth, direction)
                dx_part, initial, weights = passes[direction].backward(part, final)
                dx = dx + dx_part
                initials.insert(0, initial)
                result |= prefixed(weight_prefix(depth, direction), weights)
            dy = dx * self._masks[depth] if depth in self._masks else dx
        return result | {"x": dy} | self._stacked(initials, "0")

    def _state(self, given: Named, suffix: str, like: Array, depth: int, direction: int) -> State:
        zeros = self.xp.zeros((like.shape[1], self.layer.hidden_size), like.dtype)
        index = depth * self.layer.directions + direction
        return tuple(
            given[name + suffix][index] if name + suffix in given else zeros for name in self.layer.state_names
        )

    def _stacked(self, states: list[State], suffix: str) -> Named:
        names = self.layer.state_names if self.layer.states else ()
        return {name + suffix: self.xp.stack([state[i] for state in states]) for i, name in enumerate(names)}
