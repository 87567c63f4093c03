"""Pools, as layers and as functions."""

from typing import Any

from torch import Tensor

from core.backend import Site
from core.nn import QuantAdaptiveAvgPool2d, QuantAvgPool2d, QuantMaxPool2d
from core_plugin_pyxir import placeholders
from core_plugin_pyxir.arithmetic import pool_factor
from core_plugin_pyxir.handlers.base import RoundingHandler, Stage
from core_plugin_pyxir.layers import DPUAdaptiveAvgPool2d, DPUAvgPool2d, pair
from core_plugin_pyxir.placeholders import annotations
from core_plugin_pyxir.sites import AVERAGES, MAX_POOLS, is_copy, is_never_negative, operation, window_of
from core_plugin_pyxir.windows import Window

_DPU_AVERAGES = (DPUAvgPool2d, DPUAdaptiveAvgPool2d)


class PoolHandler(RoundingHandler):
    """With `pads_in_node`, the padding is a Pad node of its own wherever zeros serve.

    PyXIR takes a pool's own `pads` in the wrong order, so they are written only if all four are equal.
    The Q/DQ form always has `pads`.
    """

    pads_in_node = False

    def place(self, averages: bool) -> Window | None:
        """The windows, if there is a node to write."""
        site, window = self.site, window_of(self.site)
        if window is None or site.output_shape is None:
            remedy = "Pool in one call, as `x.mean((2, 3))` does, to sides that divide the input's."
            self.error("the DPU pools only images, with equal windows over both sides, and gives no indices.", remedy)
            return None
        self.only_moves = is_copy(site)
        if self.only_moves:
            return None
        reason = self.limits.pool_obstacle(averages, window.kernel, window.strides, site.input_shapes[0][1])
        self.stages.append(Stage(site, reason, "Use several smaller pools, or square ones."))
        self.is_global, self.pads = window.is_global, window.pads
        self.geometry = {"kernel_shape": window.kernel, "strides": window.strides}
        needs_node = self.pads_in_node or len(set(window.pads)) > 1
        self.has_pad_node = any(window.pads) and needs_node and not self._is_qdq
        return window


class MaxPool2dHandler(PoolHandler):
    handled_layer = (QuantMaxPool2d, *MAX_POOLS)
    placeholder = placeholders.max_pool

    def prepare_for_export(self, site: Site) -> None:
        if self.place(averages=False) is None:
            return
        if max(pair(getattr(operation(site), "dilation", 1))) > 1:
            cause = "the DPU has no dilated max pool." if self._is_qdq else "PyXIR refuses a dilated max pool."
            self.error(cause, "Use `dilation=1`.")
        (self.input,) = self.input_positions()
        if self.has_pad_node and not is_never_negative(site.producers[0]):
            self.has_pad_node = False  # its zeros would beat negative values
            if len(set(self.pads)) > 1:
                self.error(
                    "PyXIR misreads unequal padding on a pool, and a Pad node's zeros would beat its negative inputs.",
                    "Put a ReLU before it, or pad all sides alike and leave out `ceil_mode`.",
                )

    def symbolic_execution(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.only_moves:
            return input
        x, pads = (self.padded(input, self.pads, self.input), [0] * 4) if self.has_pad_node else (input, self.pads)
        padding = {"auto_pad": "VALID"} if self.pads_in_node and not any(pads) else {"pads": pads}
        result: Tensor = self.placeholder(x, **self.geometry, **padding, **annotations([self.input], self.input))
        return result


class AvgPool2dHandler(PoolHandler):
    handled_layer = (*_DPU_AVERAGES, QuantAvgPool2d, QuantAdaptiveAvgPool2d, *AVERAGES)
    placeholder = placeholders.average_pool

    def prepare_for_export(self, site: Site) -> None:
        window = self.place(averages=True)
        if window is None:
            return
        if not window.is_uniform:
            remedy = "Leave out `ceil_mode`, `count_include_pad` and `divisor_override`."
            self.error("the DPU divides every window by its whole area.", remedy)
            return
        reason, (height, width) = self.stages[0].reason, window.kernel
        self.on_cpu, self.flattens = reason is not None, len(site.output_shape or ()) == 2
        multiplier, shift = pool_factor(height, width)
        if multiplier * height * width != 1 << shift and isinstance(site.layer, _DPU_AVERAGES) == self.on_cpu:
            factor = f"multiplies by {multiplier}/{1 << shift}"
            if self.on_cpu:
                remedy = "Use `QuantAvgPool2d`, or call `core.quantize` with an example of this size."
                self.error(f"it {factor} as the DPU does, but the CPU would run it, since {reason}.", remedy)
            else:
                remedy = f"Use `DPUAvgPool2d` or `DPUAdaptiveAvgPool2d` from `core_plugin_{self.target}`."
                self.error(f"it divides by {height * width}, where the DPU {factor}.", remedy)
        if self.on_cpu:
            if len(set(self.pads)) > 1 and not self._is_qdq:
                self.error("PyXIR misreads unequal padding on a pool.", "Pad all sides alike.")
            return
        self.fuse(has_relu=False)
        (self.input,) = self.input_positions()
        if self.flattens:
            self.stages.append(Stage(site, "it drops the height and the width", "Pass `keepdim=True`.", is_free=True))

    def symbolic_execution(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.only_moves:
            return input
        y = self._on_the_cpu(input) if self.on_cpu else self.activated(self._on_the_dpu(input))
        return placeholders.flatten(y) if self.flattens else y

    def _on_the_dpu(self, x: Tensor) -> Tensor:
        quant = annotations([self.input], self.output)
        if self.is_global:
            return placeholders.global_average_pool(x, **quant)
        x, pads = (self.padded(x, self.pads, self.input), [0] * 4) if self.has_pad_node else (x, self.pads)
        counted = 1 if any(pads) else None
        result: Tensor = self.placeholder(x, **self.geometry, pads=pads, count_include_pad=counted, **quant)
        return result

    def _on_the_cpu(self, x: Tensor) -> Tensor:
        if self.is_global:
            return placeholders.cpu_global_average_pool(x)
        return placeholders.cpu_average_pool(x, **self.geometry, pads=self.pads)
