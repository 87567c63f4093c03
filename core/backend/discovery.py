"""Finds the installed plugins. One that was installed a moment ago is found too."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

import attrs
import pluggy
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from core.backend import hooks
from core.errors import PluginError
from core.graph.devices import cpu_by_default

_HOOKS = "core_managers, core_handlers(target), core_placeholders(target) and core_transforms(target)"


@attrs.frozen
class Plugin:
    name: str  # of its entry point
    distribution: str
    _relay: Any = None
    failure: PluginError | None = None  # why it could not be loaded

    def ask(self, hook: str, **arguments: Any) -> list[Any]:
        """What one of its hooks returns."""
        if self.failure is not None:
            raise self.failure
        try:
            return [item for answer in getattr(self._relay, hook)(**arguments) for item in answer]
        except Exception as error:
            remedy = f"The hook must return a list. Upgrade or uninstall {self.distribution}."
            raise PluginError(f"its hook `{hook}` failed: {error!r}.", remedy, self.distribution) from error


def installed_plugins() -> list[Plugin]:
    """The search is repeated whenever a folder on `sys.path` has changed, or a plugin was broken."""
    plugins = _search(tuple(map(_state_of, sys.path)))
    if any(plugin.failure for plugin in plugins):
        _search.cache_clear()
    return list(plugins)


def _state_of(folder: str) -> Any:
    with contextlib.suppress(OSError):
        return os.path.abspath(folder), os.stat(folder or ".").st_mtime_ns, *os.listdir(folder or ".")
    return folder


@functools.lru_cache(1)
def _search(state: Any) -> tuple[Plugin, ...]:
    with cpu_by_default():  # a plugin may make tensors as it is imported
        return tuple(_load_each())


def _load_each() -> Iterator[Plugin]:
    """Each plugin gets a pluggy manager of its own, so that a broken one stops no other."""
    import importlib_metadata

    entries = importlib_metadata.entry_points(group=hooks.ENTRY_POINT_GROUP)
    for entry in sorted(entries, key=lambda each: (each.name, each.value)):
        distribution = entry.dist.name if entry.dist else entry.module
        if unmet := _unmet_core_version(entry.dist):
            remedy = f"Install a core-quant that fits, or another release of {distribution}."
            yield Plugin(entry.name, distribution, failure=PluginError(unmet, remedy, distribution))
            continue
        manager = pluggy.PluginManager(hooks.PROJECT)
        manager.add_hookspecs(hooks)
        try:
            manager.register(entry.load(), name=entry.name)
            manager.check_pending()
        except pluggy.PluginValidationError as error:
            failure = PluginError(f"its hooks are not valid: {error}", f"The hooks are {_HOOKS}.", distribution)
        except Exception as error:
            remedy = f"Reinstall, upgrade or uninstall {distribution}."
            failure = PluginError(f"importing `{entry.value}` failed: {error!r}.", remedy, distribution)
            failure.__cause__ = error
        else:
            yield Plugin(entry.name, distribution, manager.hook)
            continue
        yield Plugin(entry.name, distribution, failure=failure)


def _unmet_core_version(distribution: Any) -> str | None:
    """pip only warns when an upgrade breaks another package's bounds, and such a plugin might fail in any way."""
    import importlib_metadata

    for line in (distribution and distribution.requires) or ():
        with contextlib.suppress(InvalidRequirement, importlib_metadata.PackageNotFoundError):
            needed = Requirement(line) if line.lower().startswith("core") else None
            if needed is None or canonicalize_name(needed.name) != "core-quant":
                continue
            found = importlib_metadata.version("core-quant")
            applies = needed.marker is None or needed.marker.evaluate({"extra": ""})
            if applies and not needed.specifier.contains(found, prereleases=True):
                return f"it needs core-quant{needed.specifier}, and {found} is installed."
    return None
