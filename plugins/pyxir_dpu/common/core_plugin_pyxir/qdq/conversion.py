"""Turns the nodes that carry positions into standard ones, between QuantizeLinear and DequantizeLinear nodes.

Every tensor on a grid passes through such a pair, except between a layer and the activation that is part of it. The
DequantizeLinear's result keeps the tensor's name.
"""

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from core import UnsupportedError
from core_plugin_pyxir.arithmetic import LEAKY_SLOPE, pool_factor
from core_plugin_pyxir.limits import RELU6_POSITION
from core_plugin_pyxir.placeholders import DOMAIN, PLACEHOLDERS

OPSET = 17
_IR_VERSION = 8
_DPU_OPERATORS = {"Round", "Repeat", *(each.op_type for each in PLACEHOLDERS)}
_AVERAGES = ("AveragePool", "GlobalAveragePool")
_TAKE_ACTIVATIONS = ("Conv", "Gemm", "Add", "MaxPool", *_AVERAGES)
_KEEP_POSITION = ("Flatten", "Reshape", "Transpose", "Identity", "Resize")


def convert_to_qdq(model: onnx.ModelProto) -> None:
    """Works in place."""
    graph = model.graph
    (opset,) = [each.version for each in model.opset_import if each.domain == ""] or [OPSET]
    for node in graph.node:
        _require_standard(node, opset)
    converter = _Converter(graph)
    for node in graph.node:
        converter.convert(node)
    read = {name for node in converter.nodes for name in node.input} | {value.name for value in graph.output}
    constants = [numpy_helper.from_array(x, name) for name, x in converter.constants.items() if name in read]
    stored = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in stored]
    if len(inputs) < len(graph.input):  # the option `keep_initializers_as_inputs`
        inputs += [helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in constants]
    _replace(graph.node, converter.nodes)
    _replace(graph.initializer, constants)
    _replace(graph.input, inputs)
    _replace(graph.value_info, [])
    _replace(model.opset_import, [helper.make_opsetid("", OPSET)])
    model.ir_version = _IR_VERSION
    _replace(graph.value_info, onnx.shape_inference.infer_shapes(model).graph.value_info)


