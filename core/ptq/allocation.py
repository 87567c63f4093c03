"""Chooses each layer's weight width within a budget."""

import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import nn

from core._options import is_real, is_whole, require, strict_keywords
from core.errors import ConfigError, TraceError, UnsupportedError, grouped_warnings, some_of, warn
from core.graph.batches import Calls
from core.graph.inputs import Inputs
from core.graph.sites.costs import costs_without_a_trace, count_costs
from core.nn.layer import Quant
from core.ptq.batches import Batches, checked, progress_bar
from core.ptq.calibration import observe
from core.ptq.holdout import first_samples
from core.ptq.isolated_errors import already_rounded, isolated_errors
from core.ptq.knapsack import best_options
from core.ptq.methods import in_one_process
from core.ptq.transaction import transaction, trial
from core.ptq.weight_rounding import is_wide
from core.ptq.widths import Slots, Unit, as_overrides, set_specs, units_of, widths_of
from core.quant.provisional import quantizers_of
from core.quant.specs import Spec

_BUDGETS = ("max_size_bits", "max_bit_operations")


@attrs.frozen
class _Option:
    """One width for one unit. `costs` are what it adds to the model's present size and bit operations."""

    specs: Mapping[str, Spec]
    noise: float
    costs: tuple[int, int]


@strict_keywords
def allocate_bits(
    model: nn.Module,
    batches: Batches,
    *,
    choices: Iterable[int],
    max_size_bits: float | None = None,
    max_bit_operations: float | None = None,
    samples: int = 32,
    progress: bool = True,
) -> dict[str, Quant]:
    """Gives the weights the widths that add the least noise to the model's outputs, within the budgets.

    It measures each layer alone at each width, and solves for the least sum. Call it before `optimize` or training.

    Args:
        model: A model with quantized layers, calibrated or not. It is changed in place.
        batches: As for `calibrate`.
        choices: The widths to choose from. Those that the model's target refuses for a layer are left out.
        max_size_bits: The most for `core.summary(model).size_bits`.
        max_bit_operations: The most for its `bit_operations`, on a sample like the first.
        samples: How many of the first samples to measure on. The time is in proportion.
        progress: Whether to show progress bars.

    Returns:
        The `overrides` with which `quantize` or `quantize_layers` builds this model again, to load its checkpoint.

    Raises:
        ConfigError: Not even the narrowest widths fit. The message gives their cost.
    """
    widths, budgets = _checked_choices(choices), _checked_budgets(max_size_bits, max_bit_operations)
    require(is_whole(samples) and samples > 0, "allocate_bits", "samples", samples, "a whole number from 1 up")
    model, name = in_one_process(model), type(in_one_process(model)).__name__
    with torch.inference_mode(False), transaction(model), contextlib.ExitStack() as undo:
        undo.callback(Slots.of(model).restore)
        data = first_samples(model, checked(model, Calls(model, batches)), samples)
        search = _Search(model, data, needs_operations=1 in budgets)
        options = search.options(widths, progress)
        lists = [[(x.noise, [x.costs[at] for at in budgets]) for x in each] for each in options]
        picks = best_options(lists, [budget - search.totals[at] for at, budget in budgets.items()])
        if picks is None:
            least = {at: search.totals[at] + sum(min(x.costs[at] for x in each) for each in options) for at in budgets}
            needs = " and ".join(f"`{_BUDGETS[at]}={cost}`" for at, cost in least.items())
            cause = f"no widths fit the budget: even the narrowest need {needs}."
            raise ConfigError(cause, "Raise the budget, or add a narrower width to `choices`.", name)
        specs = {path: x for each, at in zip(options, picks, strict=True) for path, x in each[at].specs.items()}
        set_specs(model, specs, search.example)
        for layer, cause in search.refusals().items():
            raise UnsupportedError(f"with the best widths, {cause}", "Try other `choices`.", layer)
        undo.pop_all()
    chosen = as_overrides(specs)
    return {key: quant for key, quant in widths_of(model).overrides.items() if key not in chosen} | chosen


