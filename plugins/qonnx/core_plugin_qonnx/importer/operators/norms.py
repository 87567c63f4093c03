"""Normalization."""

import torch
from torch import nn

from core_plugin_qonnx.importer.activations import operand
from core_plugin_qonnx.importer.constants import Constant
from core_plugin_qonnx.importer.file import damaged
from core_plugin_qonnx.importer.operators.call import Call, converts
from core_plugin_qonnx.importer.values import Value, apply

_LEAST_EPSILON = 1e-30  # torch refuses 0


@converts("BatchNormalization")
def _batch_norm(call: Call) -> Value:
    if call.attribute("training_mode"):
        raise call.unsupported("it takes its statistics from each batch.", "Export the model in eval mode.")
    x, epsilon, channels = call.value(), call.attribute("epsilon", 1e-5), call.shape[1]
    gain, offset, mean, variance = _floats(call, "gain", "offset", "mean", "variance")
    if (variance + epsilon <= 0).any():
        raise damaged("a variance is not positive.", call.node.label)
    if epsilon == 0 and not mean.any() and (variance == 1).all():  # mere constants, as the `hls4ml` target writes them
        shape = (-1, *[1] * (x.rank - 2))
        y = x if (gain == 1).all() else apply("mul", x, operand(gain.reshape(shape)))
        return apply("add", y, operand(offset.reshape(shape))) if offset.any() else y
    kind = {4: nn.BatchNorm2d, 5: nn.BatchNorm3d}.get(x.rank, nn.BatchNorm1d)
    layer = kind(channels, max(epsilon, _LEAST_EPSILON), round(1 - call.attribute("momentum", 0.9), 6))
    layer.weight, layer.bias = nn.Parameter(gain), nn.Parameter(offset)
    layer.running_mean, layer.running_var = mean, variance
    return apply(layer, x)


@converts("InstanceNormalization")
def _instance_norm(call: Call) -> Value:
    layer = nn.GroupNorm(call.shape[1], call.shape[1], call.attribute("epsilon", 1e-5))
    layer.weight, layer.bias = map(nn.Parameter, _floats(call, "gain", "offset"))
    return apply(layer, call.value())


@converts("LayerNormalization")
def _layer_norm(call: Call) -> Value:
    shape, has_bias = call.shape[call.attribute("axis", -1) :], call.optional(2) is not None
    layer = nn.LayerNorm(list(shape), call.attribute("epsilon", 1e-5), bias=has_bias)
    for parameter, given in zip(layer.parameters(), _floats(call, *("gain", "offset")[: 1 + has_bias]), strict=True):
        parameter.copy_(given)
    return apply(layer, call.value())


def _floats(call: Call, *names: str) -> list[torch.Tensor]:
    """The inputs after the first."""
    tensors = [call.tensor(place, name) for place, name in enumerate(names, 1)]
    for name, x, tensor in zip(names, call.inputs[1:], tensors, strict=False):
        if isinstance(x, Constant) and x.format is not None:
            cause = f"its {name} is quantized, and torch's norms train in float."
            raise call.unsupported(cause, "Export it with float constants, or as a Mul and an Add.")
        if not tensor.isfinite().all():
            raise damaged(f"its {name} holds NaN or infinity.", call.node.label)
    return tensors
