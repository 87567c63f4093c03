"""Finds the tensors whose channels can be rescaled without changing what the float model computes."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import fx, nn

from core._torch import BatchNorm, comes_from
from core.graph.leaves import overrides_forward
from core.graph.module import TracedModule
from core.graph.notes import notes
from core.graph.recording.recorder import function_name
from core.graph.runtime import by_mode, only_in
from core.graph.signatures import named_arguments
from core.nn import QuantActivation, QuantConv1d, QuantConv2d, QuantEltwiseAdd, QuantLayer, QuantLinear
from core.nn.activation import ActivationLayer
from core.nn.composite import QuantProjection
from core.ptq.ownership import reader_counts
from core.quant import Fixed, Quantizer
from core.quant.quantizers import BiasQuantizer, RuleQuantizer
from core.tensor.nesting import leaves

# Each gives `s * f(x)` for `s * x`, with a positive `s` for each channel.
_ELEMENTWISE = (nn.ReLU, nn.LeakyReLU, nn.PReLU, nn.Identity, nn.modules.dropout.Dropout, nn.Dropout1d, nn.Dropout2d)
_ELEMENTWISE_FUNCTIONS = {"relu", "leaky_relu", "dropout", "dropout1d", "dropout2d", "contiguous", "clone", "detach"}
# By name, without underscores: how many dimensions each works on.
_POOLS = {f"{kind}pool{dims}d": dims for kind in ("max", "avg", "adaptivemax", "adaptiveavg") for dims in (1, 2)}
_RESHAPES = {"flatten", "view", "reshape", "squeeze"}
_WEIGHTED = (QuantConv1d, QuantConv2d, QuantLinear)


@attrs.define
class Region:
    """Tensors that share their channels. Dividing the sources' outputs and multiplying the sinks' inputs cancels out.

    Attributes:
        axis: That of the channels: 1, or -1 between linear layers.
        sources: The calls of convolutions, linear layers and batch norms that give the tensors.
        sinks: Those of the convolutions and linear layers that read them.
        quantizers: The nodes that round them.
        reach: For each of those, the sinks after it, with the share of its noise that average pools leave.
    """

    channels: int
    axis: int
    sources: list[fx.Node] = attrs.field(factory=list)
    sinks: list[fx.Node] = attrs.field(factory=list)
    quantizers: list[fx.Node] = attrs.field(factory=list)
    reach: dict[fx.Node, dict[fx.Node, float]] = attrs.field(factory=dict)


def find_regions(model: nn.Module, graph: fx.Graph, shapes: Mapping[fx.Node, torch.Size]) -> list[Region]:
    uses, exposed = reader_counts(model, graph.nodes), _read_in_training(model)
    calls = Counter(node.target for node in graph.find_nodes(op="call_module"))

    def can_change(node: fx.Node) -> bool:
        layer = notes(node).layer
        base = next((cls for cls in (*_WEIGHTED, BatchNorm) if isinstance(layer, cls)), None)
        if layer is None or base is None or overrides_forward(layer, base) or calls[node.target] > 1:
            return False
        is_own = (
            not isinstance(layer, QuantProjection)
            and all(x is None or uses[id(x)] == 1 for x in (layer.weight, layer.bias))
            and layer.weight is not None
        )
        return is_own and all(adapts(each) for each in layer.children())

    regions, seen = [], set[fx.Node]()
    for node in graph.nodes:
        if node not in seen and node in shapes and can_change(node):
            axis = _axis(node, shapes)
            region, members = Region(shapes[node][axis], axis), [node]
            is_closed = all([_join(region, members, member, shapes, can_change) for member in members])  # noqa: C419
            seen.update(members)
            if is_closed and region.sinks and axis != 0 and not exposed & {member.target for member in members}:
                region.reach = {x: _reach(x, region, members, shapes) for x in region.quantizers}
                regions.append(region)
    return regions


def _reach(start: fx.Node, region: Region, members: list[fx.Node], shapes: Any) -> dict[fx.Node, float]:
    shares, found = {start: 1.0}, {}
    for node in start.graph.nodes:
        if before := [x for x in node.all_input_nodes if x in shares]:
            share, layer = max(shares[x] for x in before), notes(node).layer
            name = function_name(node.target) if callable(node.target) else type(layer).__name__.lower()
            if node in region.sinks:
                found[node] = share
            elif node in members and node not in region.sources:
                averages = "avg" in name or name == "mean"
                shares[node] = share * (shapes[node].numel() / shapes[before[0]].numel() if averages else 1)
    return found


def _read_in_training(model: nn.Module) -> set[Any]:
    """The layers of a traced model whose results also go where eval mode does not, as to an auxiliary head."""
    if not isinstance(model, TracedModule):
        return set()
    found = [node for node in model.graph.find_nodes(op="call_function", target=only_in) if node.args[1]]
    choices = model.graph.find_nodes(op="call_function", target=by_mode)
    found += [x for node in choices for x in leaves(node.args[1]) if isinstance(x, fx.Node)]
    for node in found:
        if node.op != "call_module" and node.target != "size":
            found += [source for source in node.all_input_nodes if source not in found]
    return {node.target for node in found if node.op == "call_module"}


def _join(region: Region, members: list[fx.Node], node: fx.Node, shapes: Any, can_change: Any) -> bool:
    """Adds the node's neighbours to `members`. Returns whether all of them can take part."""
    fits, near = True, []
    if can_change(node):
        region.sources.append(node)
        fits = _axis(node, shapes) == region.axis and shapes[node][region.axis] == region.channels
    elif _passes(node, region, shapes):
        near += [source for source in node.all_input_nodes if source in shapes]
        layer = notes(node).layer
        if isinstance(layer, ActivationLayer) and layer.act_quant is not None:
            region.quantizers.append(node)
    else:
        return False
    for user in node.users:
        if can_change(user) and isinstance(notes(user).layer, _WEIGHTED):
            region.sinks.append(user)
            fits &= _axis(user, shapes) == region.axis
        elif _passes(user, region, shapes):
            near.append(user)
        elif not notes(user).is_size:
            fits = False
    members += [each for each in dict.fromkeys(near) if each not in members]
    return fits


