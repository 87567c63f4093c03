"""Lets a layer in eval mode compute as a target's integer kernel does.

A kernel rounds its result once, onto the grid of a quantizer that may sit some layers later. So the layer looks up that
grid, and returns values that already lie on it. A ReLU, a max pool and the quantizer itself then change no code.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.jit import is_tracing  # type: ignore[attr-defined]

from core._options import fills_new_fields
from core.kernels.precision import NO_FLOAT64
from core.nn.integer_sums import integer_sums
from core.quant.arithmetic import Arithmetic
from core.quant.quantizers import BiasQuantizer, FixedQuantizer, Phase, TrackingQuantizer
from core.tensor import Grid, QuantTensor
from core.tensor.quant_tensor import exact, grid_of

KERNEL = "_kernel"  # the attribute under which a layer holds one
Place = tuple[nn.Module, str, nn.Module]


class Link:
    """A quantizer slot of another layer. It follows a new quantizer in that slot, and ends with the layer.

    `places` are the layer's and its ancestors': a parent, a name and the child. With them it also ends when the layer
    is replaced but lives on. A copy has none, since it would have to copy the parents.
    """

    def __init__(self, owner: nn.Module | None, slot: str, places: Iterable[Place] = ()) -> None:
        self._owner, self._slot = None if owner is None else weakref.ref(owner), slot
        self._places = [(weakref.ref(parent), name, weakref.ref(child)) for parent, name, child in places]

    def __reduce__(self) -> tuple[Any, ...]:
        return Link, (self._layer(), self._slot)

    def _layer(self) -> nn.Module | None:
        for parent, name, child in self._places:
            if parent() is not None and getattr(parent(), name, None) is not child():
                return None
        return None if self._owner is None else self._owner()

    def grid(self, like: Tensor) -> Grid | None:
        """The quantizer's grid, if it has one scale and needs no data to say which."""
        quantizer = getattr(self._layer(), self._slot, None)
        if not isinstance(quantizer, FixedQuantizer | TrackingQuantizer) or quantizer.form.channels is not None:
            return None
        if quantizer.training or not (quantizer._is_steady or _turns_steady(quantizer)):
            return None
        grid = quantizer.grid(like.new_zeros(()))
        scale = grid.scale if quantizer.constraint is None else quantizer.constraint(grid.scale)
        return _moved(attrs.evolve(grid, scale=scale), like.device)


def _turns_steady(quantizer: Any) -> bool:
    return not torch.compiler.is_dynamo_compiling() and quantizer.phase is Phase.STEADY


