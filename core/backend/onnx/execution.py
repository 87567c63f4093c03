"""Runs an ONNX model node by node, and reads values out of one."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnx.reference.ops import load_op

from core.backend.placeholders import Placeholder
from core.errors import VerificationError


def feeds(model: onnx.ModelProto, inputs: Sequence[torch.Tensor]) -> dict[str, np.ndarray]:
    constants = {initializer.name for initializer in model.graph.initializer}
    names = [value.name for value in model.graph.input if value.name not in constants]
    return {name: x.numpy(force=True) for name, x in zip(names, inputs, strict=True)}


def run_nodes(model: onnx.ModelProto, inputs: Sequence[torch.Tensor], placeholders: Iterable[Placeholder]) -> list[Any]:
    """Standard operators run in onnx's reference implementation, and the others in their placeholders' bodies."""
    custom = {(each.domain, each.op_type): each for each in placeholders if each.domain}
    known = custom.keys() | {(function.domain, function.name) for function in model.functions}
    for node in model.graph.node:
        if node.domain and not node.domain.startswith("ai.onnx") and (node.domain, node.op_type) not in known:
            remedy = "List its placeholder in the manager's `placeholders`, or return it from `core_placeholders`."
            raise VerificationError(f"nothing can run the node {node.domain}::{node.op_type}.", remedy)
    operators = [_operator(each) for each in custom.values()]
    if all(opset.version < 19 for opset in model.opset_import if not opset.domain):  # onnx implements it from 19 on
        members = {"op_domain": "", "op_schema": onnx.defs.get_schema("DequantizeLinear", 19)}
        operators.append(type("DequantizeLinear", (load_op("", "DequantizeLinear", 19),), members))
    evaluator = ReferenceEvaluator(model, new_ops=operators)
    return list(evaluator.run(None, feeds(model, inputs)))


def exposing(model: onnx.ModelProto, names: Collection[str]) -> tuple[onnx.ModelProto, list[str]]:
    """A copy with those of the named values that exist as its last outputs, and which these are."""
    present = [name for node in model.graph.node for name in node.output if name in names]
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in present)
    return copy, present


def _operator(placeholder: Placeholder) -> type[OpRun]:
    def run(self: OpRun, *inputs: Any, **attributes: Any) -> tuple[np.ndarray]:
        tensors = [None if x is None else torch.tensor(x) for x in inputs]
        given = {item.name: _plain(onnx.helper.get_attribute_value(item)) for item in self.onnx_node.attribute}
        return (placeholder.body(*tensors, **given).numpy(force=True),)

    return type(placeholder.op_type, (OpRun,), {"op_domain": placeholder.domain, "_run": run})


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.decode() if isinstance(value, bytes) else value