def _axis(node: fx.Node, shapes: Mapping[fx.Node, torch.Size]) -> int:
    layer, rank = notes(node).layer, len(shapes[node])
    if isinstance(layer, BatchNorm) or rank == layer.weight.dim():
        return 1
    return -1 if isinstance(layer, QuantLinear) else 0


def _passes(node: fx.Node, region: Region, shapes: Mapping[fx.Node, torch.Size]) -> bool:
    """Whether a factor on each channel of the node's inputs becomes the same factor on its result."""
    operands = [shapes[x] for x in leaves((node.args, node.kwargs)) if isinstance(x, fx.Node) and x in shapes]
    if node not in shapes or not operands or not node.op.startswith("call"):
        return False
    layer, name = notes(node).layer, function_name(node.target).strip("_") if callable(node.target) else ""
    if layer is not None:
        if not all(adapts(each) for each in layer.children() if isinstance(each, Quantizer)):
            return False
        if isinstance(layer, QuantLayer) and layer.homogeneous:
            return len(operands) == 1 and region.axis == 1 and operands[0][:2] == shapes[node][:2]
        if not comes_from(type(layer), "torch", "core"):
            return False
        layer = layer.module if isinstance(layer, QuantActivation) else layer
    before, after = operands[0], shapes[node]
    if isinstance(layer, QuantEltwiseAdd) or name in ("add", "radd", "sub"):
        return operands == [after, after]
    if len(operands) > 1:
        return False
    if isinstance(layer, _ELEMENTWISE) or name in _ELEMENTWISE_FUNCTIONS:
        return True
    if region.axis != 1 or min(len(before), len(after)) < 2:
        return False
    if isinstance(layer, nn.Flatten) or name in _RESHAPES:  # each channel becomes a run of features
        return after[:2] == before[:2] or after == (before[0], before[1:].numel())
    if name in ("mean", "amax", "sum"):
        dims = leaves(node.args[1:2] or node.kwargs.get("dim"))
        return bool(dims) and all(isinstance(dim, int) and dim % len(before) > 1 for dim in dims)
    if name == "pad":
        given = named_arguments(node.target, node.args, node.kwargs)
        return given is not None and not given.get("value") and len(given["pad"]) <= 2 * (len(before) - 2)
    spelled = type(layer).__name__.removeprefix("Quant").lower() if layer is not None else name.replace("_", "")
    return spelled in ("upsample", "interpolate") or _POOLS.get(spelled) == len(before) - 2


def adapts(quantizer: nn.Module, any_format: bool = False) -> bool:
    """Whether its scale will follow the rescaled tensor, and it stands for no function of its own, as a sign does."""
    if isinstance(quantizer, RuleQuantizer):
        form = quantizer.form
        if form.accumulator_bits is not None or (form.blocks is not None and not any_format):
            return False  # the estimate of the noise does not know it
        unit = form.grid(torch.ones(()), None)
        is_linear = unit.is_uniform if quantizer.is_activation else unit.is_integer
        is_linear |= any_format and form.minifloat is not None
        return is_linear and not isinstance(quantizer.rule, Fixed)
    return isinstance(quantizer, BiasQuantizer)
