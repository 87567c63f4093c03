"""A layer's sums of products, exactly. float32 is far quicker than float64, and exact while no sum passes 2^24."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from core.kernels.precision import exact_products
from core.tensor import Grid, QuantTensor
from core.tensor.grid import sum_range
from core.tensor.quant_tensor import exact

_EXACT = 2**24
_DIGIT = 16
# On x86, torch convolves by plain sums. Elsewhere it may use Winograd's transform, which rounds.
_CPU_SUMS_PLAINLY = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def integer_sums(apply: Callable[[Tensor, Tensor, None], Tensor], x: QuantTensor, weight: QuantTensor) -> Tensor:
    """`apply` on the steps of both, in int64. `weight` is by output."""
    steps, weights = x.grid.steps(exact(x)), weight.grid.steps(exact(weight))
    is_compiling = torch.compiler.is_dynamo_compiling()
    sums_plainly = _CPU_SUMS_PLAINLY if steps.is_cpu else steps.is_cuda and not is_compiling
    if sums_plainly and steps.dtype == weights.dtype:
        with exact_products(steps.device.type), _without_cudnn() if steps.is_cuda else contextlib.nullcontext():
            if _largest_sum(weights, weight.grid, x.grid, 1) <= _EXACT:
                return apply(steps, weights, None).long()
            if _largest_sum(weights, weight.grid, x.grid, _DIGIT) <= _EXACT:
                high = (steps / _DIGIT).round()
                return apply(high, weights, None).long() * _DIGIT + apply(steps - _DIGIT * high, weights, None).long()
    return apply(steps.double(), weights.double(), None).round().long()


def _largest_sum(weights: Tensor, weight_grid: Grid, grid: Grid, digit: int) -> float:
    """A bound on every partial sum, for inputs on `grid` or, if `digit` is not 1, for either of their two digits."""
    reach = max(2**grid.bits // digit, digit)
    if torch.compiler.is_dynamo_compiling():
        return float(weights[0].numel() * 2**weight_grid.bits * reach)
    low, high = sum_range(weights, *(grid.step_range if digit == 1 else (-reach, reach)))
    return float(torch.maximum(-low, high).max())


@contextlib.contextmanager
def _without_cudnn() -> Iterator[None]:
    """It may use Winograd's transform or an FFT. A thread that finds it off leaves it to the one that turned it off."""
    was_on, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        if was_on:
            torch.backends.cudnn.enabled = True
