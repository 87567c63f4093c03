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
