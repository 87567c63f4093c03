"""Puts a format on a value, in a layer that takes in the activation function before it."""

from typing import Any

import attrs
import torch
from torch import Tensor, nn

from core.nn import QuantActivation, QuantHardTanh, QuantIdentity, QuantReLU, QuantSigmoid, QuantTanh
from core_plugin_qonnx.importer.constants import Constant
from core_plugin_qonnx.importer.formats import ROUNDINGS, Format, compact
from core_plugin_qonnx.importer.modules import Rounding
from core_plugin_qonnx.importer.values import Value, apply, is_turned, permute, stored, to_first, to_last

_FUSED: dict[type, Any] = {nn.ReLU: QuantReLU, nn.Sigmoid: QuantSigmoid, nn.Tanh: QuantTanh}
_WRAPPED = (nn.ELU, nn.GELU, nn.Hardsigmoid, nn.Hardswish, nn.LeakyReLU, nn.Mish, nn.SELU, nn.SiLU, nn.Softplus)


def as_value(x: Value | Constant, *, trains: bool = False) -> Value:
    """A quantized constant becomes a parameter and a quantizer. Another one becomes a buffer, unless it `trains`."""
    if isinstance(x, Value):
        return x
    if x.latent is not None and x.format is not None:
        return quantize(stored(x.parameter(x.latent)), x.format)
    return stored(x.parameter(x.tensor) if trains else x.tensor)


def operand(constant: Tensor) -> Value:
    """For elementwise arithmetic with a tensor whose shape it does not widen."""
    constant = compact(constant)
    return stored(constant if constant.dim() else constant.item())


def quantize(x: Value, form: Format, shift: int | None = None) -> Value:
    """With `shift`, `x` is first rounded to the nearest multiple of `scale / 2**shift`, as `Trunc` does."""
    if is_turned(x):
        form = form.moved(lambda each: each.expand(x.shape).permute(to_first(x.rank)))
        return permute(quantize(x.inputs[0], form, shift), to_last(x.rank))
    if (form.scale < 0).any():
        sign, form = operand(form.scale.sign()), attrs.evolve(form, scale=form.scale.abs())
        return apply("mul", quantize(apply("mul", x, sign), form, shift), sign)
    if not form.is_grid:
        offset = operand(form.zero_point * form.scale)
        form = attrs.evolve(form, zero_point=torch.zeros(()))
        return apply("sub", quantize(apply("add", x, offset), form, shift), offset)
    options: dict[str, Any] = {"channels": x.shape[1] if x.rank > 1 else None}
    if shift is not None or not _core_rounds_alike(x, form):
        factor = 2.0 ** (shift or 0)
        rounding = Rounding(compact(form.scale / factor), compact(form.zero_point * factor), form.mode, shift)
        nearest = attrs.evolve(form, mode="ROUND").spec(x.shape, is_activation=True)
        return apply(QuantActivation(rounding, nearest, **options), x)
    spec, before = form.spec(x.shape, is_activation=True), x.target
    if type(before) in _FUSED:
        return apply(_FUSED[type(before)](spec, **options), *x.inputs)
    if type(before) in _WRAPPED:
        return apply(QuantActivation(before, spec, **options), *x.inputs)
    if type(before) is nn.Hardtanh:
        return apply(QuantHardTanh(spec, min_val=before.min_val, max_val=before.max_val, **options), *x.inputs)
    return apply(QuantIdentity(spec, **options), x)


def _core_rounds_alike(x: Value, form: Format) -> bool:
    """QONNX adds the zero point before it rounds, and the core afterwards."""
    if form.is_binary or form.mode in ("FLOOR", "CEIL"):
        return True
    if form.mode == "ROUND":
        return not ((form.zero_point % 2).any() and _meets_ties(x, form.scale))
    return form.mode in ROUNDINGS and not form.zero_point.any()


def _meets_ties(x: Value, scale: Tensor) -> bool:
    """Whether `x` can lie halfway between two steps by more than an accident of float noise."""
    if x.grid is None:
        return bool((torch.frexp(scale).mantissa * 2**12 % 1 == 0).any())  # a scale of few digits, such as 0.25
    # Some multiple of the input's step is a tie if their ratio is a fraction with an even numerator.
    halves = compact(scale / x.grid.scale).unsqueeze(-1) * torch.arange(1, 16, 2) / 2
    return bool(((halves - halves.round()).abs() < 1e-6 * halves).any())
