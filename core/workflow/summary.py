"""What each layer of a model holds, and what it costs."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from core._tables import as_html, as_text
from core._torch import Conv
from core.graph.isolation import isolated
from core.graph.sites.preparation import described
from core.graph.sites.site import Site, layer_tensors
from core.nn import QuantLayer
from core.nn.weighted import WeightedLayer
from core.quant import Quantizer
from core.tensor import Grid, QuantTensor
from core.tensor.grid import sum_range
from core.tensor.nesting import leaves
from core.tensor.quant_tensor import grid_of

FLOAT_BITS = 32
_HEADER = ("Layer", "Type", "Input", "Weight", "Output", "Size (bits)", "Bit operations", "Accumulator (bits)")
_NUMERIC = (5, 6, 7)


@attrs.frozen(kw_only=True)
class LayerSummary:
    """One call of a layer.

    Attributes:
        name: The layer's path in the model.
        type: The name of its class.
        input: The format that it computes on, such as `uint4`, `float32`, or `sums` for an accumulator.
        weight: That of its weight, or an empty string.
        output: That of what it hands on.
        size_bits: Its parameters, each at its own width. A tensor counts only where it is first used.
        products: Its multiplications by weights, for one sample.
        bit_operations: `products` x the input's width x the weight's.
        accumulator_bits: The signed width that holds its sums, with these weights on the worst input, and with a bias
            that shares a grid with them. None unless both factors are integers.
    """

    name: str
    type: str
    input: str
    weight: str
    output: str
    size_bits: int
    products: int
    bit_operations: int
    accumulator_bits: int | None


@attrs.frozen(repr=False)
class Summary:
    """What `core.summary` returns. It prints as a table, and renders as one in a notebook.

    Attributes:
        layers: The calls of quantized layers, and of others that have parameters, in order.
        size_bits: All parameters, also those that no layer holds. Scales and zero points are left out.
        float_size_bits: The same in float32.
    """

    layers: tuple[LayerSummary, ...]
    size_bits: int
    float_size_bits: int

    @property
    def bit_operations(self) -> int:
        return sum(layer.bit_operations for layer in self.layers)

    def __repr__(self) -> str:
        return f"{as_text(_HEADER, self._rows(), _NUMERIC)}\n{self._totals()}"

    def _repr_html_(self) -> str:
        return f"{as_html(_HEADER, self._rows(), _NUMERIC)}<p>{self._totals()}</p>"

    def _rows(self) -> Iterator[list[str]]:
        for each in self.layers:
            numbers = (each.size_bits, each.bit_operations, each.accumulator_bits)
            texts = each.name, each.type, each.input, each.weight, each.output
            yield [*texts, *(f"{n:,}" if n else "" for n in numbers)]

    def _totals(self) -> str:
        share = f", {self.size_bits / self.float_size_bits:.1%} of float32's" if self.float_size_bits else ""
        return f"Size: {self.size_bits:,} bits{share}. Bit operations for one sample: {self.bit_operations:,}."


def summary(model: nn.Module, example: Any = None) -> Summary:
    """Each layer's formats, size, bit operations and accumulator width. Like `check`, it works before training.

    Args:
        model: A float32 model. It is left as it was.
        example: As for `export`.
    """
    with isolated():
        prepared = described(model, example)
        copy, sites, found = prepared.trace.model, prepared.sites.values(), prepared.example
        scales = {id(x) for each in copy.modules() if isinstance(each, Quantizer) for x in each.parameters()}
        uncounted = {id(x): x.numel() for x in copy.parameters() if id(x) not in scales}
        float_size = FLOAT_BITS * sum(uncounted.values())
        layers = tuple(_row(site, found.inputs.batch_size, uncounted) for site in sites if _is_shown(site))
    return Summary(layers, sum(each.size_bits for each in layers) + FLOAT_BITS * sum(uncounted.values()), float_size)


def _is_shown(site: Site) -> bool:
    layer = site.layer
    has_parameters = layer is not None and next(layer.parameters(), None) is not None
    return site.part is None and (isinstance(layer, QuantLayer) or has_parameters)


def _row(site: Site, samples: int, uncounted: dict[int, int]) -> LayerSummary:
    """It takes the layer's parameters out of `uncounted`."""
    layer: Any = site.layer
    source = site.input_grids[0] if site.input_grids else None
    result = next((user for user in site.users if user.part == "output_quant" and user.name == site.name), site)
    constants = layer_tensors(site)
    weight, bias = constants.get("weight"), constants.get("bias")
    by_output = layer._weight(source) if isinstance(layer, WeightedLayer) else weight
    products = products_of(site, samples)
    return LayerSummary(
        name=site.name,
        type=type(layer).__name__,
        input=_input_format(site),
        weight=describe(grid_of(weight)) if weight is not None else "",
        output=_given_by(result, result.output_grid),
        size_bits=_size(layer, constants, uncounted),
        products=products,
        bit_operations=products * _bits(source) * _bits(grid_of(weight)),
        accumulator_bits=_accumulator_bits(site, by_output, bias) if products else None,
    )


