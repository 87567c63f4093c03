"""Saves a model's integers, for code or hardware of the user's own."""

import inspect
import itertools
import json
import math
import operator
from typing import Any

import torch
from torch import Tensor, fx, nn

from core._files import PathLike, require_writable, write_whole
from core._torch import Conv
from core.errors import UnsupportedError, grouped_warnings, warn
from core.graph.isolation import isolated
from core.graph.notes import notes
from core.graph.recording.execution import Values, evaluate, execute, output_nodes
from core.graph.recording.recorder import function_name
from core.graph.sites.preparation import described
from core.graph.sites.site import Site, layer_tensors
from core.nn.conv_transpose import output_padding_for
from core.quant import Quantizer
from core.tensor import QuantTensor
from core.tensor.nesting import leaves, map_leaves
from core.tensor.quant_tensor import is_tensor, plain

FORMAT_VERSION = 1
_TYPES = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
_EXACT_STEPS = 1 << 22  # beyond this, a float32 sum may be a step off


def save_integers(model: nn.Module, example: Any, path: PathLike) -> None:
    """Writes each call's integer weights, biases, scales and zero points, and its inputs and result, as safetensors.

    The metadata entry `core-quant` describes the calls in order, as JSON. The file is written whole or not at all.
    It warns of sums beyond 2^22 steps, where float32 may be a step off.

    Args:
        model: A trained or calibrated float32 model. It is left as it was.
        example: As for `export`. It gives the test vectors.
        path: Where to save the file.
    """
    from safetensors.torch import save

    require_writable(path)
    with grouped_warnings(), isolated():
        prepared = described(model, example, provisional=False)
        trace, file, calls = prepared.trace, _File(), []

        def step(node: fx.Node, values: Values) -> Any:
            value = evaluate(node, values)
            if node in prepared.sites:
                calls.append(_call(file, node, prepared.sites[node], values | {node: value}, names))
            return value

        execution = execute(trace.graph, trace.example.cloned().tensors, step)
        names: Values = {node: file.add(f"inputs/{notes(node).name}", x) for node, x in execution.values.items()}
        values = execution.run()
        results = zip(trace.outputs.names, output_nodes(trace.graph), strict=True)
        outputs = {file.add(f"outputs/{name}", plain(values[node])): names.get(node) for name, node in results}
    header = {"version": FORMAT_VERSION, "calls": calls, "outputs": outputs, "formats": file.formats}
    write_whole(path, save(file.tensors, {"core-quant": json.dumps(header, allow_nan=False)}))


class _File:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.formats: dict[str, dict[str, Any]] = {}

    def add(self, key: str, value: Tensor | QuantTensor) -> str:
        """A tensor on a grid is stored as its codes, with its scale and its zero point beside it."""
        if key in self.tensors:
            raise UnsupportedError("two tensors would have this name in the file.", "Rename the layer.", key)
        if isinstance(value, Tensor):
            self.tensors[key] = value.detach().clone(memory_format=torch.contiguous_format)
            return key
        if not value.grid.is_integer and value.grid.minifloat is None:
            cause = f"it is {value.grid.name}, and the file holds only integers and minifloats times a scale."
            raise UnsupportedError(cause, "Quantize it with `Int`, `Float`, `Binary` or `Ternary`.", key)
        if value.value.isnan().any():
            raise UnsupportedError("it holds NaN, which has no code.", "Pass an example without NaN.", key)
        grid, codes = value.grid, value.codes()
        dtype = next(x for x in _TYPES if torch.iinfo(x).min <= grid.min_code and grid.max_code <= torch.iinfo(x).max)
        if key.endswith(".output") and (codes - value.zero_point).abs().ge(_EXACT_STEPS).any():
            cause = "its codes pass 2**22, where the model's float32 arithmetic can be some steps from the exact sum."
            warn(cause, "Compare with a tolerance there, or use fewer bits.", key)
        self.add(f"{key}_scale", grid.compact(value.scale))
        self.add(f"{key}_zero_point", grid.compact(value.zero_point).to(dtype))
        options = ("kind", "bits", "signed", "min_code", "max_code", "rounding", "shift")
        self.formats[key] = {option: getattr(grid, option) for option in options}
        later = {"minifloat": grid.minifloat and grid.minifloat._asdict(), "block": grid.block, "dynamic": grid.dynamic}
        later["overflow"] = None if grid.overflow == "saturate" else grid.overflow
        self.formats[key] |= {option: value for option, value in later.items() if value is not None}
        return self.add(key, codes.to(dtype))


def _call(file: _File, node: fx.Node, site: Site, values: Values, names: dict[fx.Node, Any]) -> dict[str, Any]:
    """Stores a call's tensors, and describes it. `names` has each node's keys, arranged as its value is."""
    key, layer, origins = site.key, site.layer, []

    def store_input(x: Any) -> Any:
        if not isinstance(x, fx.Node):
            return x
        if not is_tensor(values[x]):
            return names.get(x, values[x])
        origins.append(names.get(x))
        return {"tensor": file.add(f"{key}.{_numbered('input', len(origins) - 1)}", values[x])}

    arguments = map_leaves(store_input, {"args": node.args, **node.kwargs})
    keys = (f"{key}.{_numbered('output', number)}" for number in itertools.count())
    names[node] = map_leaves(lambda x: file.add(next(keys), x) if is_tensor(x) else None, values[node])
    if node.target is operator.getitem and not origins:  # a part of what a call such as `split` gave
        origins += leaves(arguments["args"][0][arguments["args"][1]])
    described = {"name": key, "path": site.name, "sources": origins, "quantizes": site.quantizes}
    if layer is None:
        assert site.function is not None
        return described | {"type": function_name(site.function).strip("_"), "options": _as_json(arguments)}
    state = layer_tensors(site)
    quantizers = tuple(f"{name}." for name, child in layer.named_modules() if isinstance(child, Quantizer))
    for name, tensor in (layer.state_dict() | state).items():
        if is_tensor(tensor) and not name.startswith(quantizers):
            file.add(f"{key}.{name}", tensor)
    options = {name: x for name, x in vars(layer).items() if _is_option(name, x)}
    return described | {"type": type(layer).__name__, "options": _as_json(options | _options_of_call(site, layer))}


def _options_of_call(site: Site, layer: nn.Module) -> dict[str, Any]:
    """They overrule the layer's, as a `dim` for QuantCat or an `output_size` for a transposed convolution does."""
    given = inspect.signature(layer.forward).bind(*site.args, **site.kwargs).arguments
    options = {name: x for name, x in given.items() if leaves(x) and _is_option(name, x)}
    if isinstance(layer, Conv) and "output_size" in options:
        options["output_padding"] = output_padding_for(layer, given["input"], options["output_size"])
    return options


def _numbered(name: str, index: int) -> str:
    return f"{name}_{index}" if index else name


def _as_json(value: Any) -> Any:
    """What strict JSON lacks becomes text, as "inf" and "torch.float32" do."""
    if isinstance(value, slice):
        return {"slice": _as_json([value.start, value.stop, value.step])}
    if isinstance(value, dict):
        return {name: _as_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    is_plain = value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else "..." if value is Ellipsis else str(value)


def _is_option(name: str, value: Any) -> bool:
    is_plain = all(isinstance(leaf, bool | int | float | str) for leaf in leaves(value))
    return is_plain and not name.startswith("_") and name not in ("training", "inplace", "return_quant_tensor")
