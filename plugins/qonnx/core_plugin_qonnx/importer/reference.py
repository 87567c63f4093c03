"""Runs one node as qonnx's executor does: its own operators in qonnx, and the standard ones in ONNX Runtime."""

import warnings
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator

from core import ConfigError
from core_plugin_qonnx.importer.file import QONNX, Node

Arrays = Sequence[np.ndarray | None]


def run(node: Node, inputs: Arrays) -> list[np.ndarray]:
    """The node's outputs, without those that it leaves unnamed. None stands for an input that is left out."""
    proto = helper.make_node(
        node.op,
        ["" if x is None else f"input{place}" for place, x in enumerate(inputs)],
        [f"output{place}" if name else "" for place, name in enumerate(node.proto.output)],
    )
    proto.attribute.extend(node.proto.attribute)
    feeds = {name: np.asarray(x, order="C") for name, x in zip(proto.input, inputs, strict=True) if x is not None}
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            results = _run_custom(proto, feeds) if node.domain == QONNX else _run_standard(proto, feeds, node.opset)
    except Exception as error:
        shapes = ", ".join(str(x.shape) for x in feeds.values())
        cause = f"it cannot run on inputs of the shapes {shapes}: {str(error).strip() or type(error).__name__}"
        raise ConfigError(cause, "The file is damaged, or is not valid ONNX. Export it again.", node.label) from error
    return [np.asarray(result) for result in results]


def _run_custom(proto: onnx.NodeProto, feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
    from qonnx.custom_op.registry import getCustomOp

    proto.domain = QONNX
    # Files often import the wrong version of the domain, so Trunc's inputs tell its two forms apart.
    version = 2 if proto.op_type == "Trunc" and len(proto.input) == 6 else 1
    context = {name: x.astype(np.float32) for name, x in feeds.items()}
    getCustomOp(proto, version).execute_node(context, None)
    return [np.asarray(context[proto.output[0]], np.float32)]


def _run_standard(proto: onnx.NodeProto, feeds: dict[str, np.ndarray], opset: int) -> list[np.ndarray]:
    import onnxruntime

    types = {name: helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in feeds.items()}
    inputs = [helper.make_tensor_value_info(name, types[name], x.shape) for name, x in feeds.items()]
    outputs = [onnx.ValueInfoProto(name=name) for name in proto.output if name]
    graph = helper.make_graph([proto], "node", inputs, outputs)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        providers = ["CPUExecutionProvider"]
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers, enable_fallback=0)
        return list(session.run(None, feeds))
    except Exception as error:
        if not any(words in str(error) for words in ("NOT_IMPLEMENTED", "Dilation not supported", "official support")):
            raise
    return [np.asarray(x) for x in ReferenceEvaluator(model).run(None, feeds)]  # valid ONNX that ONNX Runtime lacks
