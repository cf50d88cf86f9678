"""The formulas of pooling."""

import math

from layerbench.impls.layers import Pooling
from layerbench.impls.numpy.formula import Array, Formula, Named
from layerbench.impls.numpy.windows import add_back, cut


class PoolFormula(Formula[Pooling]):
    """`_shares` is what each place in each window gets of that window's gradient."""

    def forward(self, x: Array) -> Array:
        xp = self.xp
        self._shape, self._window = x.shape, self.layer.window(x.shape)
        if self.layer.kind == "max":
            windows = cut(xp, self._window, x, -math.inf)
            y = windows.max(1)
            if self.training:
                self._shares = self._first_maximum(windows)
        else:
            inside = cut(xp, self._window, xp.ones_like(x[..., :1]))
            counts = inside.sum(1, keepdims=True)
            y = (cut(xp, self._window, x).sum(1, dtype="float64") / counts[:, 0]).astype(x.dtype)
            self._shares = inside / counts
        return y.reshape(self.layer.output_shape(x.shape))

    def flip(self, x: Array, within: float) -> Array:
        if self.layer.kind == "max":
            windows = cut(self.xp, self._window, x, -math.inf)
            first = self._first_maximum(windows)
            others = self.xp.where(first, -math.inf, windows)
            # A zero is a ReLU's, which would pass no gradient on.
            close = ((others.max(1) >= windows.max(1) - within) & (others.max(1) != 0))[:, None]
            self._shares = self.xp.where(close, self._first_maximum(others), first)
        return x

    def backward(self, dy: Array, wants_dx: bool = True) -> Named:
        windows = self._shares * dy.reshape(-1, 1, dy.shape[-1])
        return {"x": add_back(self.xp, self._window, windows).reshape(self._shape)}

    def _first_maximum(self, windows: Array) -> Array:
        return self.xp.arange(windows.shape[1])[:, None] == windows.argmax(1)[:, None]
