"""Says why ONNX Runtime would not run a layer as an integer kernel. Each reason is a cause and its remedy."""

import torch
from torch import nn

from core.backend import Site, torch_functions
from core_plugin_standard.storage import Constant, Stored

Reason = tuple[str, str]

# What `QuantizeEarly` moves a QuantizeLinear across: those of the sites that select whose nodes it knows.
_TRANSPARENT_LAYERS = (nn.Identity, nn.ReLU, nn.Hardtanh, nn.MaxPool1d, nn.MaxPool2d, nn.Flatten, nn.Unflatten)
_TRANSPARENT_LAYERS += (nn.Dropout, nn.Dropout1d, nn.Dropout2d)  # type: ignore[assignment]
_TRANSPARENT = torch_functions("dropout contiguous clone flatten view reshape permute transpose squeeze unsqueeze")


def input_reason(site: Site) -> Reason | None:
    grid, producer = site.input_grids[0], site.producers[0]
    if grid is None:
        origin = "" if producer is None else f", from `{producer.key}`,"
        return f"its input{origin} lies on no grid", "Give it `input_quant=Int(8)`."
    if grid.kind == "float":
        return "ONNX Runtime has no FP8 kernel for the CPU", "Accept that, or use `Int(8)`."
    if grid.dynamic is not None:
        remedy = "On a linear layer, use `input_quant=Int(8, dynamic=True)`, with the `group_size` of its weights."
        return "no kernel takes its input's dynamic scales", remedy
    if grid.bits > 8:
        return f"its input has {grid.bits} bits", "Quantize the input to 8 bits or fewer, with `input_quant=Int(8)`."
    if not grid.per_tensor:
        return "its input has a scale for each channel", "Quantize the input with `per_channel=False`."
    return None


def weight_reason(weight: Stored, needs_one_zero_point: bool) -> Reason | None:
    if not isinstance(weight, Constant) or weight.codes.dtype not in (torch.int8, torch.uint8):
        return "its weights are not 8-bit integers with a scale for each output", "Use `Int` with 8 bits or fewer."
    if needs_one_zero_point and len(weight.zero_point.unique()) > 1:
        return "its weights' zero points differ between channels", "Use `symmetric=True`, or 7 bits or fewer."
    return None


def output_reason(site: Site) -> Reason | None:
    following = site.next
    while following is not None and not following.quantizes and is_transparent(following):
        following = following.next
    if following is None or following.output_grid is None or not following.quantizes or not is_transparent(following):
        if following is not None and isinstance(following.layer, nn.BatchNorm1d | nn.BatchNorm2d):
            return "a batch norm reads its float output", "Give it `output_quant=Int(8)`, or leave out the batch norm."
        if following is not None:
            return f"`{following.key}` computes on its float output", "Give it `output_quant=Int(8)`."
        remedy = "Follow it with a QuantReLU, or give it `output_quant=Int(8)`."
        return "its output does not go to one quantizer alone", remedy
    grid = following.output_grid
    if grid.kind != "int" or grid.bits > 8 or not grid.per_tensor or grid.rounding != "half_even":
        remedy = "Quantize the output with `Int`: 8 bits or fewer, one scale and `half_even` rounding."
        return f"QuantizeLinear to uint8 cannot express the quantizer in `{following.key}`", remedy
    return None


def is_transparent(site: Site) -> bool:
    return isinstance(site.operation, _TRANSPARENT_LAYERS) or site.is_a(*_TRANSPARENT)
