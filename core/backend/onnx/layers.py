"""Handlers for layers without weights, which most ONNX targets write alike."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from core.backend.onnx.handlers import Kernel1dApplHandler, Kernel2dApplHandler, ONNXBaseHandler
from core.backend.onnx.ops import max_pool, torch_pads
from core.graph.signatures import named_arguments
from core.graph.sites.site import Site
from core.nn import QuantCat, QuantDropout, QuantEltwiseAdd, QuantMaxPool1d, QuantMaxPool2d, QuantUpsample


class PlainHandler(ONNXBaseHandler):
    """Writes an Add, a Concat, or nothing for a dropout. These layers' quantizers are sites of their own."""

    handled_layer = (QuantEltwiseAdd, QuantCat, QuantDropout)

    def prepare_for_export(self, site: Site) -> None:
        pass

    def symbolic_execution(self, x: Any, other: Any = None) -> Any:
        if isinstance(layer := self.site.layer, QuantCat):
            return torch.cat(list(x), layer.dim if other is None else other)
        return x if other is None else x + other


class MaxPoolHandler(ONNXBaseHandler):
    """Writes a MaxPool with the attributes in `window`. torch's exporter would miscount the windows of `ceil_mode`."""

    handled_layer = (QuantMaxPool1d, QuantMaxPool2d, nn.MaxPool1d, nn.MaxPool2d)

    def prepare_for_export(self, site: Site) -> None:
        self.with_indices = site.layer if site.output_shape is None else None
        geometry = Kernel1dApplHandler if isinstance(site.layer, nn.MaxPool1d) else Kernel2dApplHandler
        self.window = geometry.window(site) if self.with_indices is None else {}

    def symbolic_execution(self, x: Tensor) -> Any:
        if self.with_indices is not None:
            return self.with_indices(x)
        window = self.window
        kernel, pads = window["kernel_shape"], window["pads"]
        if x.dim() == len(kernel) + 1:
            return self.symbolic_execution(x.unsqueeze(0)).squeeze(0)
        if any(pad >= size for pad, size in zip(pads, kernel * 2, strict=True)):  # ONNX Runtime refuses such pads
            x, window = F.pad(x, torch_pads(pads), value=-torch.inf), window | {"pads": [0] * len(pads)}
        return max_pool(x, **window)


class UpsampleHandler(ONNXBaseHandler):
    """Writes a Resize, or a Gather for each dimension where the nearest modes do not simply repeat each value.

    There, a pixel can lie on the border between two, and each consumer's float arithmetic takes its own side.
    """

    handled_layer = (QuantUpsample, nn.Upsample, F.interpolate)

    def prepare_for_export(self, site: Site) -> None:
        given: Any = vars(site.layer) if site.layer else named_arguments(F.interpolate, site.args, site.kwargs)
        sizes = site.input_shapes[0][2:] if given.get("mode", "nearest").startswith("nearest") else ()
        picks = [_picked(site, dim) for dim in range(2, 2 + len(sizes))] if site.constants[0] is None else []
        repeats = (torch.arange(size).repeat_interleave(len(x) // size) for x, size in zip(picks, sizes, strict=False))
        if not all(map(torch.equal, picks, repeats)):
            for dim, indices in enumerate(picks, 2):
                self.register_buffer(f"indices_{dim}", indices)

    def symbolic_execution(self, *args: Any, **kwargs: Any) -> Tensor:
        x: Tensor = args[0] if args else kwargs["input"]
        if not self._buffers:
            layer: Any = self.site.layer
            result: Tensor = F.interpolate(*args, **kwargs) if layer is None else nn.Upsample.forward(layer, x)
            return result
        for dim, indices in enumerate(self.buffers(), 2):
            x = x.index_select(dim, indices)
        return x


def _picked(site: Site, dim: int) -> Tensor:
    """For each place of the result along `dim`, the input's place that it comes from."""
    shape = site.input_shapes[0]
    places = torch.arange(shape[dim], dtype=torch.float32).view(-1, *[1] * (len(shape) - dim - 1))
    result: Tensor = site.call(places.expand(shape).contiguous())
    return result.movedim(dim, -1)[(0,) * (len(shape) - 1)].long()
