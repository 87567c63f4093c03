"""What this plugin's two targets share: free sizes, and files that run in ONNX Runtime."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
import onnxruntime
from torch import Tensor

from core.backend.onnx import ONNXBaseManager
from core_plugin_standard.placeholders import PLACEHOLDERS

_CACHED_SESSIONS = 2  # the file, and its copy that verification reads values from


class RuntimeManager(ONNXBaseManager):
    placeholders = PLACEHOLDERS
    dynamic_batch = True
    optimizes_graph = True
    debug_markers = False  # ONNX Runtime would not load the file

    def __init__(self, *, dynamic_axes: Mapping[str, Any] | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.dynamic_axes = dynamic_axes
        if isinstance(dynamic_axes, Mapping):  # the core knows the inputs by their places, and not by new names
            places = {name: place for place, name in enumerate(options.get("input_names") or ())}
            inputs = [name for name in dynamic_axes if name not in (options.get("output_names") or ())]
            self.dynamic_axes = {places.get(name, name): dynamic_axes[name] for name in inputs}
        self._sessions: dict[bytes, onnxruntime.InferenceSession] = {}

    def run(self, model: onnx.ModelProto, *inputs: Tensor) -> Sequence[Any]:
        """Runs the file as a user would, except that the session keeps no memory between runs."""
        return _run(self.__session(model), inputs)

    def executor_for_timing(self, model: onnx.ModelProto) -> Callable[..., Any]:
        with self.loadable(model) as source:
            session = onnxruntime.InferenceSession(source, self.__session_options(), ["CPUExecutionProvider"])
        return lambda *inputs: _run(session, inputs)

    def __session_options(self) -> onnxruntime.SessionOptions:
        options = onnxruntime.SessionOptions()
        if not self.optimizes_graph:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        return options

    def __session(self, model: onnx.ModelProto) -> onnxruntime.InferenceSession:
        options = self.__session_options()
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        with self.loadable(model) as source:
            if isinstance(source, str):  # too large to keep
                return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
            key = hashlib.sha256(source).digest()
            session = self._sessions.pop(key, None)
            session = session or onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
        session._model_bytes = b""  # kept only to fall back on another provider
        self._sessions = dict([*self._sessions.items(), (key, session)][-_CACHED_SESSIONS:])
        return session


def _run(session: onnxruntime.InferenceSession, inputs: Sequence[Tensor]) -> list[Any]:
    feeds = {spec.name: x.numpy(force=True) for spec, x in zip(session.get_inputs(), inputs, strict=True)}
    return list(session.run(None, feeds))
