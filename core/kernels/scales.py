"""From a fitted scale to the one that is used. The native loops have the same formula."""

import torch
from torch import Tensor

from core.kernels.precision import widest_dtype

# The product of two scales must stay a normal float32.
MIN_SCALE = 2.0**-60
# A learned scale is `fitted * 2 ** (OCTAVES_PER_UNIT * growth)`. Part of the checkpoint format.
OCTAVES_PER_UNIT = 2.0
MAX_OCTAVES = 30.0


def final_scale(fitted: Tensor, of_zeros: Tensor | float, power_of_two: bool, growth: Tensor | None) -> Tensor:
    """`of_zeros` stands in for a fit of 0.

    Libraries differ in the last bit of `exp2` and `log2`. Taken in float64, that bit does not reach a float32 scale, so
    the portable, native and compiled paths agree.
    """
    scale = torch.where(fitted > 0, fitted.clamp(min=MIN_SCALE), of_zeros)
    if growth is None and not power_of_two:
        return scale
    precise = widest_dtype(scale)
    octaves = None if growth is None else (growth.to(precise) * OCTAVES_PER_UNIT).clamp(-MAX_OCTAVES, MAX_OCTAVES)
    if octaves is not None and not power_of_two:
        return (scale * torch.exp2(octaves)).to(scale.dtype)
    exponent = torch.log2(scale.to(precise))
    if octaves is None:
        return torch.exp2(exponent.ceil()).to(scale.dtype)
    held = octaves.detach()  # the gradient passes straight through the rounding
    return torch.exp2((exponent + held).ceil() + (octaves - held)).to(scale.dtype)
