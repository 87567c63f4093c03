"""A recording of both modes, before code is generated from it."""

from collections.abc import Iterable

import attrs
from torch import fx

from core.graph.inputs import Inputs
from core.graph.runtime import if_given


@attrs.define(eq=False)
class Program:
    """A model's recording, in a form that can still be edited.

    Attributes:
        graph: As `modes` describes it.
        example: The inputs that it was recorded on.
        name: The model's class.
        held_modes: The modules whose mode `train` does not switch.
        reads_sizes: Whether any size reached Python.
        fixed_sizes: For an input's index and dimension, the line that ties the graph to its size.
        eval_only: Why training mode could not be recorded, if so.
        optional: The arguments that may be left out together. What depends on them is then skipped.
        suspect_sizes: Batch sizes on which the model may branch without leaving a guard.
    """

    graph: fx.Graph
    example: Inputs
    name: str
    held_modes: dict[str, bool]
    reads_sizes: bool
    fixed_sizes: dict[tuple[int, int], str] = attrs.field(factory=dict)
    eval_only: str | None = None
    optional: tuple[str, ...] = ()
    suspect_sizes: frozenset[int] = frozenset()


def dependents(sources: Iterable[fx.Node]) -> set[fx.Node]:
    """`sources`, and the nodes that need their values."""
    found = set(pending := list(sources))
    for node in pending:
        new = [user for user in node.users if user not in found and user.target is not if_given]
        found.update(new)
        pending += new
    return found
