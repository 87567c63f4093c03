"""Sums, differences, products and quotients, of two branches or with a constant."""

from typing import Any

import torch
from torch import Tensor, nn

from core import UnsupportedError
from core.backend import Site, torch_functions
from core.backend.onnx import ONNXBaseHandler
from core.nn import QuantEltwiseAdd
from core_plugin_qonnx.hls4ml.sites import AS_IMAGE
from core_plugin_qonnx.nodes import Add, ByChannel, Mul

_DIVISIONS = torch_functions("div divide true_divide __truediv__")
_OTHERS = torch_functions(
    "add __add__ __radd__ sub subtract __sub__ __rsub__ mul multiply __mul__ __rmul__ neg __neg__"
)
_FAR = 2.0**60  # an offset vanishes beside a gain times this


class ArithmeticHandler(ONNXBaseHandler):
    handled_layer = (QuantEltwiseAdd, *_OTHERS, *_DIVISIONS)

    def prepare_for_export(self, site: Site) -> None:
        self.varying = [index for index, constant in enumerate(site.constants) if constant is None]
        if any(site.input_shapes[index] != site.output_shape for index in self.varying):
            remedy = "Give both branches one shape. `QuantUpsample(scale_factor=side)` spreads a pixel over a square."
            raise UnsupportedError("hls4ml broadcasts only constants.", remedy)
        if site.function in _DIVISIONS and self.varying[-1:] == [1]:
            remedy = "Return both operands, and divide outside the model."
            raise UnsupportedError("hls4ml divides only by a constant.", remedy)
        if site.function in _DIVISIONS and site.kwargs:
            remedy = "Write `x / constant`. To floor it, add `QuantIdentity(Int(8, scale=Fixed(1), rounding='floor'))`."
            raise UnsupportedError("hls4ml divides without options, such as a `rounding_mode`.", remedy)
        if len(self.varying) == 2 and len(site.input_shapes[0]) == 3:
            raise UnsupportedError("it joins two sequences, on which qonnx's channels-last step never ends.", AS_IMAGE)
        if len(self.varying) == 1:
            self.nodes = _with_constant(site)

    def symbolic_execution(self, *args: Any, **kwargs: Any) -> Any:
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        if len(self.varying) == 1:
            return self.nodes(tensors[self.varying[0]])
        return tensors[0] + tensors[1] if self.site.function is None else self.site.function(*args, **kwargs)


def _with_constant(site: Site) -> nn.Sequential:
    assert site.output_shape is not None
    offset, far = (site.call(torch.full(site.output_shape, value)).detach().double() for value in (0.0, _FAR))
    both = torch.stack([(far - offset) / _FAR, offset]).float()
    if all(each.unique().numel() == 1 for each in both):
        gain, offset = both.flatten(1)[:, 0]
        return nn.Sequential(*([Mul(gain)] if gain != 1 else []), *([Add(offset)] if offset != 0 else []))
    by_channel = both.reshape(2, site.output_shape[:2].numel(), -1)
    if site.output_shape[0] != 1 or (by_channel != by_channel[..., :1]).any():
        cause = "its constant varies within a channel, which hls4ml cannot turn channels-last."
        raise UnsupportedError(cause, "Use one value for each channel, flatten first, or do this outside the model.")
    return nn.Sequential(ByChannel(*by_channel[..., 0]))
