"""What stands in for a site in the exported model."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal

from torch import nn

from core.backend.report import Problem
from core.errors import PluginError
from core.graph.recording.recorder import run
from core.graph.sites.site import Site


class BaseHandler(nn.Module, ABC):
    """Computes one site as the target does. A new instance, made without arguments, serves each site.

    `forward` gets the call's arguments as plain tensors of real values, and returns the same. A target whose file holds
    something else between layers, such as integers, overrides `decode` and sets `takes_encoded`.

    Attributes:
        handled_layer: A layer class, a torch function, or a tuple of these.
        grid_kinds: The values of `Grid.kind` that it can write, and which it can of `grouped`, `dynamic` and `wrapping`
            grids. A site that involves any other is refused before `prepare_for_export`. A subclass does not inherit
            this: a class that says nothing takes `int` and `binary`.
        gives_way_for: Those of its layers that another handler may take over. List the layers that a released target
            gains, since a plugin may have a handler for them already.
        takes_encoded: Whether `forward` gets what the handlers before it returned, without their `decode`.
        site: The site that this handler serves. It is set before `prepare_for_export`.
        manager: The manager of this export, which holds its options. It is set with `site`.
        absorbed: The sites after it that this handler computes too.
        inner: For each of `site.inner`, a module that computes it with the target's handlers.
    """

    handled_layer: ClassVar[Any] = ()
    grid_kinds: ClassVar[tuple[str, ...]] = ("int", "binary")
    gives_way_for: ClassVar[tuple[Any, ...]] = ()
    takes_encoded: bool = False
    site: Site
    manager: Any
    inner: nn.ModuleDict

    def __init__(self) -> None:
        super().__init__()
        self.absorbed: list[Site] = []
        self._problems: list[Problem] = []

    @property
    def last_site(self) -> Site:
        """The site whose result this handler gives."""
        return self.absorbed[-1] if self.absorbed else self.site

    @abstractmethod
    def prepare_for_export(self, site: Site) -> None:
        """Keeps what `forward` needs, and reports what the target cannot do through `error` and `warn`."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """By default, the model's own arithmetic for the site and those that it absorbs."""
        result = self.site._call_with(args, kwargs)
        for site in self.absorbed:
            result = site.call(result)
        return result

    def decode(self, result: Any) -> Any:
        """The real values that `forward`'s result stands for."""
        return result

    def absorb(self, site: Site) -> None:
        """Takes over `site`, which must be the `next` of the last site that this handler computes."""
        if self.last_site.next is not site or sum(constant is None for constant in site.constants) != 1:
            cause = f"{type(self).__name__} cannot absorb {site!r}: it is not the only reader, or has other inputs."
            remedy = "Absorb only `site.next`, if all its other arguments are constants."
            raise PluginError(cause, remedy, self.site.name)
        self.absorbed.append(site)

    @property
    def has_failed(self) -> bool:
        """Whether it has reported an error."""
        return any(problem.severity == "error" for problem in self._problems)

    def error(self, message: str, remedy: str, site: Site | None = None) -> None:
        """Reports that the target cannot compute its site, or the absorbed `site`. The export will not go ahead."""
        self._report(message, remedy, "error", site or self.site)

    def warn(self, message: str, remedy: str, site: Site | None = None) -> None:
        """Reports that the result is right, but not what a user would hope for."""
        self._report(message, remedy, "warning", site or self.site)

    def _report(self, message: str, remedy: str, severity: Literal["error", "warning"], site: Site) -> None:
        part = f"{site.part}: " if site.part else ""
        self._problems.append(Problem(site.name, part + message, remedy, severity))


class AsIsHandler(BaseHandler):
    """Leaves an ordinary torch layer or function as it is."""

    def prepare_for_export(self, site: Site) -> None:
        self.layer = site.layer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        function = self.site.function if self.layer is None else self.layer
        assert function is not None
        return run(function, args, kwargs)


class Chain(nn.ModuleList):
    """Handlers of which each reads the one before. It takes and gives real values."""

    def forward(self, x: Any) -> Any:
        before: Any = None
        for handler in self:
            x, before = handler(x if before is None or handler.takes_encoded else before.decode(x)), handler
        return before.decode(x)


def handled_by(handler: type[BaseHandler]) -> tuple[Any, ...]:
    layers = handler.handled_layer
    return tuple(layers) if isinstance(layers, tuple | list | set) else (layers,)
