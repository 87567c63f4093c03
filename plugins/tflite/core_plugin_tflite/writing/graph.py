"""The tensors and operators of a file, and their flatbuffer."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from core_plugin_tflite.formats import HIGHEST, LOWEST, Int8

SIGNATURE = "serving_default"
_ALIGNMENT = 16
_LAST_SHORT_CODE = 127  # the field that older runtimes read has 8 bits
# The first version of each operator that takes int8 as it is used here. The others' is 2.
_VERSIONS = {"CONV_2D": 3, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 4, "TRANSPOSE_CONV": 4, "RESIZE_BILINEAR": 3}
_VERSIONS |= {"RESIZE_NEAREST_NEIGHBOR": 3, "HARD_SWISH": 1, "PRELU": 1, "QUANTIZE": 1, "RESHAPE": 1}


@dataclasses.dataclass(eq=False)
class Tensor:
    """`scales` are a weight's or a bias's, along `axis`. `codes` is the range that an activation is known to keep."""

    name: str
    shape: tuple[int, ...]
    form: Int8 = Int8(0.0)  # noqa: RUF009
    kind: str = "INT8"
    data: Any = None
    scales: Any = None
    axis: int = 0
    codes: tuple[int, int] = (LOWEST, HIGHEST)
    producer: "Operator | None" = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(eq=False)
class Operator:
    """`options` is an object of the schema's, such as `Conv2DOptionsT`."""

    name: str
    inputs: Sequence[Tensor]
    output: Tensor
    options: Any = None
    version: int | None = None


def integers(name: str, values: Any) -> Tensor:
    data = np.array(values, np.int32)
    return Tensor(name, data.shape, kind="INT32", data=data)


class _AlignedBuffer(schema.BufferT):  # type: ignore[misc]
    def Pack(self, builder: Any) -> Any:
        builder.Prep(_ALIGNMENT, len(self.data))
        return super().Pack(builder)


def serialized(operators: Sequence[Operator], inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> bytes:
    tensors = [*inputs.values(), *[x for each in operators for x in (*each.inputs, each.output)]]
    index = {x: at for at, x in enumerate(dict.fromkeys(tensors))}
    names = {x: name for name, x in (*outputs.items(), *inputs.items())}
    versions: dict[str, int] = {}
    for each in operators:
        versions[each.name] = max(versions.get(each.name, 0), each.version or _VERSIONS.get(each.name, 2))
    buffers = [schema.BufferT()]
    graph = schema.SubGraphT(
        name="main",
        tensors=[_tensor(x, names.get(x, x.name), buffers) for x in index],
        inputs=[index[x] for x in inputs.values()],
        outputs=[index[x] for x in outputs.values()],
        operators=[_operator(each, [*versions].index(each.name), index) for each in operators],
    )
    ends = [[schema.TensorMapT(name, index[x]) for name, x in each.items()] for each in (inputs, outputs)]
    model = schema.ModelT(
        version=3,
        description="core-quant",
        operatorCodes=[_code(name, version) for name, version in versions.items()],
        subgraphs=[graph],
        buffers=buffers,
        signatureDefs=[schema.SignatureDefT(*ends, signatureKey=SIGNATURE)],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _code(name: str, version: int) -> Any:
    code = getattr(schema.BuiltinOperator, name)
    return schema.OperatorCodeT(deprecatedBuiltinCode=min(code, _LAST_SHORT_CODE), version=version, builtinCode=code)


def _operator(operator: Operator, code: int, index: Mapping[Tensor, int]) -> Any:
    result = schema.OperatorT(code, [index[x] for x in operator.inputs], [index[operator.output]])
    if operator.options is not None:
        result.builtinOptionsType = getattr(schema.BuiltinOptions, type(operator.options).__name__.removesuffix("T"))
        result.builtinOptions = operator.options
    return result


def _tensor(x: Tensor, name: str, buffers: list[Any]) -> Any:
    result = schema.TensorT(shape=[*x.shape], type=getattr(schema.TensorType, x.kind), name=name, hasRank=True)
    if x.scales is not None:
        zeros = np.zeros(len(x.scales), np.int64)
        result.quantization = schema.QuantizationParametersT(scale=x.scales, zeroPoint=zeros, quantizedDimension=x.axis)
    elif x.kind == "INT8":
        result.quantization = schema.QuantizationParametersT(scale=[x.form.scale], zeroPoint=[x.form.zero_point])
    if x.data is not None:
        content = np.ascontiguousarray(x.data).reshape(-1).view(np.uint8)
        if x.kind == "INT4":  # the low half comes first
            halves = np.pad(content & 15, (0, len(content) % 2))
            content = halves[::2] | halves[1::2] << 4
        result.buffer = len(buffers)
        buffers.append(_AlignedBuffer(content))
    return result
