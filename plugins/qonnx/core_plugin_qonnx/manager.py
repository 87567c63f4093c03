"""The manager of the `qonnx` target."""

import importlib.metadata
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import onnx
from torch import Tensor

from core.backend import BaseHandler
from core.backend.onnx import ONNXBaseManager
from core_plugin_qonnx.handlers import HANDLERS
from core_plugin_qonnx.placeholders import PLACEHOLDERS
from core_plugin_qonnx.recipe import QONNX_RECIPE


class QONNXManager(ONNXBaseManager):
    """QONNX: standard operators on real values, with Quant, FloatQuant, BipolarQuant and Trunc nodes between them."""

    name = "qonnx"
    executor = f"qonnx {importlib.metadata.version('qonnx')}"
    handlers: ClassVar[Sequence[type[BaseHandler]]] = HANDLERS
    placeholders = PLACEHOLDERS
    recipe = QONNX_RECIPE
    single_sample = True
    max_weight_bytes = 2_000_000_000  # qonnx's tools serialize the whole model

    def run(self, model: onnx.ModelProto, *inputs: Tensor) -> Sequence[Any]:
        context = _execute(model, inputs)
        return [context[value.name] for value in model.graph.output]

    def inspect(self, model: onnx.ModelProto, inputs: Sequence[Tensor], keys: Collection[str]) -> Mapping[str, Any]:
        context = _execute(model, inputs)
        return {key: context[f"{key}/output"] for key in keys if f"{key}/output" in context}


def _execute(model: onnx.ModelProto, inputs: Sequence[Tensor]) -> Mapping[str, Any]:
    from qonnx.core.modelwrapper import ModelWrapper
    from qonnx.core.onnx_exec import execute_onnx

    feeds = {value.name: x.numpy(force=True) for value, x in zip(model.graph.input, inputs, strict=False)}
    context: Mapping[str, Any] = execute_onnx(ModelWrapper(model, make_deepcopy=True), feeds, True)
    return context
