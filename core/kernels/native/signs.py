"""The straight-through functions for which torch needs several passes."""

import torch
from torch import Tensor

from core.kernels.native import loops
from core.kernels.native.layout import dense, laid_out_like
from core.kernels.native.threads import spread


def binary_sign(x: Tensor) -> Tensor:
    x = dense(x)
    y = torch.empty_like(x)
    spread(loops.signs, x.numel(), x.data_ptr(), y.data_ptr())
    return y


def times_binary_sign(factor: Tensor, x: Tensor) -> Tensor:
    x = dense(x)
    factor, y = laid_out_like(factor, x), torch.empty_like(x)
    spread(loops.times_signs, x.numel(), factor.data_ptr(), x.data_ptr(), y.data_ptr())
    return y
