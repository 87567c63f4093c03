"""Runs a file in qonnx."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx


def execute(model: onnx.ModelProto, inputs: Sequence[Any]) -> Mapping[str, Any]:
    """Every tensor, by name. Inputs beyond those given are zeros.

    qonnx rounds each tensor to its annotated type in a Python loop. That is spared if all fit already.
    """
    from qonnx.core.modelwrapper import ModelWrapper
    from qonnx.core.onnx_exec import execute_onnx

    feeds = {value.name: x for value, x in zip(model.graph.input, inputs, strict=False)}
    wrapper = ModelWrapper(model, make_deepcopy=True)
    types = {x.tensor_name: wrapper.get_tensor_datatype(x.tensor_name) for x in model.graph.quantization_annotation}
    del wrapper.graph.quantization_annotation[:]
    context: Mapping[str, Any] = execute_onnx(wrapper, feeds, True)
    if not all(np.all(each.allowed(context[name])) for name, each in types.items() if name in context):
        context = execute_onnx(ModelWrapper(model, make_deepcopy=True), feeds, True)
    return context
