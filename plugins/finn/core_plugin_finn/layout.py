"""Shapes in the file. FINN streams vectors and images, the latter with their channels last."""

from torch import Tensor

from core_plugin_finn.placeholders import transpose


def spatial(x: Tensor) -> Tensor:
    """A sequence (1, C, L) as the image (1, C, L, 1). Anything else as it is.

    FINN leaves the first Transpose to the host, and cancels the last against the next layer's.
    """
    if x.dim() != 3:
        return x
    _, channels, length = x.shape
    return channels_first(transpose(x, perm=[0, 2, 1]).reshape(1, length, 1, channels))


def channels_last(x: Tensor) -> Tensor:
    """For a node that FINN does not rearrange itself. Its Transposes then cancel those of the layers around it."""
    return transpose(spatial(x), perm=[0, 2, 3, 1]) if x.dim() > 2 else x


def channels_first(x: Tensor) -> Tensor:
    return transpose(x, perm=[0, 3, 1, 2]) if x.dim() > 2 else x


def as_table(x: Tensor) -> Tensor:
    """`x` with a column for each channel, and a row for each place."""
    return x.movedim(1, -1).reshape(-1, x.shape[1])


def from_table(table: Tensor, like: Tensor) -> Tensor:
    return table.reshape(like.shape[0], *like.shape[2:], like.shape[1]).movedim(-1, 1)


def by_channel(constant: Tensor, rank: int) -> Tensor | None:
    """One value, or one for each channel, if `constant` varies in no other way against a tensor of this rank."""
    if constant.numel() == 1 or (constant.dim() >= rank - 1 and constant.numel() == constant.shape[1 - rank]):
        return constant.detach().flatten() if constant.dim() <= rank else None
    return None
