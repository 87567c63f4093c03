"""The manager of the `finn` target."""

import importlib.metadata
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from torch import Tensor

from core import ConfigError, UnsupportedError
from core.backend import LoweredModel, Site
from core.backend.onnx import ONNXBaseManager
from core_plugin_finn.handlers import HANDLERS
from core_plugin_finn.handlers.base import StreamHandler, varying
from core_plugin_finn.host import HostInput, shared_input
from core_plugin_finn.placeholders import PLACEHOLDERS
from core_plugin_finn.recipe import RECIPE
from core_plugin_finn.streams import Stream
from core_plugin_finn.transforms import PASSES


class FINNManager(ONNXBaseManager):
    """FINN-ONNX: integer weights, and whole-number thresholds on the raw accumulators.

    Args:
        integer_input: The file takes the integers of the input's quantizer, and the outputs' scaling stays in software,
            so that no float enters the hardware. `Artifact.run` still takes and gives the model's values.
    """

    name = "finn"
    executor = f"qonnx {importlib.metadata.version('qonnx')}"
    handlers = HANDLERS
    placeholders = PLACEHOLDERS
    onnx_passes: Sequence[Any] = PASSES
    recipe = RECIPE
    single_sample = True
    max_weight_bytes = 2_000_000_000  # FINN's steps serialize the whole model

    def __init__(self, *, integer_input: bool = False, **options: Any) -> None:
        super().__init__(**options)
        if not isinstance(integer_input, bool):
            cause = f"`integer_input` cannot be {integer_input!r}."
            raise ConfigError(cause, "Pass True or False.", f"target '{self.name}'")
        self.integer_input = integer_input
        self._streams: dict[Site, Stream] = {}
        self._host_inputs: dict[str, HostInput] = {}
        self._encoders: list[HostInput | None] = []
        self._holders: dict[str, str] = {}

    def keeps(self, site: Site) -> bool:
        """Only work on constants: FINN stops at a software node between its layers."""
        return not varying(site)

    def write(self, lowered: LoweredModel) -> onnx.ModelProto:
        self._encoders = [self._host_inputs.get(name) for name in lowered.input_names]
        if self.integer_input:
            _require_one_reader(lowered)
        for handler in lowered.handlers:
            if isinstance(handler, StreamHandler) and (source := handler.hands_on()) is not None:
                self._holders[handler.site.key] = self._holders.get(source.key, source.key)
        model = super().write(lowered)
        if self.integer_input and any(node.op_type == "DebugMarker" for node in model.graph.node):
            cause = "debugging is on, but with `integer_input=True` the file never sees the input's real values."
            raise UnsupportedError(cause, "Debug without `integer_input`: the hardware layers are the same.")
        for value, host in zip(model.graph.input, self._encoders, strict=False):
            if host is not None:
                model.metadata_props.add(key=f"integer_input.{value.name}", value=host.describe())
        return model

    def run(self, model: onnx.ModelProto, *inputs: Tensor) -> Sequence[Any]:
        context = self._execute(model, inputs)
        return [context[value.name] for value in model.graph.output]

    def inspect(self, model: onnx.ModelProto, inputs: Sequence[Tensor], keys: Collection[str]) -> Mapping[str, Any]:
        """A site that writes no node is read where the one before it is."""
        context = self._execute(model, inputs)
        names = {key: f"{self._holders.get(key, key)}/output" for key in keys}
        return {key: context[name] for key, name in names.items() if name in context}

    def _execute(self, model: onnx.ModelProto, inputs: Sequence[Tensor]) -> Mapping[str, Any]:
        """qonnx rounds each tensor to its annotated type in a Python loop. That is spared if all fit already."""
        from qonnx.core.modelwrapper import ModelWrapper
        from qonnx.core.onnx_exec import execute_onnx

        encoders = self._encoders or [None] * len(inputs)
        tensors = [x if host is None else host.encode(x) for x, host in zip(inputs, encoders, strict=True)]
        feeds = {value.name: x.numpy(force=True) for value, x in zip(model.graph.input, tensors, strict=False)}
        wrapper = ModelWrapper(model, make_deepcopy=True)
        types = {x.tensor_name: wrapper.get_tensor_datatype(x.tensor_name) for x in model.graph.quantization_annotation}
        del wrapper.graph.quantization_annotation[:]
        context: Mapping[str, Any] = execute_onnx(wrapper, feeds, True)
        if not all(np.all(each.allowed(context[name])) for name, each in types.items() if name in context):
            context = execute_onnx(ModelWrapper(model, make_deepcopy=True), feeds, True)
        return context


def _require_one_reader(lowered: LoweredModel) -> None:
    readers: dict[str, Site] = {}
    for handler in lowered.handlers:
        for name in filter(None, handler.site.input_names):
            if readers.setdefault(name, handler.site) is not handler.site:
                error = shared_input()
                raise UnsupportedError(error.cause, error.remedy, handler.site.name)
