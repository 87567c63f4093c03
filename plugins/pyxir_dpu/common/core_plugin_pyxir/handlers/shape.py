"""Changes of shape, which run on the CPU."""

from typing import Any

from torch import Tensor

from core.backend import Site
from core_plugin_pyxir import placeholders
from core_plugin_pyxir.handlers.base import DPUHandler, Stage
from core_plugin_pyxir.sites import RESHAPES, TRANSPOSES


class ShapeHandler(DPUHandler):
    """Writes Flatten, Reshape or Transpose. PyXIR would look for the axes of Squeeze and Unsqueeze in an attribute."""

    handled_layer = (*RESHAPES, *TRANSPOSES)

    def prepare_for_export(self, site: Site) -> None:
        self.only_moves, self.transposes = True, site.is_a(*TRANSPOSES)
        self.before, self.after = site.input_shapes[0], tuple(site.output_shape or ())
        if self.transposes or self.before != self.after:
            self.stages.append(Stage(site, "the DPU changes no shapes", "Do this after the last convolution.", True))

    def symbolic_execution(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.transposes:
            result: Tensor = self.site.call(input)
            return result
        if self.before == self.after:
            return input
        if not self.after or self.after[:1] != self.before[:1]:
            return input.reshape(self.after)
        is_flat = len(self.after) == 2 and len(self.before) > 2
        return placeholders.flatten(input) if is_flat else input.reshape(-1, *self.after[1:])
