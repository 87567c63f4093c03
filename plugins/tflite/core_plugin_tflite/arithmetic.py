"""Tells the model which kernel each of its layers becomes, in TFLite Micro and in LiteRT."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from core import Grid, QuantTensor
from core.backend import Arithmetic
from core.nn import WeightedLayer
from core_plugin_tflite import operations
from core_plugin_tflite.formats import Int8, Operand, fits_int8, float32, weight_bits
from core_plugin_tflite.kernels import builtin, fixed_point, xnnpack
from core_plugin_tflite.operations import AVERAGE_POOLS, PROBABILITY_SCALE, TANH_SCALE, Window, is_call

_FUNCTIONS = (nn.Identity, nn.ReLU, nn.Hardtanh, nn.LeakyReLU, nn.PReLU, nn.Hardswish, nn.Hardsigmoid)
_TABLES = (nn.Sigmoid, nn.Tanh, nn.Softmax)


class TFLiteArithmetic(Arithmetic):
    """The built-in kernels, and the operators that stand for a layer. `writing` emits the same ones."""

    def takes(self, layer: Any, operands: Sequence[QuantTensor], output: Grid | None) -> bool:
        inputs = operands[:1] if isinstance(layer, WeightedLayer) else operands
        if not all(map(fits_int8, (output, *[x.grid for x in inputs]))):
            return False
        if len(operands) == 2:
            return True
        if isinstance(layer, AVERAGE_POOLS):
            return Window.of(layer, operands[0].shape) is not None
        is_partial = any(is_call(layer, function) for function in (torch.add, torch.mul, torch.mean))
        is_known = isinstance(layer, (*_FUNCTIONS, *_TABLES)) and getattr(layer, "dim", 0) is not None
        return is_known or is_partial or operations.is_linear_resize(layer)

    def packs(self, layer: Any, weight: QuantTensor) -> bool:
        """Whether the file holds two weights in a byte. TRANSPOSE_CONV has no kernel for that."""
        return weight_bits(weight) == 4 and not getattr(layer, "transposed", False)

    def requantize(self, sums: Tensor, input_scale: Tensor, weight_scale: Tensor, output: Grid) -> Tensor:
        return fixed_point.rescaled(sums, input_scale.double() * weight_scale.double() / output.scale.reshape(()))

    def add(self, a: QuantTensor, b: QuantTensor, output: Grid) -> Tensor:
        return self._add(Operand.of(a), Operand.of(b), Int8.of(output))

    def multiply(self, a: QuantTensor, b: QuantTensor, output: Grid) -> Tensor:
        return self._multiply(Operand.of(a), Operand.of(b), Int8.of(output))

    def average(self, x: QuantTensor, pool: nn.AvgPool2d, output: Grid) -> Tensor:
        return self.apply(pool, x, output)

    def apply(self, operation: Any, x: QuantTensor, output: Grid) -> Tensor:
        operand, form = Operand.of(x), Int8.of(output)
        if (dims := operations.mean_dims(operation, x.shape)) is not None:
            steps = self._mean(operand, dims, form)
            return (
                steps if isinstance(operation, nn.Module) else steps.view(operations.result_shape(operation, x.shape))
            )
        if isinstance(operation, (*AVERAGE_POOLS, nn.Upsample)):
            return self._moved(Operand(self._resampled(operation, operand), operand.form), form)
        if isinstance(operation, _TABLES):
            return self._moved(self._bounded(operation, operand), form)
        steps = self._elementwise(operation, operand, form)
        if isinstance(operation, nn.Hardtanh | nn.Hardsigmoid):
            ends = (operation.min_val, operation.max_val) if isinstance(operation, nn.Hardtanh) else (0.0, 1.0)
            return steps.clamp(*(output.steps(output.scale.new_tensor(end)).item() for end in ends))
        return steps

    def _elementwise(self, operation: Any, x: Operand, output: Int8) -> Tensor:
        if operations.is_rectifier(operation):
            return builtin.relu(x, output)
        if isinstance(operation, nn.LeakyReLU):
            return self._leaky_relu(x, operation.negative_slope, output)
        if isinstance(operation, nn.PReLU):
            slopes = Operand.constant(operation.weight)
            by_channel = slopes.steps.to(x.steps.device).view(-1, *[1] * (x.steps.dim() - 2))
            return self._prelu(x, Operand(by_channel, slopes.form), output)
        if isinstance(operation, nn.Hardswish):
            return builtin.hardswish(x, output)
        if isinstance(operation, nn.Hardsigmoid):  # x + 3 on a grid six times as coarse, which a MUL then renames
            return self._add(x, Operand.constant(3), Int8(float32(6 * output.scale), output.zero_point))
        if isinstance(operation, nn.Module):
            return self._moved(x, output)
        kernel = self._add if is_call(operation, torch.add) else self._multiply
        return kernel(x, Operand.constant(operation.keywords["other"]), output)

    def _resampled(self, operation: Any, x: Operand) -> Tensor:
        """On the input's grid."""
        shape = x.steps.shape
        image = x.steps if len(shape) == 4 else x.steps[:, :, None]
        if isinstance(operation, nn.Upsample):
            size = operations.pair(operations.result_shape(operation, shape)[2:], len(shape) - 2)
            result = self._bilinear(Operand(image, x.form), size, bool(operation.align_corners))
        else:
            window = Window.of(operation, shape)
            assert window is not None
            result = builtin.average(window.sums(image), window.counts(image), x.form.zero_point)
        return result if len(shape) == 4 else result[:, :, 0]

    def _bounded(self, operation: Any, x: Operand) -> Operand:
        """These have a grid of their own."""
        form = fixed_form(operation)
        steps = self._softmax(x, operation.dim or 0) if isinstance(operation, nn.Softmax) else self._table(operation, x)
        return Operand(form.clamp(steps.long()), form)

    def _moved(self, x: Operand, output: Int8) -> Tensor:
        return x.steps if x.form == output else self.quantize(x, output)

    def quantize(self, x: Operand, output: Int8) -> Tensor:
        """The operator that moves int8 codes onto another grid."""
        return builtin.quantize(x, output)

    def _add(self, a: Operand, b: Operand, output: Int8) -> Tensor:
        return builtin.add(a, b, output)

    def _multiply(self, a: Operand, b: Operand, output: Int8) -> Tensor:
        return fixed_point.rescaled(a.steps * b.steps, a.form.scale * b.form.scale / output.scale)

    def _leaky_relu(self, x: Operand, slope: float, output: Int8) -> Tensor:
        return builtin.leaky_relu(x, slope, output)

    def _prelu(self, x: Operand, slopes: Operand, output: Int8) -> Tensor:
        positive, negative = x.form.scale / output.scale, x.form.scale * slopes.form.scale / output.scale
        return torch.where(
            x.steps >= 0,
            fixed_point.rescaled(x.steps, positive),
            fixed_point.rescaled(x.steps * slopes.steps, negative),
        )

    def _table(self, operation: nn.Module, x: Operand) -> Tensor:
        return builtin.tanh(x) if isinstance(operation, nn.Tanh) else builtin.sigmoid(x)

    def _softmax(self, x: Operand, dim: int) -> Tensor:
        return builtin.softmax(x, dim)

    def _mean(self, x: Operand, dims: Sequence[int], output: Int8) -> Tensor:
        return builtin.mean(x, dims, output)

    def _bilinear(self, x: Operand, size: Sequence[int], align_corners: bool) -> Tensor:
        return builtin.bilinear(x, size, align_corners)


