"""Turns a lowered model into an ONNX graph, with a name on each site's result."""

import contextlib
import functools
import itertools
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch import Tensor, fx, nn

from core._torch import overriding, private
from core.backend.lowered import REWRITE_REMEDY, LoweredModel, Run, first_line
from core.backend.onnx.cleanup import simplify
from core.backend.onnx.debug import DebugMarker
from core.backend.onnx.direct import BATCH, OPSET, write_directly
from core.backend.onnx.handlers import ONNXBaseHandler, markers_on
from core.backend.onnx.stable import StableForms
from core.backend.placeholders import LISTENING
from core.errors import ConfigError, CoreError, UnsupportedError
from core.graph.isolation import quiet
from core.graph.notes import notes
from core.graph.randomness import never_rewound


def value_name(key: str) -> str:
    """The name, in the file, of a site's result."""
    return f"{key}/output"


def site_named_in(message: str, model: onnx.ModelProto) -> str:
    """The key of the site that wrote the first node which `message` names, or an empty string."""
    words = set(re.findall(r"[\w.]+", message))
    from_there = itertools.dropwhile(lambda node: node.name not in words, model.graph.node)
    suffix = value_name("")
    return next((out.removesuffix(suffix) for node in from_there for out in node.output if out.endswith(suffix)), "")


def export_graph(lowered: LoweredModel, options: dict[str, Any], debug_markers: bool) -> ir.Model:
    """`options` go to `torch.onnx.export`. Debug markers follow the outputs, so that no pass takes them for unused."""
    options = dict(options)
    input_names = _names(options, "input_names", lowered.input_names)
    output_names = _names(options, "output_names", lowered.output_names)
    if len({*input_names, *output_names}) < len(input_names) + len(output_names):
        raise ConfigError("two inputs or outputs have one name.", "Give each a name of its own.")
    keys: dict[str, None] = {}
    exposed = _Exposed(lowered, debug_markers, lambda results: keys.update(dict.fromkeys(results))).eval()
    is_plain = options == {"opset_version": OPSET, "optimize": False, "verbose": False}
    is_plain &= not any(lowered.free_sizes)
    model = write_directly(exposed, lowered.example, lowered.batched) if is_plain else None
    model = model or _through_torch(exposed, lowered, options)
    _name_values(model.graph, list(keys))
    simplify(model, input_names, output_names, root="lowered.")
    return model


def _through_torch(exposed: nn.Module, lowered: LoweredModel, options: dict[str, Any]) -> ir.Model:
    # The exporter takes a batch of 1 for a constant.
    pairs = zip(lowered.example, lowered.batched, strict=True)
    inputs = tuple(x[torch.arange(2) % len(x)] if batched else x.clone() for x, batched in pairs)
    if any(lowered.free_sizes):
        named = zip(lowered.batched, lowered.free_sizes, strict=True)
        options["dynamic_shapes"] = (tuple(({0: BATCH} if batched else {}) | free or None for batched, free in named),)
    elif any(lowered.batched):
        batch = torch.export.Dim(BATCH)
        options["dynamic_shapes"] = (tuple({0: batch} if batched else None for batched in lowered.batched),)
    try:
        with never_rewound(), quiet("torch.onnx", "onnxscript"), contextlib.ExitStack() as reuse:
            # torch lists its operators and builds their registry anew for each export, and adds a custom table to that.
            if lister := private("list_operators"):
                reuse.enter_context(overriding("list_operators", _cached(lister)))
            if "custom_translation_table" not in options and (build := private("onnx_registry")):
                reuse.enter_context(overriding("onnx_registry", staticmethod(_cached(build))))
            program = torch.onnx.export(exposed, (inputs,), dynamo=True, **options)
    except Exception as error:
        raise _explained(error, lowered) from error
    assert program is not None
    model: ir.Model = program.model
    _require_as_asked(model, lowered, options["opset_version"])
    return model


