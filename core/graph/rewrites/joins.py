"""Adds the quantizers with which sums, pools and gates between integer layers become integer kernels too."""

from collections.abc import Iterator
from typing import Any

from torch import fx, nn

from core import nn as qnn
from core.graph.notes import annotate, notes
from core.graph.revisions import Slot
from core.graph.rewrites.editor import called_name, is_activation, readers
from core.graph.rewrites.functional import channels_of, convert_means
from core.graph.rewrites.placement import CLAMPS, Placement
from core.nn.merge import QuantProduct
from core.nn.weighted import WeightedLayer
from core.quant import Fixed, Int

_JOINS = (qnn.QuantEltwiseAdd, qnn.QuantCat, QuantProduct, nn.AvgPool2d, nn.AdaptiveAvgPool2d)
_GATE = Int(8, signed=False, scale=Fixed(1 / 255))


class JoinPlacement(Placement):
    """For a recipe with `integer_joins`."""

    def _place_more(self) -> None:
        convert_means(self._editor)
        for node in self._editor.nodes():
            kind, operands = self._kind(node), [x for x in node.args[:2] if is_activation(x)]
            is_join = kind in ("silu", "mul", "hardswish") or isinstance(self._editor.layer(node), _JOINS)
            if not is_join or not self._reaches_weights(node):
                continue
            if kind == "silu" and operands and self._is_quantized(operands[0]):
                node = self._as_product(node, operands[0], self._sigmoid_of(operands[0], node))
            elif kind == "mul" and len(operands) == 2 and self._is_gated(*operands):
                node = self._as_product(node, *operands)
            elif kind == "hardswish" and len(readers(node)) > 1 and self._is_quantized(node.all_input_nodes[0]):
                self._add_quantizer(node)  # for the pool and the product of a squeeze-and-excitation block
            self._make_integer(node)

    def _kind(self, node: fx.Node) -> str:
        """Such as "silu", for a function or for one of torch's layers."""
        layer = self._editor.layer(node)
        return called_name(node) if layer is None else type(layer).__name__.lower()

    def _is_quantized(self, node: Any) -> bool:
        return self._chain(node)[-1] in self._carriers

    def _is_gate(self, node: Any) -> bool:
        is_alone = self._kind(node) in ("sigmoid", "hardsigmoid") and len(readers(node)) == 1
        return is_alone and self._is_quantized(node.all_input_nodes[0])

    def _is_gated(self, a: Any, b: Any) -> bool:
        return any(self._is_gate(gate) and self._is_quantized(x) for gate, x in ((a, b), (b, a)))

    def _sigmoid_of(self, x: Any, silu: fx.Node) -> fx.Node:
        with self._editor.graph.inserting_before(silu):
            path = self._editor.add(f"{self._name(silu)}_gate", nn.Sigmoid())
            return annotate(self._editor.graph.create_node("call_module", path, (x,), name="layer"), silu, name=path)

    def _as_product(self, node: fx.Node, *operands: Any) -> fx.Node:
        editor = self._editor
        name = f"{self._name(node)}_product" if node.op == "call_module" else self._name(node)
        product = editor.replace(node, editor.add(name, QuantProduct(channels=channels_of(node))), *operands)
        for gate in filter(self._is_gate, operands):
            self._add_quantizer(gate).act_quant = _GATE
        return product

    def _add_quantizer(self, node: fx.Node) -> Any:
        """A layer of its own, for all readers."""
        alone = qnn.QuantIdentity(None, channels=channels_of(node))
        self.added[alone, "act_quant"] = list(self._next_quantizers(node))
        path = self._editor.add(f"{self._name(node)}_quant", alone)
        self._fill(alone, "act_quant", node)
        self._carriers.add(self._editor.after(node, path, readers(node)))
        return alone

    def _make_integer(self, node: fx.Node) -> None:
        """Quantizes the result of a join whose operands are quantized."""
        editor, layer = self._editor, self._editor.layer(node)
        if not isinstance(layer, _JOINS) or not all(map(self._is_quantized, node.all_input_nodes)):
            return
        if not isinstance(layer, qnn.QuantLayer):
            editor.substitute(node, self._own_layer(node))  # type: ignore[arg-type]
        end = self._fused_end(node)
        if not self._carriers.isdisjoint((node, end)) or self._has_one_quantizer(end):
            return
        if (own := self._own_layer(end)) is None:
            return
        slot = own, "act_quant" if self._is_fused(end) else "output_quant"
        self.added[slot] = list(self._next_quantizers(end))
        if own is not editor.layer(end):
            editor.substitute(end, own)
        self._fill(*slot, end)
        self._carriers.add(end)

    def _reaches_weights(self, node: fx.Node) -> bool:
        def leads_on(reader: fx.Node) -> bool:
            layer = self._editor.layer(reader)
            passes = notes(reader).selects or isinstance(layer, (*_JOINS, *CLAMPS, qnn.QuantIdentity))
            passes = passes or self._kind(reader) == "mul"
            return isinstance(layer, WeightedLayer) or (passes and self._reaches_weights(reader))

        return any(map(leads_on, readers(node)))

    def _has_one_quantizer(self, node: fx.Node) -> bool:
        """Whether one quantizer alone reads the result, perhaps after a reshape."""
        if len(readers(node)) != 1:
            return False
        (reader,) = readers(node)
        layer = self._editor.layer(reader)
        has_own = type(layer) is qnn.QuantIdentity or getattr(layer, "input_quant", None) is not None
        return has_own or (notes(reader).selects and self._has_one_quantizer(reader))

    def _next_quantizers(self, node: fx.Node) -> Iterator[Slot]:
        """Those that would round the node's values once more. A layer that only rounds then hands on their grid."""
        for reader in readers(node):
            layer = self._editor.layer(reader)
            if isinstance(layer, WeightedLayer) and layer.input_quant is not None:
                yield layer, "input_quant"
            elif type(layer) is qnn.QuantIdentity:
                notes(reader).selects = True
                yield layer, "act_quant"
            elif notes(reader).selects and not self._is_fused(reader):
                yield from self._next_quantizers(reader)
