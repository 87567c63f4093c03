"""The contract by which a target states what its integer kernels compute."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from core.tensor import Grid, QuantTensor


class Arithmetic:
    """What a target's kernels compute, to the bit. In eval mode, the layers of a constrained model compute the same.

    A subclass says in `takes` which calls run as kernels, and writes the methods for those. Every other call, and all
    of training, computes on real values. A method returns the result in steps of `output.scale`, which is
    `code - zero_point`, in any type. It need not clamp them: the model's own activation and quantizer come next.

    The tensors are on a device that has float64. An instance is pickled with the model, so it should hold no state.
    """

    def takes(self, layer: Any, operands: Sequence[QuantTensor], output: Grid | None) -> bool:
        """Whether this call runs as a kernel. Decide by classes, shapes and formats, and read no values or scales.

        Args:
            layer: One with weights, a QuantEltwiseAdd, a QuantProduct, a QuantAvgPool2d or a QuantAdaptiveAvgPool2d.
                If the subclass writes `apply`, it is also asked about each `operation` for that method.
            operands: Its inputs, each with one scale, and then its weight if it has one.
            output: The grid of the quantizer that alone reads the result. Only a layer with weights can have none.
        """
        return False

    def fuses(self, site: Any) -> bool:
        """Whether this `Site`, such as a ReLU or a reshape, may lie between a kernel and a quantizer."""
        return bool(site.selects)

    def for_layer(self, layer: nn.Module, weight: QuantTensor) -> "Arithmetic":
        """Whose `requantize` or `dequantize` serves this layer, if the target's kernels differ in their rounding."""
        return self

    def requantize(self, sums: Tensor, input_scale: Tensor, weight_scale: Tensor, output: Grid) -> Tensor:
        """`sums` are the exact sums of products plus the integer bias, in int64. The scales broadcast against them."""
        raise NotImplementedError

    def dequantize(self, sums: Tensor, input_scale: Tensor, weight_scale: Tensor) -> Tensor:
        """The same without an output grid: real values, in float32. A float bias is added afterwards."""
        return sums.float() * (input_scale * weight_scale)

    def add(self, a: QuantTensor, b: QuantTensor, output: Grid) -> Tensor:
        """The sum of two tensors. `a.grid.steps(a.value)` gives an operand's integers."""
        raise NotImplementedError

    def multiply(self, a: QuantTensor, b: QuantTensor, output: Grid) -> Tensor:
        """The product of two tensors, which may broadcast."""
        raise NotImplementedError

    def average(self, x: QuantTensor, pool: nn.AvgPool2d, output: Grid) -> Tensor:
        """An average pool. An adaptive one is shown as the ordinary `pool` that does the same."""
        raise NotImplementedError

    def apply(self, operation: Any, x: QuantTensor, output: Grid) -> Tensor:
        """Any other function of one quantized tensor: an activation with its quantizer, a softmax, a resize.

        `operation` is what `Site.operation` gives. An `nn.Identity` moves `x` onto another grid. This is not asked of
        an activation that `fuses` with the kernel before it.
        """
        raise NotImplementedError
