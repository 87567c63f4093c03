"""What `quantize` made a model with, so that its widths can change as if it had been made with those."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from core._torch import comes_from
from core.backend import BaseManager
from core.errors import grouped_warnings
from core.graph.inputs import Inputs
from core.graph.isolation import isolated
from core.graph.revisions import note_pair_limits
from core.nn import QuantEmbedding
from core.nn.layer import Quant
from core.ptq.widths import Widths
from core.quant.specs import Spec
from core.workflow.formats import Formats, Place
from core.workflow.integer_biases import without_accumulator_grid
from core.workflow.targets import Target, manager_for


class Origin(Widths):
    """It is pickled with the model, and then names its target, so that loading needs no plugin.

    Args:
        target: The manager, or its name.
        options: Those of `Formats`.
        overrides: The caller's.
        biases: The paths of the layers that get an integer bias if their widths allow it.
        inputs: The `Place` of each layer whose input the caller left to the recipe.
    """

    def __init__(
        self,
        target: Target,
        options: Mapping[str, Any],
        overrides: Mapping[str, Quant],
        biases: Sequence[str],
        inputs: Mapping[str, tuple[Any, ...]],
    ) -> None:
        self._target, self._overrides, self._biases, self._inputs = target, overrides, biases, inputs
        self._options = {name: value for name, value in options.items() if name != "recipe"}

    def __deepcopy__(self, memo: Any) -> "Origin":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        name = self._target if isinstance(self._target, str) else self._target.name
        ours = {key: x for key, x in self._overrides.items() if not isinstance(x, Spec) or comes_from(type(x), "core")}
        return Origin, (name, self._options, ours, self._biases, self._inputs)

    @property
    def overrides(self) -> Mapping[str, Quant]:
        return self._overrides

    @property
    def _manager(self) -> type[BaseManager]:
        return manager_for(self._target)

    def _formats(self, **changes: Any) -> Formats:
        return Formats(recipe=self._manager.recipe, **self._options | changes)  # type: ignore[arg-type]

    def spec(self, model: nn.Module, path: str, bits: int) -> Spec:
        """The recipe's, unless the layer's present format is not."""
        layer: Any = model.get_submodule(path)
        now = layer.weight_quant
        usual = self._usual(layer, now.form.bits).build(layer._role("weight_quant"))
        is_usual = (usual.form, usual.rule) == (now.form, now.rule)
        return self._usual(layer, bits) if is_usual else super().spec(model, path, bits)

    def _usual(self, layer: Any, bits: int) -> Spec:
        if isinstance(layer, QuantEmbedding):
            return self._formats(embedding_bits=bits).embedding()
        return self._formats(weight_bits=bits).weight(layer)

    def follow(self, model: nn.Module, specs: Mapping[str, Spec], example: Inputs) -> None:
        formats, layers = self._formats(), dict[str, Any](model.named_modules())
        for path in () if formats.needs_calibration else specs.keys() & self._inputs:
            layers[path].input_quant = formats.run_time_input(layers[path], specs[path], Place(*self._inputs[path]))
        if biased := [layers[path] for path in self._biases if path in specs]:
            with isolated():
                lacking = without_accumulator_grid(model, example.to("cpu"))
            for layer in biased:
                layer.bias_quant = None if layer in lacking else layer.bias_quant or formats.bias()
        note_pair_limits(model)
        if self._manager.constraints is not BaseManager.constraints:
            with grouped_warnings() as held:
                self._manager.constrain(model, example.as_example())
                held.clear()

    def refusals(self, model: nn.Module, example: Inputs) -> Mapping[str, str]:
        report = self._manager.check(model, example.as_example(), rehearse=False)
        return {each.layer: each.message for each in report.problems if each.severity == "error"}
