"""Gives the layers of a rewritten model their quantizers."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from core.backend import BaseManager
from core.backend.registry import Registry
from core.graph.rewrites.editor import Editor
from core.graph.rewrites.full_placement import FullPlacement
from core.graph.rewrites.gains import add_gains
from core.graph.rewrites.joins import JoinPlacement
from core.graph.rewrites.placement import Placement
from core.graph.rewrites.weights import convert_later_layers
from core.nn import QuantEmbedding, QuantLayer, WeightedLayer
from core.nn.conversion import tie_of
from core.nn.layer import Quant, slots_of
from core.nn.recurrence import Recurrence
from core.quant.quantizers import TrackingQuantizer
from core.workflow.formats import Formats, Place
from core.workflow.overrides import Slot

Takes = Callable[[nn.Module], bool]


def twins_taken(manager: type[BaseManager], recurrent: bool) -> Takes:
    """Whether a twin of `LATER_LAYERS` may stand in. If not, the target can still keep or handle the float layer."""
    handled = Registry(manager).handled_classes

    def takes(twin: nn.Module) -> bool:
        if isinstance(twin, WeightedLayer):
            return any(issubclass(cls, QuantLayer) and isinstance(twin, cls) for cls in handled)
        return recurrent if isinstance(twin, nn.RNNBase) else nn.MultiheadAttention not in handled

    return takes


def weighted_layers(module: nn.Module) -> list[Any]:
    return [layer for layer in module.modules() if isinstance(layer, WeightedLayer)]


class Filling:
    """Fills the slots when it is made.

    Attributes:
        placement: That of the activations' quantizers.
        places: Where each layer with weights stands.
        later: The slots of the layers that the first release left in float.
    """

    def __init__(self, editor: Editor, formats: Formats, takes: Takes) -> None:
        self._root, self._formats, recipe = editor.root, formats, formats.recipe
        kind = FullPlacement if recipe.quantize_all else JoinPlacement if recipe.integer_joins else Placement
        self.placement = kind(editor, recipe, formats.act_bits or 8)
        if formats.needs_calibration:
            self.placement.place()
        twins = convert_later_layers(editor, takes)
        self.places = _places(editor)
        for twin, is_unsigned in twins.items() if formats.needs_calibration else ():
            self._fill_activations(twin, is_unsigned)
        self._fill_weights()
        if recipe.channel_gains and formats.needs_calibration:
            add_gains(editor)
        self.later = [(layer, slot) for twin in twins for layer in weighted_layers(twin) for slot in slots_of(layer)]

    def _fill_activations(self, twin: nn.Module, is_unsigned: bool) -> None:
        recipe, bits = self._formats.recipe, self._formats.act_bits or 8
        for layer in weighted_layers(twin):
            if self.places[layer].in_loop != "projection":
                layer.input_quant = recipe.activation_spec(bits, signed=not (is_unsigned and layer is twin))
            if isinstance(layer, recipe.quantize_results_of):
                layer.output_quant = recipe.activation_spec(bits, signed=True)  # type: ignore[assignment]

    def _fill_weights(self) -> None:
        formats, shared = self._formats, dict[Any, Quant]()  # tied weights stay equal when quantized
        for table in (layer for layer in self._root.modules() if isinstance(layer, QuantEmbedding)):
            table.weight_quant = formats.embedding()  # type: ignore[assignment]
        for layer in weighted_layers(self._root):
            spec, place = formats.weight(layer), self.places[layer]
            layer.weight_quant = shared.get(tie_of(layer), spec)
            layer.bias_quant = None if layer.bias is None or place.in_loop else formats.bias()
            shared[tie_of(layer)] = layer.weight_quant
            if not formats.needs_calibration:
                layer.input_quant = formats.run_time_input(layer, spec, place)

    def finish(self, chosen: Mapping[Slot, tuple[str, Quant]]) -> None:
        """After the overrides, for a model that will not be calibrated."""
        for layer in () if self._formats.needs_calibration else weighted_layers(self._root):
            if (layer, "weight_quant") in chosen and (layer, "input_quant") not in chosen:
                weight = chosen[layer, "weight_quant"][1]
                layer.input_quant = self._formats.run_time_input(layer, weight, self.places[layer])
            quantizer = layer.weight_quant
            if isinstance(quantizer, TrackingQuantizer) and not quantizer.has_scale:  # or else each call would search
                quantizer.start_from(*quantizer.fit_to(layer.weight_by_output(layer.weight).float()))


def _places(editor: Editor) -> Mapping[nn.Module, Place]:
    calls = [(editor.layer(node), node.args[:1]) for node in editor.graph.find_nodes(op="call_module")]
    calls = [(layer, source) for layer, source in calls if isinstance(layer, WeightedLayer)]
    readers = Counter(source for _, source in set(calls))
    places = defaultdict(Place, {layer: Place(readers[source]) for layer, source in calls})
    for loop in (each for each in editor.root.modules() if isinstance(each, Recurrence)):
        places.update({layer: Place(in_loop=name) for name, layer in loop.named_children()})
    return places