_cached = functools.cache(functools.cache)


class _Exposed(nn.Module):
    """Returns every site's result last, which is how they are found in the graph."""

    def __init__(self, lowered: LoweredModel, debug_markers: bool, note_keys: Callable[[Any], None]) -> None:
        super().__init__()
        self.lowered = lowered
        self.debug_markers, self._note_keys = debug_markers, note_keys

    def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:  # torch 2.9 cannot guard `*inputs`
        with contextlib.nullcontext() if LISTENING.get() else StableForms():
            run = Run(self.lowered, inputs)
        results = run.results()
        self._note_keys(results)
        return (*run.outputs(), *(self._markers(run) if self.debug_markers else ()), *results.values())

    def _markers(self, run: Run) -> Iterator[Tensor]:
        for node, value in run.values.items():
            handler = self.lowered._handler_at.get(node)
            if isinstance(handler, ONNXBaseHandler):
                args, kwargs = run.calls[node]
                yield from handler.attach_debug_info(value, *args, **kwargs)
            elif handler is not None:
                yield from markers_on(handler, value)
            elif node.op in ("placeholder", "get_attr"):
                yield from (DebugMarker(value, export_debug_name=name) for name in notes(node).marks)


def _names(options: dict[str, Any], option: str, defaults: Sequence[str]) -> list[str]:
    names = options.pop(option, None) or []
    if isinstance(names, str) or len(names) > len(defaults):
        raise ConfigError(f"`{option}` cannot be {names!r}.", f"Pass a list of up to {len(defaults)} names.")
    return [*names, *defaults[len(names) :]]


def _name_values(graph: ir.Graph, keys: list[str]) -> None:
    output_count = len(graph.outputs) - len(keys)
    results = list(graph.outputs)[output_count:]
    while len(graph.outputs) > output_count:
        graph.outputs.pop()
    for key, value in reversed(list(zip(keys, results, strict=True))):  # where sites share a value, the first names it
        if value.producer() is not None:
            value.name = value_name(key)


def _require_as_asked(model: ir.Model, lowered: LoweredModel, opset: int) -> None:
    """The exporter falls back on another opset, or on a fixed batch, without raising."""
    if model.opset_imports.get("") != opset:
        cause = f"the exporter cannot write this model at opset {opset}."
        raise ConfigError(cause, f"Pass `opset_version={model.opset_imports.get('')}`.")
    for value, batched in zip(model.graph.inputs, lowered.batched, strict=True):
        if batched and value.shape is not None and isinstance(value.shape[0], int):
            raise UnsupportedError("an operator in the model fixes the batch size.", "Pass `dynamic_batch=False`.")
    for value, free in zip(model.graph.inputs, lowered.free_sizes, strict=True):
        for name in (name for dim, name in free.items() if value.shape and isinstance(value.shape[dim], int)):
            raise UnsupportedError(f"an operator in the model fixes `{name}`.", "Leave it out of `dynamic_axes`.")


def _explained(error: BaseException, lowered: LoweredModel) -> CoreError:
    """The innermost cause, with the site whose node was being translated."""
    chain = [error]
    while chain[-1].__cause__ is not None and not isinstance(chain[-1], CoreError):
        chain.append(chain[-1].__cause__)
    if isinstance(chain[-1], CoreError):
        return chain[-1]
    frames = [frame for link in chain for frame, _ in traceback.walk_tb(link.__traceback__)]
    nodes = [frame.f_locals["node"] for frame in frames if isinstance(frame.f_locals.get("node"), fx.Node)]
    paths = {path for node in nodes[-1:] for path, _ in node.meta.get("nn_module_stack", {}).values()}
    called = [child for name, child in lowered.named_children() if f"lowered.{name}" in paths]
    name = next((handler.site.name for handler in lowered.handlers if handler in called), "")
    return UnsupportedError(f"torch cannot write it as ONNX: {first_line(chain[-1])}", REWRITE_REMEDY, name)
