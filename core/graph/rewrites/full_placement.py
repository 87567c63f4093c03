"""Quantizes every tensor, for a target that has nothing but integer operators."""

from torch import fx, nn

from core import nn as qnn
from core._torch import is_plain_layer
from core.graph import runtime
from core.graph.notes import notes
from core.graph.rewrites.editor import called_name, is_activation, readers
from core.graph.rewrites.functional import channels_of
from core.graph.rewrites.placement import Placement
from core.graph.trainable.modes import is_choice
from core.nn.merge import QuantProduct
from core.nn.resample import QuantResample, QuantRescale
from core.tensor.nesting import leaves


class FullPlacement(Placement):
    """For a recipe with `quantize_all`. A result is rounded once: after its ReLU, or by the `cat` that reads it."""

    _clamps = nn.ReLU, nn.Hardtanh

    def place(self) -> None:
        editor = self._editor
        for node in editor.graph.nodes:
            notes(node).is_unsigned = self._is_never_negative(node)
        fused, unrounded = set[fx.Node](), set[fx.Node]()
        for node in [x for x in editor.graph.nodes if is_activation(x) and readers(x)]:
            layer = editor.layer(node)
            if isinstance(layer, qnn.QuantCat):
                self._join(node, unrounded)
            elif isinstance(layer, QuantResample) or (node not in fused and getattr(layer, "act_quant", None)):
                self._carriers.add(node)
            elif isinstance(layer, qnn.WeightedLayer) and len(editor.calls(layer)) > 1:
                self._fill(layer, "output_quant", node)  # a kernel rounds onto one grid, whichever call it serves
                self._carriers.add(node)
            elif not (notes(node).selects or node in fused or _is_only_returned(node) or self._is_a_part(node)):
                self._prepare_kernel(node)
                fused.add(end := node if node.op == "placeholder" else self._fused_end(node))
                if (last := self._rounded_later(end)) is None:
                    self._quantize(end, readers(end))
                else:
                    unrounded.add(last)
        self._hand_on_grids()

    def _is_a_part(self, node: fx.Node) -> bool:
        """Of what a layer such as a GRU returns. That layer gets quantizers of its own, later."""
        return called_name(node) == "getitem" and self._editor.layer(node.args[0]) is not None

    def _prepare_kernel(self, node: fx.Node) -> None:
        """Gives the call a quantized layer, and quantizes its constant operand."""
        layer = self._editor.layer(node)
        if not isinstance(layer, qnn.QuantLayer) and (own := self._own_layer(node)) is not None:
            self._editor.substitute(node, own)
        for operand in node.all_input_nodes if isinstance(layer, qnn.QuantEltwiseAdd | QuantProduct) else ():
            if not is_activation(operand):
                path = self._editor.add(f"{node.target}_constant", alone := qnn.QuantIdentity(None))
                self._fill(alone, "act_quant", operand)
                self._carriers.add(self._editor.after(operand, path, [node]))

    def _own_layer(self, node: fx.Node) -> qnn.QuantLayer | None:
        layer, own = self._editor.layer(node), super()._own_layer(node)
        if own is None and (is_plain_layer(layer) or type(layer) is nn.PReLU) and len(node.all_input_nodes) == 1:
            return qnn.QuantActivation(layer, None, channels=channels_of(node))
        return own

    def _rounded_later(self, node: fx.Node) -> fx.Node | None:
        """The result as it reaches the `cat` that alone reads it, or a step of training such as drop path."""
        in_eval = [reader for reader in readers(node) if not notes(reader).only_when]
        if len(in_eval) != 1 or not is_activation(reader := in_eval[0]):
            return None
        if isinstance(self._editor.layer(reader), qnn.QuantCat) or (
            is_choice(reader) and not _is_only_returned(reader)
        ):
            return node if leaves(reader.args).count(node) == 1 else None
        return self._rounded_later(reader) if notes(reader).selects and reader.all_input_nodes == [node] else None

    def _join(self, cat: fx.Node, unrounded: set[fx.Node]) -> None:
        """An input that lies on another grid gets a layer whose kernel moves it onto the shared one."""
        self._fill(self._editor.layer(cat), "input_quant", cat)
        self._carriers.add(cat)

        def rescaled(part: fx.Node) -> fx.Node:
            return self._editor.after(part, self._editor.add(f"{cat.target}_rescale", QuantRescale(None)), [])

        cat.args = fx.map_arg(cat.args, lambda part: part if part in unrounded else rescaled(part))

    def _needs_grids(self, node: fx.Node) -> bool:
        return isinstance(self._editor.layer(node), qnn.QuantLayer)


def _is_only_returned(node: fx.Node) -> bool:
    """Whether it chooses the model's result by its mode. The two may have other ranges, or even other forms."""

    def is_end(reader: fx.Node) -> bool:
        passes = is_choice(reader) or reader.target is runtime.rebuild
        return reader.op == "output" or (passes and all(map(is_end, readers(reader))))

    return is_choice(node) and is_end(node)
