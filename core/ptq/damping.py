"""Hessian damping, which keeps GPTQ from overfitting its calibration data."""

import torch
from torch import Tensor

_MIN_SHARE, _GROWTH, _MAX_SHARE = 0.002, 6.0, 1.5
_TYPICAL = 0.3  # how far each channel's variance is moved toward the mean of all
_CORRELATION = 0.5  # how much of the channels' correlation the simpler estimate keeps


def damped(gram: Tensor, count: int, taps: int) -> Tensor:
    """Adds a simpler estimate to `gram`, in place: the more of it, the fewer patches there are for each input.

    Weights that are fitted to few patches would otherwise suit those and nothing else. For a linear layer the simpler
    estimate is the variances alone. For a convolution it is a product: of how the kernel's taps go together, and how
    the channels do. Each of the two is known from far more values than `gram` is.

    `gram` is (groups, inputs, inputs), with the channel as the fastest index of an input.
    """
    groups, inputs, _ = gram.shape
    blocks = gram.view(groups, taps, inputs // taps, taps, inputs // taps)
    of_channels = blocks.diagonal(dim1=1, dim2=3).mean(-1)
    variance = of_channels.diagonal(dim1=1, dim2=2).clamp(min=0)
    typical = variance.mean(1, keepdim=True)
    typical = torch.where(typical > 0, typical, 1.0)  # inputs that were never seen to vary keep their weights
    of_taps = blocks.diagonal(dim1=2, dim2=4).mean(-1) / typical[..., None]
    of_taps = of_taps.lerp(torch.eye(taps, dtype=gram.dtype, device=gram.device), _MIN_SHARE**0.5)
    kept, variance = _CORRELATION * (taps > 1), variance.lerp(typical, _TYPICAL)
    of_channels = kept * of_channels + (1 - kept) * variance.diag_embed()
    share = min(_GROWTH * (inputs / count) ** 2, _MAX_SHARE)
    blocks.addcmul_(of_taps[:, :, None, :, None], of_channels[:, None, :, None, :], value=share)
    gram.diagonal(dim1=1, dim2=2).add_(variance.repeat(1, taps), alpha=_MIN_SHARE)
    return gram
