"""Applies the caller's choices of formats, by name."""

import difflib
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any

import attrs
from torch import nn

from core._options import require
from core.errors import ConfigError
from core.nn import QuantLayer
from core.nn.layer import Quant, slots_of
from core.quant import Int, Quantizer
from core.quant.specs import Spec

Slot = tuple[QuantLayer, str]


def chosen_slots(model: nn.Module, overrides: Any, added: Collection[Slot]) -> dict[Slot, tuple[str, Quant]]:
    """The name and the new spec of each slot that a glob matches. A later glob wins.

    A glob that matches quantizers replaces those. One that matches only empty slots fills them. So does one that
    also matches slots that were empty before a recipe `added` their quantizers.
    """
    expected = 'a dict, as `{"fc.weight_quant": Int(4)}`'
    require(isinstance(overrides, Mapping), "quantize", "overrides", overrides, expected)
    layers = [(path, x) for path, x in model.named_modules(remove_duplicate=False) if isinstance(x, QuantLayer)]
    slots = {f"{path}.{slot}".lstrip("."): (layer, slot) for path, layer in layers for slot in slots_of(layer)}
    filled = [name for name, (layer, slot) in slots.items() if getattr(layer, slot) is not None]
    chosen: dict[Slot, tuple[str, Quant]] = {}
    for glob, quant in overrides.items():
        is_valid = isinstance(glob, str) and (quant is None or isinstance(quant, Spec | Quantizer))
        require(is_valid, "quantize", f"overrides[{glob!r}]", quant, "a spec, a Quantizer or None, under a glob")
        matching = [name for name in slots if fnmatchcase(name, glob)]
        names = [name for name in matching if name in filled]
        names = matching if all(slots[name] in added for name in names) else names
        if not names or (quant is None and set(names).isdisjoint(filled) and "bias_quant" not in glob):
            raise ConfigError(f"the override {glob!r} matches no quantizer.", no_match_remedy(glob, filled), "quantize")
        chosen |= {slots[name]: (name, quant) for name in names}
    return chosen


def assign(slot: Slot, name: str, quant: Quant, is_unsigned: bool) -> None:
    if is_unsigned and isinstance(quant, Int) and quant.signed is None:
        quant = attrs.evolve(quant, signed=False)
    try:
        setattr(*slot, quant)
    except ConfigError as error:
        raise ConfigError(error.cause, error.remedy, name) from None


def no_match_remedy(glob: str, names: Collection[str]) -> str:
    close = difflib.get_close_matches(glob, names, n=4, cutoff=0)
    return f"The nearest names are {', '.join(close)}. Printing the model shows them all." if close else "Leave it out."