class MicroArithmetic(TFLiteArithmetic):
    """TFLite Micro's reference kernels."""

    def for_layer(self, layer: nn.Module, weight: QuantTensor) -> Arithmetic:
        has_one_scale = isinstance(layer, nn.Linear) and weight.scale.numel() == 1 and not self.packs(layer, weight)
        return _OneScale() if has_one_scale else self


class _OneScale(Arithmetic):
    """FULLY_CONNECTED with one weight scale multiplies the scales in float32."""

    def requantize(self, sums: Tensor, input_scale: Tensor, weight_scale: Tensor, output: Grid) -> Tensor:
        return fixed_point.rescaled(sums, (input_scale * weight_scale).double() / output.scale.reshape(()))


class LiteRTArithmetic(TFLiteArithmetic):
    """LiteRT's default interpreter on x86-64: XNNPACK wherever that takes the operator and its scales."""

    def packs(self, layer: Any, weight: QuantTensor) -> bool:
        """XNNPACK takes no odd rows. Grouped layers hold few weights, and their int4 kernels are very slow."""
        inputs, _, groups, _ = layer.weight_layout
        return super().packs(layer, weight) and groups == 1 and not (isinstance(layer, nn.Linear) and inputs % 2)

    def for_layer(self, layer: nn.Module, weight: QuantTensor) -> Arithmetic:
        return _Undelegated() if self.packs(layer, weight) and not isinstance(layer, nn.Linear) else self

    def requantize(self, sums: Tensor, input_scale: Tensor, weight_scale: Tensor, output: Grid) -> Tensor:
        return xnnpack.rescaled(sums, input_scale, weight_scale, Int8.of(output))

    def quantize(self, x: Operand, output: Int8) -> Tensor:
        ratio = float32(x.form.scale / output.scale)
        if 2**-8 <= ratio <= 2**7:
            return xnnpack.linear(x.steps, ratio)
        return fixed_point.rescaled_with_ties_up(x.steps, x.form.scale / output.scale)

    def _add(self, a: Operand, b: Operand, output: Int8) -> Tensor:
        is_delegated = all(2**-10 <= float32(x.form.scale / output.scale) < 2**8 for x in (a, b))
        return (xnnpack if is_delegated else builtin).add(a, b, output)  # type: ignore[no-any-return]

    def _multiply(self, a: Operand, b: Operand, output: Int8) -> Tensor:
        ratio = float32(float32(a.form.scale * b.form.scale) / output.scale)
        if 2**-16 <= ratio < 2**8:
            return xnnpack.rescaled(a.steps * b.steps, a.form.scale, b.form.scale, output)
        return fixed_point.rescaled(a.steps * b.steps, ratio)

    def _leaky_relu(self, x: Operand, slope: float, output: Int8) -> Tensor:
        positive = float32(x.form.scale / output.scale)
        negative = float32(positive * float32(slope))
        if not all(2**-8 <= ratio <= 2**7 for ratio in (positive, negative)):
            return builtin.leaky_relu(x, slope, output)
        return torch.where(x.steps > 0, xnnpack.linear(x.steps, positive), xnnpack.linear(x.steps, negative))

    def _table(self, operation: nn.Module, x: Operand) -> Tensor:
        return xnnpack.table(x, torch.tanh if isinstance(operation, nn.Tanh) else torch.sigmoid, fixed_form(operation))

    def _softmax(self, x: Operand, dim: int) -> Tensor:
        """A built-in kernel: a table of float32, added up in order."""
        below = (x.steps - x.steps.amax(dim, keepdim=True)).float()
        powers = (below * x.form.scale).double().exp().float()
        total = sum(powers.split(1, dim), torch.zeros(()))
        return ((powers * (total * PROBABILITY_SCALE).reciprocal()).double() + 0.5).floor()

    def _mean(self, x: Operand, dims: Sequence[int], output: Int8) -> Tensor:
        return xnnpack.mean(x, dims, output)

    def _bilinear(self, x: Operand, size: Sequence[int], align_corners: bool) -> Tensor:
        return xnnpack.bilinear(x, size, align_corners)


class _Undelegated(Arithmetic):
    """XNNPACK takes no convolution with int4 weights."""

    def requantize(self, sums: Tensor, input_scale: Tensor, weight_scale: Tensor, output: Grid) -> Tensor:
        return fixed_point.rescaled_with_ties_up(
            sums, input_scale.double() * weight_scale.double() / output.scale.reshape(())
        )


def fixed_form(operation: nn.Module) -> Int8:
    """That of a sigmoid's, a tanh's or a softmax's result."""
    return Int8(TANH_SCALE) if isinstance(operation, nn.Tanh) else Int8(PROBABILITY_SCALE, -128)
