"""Grids, and tensors that know which grid they lie on. Import both from `core`."""

from core.tensor.grid import Grid
from core.tensor.quant_tensor import QuantTensor

__all__ = ["Grid", "QuantTensor"]
