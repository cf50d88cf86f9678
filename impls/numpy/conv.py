"""Convolution as im2col and a matrix product for each group."""

from layerbench.impls.layers import Conv
from layerbench.impls.numpy.formula import Array, Formula, Named
from layerbench.impls.numpy.windows import add_back, cut


class ConvFormula(Formula[Conv]):
    def forward(self, x: Array) -> Array:
        layer, groups = self.layer, self.layer.groups
        self._shape, self._window = x.shape, layer.window(x.shape)
        windows = cut(self.xp, self._window, x)
        pixels, places, _ = windows.shape
        self._columns = windows.reshape(pixels, places, groups, -1).transpose(2, 0, 1, 3).reshape(groups, pixels, -1)
        self._kernels = self.weights["kernel"].reshape(-1, groups, layer.filters // groups).swapaxes(0, 1)
        y = (self._columns @ self._kernels).swapaxes(0, 1).reshape(layer.output_shape(x.shape))
        if layer.bias:
            y += self.weights["bias"]
        return y

    def backward(self, dy: Array, wants_dx: bool = True) -> Named:
        groups, pixels, _ = self._columns.shape
        grouped = dy.reshape(pixels, groups, -1).swapaxes(0, 1)
        kernel = (self._columns.swapaxes(1, 2) @ grouped).swapaxes(0, 1).reshape(self.weights["kernel"].shape)
        gradients = {"kernel": kernel} | self._summed("bias", dy)
        if wants_dx:
            columns = (grouped @ self._kernels.swapaxes(1, 2)).reshape(groups, pixels, -1, self._shape[-1] // groups)
            gradients["x"] = add_back(self.xp, self._window, columns.transpose(1, 2, 0, 3)).reshape(self._shape)
        return gradients