class _Search:
    """Tries one width at a time in all layers. The model is then as it was."""

    def __init__(self, model: nn.Module, data: Sequence[Inputs], needs_operations: bool) -> None:
        self._model, self._data, self._needs_operations = model, data, needs_operations
        self._widths, self._units, self.example = widths_of(model), units_of(model), data[0]
        if not self._units:
            cause = "it has no weights whose width can be chosen."
            remedy = "Give the layers `Int` weights of a plain width, with a scale that is not `Fixed`."
            raise ConfigError(cause, remedy, type(model).__name__)
        self._costs, self.totals = self._count()
        self._known = self._widths.refusals(model, self.example)
        with trial(model):
            self._calibrate()
            rounded = [path for path in already_rounded(model) if not is_wide(self._quantizer(path))]
        if rounded:
            cause = (
                f"the weights of {some_of(rounded)} are already rounded, so their present width seems to cost nothing."
            )
            warn(cause, "Quantize the float model again, and allocate before `optimize`.", type(model).__name__)

    def options(self, widths: Sequence[int], progress: bool) -> list[list[_Option]]:
        """For each unit that the data reaches. The others keep their formats."""
        found: dict[Unit, list[_Option]] = {}
        refused: dict[int, dict[Unit, str]] = {bits: {} for bits in widths}
        for bits in widths:
            slots = Slots.of(self._model)
            with trial(self._model), progress_bar(self._data, f"Trying {bits} bits", "batch", progress) as bar:
                for unit, option in self._try(bits, bar, refused[bits]).items():
                    found.setdefault(unit, []).append(option)
                slots.restore()
        for unit in self._units:
            if all(unit in each for each in refused.values()):
                cause = f"it can take none of the widths {list(widths)}: {refused[widths[-1]][unit]}"
                raise UnsupportedError(cause, "Add its present width to `choices`.", unit[0])
        for bits, units in refused.items():
            if len(units) == len(self._units):
                cause = f"no layer can take {bits} bits: {next(iter(units.values()))}"
                warn(cause, "Leave that width out of `choices`.", type(self._model).__name__)
        if not found:
            raise ConfigError(
                "the data reaches none of its weights.", "Pass other batches.", type(self._model).__name__
            )
        return list(found.values())

    def refusals(self) -> dict[str, str]:
        """The target's errors that the model did not have at first."""
        return {x: why for x, why in self._widths.refusals(self._model, self.example).items() if x not in self._known}

    def _try(self, bits: int, data: Iterable[Inputs], refused: dict[Unit, str]) -> dict[Unit, _Option]:
        model, specs = self._model, dict[Unit, dict[str, Spec]]()
        for unit in self._units:
            try:
                specs[unit] = {path: self._widths.spec(model, path, bits) for path in unit}
            except ConfigError as error:
                refused[unit] = error.cause
        set_specs(model, {path: spec for each in specs.values() for path, spec in each.items()}, self.example)
        for layer, cause in self.refusals().items():  # an error elsewhere could come from any of them
            refused |= dict.fromkeys([unit for unit in specs if layer in unit] or specs, cause)
        groups = {unit: [*map(self._quantizer, unit)] for unit in specs if unit not in refused}
        if not groups:
            return {}
        costs, _ = self._count()
        self._calibrate()

        def added(unit: Unit, at: int) -> int:
            return sum(costs.get(path, (0, 0))[at] - self._costs.get(path, (0, 0))[at] for path in unit)

        noises = isolated_errors(model, data, groups).groups
        return {
            unit: _Option(specs[unit], math.inf if math.isnan(noise) else noise, (added(unit, 0), added(unit, 1)))
            for unit, noise in noises.items()
        }

    def _quantizer(self, path: str) -> Any:
        return self._model.get_submodule(path).weight_quant

    def _calibrate(self) -> None:
        if not all(each.calibrated for each in quantizers_of(self._model)):
            observe(self._model, self._data[:1], None)

    def _count(self) -> tuple[dict[str, tuple[int, int]], tuple[int, int]]:
        """The size and the bit operations: of each layer, and of the model."""
        try:
            with grouped_warnings() as held:
                layers, size, _ = count_costs(self._model, self.example.as_example())
                held.clear()
        except (TraceError, UnsupportedError):
            if self._needs_operations:
                raise
            layers, size, _ = costs_without_a_trace(self._model)
        costs: dict[str, tuple[int, int]] = {}
        for each in layers:
            path = "" if each.name == type(self._model).__name__ else each.name
            before = costs.get(path, (0, 0))
            costs[path] = before[0] + each.size_bits, before[1] + each.bit_operations
        return costs, (size, sum(each.bit_operations for each in layers))


def _checked_choices(choices: Any) -> list[int]:
    widths = list(choices) if isinstance(choices, Iterable) else []
    holds = bool(widths) and all(is_whole(bits) and 1 <= bits <= 32 for bits in widths)
    require(holds, "allocate_bits", "choices", choices, "a list of widths from 1 to 32, such as `[2, 4, 8]`")
    return sorted(set(map(int, widths)))


def _checked_budgets(*given: Any) -> dict[int, int]:
    """By their place in `_BUDGETS`."""
    for option, budget in zip(_BUDGETS, given, strict=True):
        require(
            budget is None or (is_real(budget) and budget > 0), "allocate_bits", option, budget, "a positive number"
        )
    if all(budget is None for budget in given):
        remedy = "Pass `max_size_bits`, `max_bit_operations` or both. `core.summary` gives the present figures."
        raise ConfigError("there is no budget.", remedy, "allocate_bits")
    return {at: int(min(budget, 2**62)) for at, budget in enumerate(given) if budget is not None}
