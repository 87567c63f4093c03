"""Layers for the kernels that cannot rescale, as in a file of integer operators alone."""

from torch import nn

from core.nn.activation import QuantIdentity
from core.nn.kernel import as_the_kernel
from core.nn.layer import QuantLayer, Value
from core.tensor import QuantTensor
from core.tensor.grid import snap
from core.tensor.quant_tensor import exact, grid_of


class QuantResample(QuantLayer):
    """`module`, an average pool or an interpolation, with its result rounded onto the grid of its input.

    It is for the `replace` of a recipe with `quantize_all`, which hands it that grid.
    """

    homogeneous = True

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def compute(self, x: Value) -> Value:
        y = as_the_kernel(self, lambda kernel: kernel.apply(self.module, x), lambda: self.module(exact(x)), x)
        grid = grid_of(x)
        return y if grid is None or not grid.per_tensor else QuantTensor(snap(y, grid, clip_gradient=False), grid)


class QuantRescale(QuantIdentity):
    """Stands before a `cat`, so that a kernel can move its input onto the grid that the `cat` has."""

    def activate(self, x: Value) -> Value:
        return exact(x).clone()  # a trace could not tell the same tensor from its input  # type: ignore[no-any-return]
