"""The manager that ONNX targets subclass."""

import contextlib
import inspect
import os
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common
from torch import Tensor, nn

from core._files import PathLike
from core._options import is_whole, reject_unknown, suggestion
from core.backend.artifact import Artifact
from core.backend.lowered import LoweredModel, first_line
from core.backend.manager import BaseManager
from core.backend.onnx import external
from core.backend.onnx.cleanup import strip
from core.backend.onnx.debug import DebugMarker
from core.backend.onnx.direct import OPSET
from core.backend.onnx.execution import exposing, run_nodes
from core.backend.onnx.exporter import export_graph, site_named_in, value_name
from core.backend.placeholders import Placeholder
from core.backend.registry import Registry
from core.backend.steps import save
from core.errors import ConfigError, PluginError, UnsupportedError
from core.graph.sites.site import Site

_NAMED_PASSES = {
    "extract_constant_to_initializer": lambda: common.LiftConstantsToInitializersPass(True, size_limit=0),
    "eliminate_unused_initializer": common.RemoveUnusedNodesPass,
}
# The first data type of each IR version: FLOAT8E4M3FN, UINT4, FLOAT4E2M1, FLOAT8E8M0 and UINT2.
_TYPES_SINCE = ((17, 9), (21, 10), (23, 11), (24, 12), (25, 13))
_RESERVED = {"dynamo": "Leave it out.", "f": "Use `path`.", "args": "Use `example`.", "kwargs": "Use `example`."}
_RESERVED |= dict.fromkeys(
    ("dynamic_axes", "dynamic_shapes"), "Use `dynamic_batch`, or `dynamic_axes` with 'standard'."
)
_RESERVED |= dict.fromkeys(
    ("export_params", "external_data"), "The weights are in the file, or past 2 GB in `NAME.data`."
)


