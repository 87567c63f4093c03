"""Sums and concatenations."""

from typing import Any

from torch import Tensor

from core.backend import Site
from core.nn import QuantCat
from core_plugin_pyxir import placeholders
from core_plugin_pyxir.handlers.base import DPUHandler, RoundingHandler, Stage
from core_plugin_pyxir.limits import AGREED_ADD_SPREAD, MAX_ADD_SHIFT, MAX_CHANNELS
from core_plugin_pyxir.placeholders import annotations
from core_plugin_pyxir.sites import CATS, SUMS


def _stage(site: Site) -> Stage:
    if site.output_shape is None or len(site.output_shape) != 4:
        return Stage(site, "the DPU works only on images", "Join the tensors before they are flattened.")
    if site.output_shape[1] > MAX_CHANNELS:
        return Stage(site, f"it has over {MAX_CHANNELS} channels", "Use fewer.")
    return Stage(site)


def _all_vary(site: Site) -> bool:
    return all(constant is None for constant in site.constants)


class EltwiseAddHandler(RoundingHandler):
    handled_layer = SUMS
    placeholder = placeholders.add

    def prepare_for_export(self, site: Site) -> None:
        if site.input_shapes != (site.output_shape,) * 2 or not _all_vary(site) or site.kwargs.get("alpha", 1) != 1:
            remedy = "Fold a constant into a convolution's bias, or do this outside the model."
            self.error("the DPU adds only two activations of one shape.", remedy)
            return
        self.stages.append(_stage(site))
        self.fuse(has_relu=True)
        inputs = self.input_positions()
        self.quant = annotations(inputs, self.output)
        if self.output is not None:
            self._check_positions(inputs, self.output)

    def symbolic_execution(self, input: Tensor, other: Tensor, alpha: int = 1) -> Tensor:
        return self.activated(self.placeholder(input, other, **self.quant))

    def _check_positions(self, inputs: list[int], output: int) -> None:
        spread, shift = max(inputs) - min(inputs), min(inputs) - output
        given = f"its inputs have the positions {inputs[0]} and {inputs[1]}, and its result {output}."
        if max(spread, abs(shift)) > MAX_ADD_SHIFT:
            self.position_error(f"{given} The DPU shifts a sum by up to {MAX_ADD_SHIFT}.")
        # One runner drops the bits below a quarter of the coarser step. They cannot reach a result with half that step.
        elif spread > AGREED_ADD_SPREAD and shift < -1:
            self.position_error(f"{given} So far apart, Xilinx's reference runners give different sums.")


class ConcatHandler(DPUHandler):
    handled_layer = CATS
    placeholder = placeholders.concat

    def prepare_for_export(self, site: Site) -> None:
        given: dict[str, Any] = dict(zip(("tensors", "dim"), site.args, strict=False)) | site.kwargs
        dim = given.get("dim", given.get("axis"))
        if dim is None:
            dim = site.layer.dim if isinstance(site.layer, QuantCat) else 0
        if dim % len(site.input_shapes[0]) != 1 or not _all_vary(site):
            self.error("the DPU joins only activations, and only along the channels.", "Use `dim=1`, and no constant.")
            return
        self.stages.append(_stage(site))
        inputs = self.input_positions()
        self.quant = annotations(inputs, inputs[0])
        if len(set(inputs)) > 1:
            self.position_error(f"its inputs have the positions {inputs}, and the DPU joins tensors of one position.")

    def symbolic_execution(self, tensors: list[Tensor], *args: Any, **kwargs: Any) -> Tensor:
        result: Tensor = self.placeholder(*tensors, axis=1, **self.quant)
        return result
