"""Operations that hls4ml takes as standard operators, within limits."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from core import UnsupportedError
from core.backend import Site, torch_functions
from core.backend.onnx import NoOpHandler, ONNXBaseHandler
from core.nn import QuantCat, QuantDropout, QuantScaleBias, QuantUpsample
from core_plugin_qonnx.hls4ml.sites import KEEP_LENGTH, connected, require_rank
from core_plugin_qonnx.nodes import ByChannel
from core_plugin_qonnx.placeholders import resize_by


class CopyHandler(NoOpHandler):
    handled_layer = (
        *(QuantDropout, nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d),
        *torch_functions("dropout dropout1d dropout2d clone contiguous detach"),
    )


class BatchNormHandler(ONNXBaseHandler):
    handled_layer = (nn.BatchNorm1d, nn.BatchNorm2d)

    def prepare_for_export(self, site: Site) -> None:
        assert isinstance(site.layer, self.handled_layer)
        self.layer = site.layer
        if site.layer.running_mean is None:
            raise UnsupportedError("it takes its statistics from each batch.", "Set `track_running_stats=True`.")

    def symbolic_execution(self, x: Tensor) -> Tensor:
        result: Tensor = self.layer(x)
        return result


class ScaleBiasHandler(ONNXBaseHandler):
    handled_layer = QuantScaleBias

    def prepare_for_export(self, site: Site) -> None:
        require_rank(site, 2, 3, 4)
        self.nodes = ByChannel(site.weight.data, torch.zeros(()) if site.bias is None else site.bias.data)

    def symbolic_execution(self, x: Tensor) -> Tensor:
        result: Tensor = self.nodes(x)
        return result


class UpsampleHandler(ONNXBaseHandler):
    """qonnx cannot turn a Resize channels-last, so it is written that way, between Transposes that then cancel.

    hls4ml fails on a `roi` that is missing or empty, and ONNX ignores its value here.
    """

    handled_layer = (QuantUpsample, nn.Upsample, *torch_functions("interpolate"))

    def prepare_for_export(self, site: Site) -> None:
        if len(site.input_shapes[0]) != 4:
            raise UnsupportedError("hls4ml upsamples only square images.", KEEP_LENGTH)
        assert site.output_shape is not None
        if site.input_shapes[0][2] != site.input_shapes[0][3]:
            cause = "hls4ml swaps the height and the width when it upsamples, so the image must be square."
            raise UnsupportedError(cause, "Pad the input to a square before it enters the model.")
        if not any(isinstance(each.layer, nn.Conv2d) for each in connected(site)):
            cause = "hls4ml upsamples along the wrong dimensions in a model without a convolution."
            raise UnsupportedError(cause, "Put a QuantConv2d before or after it, or upsample outside the model.")
        self.factor = factor = site.output_shape[2] // site.input_shapes[0][2] or 1
        self.roi, self.scales = nn.Buffer(torch.zeros(1)), nn.Buffer(torch.tensor([1.0, factor, factor, 1.0]))
        probe = torch.randn(site.input_shapes[0], generator=torch.Generator().manual_seed(0))
        if not torch.equal(self.symbolic_execution(probe), site.call(probe)):
            cause = "hls4ml upsamples only by repeating each value, as often down as across."
            raise UnsupportedError(cause, "Use `mode='nearest'` and one whole `scale_factor`.")

    def symbolic_execution(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return resize_by(self.factor)(x.permute(0, 2, 3, 1), self.roi, self.scales).permute(0, 3, 1, 2)


class ReshapeHandler(ONNXBaseHandler):
    handled_layer = (nn.Flatten, nn.Unflatten, *torch_functions("flatten unflatten view reshape squeeze unsqueeze"))

    def prepare_for_export(self, site: Site) -> None:
        assert site.output_shape is not None
        self.shape = site.output_shape
        if site.constants[0] is None and (self.shape[:1] != (1,) or len(self.shape) not in (2, 3, 4)):
            cause = f"for one sample it gives the shape {tuple(self.shape)}, which hls4ml cannot take."
            raise UnsupportedError(cause, "Keep the batch as the first of 2 to 4 dimensions.")

    def symbolic_execution(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return x if x.shape == self.shape else x.reshape(self.shape)


class CatHandler(ONNXBaseHandler):
    """Two tensors at a time."""

    handled_layer = (QuantCat, *torch_functions("cat concat concatenate"))

    def prepare_for_export(self, site: Site) -> None:
        require_rank(site, 2, 3, 4)
        assert site.output_shape is not None
        if any(constant is not None for constant in site.constants):
            remedy = "Leave the constant out, and add its share to the next layer's bias."
            raise UnsupportedError("hls4ml joins only branches, and no constant.", remedy)
        if site.output_shape[0] != 1:
            raise UnsupportedError("hls4ml joins nothing along the batch.", "Use `dim=1`.")
        sizes = zip(site.input_shapes[0], site.output_shape, strict=True)
        self.dim = next((dim for dim, (before, after) in enumerate(sizes) if before != after), 1)

    def symbolic_execution(self, *args: Any, **kwargs: Any) -> Tensor:
        parts: Sequence[Tensor] = args[0] if args else kwargs["tensors"]
        return functools.reduce(lambda a, b: torch.cat([a, b], self.dim), parts)
