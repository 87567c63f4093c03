"""QONNX's own operators."""

import math

import attrs
import torch
from torch import Tensor

from core.nn import QuantActivation, TruncQuantAccumulator
from core_plugin_qonnx.importer.activations import as_value, operand, quantize
from core_plugin_qonnx.importer.constants import Constant
from core_plugin_qonnx.importer.file import QONNX, damaged
from core_plugin_qonnx.importer.formats import Format, compact, is_power_of_two
from core_plugin_qonnx.importer.modules import MODES, Minifloat
from core_plugin_qonnx.importer.operators.call import Call, Operand, converts
from core_plugin_qonnx.importer.values import Value, apply, reshape

_MAX_BITS = 32


@converts("DebugMarker", domain=QONNX)
def _marker(call: Call) -> Operand:
    return call.operand(0)


@converts("Quant", "IntQuant", domain=QONNX)
def _quant(call: Call) -> Operand:
    if missing := [name for name in ("signed", "narrow") if call.attribute(name) is None]:
        raise damaged(f"the attribute `{missing[0]}` is missing.", call.node.label)
    signed, narrow = bool(call.attribute("signed")), bool(call.attribute("narrow"))
    form = Format(_scale(call, 1), _zero_point(call), _bits(call, 3), signed, narrow, _mode(call, "ROUND"))
    if form.bits == 1 and narrow and not signed:
        raise call.unsupported("one unsigned, narrow bit holds only zero.", "Export it without the narrow range.")
    return _quantized(call, form)


@converts("BipolarQuant", domain=QONNX)
def _bipolar(call: Call) -> Operand:
    scale = _scale(call, 1)
    result = _quantized(call, Format(scale.abs(), torch.zeros(()), 1, True, False, "ROUND"))
    return result if (scale > 0).all() else apply("mul", as_value(result), operand(scale.sign()))


def _quantized(call: Call, form: Format) -> Operand:
    x, shape = call.operand(0), call.shape
    if isinstance(x, Constant) and x.format is None:
        latent = x.tensor.float().expand(shape)
        if not latent.isfinite().all():
            raise damaged("the tensor that it quantizes holds NaN or infinity.", call.node.label)
        return Constant(call.expected[0], latent, form.moved(lambda each: each.expand(shape)), x.parameters)
    return quantize(reshape(as_value(x), shape), form)


@converts("Trunc", domain=QONNX)
def _trunc(call: Call) -> Value:
    """Both forms become a quantizer whose step is the input's times `2**shift`, and a factor to the file's scale."""
    if len(call.inputs) not in (5, 6):
        raise damaged(f"it has {len(call.inputs)} inputs, and Trunc takes 5 or 6.", call.node.label)
    x, scale, bits = call.value(), _scale(call, 1), _bits(call, len(call.inputs) - 1)
    if clamps := len(call.inputs) == 6:
        out_scale = _scale(call, 4)
        shift = int(_number(call, (out_scale / scale).log2().round(), "shift"))
        signed, narrow = bool(call.attribute("signed", 1)), bool(call.attribute("narrow", 0))
    else:
        out_scale, shift = scale, int(_number(call, call.tensor(3, "bit width"), "bit width")) - bits
        signed, narrow = True, False
    step = scale * 2.0**shift
    form = Format(step, _zero_point(call) / 2.0**shift, bits, signed, narrow, _mode(call, "FLOOR"))
    if clamps and bits == 1 and (signed or narrow):
        raise call.unsupported("one bit can be neither signed nor narrow.", "Keep 2 bits or more.")
    is_on_step = x.grid is not None and not form.zero_point.any() and _is_close(x.grid.scale, scale)
    y = _as_shift(x, form, clamps) if is_on_step else None
    if y is None:
        form = form if clamps else attrs.evolve(form, bits=_width_that_holds(x if is_on_step else None, shift))
        y = quantize(x, form, None if is_on_step and is_power_of_two(scale) else shift)
    y = y if _is_close(out_scale, step) else apply("mul", y, operand(out_scale / step))
    if not clamps and form.zero_point.any():  # the first form takes off a zero point that it has not shifted
        y = apply("add", y, operand((form.zero_point - _zero_point(call)) * scale))
    return y


def _as_shift(x: Value, form: Format, clamps: bool) -> Value | None:
    """The core's `Trunc`, if it arrives at the file's format from the input's."""
    if form.mode != "FLOOR" or form.narrow or form.bits == 1:
        return None
    y = apply(TruncQuantAccumulator(form.bits), x)
    assert y.grid is not None
    return y if _is_close(y.grid.scale, form.scale) and (y.grid.signed == form.signed or not clamps) else None


def _width_that_holds(x: Value | None, shift: int) -> int:
    """Signed bits for every result of a shift, rounded up or down."""
    if x is None or x.grid is None:
        return _MAX_BITS
    largest = math.ceil(max(map(abs, x.grid.step_range)) / 2.0**shift)
    return min(max(largest.bit_length() + 1, 2), _MAX_BITS)


@converts("FloatQuant", domain=QONNX)
def _float_quant(call: Call) -> Value:
    names = "exponent width", "mantissa width", "exponent bias", "largest value"
    exponent, mantissa, bias, limit = (_number(call, call.tensor(2 + i, name), name) for i, name in enumerate(names))
    largest = min((2 - 2**-mantissa) * 2 ** (2**exponent - 1 - bias), limit)
    overflow = None if call.attribute("saturation", 1) else math.inf if call.attribute("has_inf") else math.nan
    module = Minifloat(compact(_scale(call, 1)), int(mantissa), bias, largest, _mode(call, "ROUND"), overflow)
    return apply(QuantActivation(module, None), as_value(call.operand(0), trains=True))


def _scale(call: Call, place: int) -> Tensor:
    scale = call.tensor(place, "scale").float()
    if not (scale.isfinite() & (scale.abs() >= torch.finfo(torch.float32).tiny)).all():
        raise damaged("a scale is zero, NaN or infinite.", call.node.label)
    return scale


def _zero_point(call: Call) -> Tensor:
    zero_point = call.tensor(2, "zero point").float()
    if not zero_point.isfinite().all():
        raise damaged("a zero point is NaN or infinite.", call.node.label)
    return zero_point


def _number(call: Call, x: Tensor, what: str) -> float:
    if not x.numel() or not x.isfinite().all():
        raise damaged(f"its {what} is no number.", call.node.label)
    if (x := compact(x)).dim():
        raise call.unsupported(f"its {what} varies within the tensor.", f"Export it with one {what} for each tensor.")
    return float(x)


def _bits(call: Call, place: int) -> int:
    bits = _number(call, call.tensor(place, "bit width"), "bit width")
    if bits < 1:
        raise damaged(f"its bit width is {bits:g}.", call.node.label)
    if bits % 1 or bits > _MAX_BITS:
        raise call.unsupported(f"its bit width is {bits:g}.", f"Export it with a whole number up to {_MAX_BITS}.")
    return int(bits)


def _mode(call: Call, default: str) -> str:
    given = call.attribute("rounding_mode", default)
    mode = str(given).upper().replace("HALF_EVEN", "ROUND")
    if mode not in MODES:
        raise call.unsupported(f"QONNX has no rounding mode {given!r}.", f"Use one of {', '.join(MODES)}.")
    return mode


def _is_close(a: Tensor, b: Tensor) -> bool:
    return torch.allclose(a, b, rtol=3e-7, atol=0)