def products_of(site: Site, samples: int) -> int:
    """The multiplications by weights, for one sample."""
    layer: Any = site.layer
    before, after = next(iter(site.input_shapes), None), site.output_shape
    if before is None or after is None:
        return 0
    if getattr(type(layer), "count_products", QuantLayer.count_products) is not QuantLayer.count_products:
        count: int = layer.count_products(before, after)
    elif isinstance(layer, nn.Linear | Conv):
        count = (before if getattr(layer, "transposed", False) else after).numel() * layer.weight.shape[1:].numel()
    else:
        return 0
    is_batch = site.constants[0] is None and len(after) >= getattr(getattr(layer, "weight", None), "ndim", 2)
    return count // samples if is_batch else count


def _size(layer: nn.Module, constants: dict[str, Any], uncounted: dict[int, int]) -> int:
    """A quantized tensor that is computed, as under pruning, counts in the place of its parameters."""
    size = 0
    for kind, constant in constants.items():
        if isinstance(constant, QuantTensor):
            prefixes = (f"{kind}_", f"parametrizations.{kind}.")
            sources = [x for name, x in layer.named_parameters() if name == kind or name.startswith(prefixes)]
            if sum(uncounted.pop(id(x), 0) for x in sources):
                size += constant.numel() * constant.bit_width
    return size + FLOAT_BITS * sum(uncounted.pop(id(x), 0) for x in layer.parameters())


def _input_format(site: Site) -> str:
    first = next((x for x in leaves((site.args, site.kwargs)) if isinstance(x, Tensor)), None)
    if first is None or not first.is_floating_point():
        return "" if first is None else str(first.dtype).removeprefix("torch.")
    return _given_by(site.producers[0], site.input_grids[0])


def _given_by(site: Site | None, grid: Grid | None) -> str:
    """The format of sums is far wider than they can be, and `accumulator_bits` says more."""
    return "sums" if site is not None and isinstance(site.layer, WeightedLayer) and grid is not None else describe(grid)


def describe(grid: Grid | None) -> str:
    if grid is None:
        return "float32"
    return grid.name if grid.per_tensor else f"{grid.name} per channel"


def _bits(grid: Grid | None) -> int:
    return FLOAT_BITS if grid is None else grid.bits


def _summed_together(layer: Any, steps: Tensor) -> Iterator[Tensor]:
    """The weights that meet in one sum, by output. In a transposed convolution, the stride deals them out."""
    if not getattr(layer, "transposed", False):
        yield steps.flatten(1)
        return
    periods = [stride // math.gcd(stride, gap) for stride, gap in zip(layer.stride, layer.dilation, strict=True)]
    for starts in itertools.product(*map(range, periods)):
        taps: Any = [slice(start, None, period) for start, period in zip(starts, periods, strict=True)]
        yield steps[:, :, *taps].flatten(1)


def _accumulator_bits(site: Site, weight: Any, bias: Any) -> int | None:
    """In float64, since the sums of two 32-bit formats pass int64."""
    source, result = site.input_grids[0], site.output_grid
    grids = source, grid_of(weight)
    if source is None or not source.per_tensor or not all(grid is not None and grid.is_integer for grid in grids):
        return None
    parts = _summed_together(site.layer, weight.codes().double() - weight.zero_point)
    sums = torch.stack([end for steps in parts for end in sum_range(steps, *source.step_range)])
    if isinstance(bias, QuantTensor) and result is not None:  # its step is the finer of the products' and the bias's
        step = result.scale.flatten().double()
        sums = sums * (source.scale.reshape(()) * weight.scale.flatten() / step).round()
        offsets = (bias.codes().double() - bias.zero_point) * (bias.scale.flatten() / step).round()
        sums = torch.cat([sums, sums + offsets])
    return max(int(sums.max()), -int(sums.min()) - 1, 0).bit_length() + 1
