"""A recording of both modes, before code is generated from it."""

import attrs
from torch import fx

from core.graph.inputs import Inputs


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
    """

    graph: fx.Graph
    example: Inputs
    name: str
    held_modes: dict[str, bool]
    reads_sizes: bool
    fixed_sizes: dict[tuple[int, int], str] = attrs.field(factory=dict)
    eval_only: str | None = None
