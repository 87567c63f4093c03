"""The autograd functions behind `core.function.ops_ste`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from core.function.ops import binary_sign, round_to_zero, tensor_clamp
from core.kernels import native_for

__all__ = [
    "abs_binary_sign_grad_impl",
    "binary_sign_ste_impl",
    "ceil_ste_impl",
    "floor_ste_impl",
    "round_ste_impl",
    "round_to_zero_ste_impl",
    "scalar_clamp_min_ste_impl",
    "scalar_clamp_ste_impl",
    "tensor_clamp_ste_impl",
    "ternary_sign_ste_impl",
]


class _StraightThrough(torch.autograd.Function):
    """Computes `function(x, *others)`, and hands the gradient unchanged to `x` alone."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], x: Tensor, *others: Any) -> Tensor:
        ctx.others = len(others)
        return function(x, *others)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, grad, *[None] * ctx.others


class _AbsBinarySignGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return torch.abs(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        native = None if torch.is_grad_enabled() else native_for(grad, x)
        result: Tensor = grad * binary_sign(x) if native is None else native.times_binary_sign(grad, x)
        return result


def _binary_sign(x: Tensor) -> Tensor:
    """The others need no native kernel, since torch computes each in one vectorized pass."""
    result: Tensor = native.binary_sign(x) if (native := native_for(x)) else binary_sign(x)
    return result


def _straight_through(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor, *others: Any) -> Tensor:
        result: Tensor = _StraightThrough.apply(function, x, *others)
        return result

    return apply


round_ste_impl = _straight_through(torch.round)
ceil_ste_impl = _straight_through(torch.ceil)
floor_ste_impl = _straight_through(torch.floor)
round_to_zero_ste_impl = _straight_through(round_to_zero)
binary_sign_ste_impl = _straight_through(_binary_sign)
ternary_sign_ste_impl = _straight_through(torch.sign)
scalar_clamp_ste_impl = _straight_through(torch.clamp)
scalar_clamp_min_ste_impl = _straight_through(torch.clamp_min)
tensor_clamp_ste_impl = _straight_through(tensor_clamp)
abs_binary_sign_grad_impl: Callable[[Tensor], Tensor] = _AbsBinarySignGrad.apply
