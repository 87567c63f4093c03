"""Elementary tensor functions, with torch's own gradients. Each compiles under `torch.jit.script`."""

import torch
from torch import Tensor

__all__ = ["binary_sign", "identity", "max_int", "min_int", "round_to_zero", "tensor_clamp", "tensor_clamp_"]


def binary_sign(x: Tensor) -> Tensor:
    """+1 where `x >= 0`, else -1."""
    sign = torch.sign(x)
    return sign + (sign == 0).to(x.dtype)


def identity(x: Tensor) -> Tensor:
    """`x` itself."""
    return x


def round_to_zero(x: Tensor) -> Tensor:
    """`x` without its fractional part."""
    return torch.trunc(x)


def tensor_clamp(x: Tensor, min_val: Tensor, max_val: Tensor) -> Tensor:
    """`x` held between two tensors. Each element's gradient goes to whichever of the three gave it."""
    return torch.clamp(x, min_val, max_val)


def tensor_clamp_(x: Tensor, min_val: Tensor, max_val: Tensor) -> Tensor:
    """`tensor_clamp`, in place."""
    return x.clamp_(min_val, max_val)


def max_int(signed: bool, narrow_range: bool, bit_width: Tensor) -> Tensor:
    """The largest code. A narrow unsigned range gives up its top code. Above 24 bits, pass int64 or float64."""
    if signed:
        return torch.pow(2, bit_width - 1) - 1
    return torch.pow(2, bit_width) - (2 if narrow_range else 1)


def min_int(signed: bool, narrow_range: bool, bit_width: Tensor) -> Tensor:
    """The smallest code. A narrow signed range gives up its bottom code. Above 24 bits, pass int64 or float64."""
    if signed:
        return (1 if narrow_range else 0) - torch.pow(2, bit_width - 1)
    return bit_width * 0
