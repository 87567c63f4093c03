"""Convolutions and matrix products. With a weight that no layer can hold, they become torch's functions."""

from typing import Any

import torch

from core.nn import QuantConv1d, QuantConv2d, QuantConvTranspose1d, QuantConvTranspose2d, QuantLinear
from core_plugin_qonnx.importer.activations import as_value
from core_plugin_qonnx.importer.constants import Constant
from core_plugin_qonnx.importer.operators.call import Call, Operand, converts
from core_plugin_qonnx.importer.operators.parameters import apply_weighted, with_bias
from core_plugin_qonnx.importer.operators.shapes import transposed
from core_plugin_qonnx.importer.operators.windows import padded, window_of
from core_plugin_qonnx.importer.values import Value, apply, permute, reshape, stored

_LAYERS: dict[str, Any] = {
    "conv1d": QuantConv1d,
    "conv2d": QuantConv2d,
    "conv_transpose1d": QuantConvTranspose1d,
    "conv_transpose2d": QuantConvTranspose2d,
}


@converts("Conv")
def _conv(call: Call) -> Value:
    x, window = call.value(), window_of(call, call.operand(1).shape[2:])
    padding = window.before
    if window.before != window.after:
        x, padding = padded(x, window.before, window.after), (0,) * len(padding)
    elif own := _even_zero_padding(x):
        x, padding = x.inputs[0], tuple(a + b for a, b in zip(own, padding, strict=True))
    return _convolve(call, "conv", x, stride=window.strides, padding=padding, dilation=window.dilations)


def _even_zero_padding(x: Value) -> tuple[int, ...] | None:
    """The padding that a convolution can take over from the step before it."""
    if not x.is_from("pad") or x.options["mode"] != "constant" or x.options["value"]:
        return None
    pads, dims = x.options["pad"], x.rank - 2
    if len(pads) > 2 * dims or pads[::2] != pads[1::2] or min(pads) < 0:
        return None
    return (0,) * (dims - len(pads) // 2) + tuple(pads[::-2])


@converts("ConvTranspose")
def _conv_transpose(call: Call) -> Value:
    x, window = call.value(), window_of(call, call.operand(1).shape[2:], transposed=True)
    sizes, padding = call.shape[2:], window.before
    cuts = [full - pad - size for full, pad, size in zip(window.reach(x.shape[2:]), padding, sizes, strict=True)]
    extras = tuple(pad - cut for pad, cut in zip(padding, cuts, strict=True))
    options = {"stride": window.strides, "dilation": window.dilations}
    if all(0 <= extra < stride for extra, stride in zip(extras, window.strides, strict=True)):
        return _convolve(call, "conv_transpose", x, padding=padding, output_padding=extras, **options)
    y = _convolve(call, "conv_transpose", x, output_padding=tuple(max(-cut, 0) for cut in cuts), **options)
    for dim, (start, cut) in enumerate(zip(padding, cuts, strict=True), 2):
        if start or cut > 0:
            y = apply("slice", y, dim=dim, bounds=(start, -cut if cut > 0 else None))
    return y


def _convolve(call: Call, kind: str, x: Value, **options: Any) -> Value:
    weight, bias = call.operand(1), call.optional(2)
    function, groups = f"{kind}{x.rank - 2}d", call.attribute("group", 1)
    if function not in _LAYERS or not isinstance(weight, Constant) or not weight.fits_a_layer:
        operands = [as_value(each, trains=True) for each in (weight, bias) if each is not None]
        return apply(function, x, *operands, groups=groups, **options)
    layer = _LAYERS[function](x.shape[1], call.shape[1], weight.shape[2:], groups=groups, bias=False, **options)
    if bias is None or (isinstance(bias, Constant) and bias.fits_a_layer):
        return apply_weighted(layer, x, weight, bias)
    term = reshape(as_value(bias), (-1, *[1] * (x.rank - 2)))
    return apply("add", apply_weighted(layer, x, weight), term)


@converts("MatMul")
def _matmul(call: Call) -> Value:
    return _product(call, call.operand(0), call.operand(1))


@converts("Gemm")
def _gemm(call: Call) -> Value:
    a, b = (
        transposed(call.operand(place), (1, 0)) if call.attribute(name) else call.operand(place)
        for place, name in enumerate(("transA", "transB"))
    )
    alpha, beta, term = call.attribute("alpha", 1.0), call.attribute("beta", 1.0), call.optional(2)
    y = _product(call, a, b)
    if isinstance(term, Constant) and alpha * beta > 0 and (fused := with_bias(y, term.times(beta / alpha))):
        y, term = fused, None
    y = y if alpha == 1 else apply("mul", y, stored(alpha))
    if term is None or beta == 0:
        return y
    term = as_value(term, trains=True)
    return apply("add", y, term if beta == 1 else apply("mul", term, stored(beta)))


def _product(call: Call, a: Operand, b: Operand) -> Value:
    if _is_matrix(b):
        assert isinstance(b, Constant)
        return _linear(call, as_value(a), b.moved(torch.t))
    if _is_matrix(a) and b.rank > 1:
        assert isinstance(a, Constant)
        swap = (*range(b.rank - 2), b.rank - 1, b.rank - 2)
        return permute(_linear(call, permute(as_value(b), swap), a), swap)
    a, b = as_value(a, trains=True), as_value(b, trains=True)
    if b.rank == 2 and b.is_from("permute"):
        return apply("linear", a, b.inputs[0])
    return apply("matmul", a, b)


def _is_matrix(x: Operand) -> bool:
    return isinstance(x, Constant) and x.rank == 2 and x.fits_a_layer


def _linear(call: Call, x: Value, weight: Constant) -> Value:
    """A permute before the flatten, as Keras's layout needs, goes into the order of the weight's columns."""
    if x.is_from("flatten") and (turned := x.inputs[0]).is_from("permute") and turned.options["dims"][0] == 0:
        back = [turned.options["dims"].index(dim) for dim in range(turned.rank)]
        weight = weight.moved(lambda each: each.reshape(-1, *turned.shape[1:]).permute(back).flatten(1))
        x, call.fixes_sizes = reshape(turned.inputs[0], x.shape), True
    return apply_weighted(QuantLinear(weight.shape[1], weight.shape[0], bias=False), x, weight)
