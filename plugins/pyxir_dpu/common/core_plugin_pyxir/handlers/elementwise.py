"""Quantizers and activations that are no part of the layer before them."""

import math
from typing import Any, ClassVar

from torch import Tensor, nn

from core.backend import Site, torch_functions
from core.nn import QuantActivation, QuantHardTanh, QuantIdentity, QuantReLU, QuantSigmoid, QuantTanh
from core_plugin_pyxir import placeholders
from core_plugin_pyxir.arithmetic import LEAKY_SLOPE, NOMINAL_SLOPE
from core_plugin_pyxir.formats import position_of
from core_plugin_pyxir.handlers.base import LEAKY_REMEDY, DPUHandler, Stage, lone_relu_stage
from core_plugin_pyxir.placeholders import annotations
from core_plugin_pyxir.sites import COPIES, MATRICES, SUMS, is_never_negative, operation, origin

_SOFTMAXES = (nn.Softmax, nn.LogSoftmax, *torch_functions("softmax log_softmax"))


class ElementwiseHandler(DPUHandler):
    def own_position(self) -> int | None:
        return self.position(self.site.output_grid, "result") if self.site.quantizes else None

    def kept_position(self) -> tuple[int | None, int | None]:
        """The input's position and the quantizer's, which must be the same if there are both."""
        source, own = origin(self.site.producers[0]), self.own_position()
        if source is None or source.output_grid is None:
            return None, own
        before = position_of(source.output_grid)
        if own is not None and own != before:
            lack = "the DPU has no layer" if self._is_qdq else "the file has no node"
            self.position_error(
                f"it rounds to position {own} what `{source.name}` has rounded to {before}, and {lack} that converts. "
                "One of the two quantizers can go."
            )
        return before, own


class QuantizerHandler(ElementwiseHandler):
    """Writes no node in PyXIR's form, where the readers of a tensor from the CPU round it themselves."""

    handled_layer = (QuantIdentity, *COPIES)

    def prepare_for_export(self, site: Site) -> None:
        before, own = self.kept_position()
        self.only_moves, self.pending = True, own if before is None else None

    def symbolic_execution(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return input


class ReLUHandler(ElementwiseHandler):
    handled_layer: ClassVar[Any] = (QuantReLU, nn.ReLU, *torch_functions("relu"))
    placeholder = placeholders.relu

    def prepare_for_export(self, site: Site) -> None:
        before, own = self.kept_position()
        self.at = own if before is None else before
        self.only_moves = before is not None and is_never_negative(site.producers[0])
        if self.only_moves:
            return
        self.rounds_inputs = self.at is not None
        source = site.producers[0]
        while source is not None and source.next is not None and source.is_a(*COPIES):
            source = source.producers[0]
        # PyXIR fuses the two, and at one position it makes no difference that the model rounds first.
        if source is None or not source.is_a(*MATRICES, *SUMS) or source.next is None:
            self.stages.append(lone_relu_stage(site, self.limits))

    def symbolic_execution(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.only_moves:
            return input
        return input.relu() if self.at is None else self.placeholder(input, **annotations([self.at], self.at))


class ActivationHandler(ReLUHandler):
    """The other activations run on the CPU."""

    handled_layer = (
        *(QuantHardTanh, QuantSigmoid, QuantTanh, QuantActivation, nn.Hardtanh, nn.LeakyReLU, nn.Sigmoid, nn.Tanh),
        *(*torch_functions("relu6 hardtanh clamp clip leaky_relu sigmoid tanh"), *_SOFTMAXES),
    )

    def prepare_for_export(self, site: Site) -> None:
        self.function = function = operation(site)
        if isinstance(function, nn.ReLU):
            super().prepare_for_export(site)
            return
        self.pending = self.own_position()
        if isinstance(function, nn.Hardtanh):
            self.keep_bounds(function.min_val, function.max_val)
            self.stages.append(self._clip_stage(site, None))
        elif isinstance(function, nn.LeakyReLU):
            self._place_leaky(function.negative_slope)
        elif isinstance(function, nn.Sigmoid | nn.Tanh) or site.is_a(*_SOFTMAXES):
            self.stages.append(Stage(site, "the DPU lacks this function", "Keep it at the end, or use a ReLU."))
        else:
            cause = "the DPU lacks this function." if self._is_qdq else "neither the DPU nor PyXIR has this function."
            self.error(cause, "Use a ReLU, or a leaky one with slope 0.1.")

    def symbolic_execution(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(self.function, nn.ReLU):
            return super().symbolic_execution(input)
        if isinstance(self.function, nn.Hardtanh):
            return self.clipped(input)
        if isinstance(self.function, nn.LeakyReLU):
            return nn.functional.leaky_relu(input, self.function.negative_slope)
        if isinstance(self.function, nn.Sigmoid | nn.Tanh):
            return input.sigmoid() if isinstance(self.function, nn.Sigmoid) else input.tanh()
        result: Tensor = self.site.call(input)
        return result

    def _place_leaky(self, slope: float) -> None:
        if len(self.site.input_shapes[0]) != 4:
            self.stages.append(Stage(self.site, "the DPU works only on images", "Use it after a convolution."))
        elif slope == LEAKY_SLOPE:
            cause = "the DPU applies a leaky ReLU only to a convolution's sums, before they are rounded."
            self.error(cause, LEAKY_REMEDY)
        elif math.isclose(slope, NOMINAL_SLOPE, rel_tol=1e-5):
            remedy = f"Use `DPULeakyReLU` from `core_plugin_{self.target}`, right after a convolution."
            self.error("its slope is 0.1, where the DPU's is 26/256.", remedy)
        else:
            self.stages.append(Stage(self.site, f"its slope is {slope:g}", "Use the slope 0.1, which the DPU has."))
