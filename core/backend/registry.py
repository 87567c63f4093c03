"""A target's handlers, placeholders and transforms: its manager's own, and those that plugins add."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from core.backend.discovery import Plugin, installed_plugins
from core.backend.handler import BaseHandler, handled_by
from core.errors import PluginError
from core.graph.sites.site import Site

_LISTS = {"core_handlers": "handlers", "core_placeholders": "placeholders", "core_transforms": "model_transforms"}


class Registry:
    """What one export can draw on.

    Attributes:
        added: For each hook, what plugins register for the target, each with its distribution.
        failures: Other plugins that are broken. They might have added something, but do not stop the target.
    """

    def __init__(self, manager: type[Any]) -> None:
        self.added: dict[str, list[tuple[Any, str]]] = {hook: [] for hook in _LISTS}
        self.failures: list[PluginError] = []
        home = manager.__module__
        for name in _LISTS.values():
            if not isinstance(listed := getattr(manager, name, ()), Sequence):
                raise PluginError(f"its `{name}` is {listed!r}.", "Set it to a tuple or a list.", manager.__name__)
        for plugin in installed_plugins():
            is_home = False
            try:
                if is_home := manager in plugin.ask("core_managers"):
                    home = plugin.distribution
                self._add(plugin, manager)
            except PluginError as failure:
                if is_home:
                    raise
                self.failures.append(failure)
        self._handlers: dict[Any, dict[type[BaseHandler], str]] = {}
        own = [(_checked(handler, home), home) for handler in manager.handlers]
        for handler, origin in own + self.added["core_handlers"]:
            for layer in handled_by(handler):
                self._handlers.setdefault(layer, {})[handler] = origin

    def _add(self, plugin: Plugin, manager: type[Any]) -> None:
        answers = {hook: plugin.ask(hook, target=manager.name) for hook in _LISTS}
        for handler in answers["core_handlers"]:
            _checked(handler, plugin.distribution)
        for hook, items in answers.items():
            # What a manager class lists itself is not added again, even where a subclass has dropped it.
            listed = [item for cls in manager.__mro__ for item in vars(cls).get(_LISTS[hook], ())]
            self.added[hook] += [(item, plugin.distribution) for item in items if item not in listed]

    @property
    def handled_classes(self) -> tuple[type, ...]:
        return tuple(layer for layer in self._handlers if isinstance(layer, type) and layer is not nn.Module)

    def handler_for(self, site: Site, candidates: Sequence[Any]) -> tuple[type[BaseHandler], Any] | None:
        """The handler of the first of `candidates` that has one, and that candidate."""
        for candidate in candidates:
            rivals = self._handlers.get(candidate, {})
            # Within one distribution, a handler replaces the one that it subclasses.
            replaced = {(base, origin) for handler, origin in rivals.items() for base in handler.__mro__[1:]}
            left = {handler: origin for handler, origin in rivals.items() if (handler, origin) not in replaced}
            left = {handler: left[handler] for handler in left if candidate not in handler.gives_way_for} or left
            if len(left) > 1:
                names = " and ".join(f"{handler.__name__} from {origin}" for handler, origin in left.items())
                remedy = "Uninstall one of them, or let one handle a subclass of the layer."
                raise PluginError(f"{names} both handle {candidate.__name__}.", remedy, site.name)
            if left:
                return next(iter(left)), candidate
        return None


def _checked(handler: Any, origin: str) -> type[BaseHandler]:
    if not (isinstance(handler, type) and issubclass(handler, BaseHandler) and handled_by(handler)):
        remedy = "Register subclasses of BaseHandler that set `handled_layer`."
        raise PluginError(f"{handler!r} is not a handler.", remedy, origin)
    return handler
