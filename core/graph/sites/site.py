"""One call in a traced model, as a handler sees it."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor, fx, nn

from core.graph.inputs import Inputs, unique
from core.graph.notes import notes
from core.graph.operations import as_layer, hands_on_grid
from core.graph.recording.execution import Values, arguments, evaluate, execute, input_nodes
from core.graph.recording.trace import Trace, record
from core.nn import QuantActivation, QuantLayer, WeightedLayer
from core.nn.activation import ActivationLayer
from core.nn.kernel import KERNEL
from core.nn.recurrence import Recurrence
from core.nn.resample import QuantResample
from core.quant import Quantizer
from core.quant.arithmetic import Arithmetic
from core.tensor import Grid, QuantTensor
from core.tensor.nesting import leaves, map_leaves
from core.tensor.quant_tensor import exact, grid_of, is_tensor


@attrs.define(eq=False, kw_only=True, repr=False)
class Site:
    """One call of a layer or a torch function. A layer called twice is two sites.

    A layer's `input_quant` and `output_quant` are sites of their own, before and after it, whose `layer` is a
    QuantIdentity. The layer's own site has both set to None.

    Attributes:
        name: The layer's path in the model. For a function, the path of the module that calls it, and its name.
        part: "input_quant", "other_quant" or "output_quant" on such a site, else None.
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
        selects: Whether each element of the result, before any quantizer, is one of the input's or a constant, as in
            a reshape, a max pool or a ReLU. Such a site rounds nothing.
        debug_names: The names under which `enable_debug` records the result.
        has_free_sizes: Whether `input_shapes` change with the export's `dynamic_axes`. Then rely on none of them.
        inner: For a `Recurrence`, by the name of each linear layer inside, the sites of one call of it, in order.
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
    selects: bool
    has_free_sizes: bool = False
    inner: dict[str, tuple["Site", ...]] = attrs.field(factory=dict)
    _held: dict[str, Any] | None = attrs.field(default=None, init=False)  # `layer_tensors`, while a handler prepares

    @property
    def next(self) -> "Site | None":
        """The one site that reads the result, if nothing else needs it."""
        return self.users[0] if len(self.users) == 1 and not self.is_output else None

    @property
    def weight(self) -> Any:
        """The weight that this call computes with: a QuantTensor if it is quantized, else a tensor or None."""
        return layer_tensors(self).get("weight")

    @property
    def bias(self) -> Any:
        """The same for the bias."""
        return layer_tensors(self).get("bias")

    @property
    def arithmetic(self) -> Arithmetic | None:
        """The target's arithmetic that this call computes with, or None if it computes on real values."""
        kernel = None if self.layer is None else vars(self.layer).get(KERNEL)
        if kernel is None or len(kernel.inputs) != len(self.input_shapes):
            return None
        empty = [torch.empty(shape, device="meta") for shape in self.input_shapes]
        inputs = [x if grid is None else QuantTensor(x, grid) for x, grid in zip(empty, self.input_grids, strict=True)]
        weight = [self.weight] if isinstance(self.layer, WeightedLayer) else []
        asked = self.layer.module if isinstance(self.layer, QuantActivation | QuantResample) else self.layer
        return kernel.arithmetic if kernel.grids(asked, inputs, *weight) else None

    @property
    def operation(self) -> Any:
        """What it computes before any quantizer: a layer if there is one, else a function.

        That is the `module` of a QuantActivation or a QuantResample, or the site's layer. For a call such as `F.relu`,
        `clamp`, `F.max_pool2d` or a mean over an image, it is a new torch layer with the call's options.
        """
        if isinstance(self.layer, QuantActivation | QuantResample):
            return as_layer(self.layer.module, (None,), {}, 0) or self.layer.module
        if self.layer is not None:
            return self.layer
        rank = len(self.input_shapes[0]) if self.input_shapes else 0
        return as_layer(self.function, self.args, self.kwargs, rank) or self.function

    def is_a(self, *kinds: Any) -> bool:
        """Whether it calls one of these torch functions, or a layer of one of these classes."""
        return self.function in kinds if self.layer is None else any(cls in kinds for cls in type(self.layer).__mro__)

    def call(self, *tensors: Tensor) -> Any:
        """What the model computes here, given a tensor of real values for each argument that is not a constant."""
        given = iter(tensors)
        call = self.args, self.kwargs
        args, kwargs = map_leaves(lambda x: next(given) if isinstance(x, Tensor) and x.is_meta else x, call)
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


