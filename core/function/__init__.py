"""Pure tensor functions. Every name is also in its submodule."""

# ruff: noqa: F403, F405
from core.function import autograd_ste_ops, ops, ops_ste, shape
from core.function.autograd_ste_ops import *
from core.function.ops import *
from core.function.ops_ste import *
from core.function.shape import *

__all__ = [
    "abs_binary_sign_grad",
    "abs_binary_sign_grad_impl",
    "autograd_ste_ops",
    "binary_sign",
    "binary_sign_ste",
    "binary_sign_ste_impl",
    "ceil_ste",
    "ceil_ste_impl",
    "floor_ste",
    "floor_ste_impl",
    "identity",
    "max_int",
    "min_int",
    "ops",
    "ops_ste",
    "over_batch_over_output_channels",
    "over_batch_over_tensor",
    "over_output_channels",
    "over_tensor",
    "round_ste",
    "round_ste_impl",
    "round_to_zero",
    "round_to_zero_ste",
    "round_to_zero_ste_impl",
    "scalar_clamp_min_ste",
    "scalar_clamp_min_ste_impl",
    "scalar_clamp_ste",
    "scalar_clamp_ste_impl",
    "shape",
    "tensor_clamp",
    "tensor_clamp_",
    "tensor_clamp_ste",
    "tensor_clamp_ste_impl",
    "ternary_sign_ste",
    "ternary_sign_ste_impl",
]
