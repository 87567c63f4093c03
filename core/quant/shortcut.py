"""Says when a quantizer may skip its `grid`, and let the native kernels work out the scale as well."""

import functools
from typing import Any

import attrs
from torch import Tensor

from core.kernels import native_for
from core.quant.format import Format

# What the kernels read of a format. Every other field, and so any that is added later, must have its default.
_UNDERSTOOD = ("bits", "signed", "narrow", "power_of_two", "rounding", "channels", "axis", "min_code", "max_code")
_ROUNDINGS = ("half_even", "half_up", "half_away", "floor", "ceil", "to_zero")


def kernels_for(quantizer: Any, x: Tensor, *state: Tensor) -> Any:
    """The native kernels, or None if the quantizer must take the general path for `x`."""
    native, form = native_for(x, *state), quantizer.form
    if native is None or not _is_allowed(form) or quantizer.constraint is not None or quantizer.learned_bits:
        return None
    if form.channels is not None:
        form.scale_shape(x, quantizer)  # raises for another number of channels
    return None if quantizer._is_watched else native


@functools.cache
def _is_allowed(form: Format) -> bool:
    others = [field for field in attrs.fields(type(form)) if field.name not in _UNDERSTOOD]
    return form.rounding in _ROUNDINGS and all(getattr(form, field.name) == field.default for field in others)
