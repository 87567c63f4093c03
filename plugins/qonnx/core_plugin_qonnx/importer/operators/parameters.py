"""Gives a layer the file's weight and bias, with their quantizers."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from core import ConfigError
from core.nn import QuantLinear, WeightedLayer
from core.quant import IntBias
from core_plugin_qonnx.importer.constants import Constant
from core_plugin_qonnx.importer.values import Value, apply


def apply_weighted(layer: WeightedLayer, x: Value, weight: Constant, bias: Constant | None = None) -> Value:
    """`layer` is new and has no bias. `weight` is laid out as its own, and `bias` is a vector."""
    by_output = weight.moved(layer.weight_by_output)
    form = by_output.format
    layer.weight_quant = None if form is None else form.spec(by_output.shape, is_activation=False)  # type: ignore[assignment]
    layer.weight = weight.parameter(layer.weight_as_stored(_latent(by_output, layer.weight_quant)))
    if bias is not None:
        _set_bias(layer, x, bias)
    return apply(layer, x)


def with_bias(y: Value, term: Constant) -> Value | None:
    """`y + term` as one layer, if `y` comes from a layer without a bias and `term` can be that."""
    layer = y.target
    if not isinstance(layer, WeightedLayer) or layer.bias is not None:
        return None
    bias = by_channel(term, y.shape, y.rank - 1 if isinstance(layer, QuantLinear) else 1)
    if bias is None:
        return None
    layer = copy.deepcopy(layer, {id(layer.weight): layer.weight})
    _set_bias(layer, y.inputs[0], bias)
    return apply(layer, *y.inputs)


def by_channel(constant: Constant, shape: tuple[int, ...], axis: int) -> Constant | None:
    """The constant as a vector, if it has one value for each entry of `axis`. A lone float number is no such vector."""
    sizes = (1,) * (len(shape) - constant.rank) + constant.shape
    if len(sizes) != len(shape) or constant.array.size != sizes[axis] or not constant.fits_a_layer:
        return None
    if sizes[axis] != shape[axis] and (sizes[axis] != 1 or constant.format is None):
        return None
    return constant.moved(lambda x: x.reshape(-1).expand(shape[axis]))


def _set_bias(layer: WeightedLayer, x: Value, bias: Constant) -> None:
    layer.bias, form = nn.Parameter(bias.tensor), bias.format
    if form is not None:
        layer.bias_quant = form.spec(bias.shape, is_activation=False)  # type: ignore[assignment]
    layer.bias = bias.parameter(_latent(bias, layer.bias_quant), owner=layer.weight)
    if form is None or x.grid is None or not x.grid.per_tensor or layer.weight_quant is None:
        return
    if form.signed and form.bits > 1 and form.mode == "ROUND" and not form.narrow and not form.zero_point.any():
        scale = layer.weight_quant(layer.weight_by_output(layer.weight)).scale
        is_by_output = scale.dim() == 0 or scale.numel() == len(scale)
        if is_by_output and (scale.flatten() * x.grid.scale.flatten() == form.scale).all():
            layer.bias_quant = IntBias(form.bits)  # type: ignore[assignment]


def _latent(constant: Constant, quantizer: Callable[[Tensor], object] | None) -> Tensor:
    """The file's values before quantization. Each that the core would round another way is moved onto its code."""
    wanted = constant.tensor
    if not wanted.isfinite().all():
        remedy = "The file is damaged, or training had diverged. Export a sound checkpoint."
        raise ConfigError("its weight or bias holds NaN or infinity.", remedy)
    if constant.latent is None or constant.format is None or quantizer is None:
        return wanted
    latent, scale = constant.latent.contiguous(), constant.format.scale
    for offset in (0.0, 0.25, -0.25):  # a mode that rounds one way needs a value on the other side
        is_right = (quantizer(latent).value - wanted).abs() <= scale / 4 + 1e-6 * wanted.abs()  # type: ignore[attr-defined]
        if is_right.all():
            break
        latent = torch.where(is_right, latent, wanted + offset * scale)
    return latent
