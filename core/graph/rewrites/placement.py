"""Puts the activation quantizers where a recipe wants them: one for each call site."""

import itertools
import math
from collections import defaultdict
from typing import Any

from torch import fx, nn

from core import nn as qnn
from core.graph import runtime
from core.graph.notes import notes
from core.graph.rewrites.editor import Editor, called_name, is_activation, readers
from core.graph.rewrites.functional import channels_of
from core.graph.trainable.modes import is_choice
from core.nn.activation import ActivationLayer
from core.nn.weighted import WeightedLayer
from core.quant import LearnedBits, Recipe

CLAMPS = (nn.ReLU, nn.Hardtanh, qnn.QuantActivation)  # each is one kernel with the layer before it
_ACTIVATIONS: dict[type, Any] = {nn.ReLU: qnn.QuantReLU, nn.Sigmoid: qnn.QuantSigmoid, nn.Tanh: qnn.QuantTanh}
_FUSED = (*CLAMPS, *_ACTIVATIONS)  # each has a quantized layer of its own
_AVERAGES = (nn.AvgPool1d, nn.AvgPool2d, nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d)
_AVERAGE_FUNCTIONS = ("mean", "avg_pool1d", "avg_pool2d", "adaptive_avg_pool1d", "adaptive_avg_pool2d")
_MAX_POOLS = (nn.MaxPool1d, nn.MaxPool2d)
# Between a convolution and its ReLU, these do not keep the two from being one kernel.
_PASSED = (nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Flatten, *_MAX_POOLS)
_PASSED_FUNCTIONS = ("dropout", "flatten", "view", "reshape", "contiguous")
_NEVER_NEGATIVE = (nn.ReLU, nn.Sigmoid, nn.Hardsigmoid, nn.Softplus, nn.Softmax)
_NEVER_NEGATIVE_FUNCTIONS = ("relu", "sigmoid", "hardsigmoid", "softplus", "softmax", "abs")