@fills_new_fields
@attrs.define(eq=False)
class Kernel:
    """A target's arithmetic, with the quantizers before and after one layer. Its methods give None if it has no say."""

    arithmetic: Arithmetic
    inputs: tuple[Link | None, ...]
    output: Link | None
    keeps_grid: bool = False  # whether the result lies on the grid of the first input

    def grids(self, layer: Any, inputs: Sequence[Any], *weight: Any) -> tuple[list[QuantTensor], Any] | None:
        """The operands on their grids and the output's grid, if the arithmetic takes this call."""
        like = exact(inputs[0])
        like = like.new_zeros((), device="cpu") if like.is_meta else like
        grids: list[Any] = [
            grid_of(x) or (link and link.grid(like)) for x, link in zip(inputs, self.inputs, strict=True)
        ]
        if not all(grid is not None and grid.per_tensor for grid in grids) or not all(map(grid_of, weight)):
            return None
        operands = [QuantTensor(exact(x), grid) for x, grid in zip(inputs, grids, strict=True)] + [*weight]
        has_float_bias = bool(weight) and layer.bias is not None and not isinstance(layer.bias_quant, BiasQuantizer)
        output = None if self.output is None or has_float_bias else self.output.grid(like)
        output = grids[0] if self.keeps_grid else output
        if not all(x.grid.is_uniform for x in operands) or (output is None and not weight):
            return None
        return (operands, output) if self.arithmetic.takes(layer, operands, output) else None

    def products(self, layer: Any, x: Any, weight: Any, bias: Any) -> Tensor | None:
        if (found := self._operands(layer, [x], weight)) is None:
            return None
        (x, weight), output = found
        sums, arithmetic = integer_sums(layer.apply_weight, x, weight), self.arithmetic.for_layer(layer, weight)
        by_channel = (-1, *[1] * (sums.dim() - 1 - layer.weight_layout.axis % sums.dim()))
        scales = x.scale.reshape(()), weight.scale.reshape(by_channel)
        if is_integer := bias is not None and isinstance(layer.bias_quant, BiasQuantizer):
            sums += _moved(bias.grid, sums.device).steps(layer.bias.to(sums.device)).long().reshape(by_channel)
        if output is not None:
            return _real(arithmetic.requantize(sums, *scales, output), output)
        y = arithmetic.dequantize(sums, *scales)
        return y if bias is None or is_integer else y + exact(bias).to(y).reshape(by_channel)

    def add(self, layer: nn.Module, a: Any, b: Any) -> Tensor | None:
        found = self._operands(layer, [a, b])
        return None if found is None else _real(self.arithmetic.add(found[0][0], found[0][1], found[1]), found[1])

    def multiply(self, layer: nn.Module, a: Any, b: Any) -> Tensor | None:
        if (found := self._operands(layer, [a, b])) is None:
            return None
        return _real(self.arithmetic.multiply(found[0][0], found[0][1], found[1]), found[1])

    def average(self, layer: nn.Module, x: Any, pool: nn.AvgPool2d) -> Tensor | None:
        found = self._operands(layer, [x])
        return None if found is None else _real(self.arithmetic.average(found[0][0], pool, found[1]), found[1])

    def apply(self, operation: Any, x: Any) -> Tensor | None:
        found = self._operands(operation, [x])
        return None if found is None else _real(self.arithmetic.apply(operation, found[0][0], found[1]), found[1])

    def _operands(self, layer: Any, inputs: list[Any], *weight: Any) -> tuple[list[QuantTensor], Any] | None:
        first, is_compiling = exact(inputs[0]), torch.compiler.is_dynamo_compiling()
        has_values = is_compiling or not (type(first) is not Tensor or first.is_meta or is_tracing())
        if not has_values or not first.numel() or first.dtype != torch.float32:
            return None
        if (found := self.grids(layer, inputs, *weight)) is None:
            return None
        operands, output = found
        if not is_compiling and not all(map(_lies_on_its_grid, operands[: len(inputs)])):
            return None
        device = torch.device("cpu") if first.device.type in NO_FLOAT64 else first.device
        operands = [QuantTensor(exact(x).to(device), _moved(x.grid, device)) for x in operands]
        return operands, output and _moved(output, device)


def as_the_kernel(layer: Any, stated: Callable[[Kernel], Tensor | None], real: Callable[[], Any], like: Any) -> Any:
    """The values of `stated` where the layer has a kernel that takes the call, with the gradients of `real`."""
    kernel = None if layer.training else vars(layer).get(KERNEL)
    if kernel is None:
        return real()
    with torch.no_grad():
        y = stated(kernel)
    if y is None:
        return real()
    y = y.to(like.device)
    if not torch.is_grad_enabled() and not torch.compiler.is_dynamo_compiling():
        return y
    other = exact(real())  # in compiled code it also hands on NaN
    return y + (other - other.detach())


@contextlib.contextmanager
def without_kernels(layers: Iterable[Any]) -> Iterator[None]:
    """For a while, these layers compute on real values."""
    held = {layer: vars(layer).pop(KERNEL) for layer in layers if layer is not None and KERNEL in vars(layer)}
    try:
        yield
    finally:
        for layer, kernel in held.items():
            vars(layer)[KERNEL] = kernel


def _lies_on_its_grid(x: QuantTensor) -> bool:
    """NaN does not, nor what a hook has changed."""
    return torch.equal(x.grid.steps(exact(x)) * x.scale, exact(x))


def _moved(grid: Grid, device: torch.device) -> Grid:
    zero_point = None if grid.zero_point is None else grid.zero_point.to(device)
    return attrs.evolve(grid, scale=grid.scale.to(device), zero_point=zero_point)


def _real(steps: Tensor, grid: Grid) -> Tensor:
    return steps.float() * grid.scale
