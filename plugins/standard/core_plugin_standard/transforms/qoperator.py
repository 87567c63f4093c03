"""Rewrites QDQ patterns as ONNX's own integer operators."""

import numpy as np
import onnx
import onnx_ir as ir

from core_plugin_standard.transforms.graph import add_constant, add_node, constant, only_reader, source
from core_plugin_standard.transforms.patterns import DQ, Q, code_type, has_integer_operands, has_one_zero_point


class ToQOperator(ir.passes.InPlacePass):
    """Replaces each Conv and Gemm with integer operands. Runs after `QuantizeEarly`; leaves unused nodes behind.

    | Pattern | Becomes |
    |---|---|
    | Conv, Q | QLinearConv |
    | Gemm without a bias, Q | QLinearMatMul |
    | Gemm with a bias, Q | a QLinearConv of width 1, because QLinearMatMul takes no bias |
    | any other Gemm | MatMulInteger, Add, DequantizeLinear |
    """

    def __init__(self) -> None:
        super().__init__()
        self._readouts: list[onnx.NodeProto] = []
        self._constants: dict[str, onnx.TensorProto] = {}

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        for node in model.graph:
            if code_type(node) == "uint8" and constant(node, 0) is None:
                self._readouts.append(ir.serde.serialize_node(node))
                for index, name in enumerate(self._readouts[-1].input[1:], 1):
                    self._constants[name] = onnx.numpy_helper.from_array(np.asarray(constant(node, index)), name)
        replaced = [_replace(node) for node in list(model.graph) if has_integer_operands(node)]
        return ir.passes.PassResult(model, modified=any(replaced))

    def with_readouts(self, model: onnx.ModelProto) -> onnx.ModelProto:
        """A copy with the DequantizeLinear nodes that this pass made unused, through which verification reads codes."""
        copy = onnx.ModelProto()
        copy.CopyFrom(model)
        graph = copy.graph
        values = {name for node in graph.node for name in node.output} | {each.name for each in graph.initializer}
        lost = [node for node in self._readouts if node.input[0] in values and node.output[0] not in values]
        graph.node.extend(lost)
        needed = dict.fromkeys(name for node in lost for name in node.input[1:] if name not in values)
        graph.initializer.extend(self._constants[name] for name in needed)
        return copy


def _replace(node: ir.Node) -> bool:
    x, weight, bias, quantize = source(node, 0), source(node, 1), source(node, 2), only_reader(node)
    assert x is not None
    assert weight is not None
    codes, biases = constant(weight, 0), [] if bias is None else [bias.inputs[0]]
    assert codes is not None
    if quantize is not None and quantize.op_type != Q:
        quantize = None
    if node.op_type == "Conv":
        if quantize is None:
            return False
        inputs = [*x.inputs, *weight.inputs, *quantize.inputs[1:], *biases]
        result = add_node(node, "QLinearConv", inputs, **node.attributes)
    elif quantize is not None and bias is None:
        matrix = add_constant(node, "weight", codes.T)
        result = add_node(node, "QLinearMatMul", [*x.inputs, matrix, *weight.inputs[1:], *quantize.inputs[1:]])
    elif quantize is not None and has_one_zero_point(weight):
        axes = add_constant(node, "axes", np.array([2], np.int64))
        kernel = add_constant(node, "weight", codes[..., None])
        column = add_node(node, "Unsqueeze", [x.inputs[0], axes])
        inputs = [column, *x.inputs[1:], kernel, *weight.inputs[1:], *quantize.inputs[1:], *biases]
        result = add_node(node, "Squeeze", [add_node(node, "QLinearConv", inputs, kernel_shape=[1]), axes])
    else:
        matrix, quantize = add_constant(node, "weight", codes.T), None
        result = add_node(node, "MatMulInteger", [x.inputs[0], matrix, x.inputs[2], weight.inputs[2]])
        if biases:
            result = add_node(node, "Add", [result, *biases])
        scale = add_constant(node, "scale", np.multiply(constant(x, 1), constant(weight, 1)))  # type: ignore[arg-type]
        result = add_node(node, DQ, [result, scale], axis=1)
    old = (quantize or node).outputs[0]
    result.name, result.type, result.shape = old.name, old.type, old.shape
    old.name = None
    old.replace_all_uses_with(result, replace_graph_outputs=True)
    return True
