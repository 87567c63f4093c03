"""The manager of the `finn` target."""

import importlib.metadata
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import onnx
import torch
from torch import Tensor

from core import ConfigError, UnsupportedError
from core.backend import LoweredModel, Site
from core.backend.onnx import ONNXBaseManager
from core_plugin_finn.execution import execute
from core_plugin_finn.handlers import HANDLERS
from core_plugin_finn.handlers.base import StreamHandler, varying
from core_plugin_finn.host import HostInput, shared_input
from core_plugin_finn.placeholders import PLACEHOLDERS
from core_plugin_finn.recipe import RECIPE
from core_plugin_finn.streams import Stream
from core_plugin_finn.tail import Tail
from core_plugin_finn.ties import LowestIndexFirst
from core_plugin_finn.transforms import PASSES


class FINNManager(ONNXBaseManager):
    """FINN-ONNX: integer weights, and whole-number thresholds on the raw accumulators.

    Args:
        integer_input: The file takes the integers of the input's quantizer, and the outputs' scaling stays in software,
            so that no float enters the hardware. `Artifact.run` still takes and gives the model's values.
        integer_output: The file gives the last layer's integers, and its metadata says how to scale them.
    """

    name = "finn"
    executor = f"qonnx {importlib.metadata.version('qonnx')}"
    handlers = HANDLERS
    placeholders = PLACEHOLDERS
    onnx_passes: Sequence[Any] = PASSES
    recipe = RECIPE
    single_sample = True
    max_weight_bytes = 2_000_000_000  # FINN's steps serialize the whole model

    def __init__(self, *, integer_input: bool = False, integer_output: bool = False, **options: Any) -> None:
        super().__init__(**options)
        for name, value in (("integer_input", integer_input), ("integer_output", integer_output)):
            if not isinstance(value, bool):
                raise ConfigError(f"`{name}` cannot be {value!r}.", "Pass True or False.", f"target '{self.name}'")
        self.integer_input, self.integer_output = integer_input, integer_output
        self._in_software: set[Site] = set()
        self._has_warned_of_ties = False
        self._decoders: list[Tail | None] = []
        self._shapes: dict[int, torch.Size] = {}
        self._streams: dict[Site, Stream] = {}
        self._host_inputs: dict[str, HostInput] = {}
        self._encoders: list[HostInput | None] = []
        self._holders: dict[str, str] = {}

    def keeps(self, site: Site) -> bool:
        """Only work on constants, or after the hardware: FINN stops at a software node between its layers."""
        return not varying(site) or site in self._in_software

    def write(self, lowered: LoweredModel) -> onnx.ModelProto:
        self._encoders = [self._host_inputs.get(name) for name in lowered.input_names]
        if self.integer_input:
            _require_one_reader(lowered)
        for handler in lowered.handlers:
            if isinstance(handler, StreamHandler) and (source := handler.hands_on()) is not None:
                self._holders[handler.site.key] = self._holders.get(source.key, source.key)
        tails = {each.last_site: each.tail for each in lowered.handlers if isinstance(each, StreamHandler)}
        outside = {site: tail for site, tail in tails.items() if tail is not None and tail.place == "outside"}
        self._decoders = [None if site is None else outside.get(site) for site in lowered.output_sites]
        shapes = [None if site is None else site.output_shape for site in lowered.output_sites]
        self._shapes = {index: shape for index, shape in enumerate(shapes) if shape is not None}
        model = super().write(lowered)
        if (self.integer_input or outside) and any(node.op_type == "DebugMarker" for node in model.graph.node):
            option, end = ("integer_input", "input") if self.integer_input else ("integer_output", "output")
            cause = f"debugging is on, but with `{option}=True` the file never sees the {end}'s real values."
            raise UnsupportedError(cause, f"Debug without `{option}`: the hardware layers are the same.")
        for value, host in zip(model.graph.input, self._encoders, strict=False):
            if host is not None:
                model.metadata_props.add(key=f"integer_input.{value.name}", value=host.describe())
        for value, tail in zip(model.graph.output, self._decoders, strict=True):
            if tail is not None:
                model.metadata_props.add(key=f"integer_output.{value.name}", value=tail.describe())
        return model

    def run(self, model: onnx.ModelProto, *inputs: Tensor) -> Sequence[Any]:
        context = execute(model, self._encoded(inputs))
        outputs = [context[value.name] for value in model.graph.output]
        outputs = [y.reshape(self._shapes.get(index, y.shape)) for index, y in enumerate(outputs)]
        pairs = zip(outputs, self._decoders or [None] * len(outputs), strict=True)
        return [y if tail is None else tail.scaled(torch.tensor(y)) for y, tail in pairs]

    def verifying(self) -> AbstractContextManager[Any]:
        return LowestIndexFirst() if self._has_warned_of_ties else super().verifying()

    def inspect(self, model: onnx.ModelProto, inputs: Sequence[Tensor], keys: Collection[str]) -> Mapping[str, Any]:
        """A site that writes no node is read where the one before it is."""
        context = execute(model, self._encoded(inputs))
        names = {key: f"{self._holders.get(key, key)}/output" for key in keys}
        return {key: context[name] for key, name in names.items() if name in context}

    def _encoded(self, inputs: Sequence[Tensor]) -> list[Any]:
        """The arrays that the file takes for the model's inputs."""
        pairs = zip(inputs, self._encoders or [None] * len(inputs), strict=True)
        return [(x if host is None else host.encode(x)).numpy(force=True) for x, host in pairs]


def _require_one_reader(lowered: LoweredModel) -> None:
    readers: dict[str, Site] = {}
    for handler in lowered.handlers:
        for name in filter(None, handler.site.input_names):
            if readers.setdefault(name, handler.site) is not handler.site:
                error = shared_input()
                raise UnsupportedError(error.cause, error.remedy, handler.site.name)
