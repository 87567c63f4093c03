"""The manager of the `standard` target."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import onnx
import onnxruntime
from torch import Tensor

from core import ConfigError
from core.backend.onnx import ONNXBaseManager
from core_plugin_standard.handlers import HANDLERS
from core_plugin_standard.placeholders import PLACEHOLDERS
from core_plugin_standard.recipe import RECIPE
from core_plugin_standard.transforms import FenceInexactFusions, QuantizeEarly, ToQOperator

_CACHED_SESSIONS = 2  # the file, and its copy that verification reads values from


class StdONNXManager(ONNXBaseManager):
    """Standard ONNX that a default ONNX Runtime session computes right, with integer kernels where it has them.

    Args:
        form: "qdq" writes QuantizeLinear and DequantizeLinear around float operators. "qoperator" writes QLinearConv,
            QLinearMatMul and MatMulInteger.
    """

    name = "standard"
    executor = f"ONNX Runtime {onnxruntime.__version__}"
    handlers = HANDLERS
    placeholders = PLACEHOLDERS
    onnx_passes: Sequence[Any] = (QuantizeEarly(), FenceInexactFusions(), "eliminate_unused_initializer")
    recipe = RECIPE
    dynamic_batch = True
    debug_markers = False  # ONNX Runtime would not load the file

    def __init__(self, *, form: str = "qdq", **options: Any) -> None:
        super().__init__(**options)
        if form not in ("qdq", "qoperator"):
            raise ConfigError(f"`form` cannot be {form!r}.", "Pass 'qdq' or 'qoperator'.", f"target '{self.name}'")
        self._to_qoperator = ToQOperator() if form == "qoperator" else None
        if self._to_qoperator is not None:
            self.onnx_passes = (*self.onnx_passes, self._to_qoperator, "eliminate_unused_initializer")
        self._sessions: dict[bytes, onnxruntime.InferenceSession] = {}

    def run(self, model: onnx.ModelProto, *inputs: Tensor) -> Sequence[Any]:
        """Runs the file as a user would: in a default session, except that it keeps no memory between runs."""
        session = self._session(model)
        feeds = {spec.name: x.numpy(force=True) for spec, x in zip(session.get_inputs(), inputs, strict=True)}
        return list(session.run(None, feeds))

    def inspect(self, model: onnx.ModelProto, inputs: Sequence[Tensor], keys: Collection[str]) -> Mapping[str, Any]:
        readable = model if self._to_qoperator is None else self._to_qoperator.with_readouts(model)
        return super().inspect(readable, inputs, keys)

    def _session(self, model: onnx.ModelProto) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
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
