"""Convolutions and linear layers."""

import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from core.backend import Site, sum_range
from core.backend.onnx import Kernel2dApplHandler
from core.nn import QuantConv2d, QuantLinear
from core_plugin_pyxir import placeholders
from core_plugin_pyxir.handlers.base import ACTIVATION_SPEC, RoundingHandler, Stage
from core_plugin_pyxir.limits import ACCUMULATOR_BITS, MAX_CHANNELS, MAX_SHIFT, outside
from core_plugin_pyxir.placeholders import UNROUNDED, annotations
from core_plugin_pyxir.sites import fused_after, is_never_negative

_CHANNELS_PER_WORD = 16
_ZCU102_STRIDE = 4


class MatrixHandler(RoundingHandler):
    weight: Tensor
    bias: Tensor | None
    can_drift: bool

    def keep_constants(self, layer: Any) -> None:
        """Call it after `fuse`. It sets `weight`, `bias`, `input` and the attributes `quant`."""
        (self.input,) = self.input_positions()
        weight = None if layer.weight_quant is None else self.site.weight
        has_bias = layer.bias is not None
        bias = None if layer.bias_quant is None else self.site.bias
        weights = self.position(None if weight is None else weight.grid, "weight", is_activation=False)
        biases = self.position(None if bias is None else bias.grid, "bias", is_activation=False) if has_bias else None
        self.register_buffer("weight", None if weight is None else weight.value.detach().contiguous())
        self.register_buffer("bias", None if bias is None else bias.value.detach())
        moving = [each for each in (layer.weight_quant, layer.bias_quant) if each is not None and each.widens]
        self.can_drift = any(each.constraint is None for each in moving)
        self.quant = annotations([self.input], self.output, weights, biases)
        for what, position in (("result", self.output), ("bias", biases)):
            if position is not None and not 0 <= (shift := self.input + weights - position) <= MAX_SHIFT:
                self.position_error(
                    f"the positions of its input, weight and {what} are {self.input}, {weights} and {position}. That "
                    f"needs a shift by {shift}, and the DPU shifts by 0 to {MAX_SHIFT}."
                )
        if weight is not None:
            bias_steps = 0 if bias is None else bias.value * 2.0 ** (self.input + weights)
            self._check_sums(weight.grid.steps(layer.weight), bias_steps)

    def _check_sums(self, codes: Tensor, bias: Tensor | int) -> None:
        low, high = sum_range(codes, 0 if is_never_negative(self.site.producers[0]) else -128, 127)
        largest = max((high + bias).max(), -(low + bias).min())
        if largest > 1 << (ACCUMULATOR_BITS - 1):
            self.warn(
                f"on the worst input its sums pass {ACCUMULATOR_BITS} bits. The DPU's accumulator may be no wider, and "
                "float32 rounds soon after.",
                "Real inputs seldom come near that: run `core.verify` on yours. To be sure, use fewer input channels.",
            )


