"""Functions that pass the gradient straight through to `x`, and to `x` alone."""

from torch import Tensor

from core.function import autograd_ste_ops

__all__ = [
    "abs_binary_sign_grad",
    "binary_sign_ste",
    "ceil_ste",
    "floor_ste",
    "round_ste",
    "round_to_zero_ste",
    "scalar_clamp_min_ste",
    "scalar_clamp_ste",
    "tensor_clamp_ste",
    "ternary_sign_ste",
]


def round_ste(x: Tensor) -> Tensor:
    """Rounds to the nearest whole number, ties to even."""
    return autograd_ste_ops.round_ste_impl(x)


def ceil_ste(x: Tensor) -> Tensor:
    """Rounds up."""
    return autograd_ste_ops.ceil_ste_impl(x)


def floor_ste(x: Tensor) -> Tensor:
    """Rounds down."""
    return autograd_ste_ops.floor_ste_impl(x)


def round_to_zero_ste(x: Tensor) -> Tensor:
    """Rounds toward zero."""
    return autograd_ste_ops.round_to_zero_ste_impl(x)


def binary_sign_ste(x: Tensor) -> Tensor:
    """+1 where `x >= 0`, else -1."""
    return autograd_ste_ops.binary_sign_ste_impl(x)


def ternary_sign_ste(x: Tensor) -> Tensor:
    """+1, 0 or -1, by the sign of `x`."""
    return autograd_ste_ops.ternary_sign_ste_impl(x)


def scalar_clamp_ste(x: Tensor, min_val: float, max_val: float) -> Tensor:
    """Holds `x` between two numbers."""
    return autograd_ste_ops.scalar_clamp_ste_impl(x, min_val, max_val)


def scalar_clamp_min_ste(x: Tensor, min_val: float) -> Tensor:
    """Holds `x` at or above a number."""
    return autograd_ste_ops.scalar_clamp_min_ste_impl(x, min_val)


def tensor_clamp_ste(x: Tensor, min_val: Tensor, max_val: Tensor) -> Tensor:
    """Holds `x` between two tensors, which get no gradient."""
    return autograd_ste_ops.tensor_clamp_ste_impl(x, min_val, max_val)


def abs_binary_sign_grad(x: Tensor) -> Tensor:
    """`abs`, with a slope of 1 at zero, so that a value at zero can still learn."""
    return autograd_ste_ops.abs_binary_sign_grad_impl(x)
