"""The hooks that a plugin implements. They only register things; the core keeps the order of work."""

from collections.abc import Sequence
from typing import Any

import pluggy

PROJECT = "core"
ENTRY_POINT_GROUP = "core.plugins"

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def core_managers() -> Sequence[type] | None:
    """The BaseManager subclasses of the plugin's targets."""


@hookspec
def core_handlers(target: str) -> Sequence[type] | None:
    """BaseHandler subclasses for `target`, which may be another plugin's."""


@hookspec
def core_placeholders(target: str) -> Sequence[Any] | None:
    """The placeholder functions that the handlers for `target` call."""


@hookspec
def core_transforms(target: str) -> Sequence[Any] | None:
    """Transforms to run on what `target` has written."""


def hooks_for(*managers: Any) -> tuple[Any, ...]:
    """`core_managers`, `core_handlers`, `core_placeholders` and `core_transforms` for a plugin with these targets."""

    def listing(name: str) -> Any:
        return lambda target: [x for each in managers if each.name == target for x in getattr(each, name, ())]

    lists = map(listing, ("handlers", "placeholders", "model_transforms"))
    return tuple(map(hookimpl, (lambda: list(managers), *lists)))
