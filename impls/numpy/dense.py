"""The formulas of the layers that are one matrix."""

from layerbench.impls.layers import Dense, Embedding, MatMul
from layerbench.impls.numpy.formula import Array, Formula, Named


class DenseFormula(Formula[Dense]):
    def forward(self, x: Array) -> Array:
        self._rows = x.reshape(-1, x.shape[-1])
        y = self._rows @ self.weights["kernel"]
        if self.layer.bias:
            y += self.weights["bias"]
        return y.reshape(*x.shape[:-1], -1)

    def backward(self, dy: Array, wants_dx: bool = True) -> Named:
        rows = dy.reshape(-1, self.layer.units)
        gradients = {"kernel": self._rows.T @ rows} | self._summed("bias", rows)
        if wants_dx:
            gradients["x"] = (rows @ self.weights["kernel"].T).reshape(*dy.shape[:-1], -1)
        return gradients


class MatMulFormula(Formula[MatMul]):
    def forward(self, x: Array) -> Array:
        kernel = self.weights["kernel"]
        self._a, self._b = x.T if self.layer.transpose_a else x, kernel.T if self.layer.transpose_b else kernel
        return self._a @ self._b

    def backward(self, dy: Array, wants_dx: bool = True) -> Named:
        gradients = {"kernel": dy.T @ self._a if self.layer.transpose_b else self._a.T @ dy}
        if wants_dx:
            gradients["x"] = self._b @ dy.T if self.layer.transpose_a else dy @ self._b.T
        return gradients


class EmbeddingFormula(Formula[Embedding]):
    def forward(self, x: Array) -> Array:
        self._tokens = x[..., 0]
        return self.weights["embeddings"][self._tokens]

    def backward(self, dy: Array, wants_dx: bool = True) -> Named:
        gradient = self.xp.zeros_like(self.weights["embeddings"])
        self.xp.add.at(gradient, self._tokens, dy)
        return {"embeddings": gradient}