class ONNXBaseManager(BaseManager):
    """Writes ONNX. A graph with more than placeholders and plain operators goes through `torch.onnx.export`.

    Past 2 GB, the weights go to `NAME.data` beside the file. Options that the manager does not know go to torch.

    Attributes:
        opset_version: The default for the option of that name.
        onnx_passes: onnx-ir passes, or the names `extract_constant_to_initializer` and `eliminate_unused_initializer`.
            They run before `model_transforms`, which work on the `ModelProto`.
        placeholders: The placeholder functions whose bodies the default `run` executes. Plugins can add more.
        debug_markers: Whether `enable_debug` puts DebugMarker nodes into its files.
    """

    executor = "onnx's reference evaluator, with the placeholders' arithmetic"
    opset_version: ClassVar[int] = OPSET
    onnx_passes: Sequence[Any] = ()
    placeholders: ClassVar[Sequence[Placeholder]] = ()
    debug_markers: ClassVar[bool] = True

    def __init__(self, *, dynamic_batch: bool | None = None, **options: Any) -> None:
        super().__init__(dynamic_batch=dynamic_batch)
        for name in options.keys() & _RESERVED.keys():
            raise ConfigError(f"the option `{name}` cannot be used.", _RESERVED[name], f"target '{self.name}'")
        reject_unknown(f"target '{self.name}'", options, self.__option_names())
        self.solve_keep_initializers_as_inputs(options)
        self.solve_enable_onnx_checker(options)
        self.__initializers_as_inputs = options.pop("keep_initializers_as_inputs", False)
        self.__check_file = options.pop("enable_onnx_checker", True)
        opset = options.pop("opset_version", None) or self.opset_version
        if not is_whole(opset) or opset < OPSET:  # torch would write its own, and not say so
            raise ConfigError(f"torch cannot write opset {opset!r}.", f"Pass `opset_version={OPSET}` or later.")
        self.__options = {"opset_version": opset, "optimize": False, "verbose": False, **options}

    @classmethod
    def solve_keep_initializers_as_inputs(cls, export_kwargs: dict[str, Any]) -> None:
        """Fills in the target's default for this option, in place."""
        export_kwargs.setdefault("keep_initializers_as_inputs", False)

    @classmethod
    def solve_enable_onnx_checker(cls, export_kwargs: dict[str, Any]) -> None:
        """Fills in the target's default for this option, in place."""
        export_kwargs.setdefault("enable_onnx_checker", True)

    @classmethod
    def export_onnx(
        cls,
        module: nn.Module,
        input_shape: Sequence[int] | None = None,
        export_path: PathLike | None = None,
        input_t: Any = None,
        **options: Any,
    ) -> Artifact:
        """`core.export` for this target. The example is `input_t`, or else a float tensor of `input_shape`."""
        if input_shape is not None:
            if not isinstance(input_shape, tuple | list) or not all(isinstance(size, int) for size in input_shape):
                raise ConfigError("`input_shape` is not a tuple of sizes.", "Pass a tensor as `input_t=`.")
            if input_t is None:
                input_t = torch.rand(tuple(input_shape), generator=torch.Generator().manual_seed(0)) * 2 - 1
            elif isinstance(input_t, Tensor) and input_t.shape != tuple(input_shape):
                cause = f"`input_t` does not have the shape {tuple(input_shape)}."
                raise ConfigError(cause, "Pass only one of the two.")
        return cls.export(module, input_t, export_path, **options)

    def write(self, lowered: LoweredModel) -> onnx.ModelProto:
        model = export_graph(lowered, self.__options, self.debug_markers)
        for step in self.onnx_passes:
            if isinstance(step, str):
                if step not in _NAMED_PASSES:
                    cause = f"there is no pass `{step}`."
                    raise PluginError(cause, suggestion(step, _NAMED_PASSES), type(self).__name__)
                step = _NAMED_PASSES[step]()
            model = step(model).model
        while len(model.graph.outputs) > len(lowered.output_names):  # the debug markers
            model.graph.outputs.pop()
        if self.__initializers_as_inputs:
            common.AddInitializersToInputsPass()(model)
        common.NameFixPass()(model)
        strip(model)
        proto: onnx.ModelProto = ir.to_proto(model)
        proto.ir_version = _least_ir_version(proto)  # an older runtime refuses a later one, whatever the file holds
        return proto

    def finish(self, model: onnx.ModelProto) -> onnx.ModelProto:
        model.ir_version = max(model.ir_version, _least_ir_version(model))  # a transform may have raised the opset
        if self.__check_file:
            try:
                with self.loadable(model) as source:
                    onnx.checker.check_model(source, full_check=True)
            except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
                remedy = "Replace the operator that the message names, or report this to the makers of the target."
                cause = f"the ONNX checker rejects the file: {first_line(error)}"
                raise UnsupportedError(cause, remedy, site_named_in(str(error), model)) from error
        return model

    def serialize(self, model: onnx.ModelProto) -> bytes:
        content: bytes = model.SerializeToString(deterministic=True)
        return content

    def deserialize(self, content: bytes) -> onnx.ModelProto:
        return onnx.load_model_from_string(content)

    @contextlib.contextmanager
    def loadable(self, model: onnx.ModelProto) -> Iterator[bytes | str]:
        """The file, for a runtime to load: its content or, past 2 GB, the path of a temporary copy."""
        if not external.is_large(model):
            yield model.SerializeToString(deterministic=True)
            return
        with tempfile.TemporaryDirectory() as folder:
            save(self, model, path := os.path.join(folder, "model.onnx"))
            yield path

    def _in_several_files(self, model: Any, name: str) -> tuple[bytes, dict[str, Iterator[bytes]]] | None:
        """The content of the file of this name and of those beside it, or None if one file will do."""
        if not isinstance(model, onnx.ModelProto) or not external.is_large(model):
            return None
        graph, weights = external.split(model, f"{name}.data")
        return graph, {f"{name}.data": weights}

    def keeps(self, site: Site) -> bool:
        """By default all do, and torch's exporter writes them."""
        return True

    def run(self, model: onnx.ModelProto, *inputs: Tensor) -> Sequence[Any]:
        """Executes the file node by node. Override this with the real consumer where one can be installed."""
        added = [each for each, _ in Registry(type(self)).added["core_placeholders"]]
        return run_nodes(model, inputs, [DebugMarker, *self.placeholders, *added])

    def inspect(self, model: onnx.ModelProto, inputs: Sequence[Tensor], keys: Collection[str]) -> Mapping[str, Any]:
        by_name = {value_name(key): key for key in keys}
        probe, names = exposing(model, by_name)
        values = self.run(probe, *inputs)[len(model.graph.output) :] if names else []
        return {by_name[name]: value for name, value in zip(names, values, strict=True)}

    def __option_names(self) -> list[str]:
        inits = [vars(cls)["__init__"] for cls in type(self).__mro__[:-1] if "__init__" in vars(cls)]
        functions = [*inits, torch.onnx.export]
        parameters = [p for function in functions for p in inspect.signature(function).parameters.values()]
        names = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY and p.name not in _RESERVED]
        return list(dict.fromkeys([*names, "enable_onnx_checker"]))


def _least_ir_version(model: onnx.ModelProto) -> int:
    """A custom operator can take types that are newer than the opset."""
    graph = model.graph
    tensors = [*graph.initializer, *(each.t for node in graph.node for each in node.attribute)]
    types = {x.data_type for x in tensors}
    types |= {x.type.tensor_type.elem_type for x in (*graph.input, *graph.output, *graph.value_info)}
    needed = [version for first, version in _TYPES_SINCE if max(types, default=0) >= first]
    return max([int(onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)), *needed])
