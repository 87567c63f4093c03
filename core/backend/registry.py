"""A target's handlers, placeholders and transforms: its manager's own, and those that plugins add."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from core.backend.discovery import installed_plugins
from core.backend.handler import BaseHandler, handled_by
from core.backend.site import Site
from core.errors import PluginError


class Registry:
    def __init__(self, manager: type[Any]) -> None:
        self._manager = manager
        self._plugins = installed_plugins()
        self._handlers: dict[Any, dict[type[BaseHandler], str]] = {}
        own = [(handler, self._origin()) for handler in manager.handlers]
        for handler, origin in own + self.added("core_handlers", "handlers"):
            if not (
                isinstance(handler, type) and issubclass(handler, BaseHandler) and all(handled_by(handler) or [None])
            ):
                remedy = "Register subclasses of BaseHandler that set `handled_layer`."
                raise PluginError(f"{handler!r} is not a handler.", remedy, origin)
            for layer in handled_by(handler):
                self._handlers.setdefault(layer, {})[handler] = origin

    def added(self, hook: str, attribute: str) -> list[tuple[Any, str]]:
        """What plugins register for the target, each with its distribution.

        What a manager class lists itself is not added again, even where a subclass has dropped it from the list.
        """
        listed = [item for cls in self._manager.__mro__ for item in vars(cls).get(attribute, ())]
        answers = [(plugin.ask(hook, target=self._manager.name), plugin.distribution) for plugin in self._plugins]
        return [(item, origin) for items, origin in answers for item in items if item not in listed]

    @property
    def handled_classes(self) -> tuple[type, ...]:
        return tuple(layer for layer in self._handlers if isinstance(layer, type) and layer is not nn.Module)

    def handler_for(self, site: Site, candidates: Sequence[Any]) -> tuple[type[BaseHandler], Any] | None:
        """The handler of the first of `candidates` that has one, and that candidate."""
        for candidate in candidates:
            rivals = self._handlers.get(candidate, {})
            # Within one distribution, a handler replaces the one that it subclasses.
            left = {
                handler: origin
                for handler, origin in rivals.items()
                if not any(
                    other is not handler and issubclass(other, handler) and by == origin for other, by in rivals.items()
                )
            }
            if len(left) > 1:
                names = " and ".join(f"{handler.__name__} from {origin}" for handler, origin in left.items())
                remedy = "Uninstall one of them, or let one handle a subclass of the layer."
                raise PluginError(f"{names} both handle {candidate.__name__}.", remedy, site.name)
            if left:
                return next(iter(left)), candidate
        return None

    def _origin(self) -> str:
        for plugin in self._plugins:
            try:
                if self._manager in plugin.ask("core_managers"):
                    return plugin.distribution
            except PluginError:  # reported when that plugin's own target is asked for
                continue
        return str(self._manager.__module__)
