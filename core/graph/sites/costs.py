"""Counts the size and the operations of each layer."""

from typing import Any

import attrs
import torch
from torch import Tensor, nn

from core._torch import Conv
from core.graph.isolation import isolated
from core.graph.sites.accumulators import accumulator_bits
from core.graph.sites.preparation import described
from core.graph.sites.site import Site, layer_tensors
from core.nn import QuantEmbedding, QuantLayer
from core.nn.composite import QuantProjection, parameter_of
from core.nn.recurrence import Recurrence
from core.nn.weighted import WeightedLayer
from core.quant import Quantizer
from core.quant.block_scales import BlockRule
from core.tensor import Grid, QuantTensor
from core.tensor.nesting import leaves
from core.tensor.quant_tensor import grid_of

FLOAT_BITS = 32
UNTRACED = "_is_untraced"  # set on what `quantize` makes for a target that needs no trace


@attrs.frozen(kw_only=True)
class LayerSummary:
    """One call of a layer, or all its calls in a recurrent layer's loop.

    Attributes:
        name: The layer's path in the model.
        type: The name of its class.
        input: The format that it computes on, such as `uint4`, `float32`, or `sums` for an accumulator.
        weight: That of its weight, or an empty string.
        output: That of what it hands on.
        size_bits: Its parameters, each at its own width, and their groups' scales. A tensor counts where it is
            first used.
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


def count_costs(model: nn.Module, example: Any) -> tuple[tuple[LayerSummary, ...], int, int]:
    """The layers, the size of all parameters, and their size in float32."""
    if vars(model).get(UNTRACED):
        return costs_without_a_trace(model)
    with isolated():
        prepared = described(model, example)
        copy, sites, found = prepared.trace.model, prepared.sites.values(), prepared.example
        scales = {id(x) for each in copy.modules() if isinstance(each, Quantizer) for x in each.parameters()}
        uncounted = {id(x): x.numel() for x in copy.parameters() if id(x) not in scales}
        float_size = FLOAT_BITS * sum(uncounted.values())
        loops = tuple(f"{path}." for path, each in copy.named_modules() if isinstance(each, Recurrence))
        rows: dict[Any, LayerSummary] = {}
        for site in filter(_is_shown, sites):
            key = site.name if site.name.startswith(loops) else site
            row = _row(site, found.inputs.batch_size, uncounted)
            rows[key] = _joined(rows[key], row) if key in rows else row
        layers = tuple(rows.values())
    return layers, sum(each.size_bits for each in layers) + FLOAT_BITS * sum(uncounted.values()), float_size


@torch.no_grad()
def costs_without_a_trace(model: nn.Module) -> tuple[tuple[LayerSummary, ...], int, int]:
    """As `count_costs`. Only weights count as quantized, and each is used once, as for one token."""
    scales = {id(x) for each in model.modules() if isinstance(each, Quantizer) for x in each.parameters()}
    uncounted, rows = {id(x): x.numel() for x in model.parameters() if id(x) not in scales}, []
    float_size = FLOAT_BITS * sum(uncounted.values())
    for path, layer in model.named_modules():
        if isinstance(layer, WeightedLayer | QuantEmbedding) and layer.weight_quant is not None:
            key, weight = id(parameter_of(layer, "weight")), layer.quant_weight()
            is_new, products = (
                uncounted.get(key, 0) >= weight.numel(),
                weight.numel() * isinstance(layer, WeightedLayer),
            )
            uncounted[key] = uncounted.get(key, 0) - is_new * weight.numel()
            formats: Any = {
                "input": "float32" if products else "int64",
                "weight": describe(weight.grid),
                "output": "float32",
            }
            size, operations = is_new * stored_bits(layer, "weight", weight), products * FLOAT_BITS * weight.grid.bits
            costs: Any = {"size_bits": size, "products": products, "bit_operations": operations}
            rows.append(LayerSummary(name=path, type=type(layer).__name__, accumulator_bits=None, **formats, **costs))
    return tuple(rows), sum(each.size_bits for each in rows) + FLOAT_BITS * sum(uncounted.values()), float_size


def _joined(a: LayerSummary, b: LayerSummary) -> LayerSummary:
    return attrs.evolve(a, products=a.products + b.products, bit_operations=a.bit_operations + b.bit_operations)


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
    weight = constants.get("weight")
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
        accumulator_bits=accumulator_bits(site) if products else None,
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
        if isinstance(layer, QuantProjection):
            if uncounted.get(whole := id(layer.whole(kind)), 0) >= constant.numel():
                uncounted[whole] -= constant.numel()
                size += stored_bits(layer, kind, constant)
        elif isinstance(constant, QuantTensor):
            prefixes = (f"{kind}_", f"parametrizations.{kind}.")
            sources = [x for name, x in layer.named_parameters() if name == kind or name.startswith(prefixes)]
            if sum(uncounted.pop(id(x), 0) for x in sources):
                size += stored_bits(layer, kind, constant)
    return size + FLOAT_BITS * sum(uncounted.pop(id(x), 0) for x in layer.parameters())


def stored_bits(layer: nn.Module, kind: str, constant: Any) -> int:
    grid, quantizer = grid_of(constant), getattr(layer, f"{kind}_quant", None)
    size: int = constant.numel() * _bits(grid)
    if grid is None or grid.block is None:
        return size
    groups = getattr(getattr(quantizer, "form", None), "channels", None) or grid.compact(grid.scale).numel()
    scale_bits = BlockRule.scale_bits if isinstance(getattr(quantizer, "rule", None), BlockRule) else FLOAT_BITS
    form: Any = getattr(quantizer, "form", None)
    if getattr(form, "scale_type", None):  # beside float16, the zero point is held as an offset
        offset_bits = 0 if form.symmetric or form.signed_scale else 16 if form.scale_type == "float16" else grid.bits
        return size + groups * (16 + offset_bits)
    return size + groups * (scale_bits + (0 if grid.zero_point is None else grid.bits))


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
    if grid.block is not None:
        return f"{grid.name} in groups" + (f" of {max(grid.block)}" if max(grid.block) > 1 else "")
    return grid.name if grid.per_tensor else f"{grid.name} per {'token' if grid.dynamic else 'channel'}"


def _bits(grid: Grid | None) -> int:
    return FLOAT_BITS if grid is None else grid.bits
