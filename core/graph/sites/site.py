"""One call in a traced model, as a handler sees it."""

from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor, fx, nn

from core.graph.inputs import unique
from core.graph.recording.execution import Values, arguments, evaluate, execute
from core.graph.recording.trace import Trace
from core.nn import QuantActivation, QuantLayer
from core.nn.activation import ActivationLayer
from core.tensor import Grid, QuantTensor
from core.tensor.nesting import leaves, map_leaves
from core.tensor.quant_tensor import exact, grid_of


@attrs.define(eq=False, kw_only=True, repr=False)
class Site:
    """One call of a layer or a torch function. A layer called twice is two sites.

    A layer's `input_quant` and `output_quant` are sites of their own, before and after it, whose `layer` is a
    QuantIdentity. The layer's own site has both set to None.

    Attributes:
        name: The layer's path in the model. For a function, the path of the module that calls it, and its name.
        part: "input_quant" or "output_quant" on such a site, else None.
        key: A name that no other site has, for naming things in the file.
        layer: A copy of the layer, in eval mode, or None for a function.
        function: The torch function or unbound Tensor method, or None for a layer.
        args: The call's arguments on the example. A tensor that depends on the model's inputs is on the meta device.
        kwargs: The same for its keywords.
        input_grids: The grid of each tensor argument, or None where it lies on none.
        output_grid: The same for the result.
        input_shapes: The shape of each tensor argument, on the example.
        output_shape: The same for the result; None if that is not one tensor.
        producers: The site that gives each tensor argument; None for an input of the model or a constant.
        input_names: The name of each tensor argument that is an input of the model; None for the others.
        constants: The value of each tensor argument that does not depend on the model's inputs; None for the others.
        users: The sites that read the result.
        is_output: Whether the model returns the result.
        quantizes: Whether the site rounds its result to `output_grid`, rather than computing one that lies on it.
        debug_names: The names under which `enable_debug` records the result.
    """

    name: str
    part: str | None
    key: str
    layer: nn.Module | None
    function: Callable[..., Any] | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    input_grids: tuple[Grid | None, ...]
    output_grid: Grid | None
    input_shapes: tuple[torch.Size, ...]
    output_shape: torch.Size | None
    producers: tuple["Site | None", ...]
    input_names: tuple[str | None, ...]
    constants: tuple[Tensor | None, ...]
    users: tuple["Site", ...] = ()
    is_output: bool
    quantizes: bool
    debug_names: tuple[str, ...]
    # Whether each element of the result is an element of the input, or a constant, so that nothing is rounded.
    _selects: bool = attrs.field(alias="selects")

    @property
    def next(self) -> "Site | None":
        """The one site that reads the result, if nothing else needs it."""
        return self.users[0] if len(self.users) == 1 and not self.is_output else None

    def call(self, *tensors: Tensor) -> Any:
        """What the model computes here, given a tensor of real values for each argument that is not a constant."""
        given = iter(tensors)
        args, kwargs = map_leaves(
            lambda x: next(given) if isinstance(x, Tensor) and x.is_meta else x, (self.args, self.kwargs)
        )
        return self._call_with(args, kwargs)

    def _call_with(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        grids = iter(self.input_grids)

        def on_its_grid(x: Any) -> Any:
            grid = next(grids) if isinstance(x, Tensor) else None
            return QuantTensor(x, grid) if grid is not None and isinstance(self.layer, QuantLayer) else x

        function = self.function if self.layer is None else self.layer
        assert function is not None
        args, kwargs = map_leaves(on_its_grid, (args, kwargs))
        return map_leaves(exact, function(*args, **kwargs))

    def __repr__(self) -> str:
        return f"Site({self.key})"


def find_sites(trace: Trace) -> dict[fx.Node, Site]:
    """The site of each node that computes tensors, in order. Arithmetic on sizes has none."""
    values = execute(trace.graph, trace.example.cloned().tensors)
    sites: dict[fx.Node, Site] = {}
    keys: set[str] = set()
    varying: set[fx.Node] = set()
    outlines: Values = {}
    for node, value in values.items():
        if node.op == "placeholder" or varying.intersection(node.all_input_nodes):
            varying.add(node)
        outlines[node] = map_leaves(_shape_only if node in varying else exact, value)
        if not node.op.startswith("call") or not any(map(_is_tensor, leaves(value))):
            continue
        sources = [x for x in leaves((node.args, node.kwargs)) if isinstance(x, fx.Node)]
        tensors = [source for source in sources if _is_tensor(values[source])]
        layer, part = node.meta.get("layer"), node.meta.get("part")
        args, kwargs = arguments(node, outlines)
        sites[node] = site = Site(
            name=node.meta["name"],
            part=part,
            key=unique(".".join(filter(None, [node.meta["name"], part])), keys),
            layer=layer,
            function=node.target if callable(node.target) else None,
            args=args,
            kwargs=kwargs,
            input_grids=tuple(grid_of(values[source]) for source in tensors),
            output_grid=grid_of(value),
            input_shapes=tuple(values[source].shape for source in tensors),
            output_shape=value.shape if _is_tensor(value) else None,
            producers=tuple(sites.get(source) for source in tensors),
            input_names=tuple(source.meta["name"] if source.op == "placeholder" else None for source in tensors),
            constants=tuple(None if source in varying else outlines[source] for source in tensors),
            is_output=any(user.op == "output" for user in node.users),
            quantizes=isinstance(layer, ActivationLayer) and layer.act_quant is not None,
            debug_names=node.meta.get("marks", ()),
            selects=len(tensors) == 1 and _selects(node, tensors[0], values),
        )
        for source in node.all_input_nodes:
            if source in sites:
                sites[source].users += (site,)
    return sites


def unrounded(node: fx.Node, values: Values) -> Any:
    """A node's value before its quantizer, if it has one."""
    layer = node.meta.get("layer")
    if isinstance(layer, ActivationLayer):
        return layer.activate(arguments(node, values)[0][0])
    return evaluate(node, values)


def _is_tensor(value: Any) -> bool:
    return isinstance(exact(value), Tensor)


def _shape_only(value: Any) -> Any:
    return exact(value).to("meta") if _is_tensor(value) else value


def _selects(node: fx.Node, source: fx.Node, values: Values) -> bool:
    """Asks QuantTensor's rules: such an operation hands on whatever grid it is given."""
    layer = node.meta.get("layer")
    function = layer.module if isinstance(layer, QuantActivation) else layer
    if isinstance(function, nn.Hardtanh | nn.ReLU | nn.Identity):
        return True
    if layer is not None and (isinstance(layer, ActivationLayer) or next(layer.parameters(), None) is not None):
        return False
    marker = Grid(scale=torch.ones(()), bits=8)
    local = {needed: values[needed] for needed in node.all_input_nodes}
    local[source] = QuantTensor(exact(values[source]), marker)
    return grid_of(evaluate(node, local)) is marker