class Placement:
    """Finds the tensors that must lie on a grid, then gives each a quantizer in the nearest layer that has a slot.

    Attributes:
        unsigned: The layers and slots whose tensors are never negative.
        added: The slots that `integer_joins` has filled, each with the later ones that it makes needless.
    """

    _clamps: tuple[type, ...] = CLAMPS

    def __init__(self, editor: Editor, recipe: Recipe, bits: int | LearnedBits) -> None:
        self.unsigned: set[tuple[nn.Module, str]] = set()
        self.added: dict[Any, list[Any]] = {}
        self._editor, self._recipe, self._bits = editor, recipe, bits
        self._wanted: dict[fx.Node, list[fx.Node]] = defaultdict(list)  # a tensor, and who needs it quantized
        self._carriers: set[fx.Node] = set()  # the layers whose grid a bias needs

    def place(self) -> None:
        editor = self._editor
        for node in editor.graph.nodes:
            notes(node).is_unsigned = self._is_never_negative(node)
        for node in editor.nodes():
            self._ask_for(node)
        for source, needing in self._wanted.items():
            self._quantize(source, needing)
        self._place_more()
        self._hand_on_grids()

    def loose_joins(self) -> list[nn.Module]:
        """The sums and `cat`s whose shared scale serves no integer arithmetic, if the recipe lets them go without."""
        layers = {node: self._editor.layer(node) for node in self._editor.nodes()}
        joins = [node for node, layer in layers.items() if self._recipe.float_joins and self._shares_scale(layer)]
        return [layers[node] for node in joins if self._ends_in_float(node, isinstance(layers[node], qnn.QuantCat))]

    def _ends_in_float(self, node: fx.Node, is_cat: bool) -> bool:
        def is_end(reader: fx.Node) -> bool:
            layer, name = self._editor.layer(reader), called_name(reader)
            if isinstance(layer, nn.Softmax | nn.LogSoftmax) or name in ("softmax", "log_softmax"):
                return True
            if reader.op == "output" or reader.target in (runtime.rebuild, runtime.if_given):
                return is_cat
            passes = notes(reader).selects or isinstance(layer, qnn.QuantCat if is_cat else qnn.QuantEltwiseAdd)
            return passes and self._ends_in_float(reader, is_cat)

        return node not in self._carriers and bool(readers(node)) and all(map(is_end, readers(node)))

    def _place_more(self) -> None:
        """For a subclass. It comes last, so that all other quantizers keep their names in checkpoints."""

    def _ask_for(self, node: fx.Node) -> None:
        recipe, layer = self._recipe, self._editor.layer(node)
        if isinstance(layer, WeightedLayer):
            self._want_input(node)
        elif self._shares_scale(layer):
            self._fill(layer, "input_quant", node)
        elif isinstance(layer, recipe.quantize_inputs_of):
            for index in range(len(node.all_input_nodes)):
                self._want_input(node, index)
        elif recipe.integer_only:
            is_pool = isinstance(layer, _AVERAGES) or called_name(node) in _AVERAGE_FUNCTIONS
            if is_pool or (isinstance(layer, _MAX_POOLS) and self._is_fused(self._chain(node.args[0])[-1])):
                self._want_input(node)
            elif isinstance(layer, nn.Hardtanh):  # hardware clips by saturating a format
                self._want_result(node)
        if isinstance(layer, recipe.quantize_results_of):
            self._want_result(self._fused_end(node))

    def _shares_scale(self, layer: Any) -> bool:
        if isinstance(layer, qnn.QuantCat):
            return self._recipe.share_cat_scale
        return isinstance(layer, qnn.QuantEltwiseAdd) and self._recipe.share_add_scale

    def _want_result(self, node: fx.Node) -> None:
        self._wanted[node] = readers(node)

    def _want_input(self, node: fx.Node, index: int = 0) -> None:
        """The quantizer goes as early as it can, which is cheaper for hardware, and ahead of any dropout."""
        first = node.all_input_nodes[index]
        if not notes(first).is_float:
            return
        chain = [node, *self._chain(first)]
        top = chain[-1]
        if self._recipe.quantize_late:
            is_served = any(reader in self._wanted.get(source, ()) for reader, source in itertools.pairwise(chain))
            if isinstance(layer := self._editor.layer(top), qnn.QuantCat) and self._shares_scale(layer):
                self._want_result(top)
            elif not is_served:
                self._wanted[first].append(node)
            return
        if not (self._recipe.integer_only or self._is_fused(top) or self._wanted.get(top) == readers(top)):
            # A part of a tensor, such as one token, may need a far smaller range than the whole.
            parts = [depth for depth, x in enumerate(chain[:-1]) if depth and self._takes_a_part(x)]
            chain = chain[: min(parts, default=len(chain)) + 1]
        reader, source = chain[-2:]
        if self._recipe.integer_only or self._is_fused(source):
            self._want_result(source)
        elif reader not in self._wanted[source]:
            self._wanted[source].append(reader)

    def _chain(self, node: Any) -> list[fx.Node]:
        """`node`, and the nodes above it for as long as they would hand a grid down to it."""
        passes = notes(node).selects and not self._is_fused(node)
        return [node, *self._chain(node.args[0])] if passes else [node]

    def _takes_a_part(self, node: fx.Node) -> bool:
        source: Any = node.args[0]
        if not notes(node).is_float or isinstance(self._editor.layer(node), _MAX_POOLS):
            return False
        return not notes(source).is_float or notes(node).shape.numel() < notes(source).shape.numel()

    def _is_fused(self, node: fx.Node) -> bool:
        return isinstance(self._editor.layer(node), _FUSED)

    def _fused_end(self, start: fx.Node) -> fx.Node:
        """The activation that alone reads a layer's result, or else the layer."""
        node = start
        while len(readers(node)) == 1:
            (node,) = readers(node)
            layer = self._editor.layer(node)
            if isinstance(layer, self._clamps) and is_activation(node):
                return node
            if not notes(node).selects or not (isinstance(layer, _PASSED) or called_name(node) in _PASSED_FUNCTIONS):
                break
        return start

    def _quantize(self, source: fx.Node, needing: list[fx.Node]) -> None:
        editor = self._editor
        layer, everyone = editor.layer(source), readers(source)
        is_for_all = set(needing) >= set(everyone)
        own = self._own_layer(source) if is_for_all else None
        reader = editor.layer(needing[0]) if len(needing) == 1 else None
        if isinstance(layer, qnn.QuantCat) and layer.input_quant is not None:
            self._carriers.add(source)
        elif own is not None:
            if own is not layer:
                editor.substitute(source, own)
            self._fill(own, "act_quant" if isinstance(own, ActivationLayer) else "output_quant", source)
            self._carriers.add(source)
        elif isinstance(reader, WeightedLayer) and len(editor.calls(reader)) == 1:
            self._fill(reader, "input_quant", source)
        else:
            alone = qnn.QuantIdentity(None, channels=channels_of(source))
            path = editor.add(f"{self._name(source)}_quant", alone)
            self._fill(alone, "act_quant", source)
            self._carriers.add(editor.after(source, path, needing))

    def _own_layer(self, node: fx.Node) -> qnn.QuantLayer | None:
        """A layer for this call alone that computes the node and has a slot for its result."""
        layer, options = self._editor.layer(node), dict[str, Any](channels=channels_of(node))
        if isinstance(layer, qnn.QuantLayer):
            return layer if len(self._editor.calls(layer)) == 1 else None
        if isinstance(layer, nn.Hardtanh):
            options |= {"min_val": layer.min_val, "max_val": layer.max_val}
            return qnn.QuantHardTanh(None, **options) if math.isfinite(layer.max_val - layer.min_val) else None
        if type(layer) in _ACTIVATIONS:
            return _ACTIVATIONS[type(layer)](None, **options)  # type: ignore[no-any-return]
        if isinstance(layer, nn.AvgPool2d):
            names = ("kernel_size", "stride", "padding", "ceil_mode", "count_include_pad", "divisor_override")
            return qnn.QuantAvgPool2d(*[getattr(layer, name) for name in names], **options)
        if isinstance(layer, nn.AdaptiveAvgPool2d):
            return qnn.QuantAdaptiveAvgPool2d(layer.output_size, **options)  # type: ignore[arg-type]
        return None

    def _name(self, node: fx.Node) -> str:
        """A path beside the node's own."""
        if node.op == "call_module":
            return str(node.target)
        name = "".join(c if c.isalnum() else "_" for c in (notes(node).name or "value").rpartition(".")[2])
        return f"{notes(node).scope or ''}.{name.rstrip('_')}"

    def _fill(self, layer: nn.Module, slot: str, node: fx.Node) -> None:
        setattr(layer, slot, self._recipe.activation_spec(self._bits, signed=not notes(node).is_unsigned))
        if notes(node).is_unsigned:
            self.unsigned.add((layer, slot))

    def _is_never_negative(self, node: fx.Node) -> bool:
        layer = self._editor.layer(node)
        if isinstance(layer, nn.Hardtanh):
            return bool(layer.min_val >= 0)
        if isinstance(layer, _NEVER_NEGATIVE) or called_name(node) in _NEVER_NEGATIVE_FUNCTIONS:
            return True
        if is_choice(node):  # what training adds, such as noise, may be negative
            return False
        joins = (
            isinstance(layer, (qnn.QuantEltwiseAdd, qnn.QuantCat, *_AVERAGES))
            or called_name(node) in _AVERAGE_FUNCTIONS
        )
        operands = [x for x in node.all_input_nodes if notes(x).is_float] if joins else node.all_input_nodes[:1]
        return bool(joins or notes(node).selects) and bool(operands) and all(notes(x).is_unsigned for x in operands)

    def _hand_on_grids(self) -> None:
        """QuantTensors flow only toward the layers that need grids. All else, the caller too, gets plain tensors."""
        editor = self._editor
        sources = [x for node in editor.nodes() if self._needs_grids(node) for x in node.all_input_nodes]
        carrying = {node for source in sources for node in self._path_to_carrier(source)}
        for node in list(editor.graph.nodes):
            if notes(node).selects and node.args[0] in carrying and not notes(node.args[0]).is_float:
                carrying.add(node)  # another part of a `split`
            if node not in carrying or not notes(node).is_float:
                continue
            if node in self._carriers:
                editor.layer(node).return_quant_tensor = True
            others = [x for x in node.users if not self._needs_grids(x) and not _passes(x, carrying, node)]
            if others:
                editor.after(node, runtime.value_of, others)

    def _needs_grids(self, node: fx.Node) -> bool:
        return isinstance(self._editor.layer(node), WeightedLayer)

    def _is_replaced(self, node: fx.Node) -> bool:
        return any((self._editor.layer(node), "act_quant") in slots for slots in self.added.values())

    def _path_to_carrier(self, source: fx.Node) -> list[fx.Node]:
        path: list[Any] = [source]
        while notes(path[-1]).selects and (path[-1] not in self._carriers or self._is_replaced(path[-1])):
            path.append(path[-1].args[0])
        return path if path[-1] in self._carriers else []


def _passes(user: fx.Node, carrying: set[fx.Node], source: fx.Node) -> bool:
    return user in carrying and bool(notes(user).selects) and user.args[0] is source
