"""Pools, in the forms that qonnx's tools take."""

from torch import Tensor, nn

from core.backend import Site
from core.backend.onnx import AvgPoolHandler, MaxPoolHandler
from core_plugin_qonnx import finn_notes
from core_plugin_qonnx.placeholders import average_pool


class QONNXMaxPoolHandler(MaxPoolHandler):
    grid_kinds = ("int", "binary", "float")

    def prepare_for_export(self, site: Site) -> None:
        super().prepare_for_export(site)
        if set(self.window.get("dilations", [])) == {1}:  # qonnx's channels-last pool knows no such attribute
            del self.window["dilations"]


class QONNXAvgPoolHandler(AvgPoolHandler):
    """AveragePool, never ReduceMean, for torch's adaptive pool too."""

    handled_layer = (*AvgPoolHandler.handled_layer, nn.AdaptiveAvgPool2d)
    grid_kinds = ("int", "binary", "float")

    def prepare_for_export(self, site: Site) -> None:
        super().prepare_for_export(site)
        finn_notes.warn(self, finn_notes.on_average(site))

    def average(self, x: Tensor, pool: nn.AvgPool2d) -> Tensor:
        window = {name: self.window[name] for name in ("kernel_shape", "strides", "pads")}
        return average_pool(x, count_include_pad=int(pool.count_include_pad), **window)