class _Converter:
    """Takes the nodes in order.

    Attributes:
        nodes: Those of the new graph.
        constants: The old and the new initializers.
    """

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self._positions: dict[str, int] = {}  # of the tensors that are on a grid
        self._unrounded: set[str] = set()  # the results that go to their activation without a pair
        self._outputs = {value.name for value in graph.output}
        self._shapes = {x.name: x.type.tensor_type.shape.dim for x in (*graph.input, *graph.value_info, *graph.output)}
        self._readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self._readers[name].append(node)

    def convert(self, node: onnx.NodeProto) -> None:
        if node.domain != DOMAIN:
            self._standard(copy.deepcopy(node))
        elif node.op_type == "Repeat":
            self._standard(self._resize(node))
        else:
            self._annotated(node)

    def _standard(self, node: onnx.NodeProto) -> None:
        self.nodes.append(node)
        if node.op_type == "Reshape" and self.constants.get(node.input[1], np.zeros(())).all():
            del node.attribute[:]  # `allowzero` changes nothing here, and amd-quark's files do not set it
        if node.op_type == "Clip" and node.input[0] in self._unrounded:
            node.input[0] = _unrounded(node.input[0])
        elif node.op_type in _KEEP_POSITION and node.input[0] in self._positions:
            name, node.output[0] = node.output[0], _unrounded(node.output[0])
            self._pair(node.output[0], name, self._positions[node.input[0]])

    def _annotated(self, node: onnx.NodeProto) -> None:
        (name,), op_type = node.output, node.op_type
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        kinds = [kind.decode() for kind in attributes.pop("vai_quant")]
        positions = {kind.removeprefix("vai_quant_"): attributes.pop(kind)[1::2] for kind in kinds}
        (output,) = positions.get("out", [None])
        if op_type == "Round":
            self._pair(node.input[0], name, output)
            return
        inputs = [self._at(x, position) for x, position in zip(node.input, positions["in"], strict=False)]
        for x, kind in zip(node.input[len(inputs) :], ("weights", "biases"), strict=False):
            inputs.append(self._stored(x, positions[kind][0]))
        if attributes.pop("auto_pad", None):  # it can only be VALID
            attributes["pads"] = [0] * 4
        if op_type == "LeakyRelu":
            attributes["alpha"] = LEAKY_SLOPE
        elif op_type == "Pad":
            inputs.append(self._constant(f"{name}/pads", np.array(attributes.pop("pads"), "int64")))
        result = name if output is None else _unrounded(name)
        if op_type in _AVERAGES:
            kernel = attributes.get("kernel_shape") or [dim.dim_value for dim in self._shapes[node.input[0]][2:]]
            self._add(op_type, inputs, f"{name}/mean", **attributes)
            self._add("Mul", [f"{name}/mean", self._constant(f"{name}/factor", _correction(*kernel))], result)
        else:
            self._add(op_type, inputs, result, **attributes)
        if output is not None and op_type in _TAKE_ACTIVATIONS and self._has_activation(name, output):
            self._unrounded.add(name)
        elif output is not None:
            self._pair(result, name, output)

    def _has_activation(self, name: str, position: int) -> bool:
        """Whether its one reader is an activation that rounds to the same position, so that one rounding does."""
        reader = self._only_reader(name)
        if reader is not None and reader.op_type == "Clip":
            bounds = [float(self.constants.get(bound, np.nan)) for bound in reader.input[1:]]
            is_relu6 = bounds == [0, 6] and position >= RELU6_POSITION
            reader, expected = self._only_reader(reader.output[0]) if is_relu6 else None, ["Round"]
        else:
            expected = ["Relu", "LeakyRelu"]
        if reader is None or reader.domain != DOMAIN or reader.op_type not in expected:
            return False
        return bool(helper.get_node_attr_value(reader, "vai_quant_out")[1] == position)

    def _only_reader(self, name: str) -> onnx.NodeProto | None:
        readers = self._readers[name]
        return readers[0] if len(readers) == 1 and name not in self._outputs else None

    def _resize(self, node: onnx.NodeProto) -> onnx.NodeProto:
        factors = np.array([1, 1, *helper.get_node_attr_value(node, "factors")], "float32")
        inputs = [node.input[0], "", self._constant(f"{node.output[0]}/scales", factors)]
        modes = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
        return _node("Resize", inputs, node.output[0], **modes)

    def _at(self, name: str, position: int) -> str:
        """The tensor for a node to read. One that is not at this position yet gets a pair."""
        if name in self._unrounded:
            return _unrounded(name)
        if self._positions.get(name) == position:
            return name
        if (rounded := f"{name}/at_{position}") not in self._positions:
            self._pair(name, rounded, position)
        return rounded

    def _stored(self, name: str, position: int) -> str:
        """A weight or a bias, as int8 codes behind a DequantizeLinear."""
        if (values := f"{name}/at_{position}") not in self._positions:
            codes = self._constant(f"{values}/codes", np.ldexp(self.constants[name], position).astype("int8"))
            self._add("DequantizeLinear", [codes, *self._grid(values, position)], values)
        return values

    def _pair(self, source: str, name: str, position: int) -> None:
        grid = self._grid(name, position)
        self._add("QuantizeLinear", [source, *grid], f"{name}/codes")
        self._add("DequantizeLinear", [f"{name}/codes", *grid], name)

    def _grid(self, name: str, position: int) -> list[str]:
        """The scale and the zero point of a tensor, which is then known to be at this position."""
        self._positions[name] = position
        scale, zero_point = np.array(2.0**-position, "float32"), np.zeros((), "int8")
        return [self._constant(f"{name}/scale", scale), self._constant(f"{name}/zero_point", zero_point)]

    def _constant(self, name: str, value: np.ndarray) -> str:
        self.constants[name] = value
        return name

    def _add(self, op_type: str, inputs: Sequence[str], output: str, **attributes: Any) -> None:
        self.nodes.append(_node(op_type, inputs, output, **attributes))


def _node(op_type: str, inputs: Sequence[str], output: str, **attributes: Any) -> onnx.NodeProto:
    return helper.make_node(op_type, inputs, [output], f"{output}/{op_type}", **attributes)


def _unrounded(name: str) -> str:
    return f"{name}/unrounded"


def _correction(height: int, width: int) -> np.ndarray:
    """The factor from a window's mean to the DPU's result."""
    multiplier, shift = pool_factor(height, width)
    return np.array(height * width * multiplier / (1 << shift), "float32")


def _require_standard(node: onnx.NodeProto, opset: int) -> None:
    """A plugin's handler may have written any node."""
    if node.domain == DOMAIN:
        is_known = node.op_type in _DPU_OPERATORS
    else:
        is_known = not node.domain and onnx.defs.get_schema(node.op_type, opset).since_version <= OPSET
    if not is_known:
        cause = f"the Q/DQ form is standard ONNX at opset {OPSET}, which lacks its {node.op_type} as it is written."
        remedy = "Leave out `form`, or let its handler write operators of that opset."
        raise UnsupportedError(cause, remedy, node.output[0].removesuffix("/output"))


def _replace(field: Any, items: Sequence[Any]) -> None:
    kept = copy.deepcopy(list(items))
    del field[:]
    field.extend(kept)
