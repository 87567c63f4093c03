"""What the core knows about a node of a recorded graph."""

from typing import Any

import attrs
import torch
from torch import fx

_KEY = "core"


@attrs.define(eq=False, kw_only=True)
class Notes:
    # From the recording.
    name: str = ""  # for users. Arithmetic on sizes has none
    scope: str | None = None  # the path of the module that was running
    line: str | None = None  # of the model's code
    layer: Any = None  # the module that a `call_module` node calls
    part: str | None = None  # the slot of a quantizer that was split off from its layer
    value: Any = None  # that of a constant
    is_state: bool = False  # whether a constant is a parameter or a buffer
    is_parameter: bool = False
    is_size: bool = False  # whether it reads a tensor's size
    restored_dim: int | None = None  # it stands for this dimension's size, which the model took through `len`
    marks: tuple[str, ...] = ()  # the names under which `enable_debug` records it
    turn: int = 0  # which of its layer's calls it is, from 1. Only `ptq` counts them
    # From joining both modes.
    has_effect: bool = False  # whether it must stay even if nothing reads it
    only_when: bool | None = None  # the value of `training` at which it runs, if only one mode has it
    flag: str = ""  # the path of the module whose mode decides that
    is_waived: bool = False  # whether a guard passes for any batch of one
    # From `quantize`, about eval mode.
    is_float: bool = False  # whether the result is one floating-point tensor
    shape: torch.Size = attrs.field(factory=torch.Size)  # that tensor's
    varies: bool = False  # whether it depends on the inputs' values. If not, `value` is set
    selects: bool = False  # whether the result lies on whatever grid its first argument does
    is_unsigned: bool = False  # whether it is never negative


def notes(node: Any) -> Notes:
    """The node's record, which starts empty."""
    if _KEY not in node.meta:
        node.meta[_KEY] = Notes()
    return node.meta[_KEY]  # type: ignore[no-any-return]


def annotate(node: fx.Node, like: fx.Node | None = None, **changes: Any) -> fx.Node:
    """Gives the node a copy of its own record, or of that of `like`, with these changes. Returns the node."""
    node.meta[_KEY] = attrs.evolve(notes(like or node), **changes)
    return node


def origin_of(node: fx.Node) -> dict[str, Any]:
    """The part of the record that a traced model keeps and pickles."""
    return {key: value for key in ("scope", "line") if (value := getattr(notes(node), key)) is not None}
