"""Finds a model's entries in a checkpoint, wherever a training script has put them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from core.errors import CheckpointError, some_of

# These usual places are taken even if the checkpoint holds a second copy, such as an average, elsewhere.
_NESTED = ("state_dict", "model_state_dict", "model", "net")
_COMPILED = "_orig_mod."
_WRAPPERS = ("module.", _COMPILED, "model.")  # the prefixes of DDP, torch.compile and Lightning

State = Mapping[str, Any]


def entries_for(own: State, checkpoint: State, prefix: str | None, name: str) -> State:
    """The entries under the model's `own` names. A `prefix` counts the keys of nested dicts too, each with a dot."""
    if not any(_COMPILED in key for key in own):
        checkpoint = _uncompiled(checkpoint)
    if prefix is None and (usual := _in_usual_place(own, checkpoint)).keys() & own.keys():
        extras = [key for key, value in usual.items() if key not in own and isinstance(value, int | float | str)]
        return {key: value for key, value in usual.items() if key not in extras} if extras else usual  # such as `epoch`
    flat = dict(_flattened(checkpoint))
    fits = _fits_by_prefix(own, flat)
    best = [each for each, fit in fits.items() if fit == max(fits.values())]
    if prefix is not None:
        given, stems = prefix.replace(_COMPILED, "").rstrip("._"), {each: each.rstrip("._") for each in fits}
        best = [each for each in fits if stems[each] == given]
        best = best or [each for each in fits if f".{stems[each]}".endswith(f".{given}")]
    if len(best) == 1:
        return {key.removeprefix(best[0]): value for key, value in flat.items() if key.startswith(best[0])}
    if fits:
        where = "in several places" if best else f"not under {prefix!r}, but"
        cause = f"the model's entries are {where}: {', '.join(map(repr, best or fits))}."
        raise CheckpointError(cause, f"Choose one, as in `prefix={(best or list(fits))[0]!r}`.", name)
    if holders := _fits_by_prefix(_in_usual_place(own, checkpoint), own):
        parts = some_of(f"`{each.rstrip('.')}`" for each in holders)
        raise CheckpointError(
            f"the checkpoint is that of a part of the model: {parts}.", "Load it into that part.", name
        )
    found = (
        f"It has {some_of(f'`{key}`' for key in flat)}, and the model `{next(iter(own), '')}`."
        if flat
        else "It is empty."
    )
    raise CheckpointError(
        f"the checkpoint has none of the model's entries. {found}", "Build the model that was saved.", name
    )


def _uncompiled(state: Any) -> Any:
    """`torch.compile` puts its name into the keys of each part that it wraps."""
    if not isinstance(state, Mapping) or not any(_COMPILED in key for key, _ in _flattened(state)):
        return state
    return {str(key).replace(_COMPILED, ""): _uncompiled(value) for key, value in state.items()}


def _in_usual_place(own: State, checkpoint: State) -> State:
    state = next((checkpoint[key] for key in _NESTED if isinstance(checkpoint.get(key), Mapping)), checkpoint)
    if not all(isinstance(key, str) for key in state):
        return {}
    for prefix in _WRAPPERS * 2:  # in any order
        if all(key.startswith(prefix) for key in state) and not all(key.startswith(prefix) for key in own):
            state = {key.removeprefix(prefix): value for key, value in state.items()}
    return state


def _flattened(state: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in state.items():
        if isinstance(value, Mapping) and not str(key).endswith("_extra_state"):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _fits_by_prefix(wanted: State, flat: State) -> dict[str, tuple[int, int]]:
    """The prefixes with most of the `wanted` weights under them, with how many entries fit in shape, and in name."""
    found = defaultdict[str, list[str]](list)
    for key in flat:
        for start in (0, *[index + 1 for index, letter in enumerate(key) if letter in "._"]):
            if key[start:] in wanted:
                found[key[:start]].append(key[start:])
    weights = {key for key in wanted if "_quant." not in key} or set(wanted)

    def fit(prefix: str, keys: list[str]) -> tuple[int, int]:
        alike = (getattr(flat[prefix + key], "shape", ()) == getattr(wanted[key], "shape", ()) for key in keys)
        return sum(alike), len(keys)

    return {
        prefix: fit(prefix, keys)
        for prefix, keys in found.items()
        if 2 * len(weights.intersection(keys)) > len(weights)
    }
