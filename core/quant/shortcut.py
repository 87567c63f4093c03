"""Says when a quantizer may skip its `grid`, and let the native kernels work out the scale as well."""

import functools
from typing import Any

import attrs
import torch.nn.functional as F
from torch import Tensor

from core.kernels import native_for
from core.quant.format import Format

# What the kernels read of a format. Every other field, and so any that is added later, must have its default.
_UNDERSTOOD = ("bits", "signed", "narrow", "power_of_two", "rounding", "channels", "axis", "min_code", "max_code")
_ROUNDINGS = ("half_even", "half_up", "half_away", "floor", "ceil", "to_zero")


def kernels_for(quantizer: Any, x: Tensor, *state: Tensor, in_groups: bool = False) -> Any:
    """The native kernels, or None if the quantizer must take the general path for `x`."""
    native, form = native_for(x, *state), quantizer.form
    if native is None or quantizer.constraint is not None or quantizer.learned_bits:
        return None
    if not _is_allowed(_with_groups_as_rows(form) if in_groups else form):
        return None
    if form.channels is not None:
        form.scale_shape(x, quantizer)  # raises for another number of channels
    return None if quantizer._is_watched else native


def by_abs_max(quantizer: Any, x: Tensor) -> Tensor | None:
    """The quantized `x`, or None for the general path. A matrix's groups are the channels of a longer matrix."""
    form = quantizer.form
    in_groups = form.blocks is not None and x.dim() == 2 and not quantizer.is_activation
    if (native := kernels_for(quantizer, x, in_groups=in_groups)) is None:
        return None
    if not in_groups:
        return native.quantize_by_abs_max(x, quantizer.scale_of_zeros, form)  # type: ignore[no-any-return]
    (outputs, inputs), size = x.shape, form.blocks.size
    rows = (F.pad(x, (0, -inputs % size)) if inputs % size else x).reshape(-1, size)
    y: Tensor = native.quantize_by_abs_max(rows, quantizer.scale_of_zeros, _with_groups_as_rows(form))
    return y.view(outputs, -1)[:, :inputs].contiguous() if inputs % size else y.view(outputs, inputs)


@functools.cache
def _with_groups_as_rows(form: Format) -> Format:
    return attrs.evolve(form, blocks=None, axis=0)


@functools.cache
def _is_allowed(form: Format) -> bool:
    others = [field for field in attrs.fields(type(form)) if field.name not in _UNDERSTOOD]
    return form.rounding in _ROUNDINGS and all(getattr(form, field.name) == field.default for field in others)
