"""Shapes for `reshape` that put the values to reduce over in the last dimension."""

from torch import Tensor

__all__ = ["over_batch_over_output_channels", "over_batch_over_tensor", "over_output_channels", "over_tensor"]


def over_tensor(x: Tensor) -> int:
    """One row for the whole tensor."""
    return -1


def over_output_channels(x: Tensor) -> tuple[int, int]:
    """One row for each output channel of a weight."""
    return x.shape[0], -1


def over_batch_over_tensor(x: Tensor) -> tuple[int, int]:
    """One row for each sample."""
    return x.shape[0], -1


def over_batch_over_output_channels(x: Tensor) -> tuple[int, int, int]:
    """One row for each channel of each sample."""
    return x.shape[0], x.shape[1], -1
