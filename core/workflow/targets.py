"""The installed targets, by name."""

import difflib
from collections.abc import Mapping

from core.backend import BaseManager
from core.backend.discovery import Plugin, installed_plugins
from core.errors import PluginError, warn

Target = str | type[BaseManager]

_HOW_TO_GET = (
    "Each target is a package of its own. Install one with `pip install PATH`, where PATH is a folder under plugins/ "
    "in the core-quant repository, or install your vendor's plugin."
)


def targets() -> Mapping[str, type[BaseManager]]:
    """The manager class of each installed target. One that is broken or in conflict is left out, with a warning."""
    managers, failures = _survey()
    for failure in failures.values():
        warn(failure.cause, failure.remedy, failure.layer)
    return managers


def in_installed_case(name: str) -> str:
    """The target's name as it is installed, for one that was typed in any letter case."""
    names = [each for found in _survey() for each in found]
    return name if name in names else next((each for each in names if each.casefold() == name.casefold()), name)


def manager_for(target: Target) -> type[BaseManager]:
    if isinstance(target, type) and issubclass(target, BaseManager):
        return target
    if not isinstance(target, str):
        raise PluginError(f"the target cannot be a {type(target).__name__}.", "Pass a name from `core.targets()`.")
    managers, failures = _survey()
    if target in managers:
        return managers[target]
    if target in failures:
        raise failures[target]
    installed = f"The installed targets are: {', '.join(managers)}." if managers else "No target is installed."
    broken = "".join(f" {failure.layer} could not be used: {failure.cause}" for failure in failures.values())
    guess = "".join(f"Did you mean '{name}'? " for name in difflib.get_close_matches(target.lower(), managers, n=1))
    raise PluginError(f"there is no target '{target}'. {installed}{broken}", guess + _HOW_TO_GET)


def _survey() -> tuple[dict[str, type[BaseManager]], dict[str, PluginError]]:
    """The usable targets, and the failures by the name of their target or, where that is unknown, their entry point."""
    offers: dict[str, dict[type[BaseManager], str]] = {}
    failures: dict[str, PluginError] = {}
    for plugin in installed_plugins():
        try:
            for manager in _managers_of(plugin):
                offers.setdefault(manager.name, {})[manager] = plugin.distribution
        except PluginError as failure:
            failures[plugin.name] = failure
    for name, rivals in offers.items():
        if len(rivals) > 1:
            cause = f"{' and '.join(rivals.values())} both offer a target named '{name}'."
            failures[name] = PluginError(cause, "Uninstall one of them.")
    return {name: next(iter(rivals)) for name, rivals in sorted(offers.items()) if len(rivals) == 1}, failures


def _managers_of(plugin: Plugin) -> list[type[BaseManager]]:
    managers = plugin.ask("core_managers")
    for manager in managers:
        if not (isinstance(manager, type) and issubclass(manager, BaseManager) and manager.name):
            remedy = "`core_managers` must return subclasses of BaseManager that set `name`."
            raise PluginError(f"{manager!r} is not a manager.", remedy, plugin.distribution)
    return managers
