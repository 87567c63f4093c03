"""Upsampling, which only the Q/DQ form has."""

from typing import Any

import torch
from torch import Tensor, nn

from core.backend import Site, torch_functions
from core.nn import QuantUpsample
from core_plugin_pyxir import placeholders
from core_plugin_pyxir.handlers.base import DPUHandler

_END_BEFORE = "End the model before it, and compute the rest on the CPU."
_OTHER_FORM = 'Or export with `form="qdq"`, after `core.quantize(..., check=False)`.'


class UpsampleHandler(DPUHandler):
    """Writes a Resize that repeats each value, and so gives the same codes wherever it runs."""

    handled_layer = (QuantUpsample, nn.Upsample, *torch_functions("interpolate"))

    def prepare_for_export(self, site: Site) -> None:
        self.is_constant = all(constant is not None for constant in site.constants)
        if self.is_constant:
            return
        if not self._is_qdq:
            remedy = f"{_END_BEFORE} {_OTHER_FORM}" if self.manager._has_qdq else _END_BEFORE
            self.error("PyXIR leaves a Resize on the CPU, and with it all that follows.", remedy)
            return
        before, after = site.input_shapes[0], site.output_shape or ()
        self.factors = [new // old for old, new in zip(before[2:], after[2:], strict=True)]
        probe = torch.randn(before, generator=torch.Generator().manual_seed(0))
        if len(before) != 4 or not torch.equal(self.symbolic_execution(probe), site.call(probe)):
            cause = "this target knows the DPU's arithmetic only for upsampling that repeats an image's values."
            self.error(cause, 'Use `mode="nearest"` and a whole `scale_factor`, on an image.')

    def symbolic_execution(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.site.call() if self.is_constant else placeholders.repeat(input, factors=self.factors)