class Conv2dHandler(MatrixHandler, Kernel2dApplHandler):
    """With `pads_in_node`, the padding is a Pad node of its own in PyXIR's form."""

    handled_layer = QuantConv2d
    placeholder = placeholders.conv
    pads_in_node = False

    def prepare_for_export(self, site: Site) -> None:
        layer: Any = site.layer
        self.geometry = self.window(site) | {"group": layer.groups}
        self.pads = self.geometry.pop("pads")
        for cause, remedy in self._obstacles(layer):
            self.error(f"{cause}.", remedy)
        self.stages.append(Stage(site))
        self.fuse(has_relu=True, has_leaky=layer.groups == 1)
        self.keep_constants(layer)
        if isinstance(self.activation, nn.LeakyReLU):
            self.quant[UNROUNDED] = 1
            if not self.limits.leaky:
                message = f"PyXIR gives its leaky ReLU to the DPU, but Xilinx lists only the ReLU for '{self.target}'."
                self.warn(message, "Use a ReLU to be sure.")
        if self.limits.bank_depth is not None and max(layer.stride) > _ZCU102_STRIDE and not self._is_qdq:
            message = f"for the ZCU102, PyXIR leaves a stride above {_ZCU102_STRIDE} on the CPU."
            self.warn(message, "Use a smaller stride, or another board.")

    def symbolic_execution(self, input: Tensor) -> Tensor:
        if self.pads_in_node and not self._is_qdq:
            x, padding = self.padded(input, self.pads, self.input), {"auto_pad": "VALID"}
        else:
            x, padding = input, {"pads": self.pads}
        return self.activated(self.placeholder(x, self.weight, self.bias, **self.geometry, **padding, **self.quant))

    def _obstacles(self, layer: Any) -> Iterator[tuple[str, str]]:
        limits, inputs, outputs = self.limits, layer.in_channels, layer.out_channels
        if len(self.site.input_shapes[0]) != 4:
            yield "its input has no batch dimension", "Give the example one."
        if layer.padding_mode != "zeros" and any(self.pads):
            yield f"it has {layer.padding_mode} padding, and the DPU pads with zeros", 'Use `padding_mode="zeros"`.'
        if found := outside("kernel", layer.kernel_size, limits.kernels):
            yield found, "Use several smaller convolutions."
        if found := outside("stride", layer.stride, limits.strides):
            yield found, "Use one of those strides, and a pool for the rest."
        if layer.groups > 1 and not (limits.depthwise and layer.groups == inputs == outputs):
            allowed = "1, or one for each input and output channel" if limits.depthwise else "only 1"
            yield f"it has {layer.groups} groups, and the DPU takes {allowed}", "Use `groups=1`."
        if max(inputs, outputs) > MAX_CHANNELS:
            yield f"it has {max(inputs, outputs)} channels, and the DPU takes up to {MAX_CHANNELS}", "Use fewer."
        words = math.prod(layer.kernel_size) * math.ceil(inputs / layer.groups / _CHANNELS_PER_WORD)
        if limits.bank_depth is not None and words > limits.bank_depth:
            cause = f"kernel area x ceil(input channels / 16) is {words}, and the DPU takes up to {limits.bank_depth}"
            yield cause, "Use a smaller kernel or fewer input channels."
        yield from self._dilation_obstacles(layer)
        yield from self._padding_obstacles(layer)

    def _dilation_obstacles(self, layer: Any) -> Iterator[tuple[str, str]]:
        if self.limits.dilations is not None:
            if found := outside("dilation", layer.dilation, self.limits.dilations):
                yield found, "Use one of those dilations."
        elif max(layer.dilation) > 1:
            if (product := max(layer.dilation) * layer.in_channels) > MAX_CHANNELS:
                cause = f"dilation x input channels is {product}, and the DPU takes up to {MAX_CHANNELS}"
                yield cause, "Use a smaller dilation or fewer input channels."
            if not self._is_qdq and any(min(both) > 1 for both in zip(layer.dilation, layer.stride, strict=True)):
                yield "it has both a dilation and a stride, which PyXIR does not give to the DPU", "Use `stride=1`."

    def _padding_obstacles(self, layer: Any) -> Iterator[tuple[str, str]]:
        for dim, size in enumerate(self.site.input_shapes[0][-2:]):
            pads, reach = self.pads[dim::2], (layer.kernel_size[dim] - 1) * layer.dilation[dim]
            least = reach - (size - 1) % layer.stride[dim]  # with this much in all, there are size / stride results
            is_same = least <= sum(pads) <= reach
            if self.limits.same_or_valid and any(pads) and not is_same:
                yield f'its padding, {max(pads)}, is neither "same" nor "valid"', 'Use `padding=0` or `padding="same"`.'
            elif max(pads) > reach:
                yield f"its padding is {max(pads)}, and the DPU takes up to {reach} with this kernel", "Pad less."


class LinearHandler(MatrixHandler):
    handled_layer = QuantLinear
    placeholder = placeholders.gemm

    def prepare_for_export(self, site: Site) -> None:
        if len(site.input_shapes[0]) != 2:
            owner = "ONNX" if self._is_qdq else "PyXIR"
            cause = f"its input has {len(site.input_shapes[0])} dimensions, and {owner}'s Gemm takes 2."
            self.error(cause, "Flatten the input first, or use a 1x1 convolution.")
        self.stages.append(self._stage(site))
        self.fuse(has_relu=True, required=False)
        self.keep_constants(site.layer)

    def symbolic_execution(self, input: Tensor) -> Tensor:
        return self.activated(self.placeholder(input, self.weight, self.bias, **self.quant))

    def _stage(self, site: Site) -> Stage:
        if not self._is_qdq:
            reason = "PyXIR computes a Gemm in float, and rounds nothing to its positions"
            return Stage(site, reason, "For the DPU, write it as a convolution whose kernel covers its input.")
        if not fused_after(site):
            return Stage(site, "no quantizer follows it directly", f"Give it an `output_quant`: {ACTIVATION_SPEC}.")
        layer: Any = site.layer
        if max(layer.in_features, layer.out_features) > MAX_CHANNELS:
            return Stage(site, f"it has over {MAX_CHANNELS} features", "Use fewer, as after a pool.")
        return Stage(site)