def layer_tensors(site: Site) -> dict[str, Any]:
    """By name, the weights and biases that a site's layer computes with."""
    layer: Any = site.layer
    if site._held is not None:
        return site._held
    stated = layer.quant_constants(next(iter(site.input_grids), None)) if isinstance(layer, QuantLayer) else None
    own = {name: x for name in ("weight", "bias") if isinstance(x := getattr(layer, name, None), Tensor)}
    found: dict[str, Any] = own if stated is None else dict(stated)
    # A layer may call a quantizer of which it says nothing in any way, so that one is watched.
    slots = getattr(layer, "quantizer_slots", ("weight_quant", "bias_quant"))
    names = [slot.removesuffix("_quant") for slot in slots if isinstance(getattr(layer, slot, None), Quantizer)]
    names = [name for name in names if name in ("weight", "bias") or isinstance(getattr(layer, name, None), Tensor)]
    if stated is not None:
        names = [name for name in names if name not in (*stated, "weight", "bias")]
    with contextlib.ExitStack() as hooks:
        for name in names:
            note = functools.partial(lambda name, _, __, result: found.update({name: result}), name)
            hooks.enter_context(getattr(layer, f"{name}_quant").register_forward_hook(note))
        if names:
            varying = [x for x in leaves((site.args, site.kwargs)) if isinstance(x, Tensor) and x.is_meta]
            site.call(*[torch.zeros_like(x, device="cpu") for x in varying])
    return found


def find_sites(trace: Trace) -> tuple[dict[fx.Node, Site], list[Any]]:
    """The site of each node that computes tensors, in order, and the outputs. Arithmetic on sizes has no site."""
    sites: dict[fx.Node, Site] = {}
    keys: set[str] = set()
    outlines: Values = dict(zip(input_nodes(trace.graph), map(_shape_only, trace.example.tensors), strict=True))
    varying = set(outlines)

    def describe(node: fx.Node, values: Values) -> Any:
        value, (name, layer, part) = evaluate(node, values), (notes(node).name, notes(node).layer, notes(node).part)
        if varying.intersection(node.all_input_nodes):
            varying.add(node)
        outlines[node] = map_leaves(_shape_only if node in varying else exact, value)
        if not node.op.startswith("call") or not any(map(is_tensor, leaves(value))):
            return value
        tensors = [x for x in leaves((node.args, node.kwargs)) if isinstance(x, fx.Node) and is_tensor(values[x])]
        args, kwargs = arguments(node, outlines)
        sites[node] = site = Site(
            name=name,
            part=part,
            key=unique(f"{name}.{part}" if part else name, keys),
            layer=layer,
            function=node.target if callable(node.target) else None,
            args=args,
            kwargs=kwargs,
            input_grids=tuple(grid_of(values[source]) for source in tensors),
            output_grid=grid_of(value),
            input_shapes=tuple(values[source].shape for source in tensors),
            output_shape=value.shape if is_tensor(value) else None,
            producers=tuple(sites.get(source) for source in tensors),
            input_names=tuple(notes(source).name if source.op == "placeholder" else None for source in tensors),
            constants=tuple(None if source in varying else outlines[source] for source in tensors),
            is_output=any(user.op == "output" for user in node.users),
            quantizes=isinstance(layer, ActivationLayer) and layer.act_quant is not None,
            debug_names=notes(node).marks,
            selects=len(tensors) == 1 and _selects(node, tensors[0], values),
        )
        if isinstance(layer, Recurrence):
            site.inner = {part: _inner_sites(f"{name}.{part}", child, keys) for part, child in layer.named_children()}
        for source in node.all_input_nodes:
            if source in sites:
                sites[source].users += (site,)
        return value

    return sites, execute(trace.graph, trace.example.cloned().tensors, describe).outputs()


def _inner_sites(path: str, linear: Any, keys: set[str]) -> tuple[Site, ...]:
    sites = find_sites(record(linear, Inputs.of_example(linear, torch.zeros(2, linear.in_features))))[0].values()
    for site in sites:
        site.name, site.key = path, unique(f"{path}.{site.part}" if site.part else path, keys)
    return tuple(sites)


def unrounded(node: fx.Node, values: Values) -> Any:
    """A node's value before its quantizer, if it has one."""
    layer = notes(node).layer
    if isinstance(layer, ActivationLayer):
        return layer._activated(arguments(node, values)[0][0])
    return evaluate(node, values)


def _shape_only(value: Any) -> Any:
    return exact(value).to("meta") if is_tensor(value) else value


def _selects(node: fx.Node, source: fx.Node, values: Values) -> bool:
    layer = notes(node).layer
    if isinstance(layer.module if isinstance(layer, QuantActivation) else layer, nn.Hardtanh | nn.ReLU | nn.Identity):
        return True
    if layer is not None and (
        isinstance(layer, ActivationLayer | QuantResample) or any(True for _ in layer.parameters())
    ):
        return False
    return hands_on_grid(lambda x: evaluate(node, values | {source: x}), values[source])
