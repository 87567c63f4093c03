"""Chooses between the native and the portable path, for each call."""

import functools
import importlib
import os
from types import ModuleType

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.jit import is_tracing  # type: ignore[attr-defined]

from core._torch import dispatch_modes, in_functorch
from core.errors import ConfigError, warn
from core.kernels import portable
from core.kernels.portable import is_readable
from core.kernels.precision import widest_dtype
from core.kernels.rounding import STOCHASTIC, Mode


def native_for(x: Tensor, *others: Tensor) -> ModuleType | None:
    """`core.kernels.native`, if it is on, and may read these tensors' memory behind torch's back."""
    if is_compiling() or dispatch_modes() or in_functorch() or is_tracing():
        return None
    is_taken = is_readable(x) and x.numel() and all(map(is_readable, others))
    return _chosen(os.environ.get("CORE_JIT", "")) if is_taken else None


@functools.cache
def _chosen(setting: str) -> ModuleType | None:
    if setting not in ("", "0", "1"):
        raise ConfigError(f"it cannot be {setting!r}.", "Set it to 0 or 1, or leave it unset.", "CORE_JIT")
    if setting == "0":
        return None
    try:
        return importlib.import_module("core.kernels.native")
    except (ImportError, OSError) as error:
        cause, remedy = f"numba cannot be used: {error}", "Install core-quant with its `jit` extra, or set CORE_JIT=0."
        if setting:
            raise ConfigError(f"it insists on the native kernels, but {cause}", remedy, "CORE_JIT") from error
        if not (isinstance(error, ModuleNotFoundError) and error.name == "numba"):
            warn(f"training is slower than it could be, since {cause}", remedy)
        return None


def fake_quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    low: float,
    high: float,
    mode: Mode,
    clips: bool,
    relu: bool = False,
) -> Tensor:
    """`(clamp(round(x / scale) + zero_point, low, high) - zero_point) * scale`.

    The gradient passes straight through the rounding, and through the clamp too unless `clips`. The scale's
    gradient is that of learned step size quantization: the rounding error inside the range, the bound outside it.
    With `relu`, which needs `clips`, a ReLU comes first.
    """
    native = _native_for_rounding(x, scale, zero_point, mode)
    path = native if native is not None and native.takes(x, scale, zero_point) else portable
    result: Tensor = path.fake_quantize(x, scale, zero_point, low, high, mode, clips, relu)
    return result


def quantize_groups(
    x: Tensor, scale: Tensor, zero_point: Tensor | None, low: float, high: float, mode: Mode, clips: bool, size: int
) -> Tensor:
    """`fake_quantize`, where each `size` neighbours along the last dimension have equal scales."""
    native = _native_for_rounding(x, scale, zero_point, mode)
    needs_residual = torch.is_grad_enabled() and (scale.requires_grad or (clips and x.requires_grad))
    if native is None or needs_residual or scale.shape[:-1] != x.shape[:-1]:
        return fake_quantize(x, scale, zero_point, low, high, mode, clips)
    result: Tensor = native.quantize_groups(x, scale, zero_point, low, high, mode, size)
    return result


def _native_for_rounding(x: Tensor, scale: Tensor, zero_point: Tensor | None, mode: Mode) -> ModuleType | None:
    """Random numbers are torch's, so that its seed decides them."""
    if (mode if isinstance(mode, str) else mode[0]) == STOCHASTIC:
        return None
    return native_for(x, scale) if zero_point is None else native_for(x, scale, zero_point)


def fake_binarize(x: Tensor, scale: Tensor, clip_gradient: bool) -> Tensor:
    """`scale` where `x >= 0`, else `-scale`. With `clip_gradient`, the gradient stops beyond `|x| = scale`."""
    native = native_for(x, scale)
    path = native if native is not None and native.takes(x, scale, None) else portable
    result: Tensor = path.fake_binarize(x, scale, clip_gradient)
    return result


def extremes(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's smallest and largest value, without a gradient. Both are NaN if it holds one."""
    if native := native_for(rows):
        found: tuple[Tensor, Tensor] = native.extremes(rows)
        return found
    return rows.detach().amin(1), rows.detach().amax(1)


def abs_mean(rows: Tensor) -> Tensor:
    """Each row's mean magnitude, without a gradient. It is summed in float64, so that the order does not matter."""
    if native := native_for(rows):
        found: Tensor = native.abs_mean(rows)
        return found
    return rows.detach().abs().mean(1, dtype=widest_dtype(rows)).to(rows.dtype)
