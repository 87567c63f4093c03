"""`import_model`: converts a file's nodes one by one, and verifies each."""

import os
from collections.abc import Sequence

import attrs
import numpy as np
import onnx
import torch
from torch import nn

from core import ConfigError, CoreError, UnsupportedError
from core_plugin_qonnx.importer import reference
from core_plugin_qonnx.importer.activations import as_value
from core_plugin_qonnx.importer.assembly import assemble
from core_plugin_qonnx.importer.batches import Batch
from core_plugin_qonnx.importer.constants import Constant
from core_plugin_qonnx.importer.file import CHANNELS_LAST, STANDARD, File, Input, Node, read, single_precision
from core_plugin_qonnx.importer.model import ImportedGraph
from core_plugin_qonnx.importer.operators import CONVERTERS, Call, Operand, transposed
from core_plugin_qonnx.importer.values import Value, permute, to_first, to_last
from core_plugin_qonnx.importer.verification import verify

_MOVES = ("Identity", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split", "Gather", "Expand")
_MEASURES = ("Shape", "Size")
_NEVER_CONSTANT = ("If", "Loop", "Scan", "Bernoulli", "Multinomial", "Random", "QuantizeLinear", "DequantizeLinear")
_FOR_FINN = "Import the QONNX file that this one was converted from."
_FOR_QDQ = "Export the model as QONNX, or convert the file with qonnx's `QCDQToQuant`."
_REMEDIES = dict.fromkeys(("MultiThreshold", "QuantAvgPool2d", "Im2Col", "XnorPopcountMatMul"), _FOR_FINN)
_REMEDIES |= dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _FOR_QDQ)


def import_model(path: str | os.PathLike[str], *, channels_first: bool = False) -> nn.Module:
    """A trainable model of `core.nn` layers with the weights and scales of a QONNX file, in eval mode.

    It takes the file's inputs in their order, at any batch size, and returns its output or a tuple of them. The scales
    are fixed. Each node is compared with qonnx's result on a random input.

    Args:
        path: The file. External data must lie beside it.
        channels_first: For a file that takes images or sequences with their channels last, as Keras's do. The model
            then takes them with the channels in dimension 1.

    Raises:
        ConfigError: The file is missing or damaged.
        UnsupportedError: It has an operator, or a form of one, that cannot be imported.
        VerificationError: An imported node computes something other than the file's.
    """
    if not isinstance(channels_first, bool):
        raise ConfigError(f"`channels_first` cannot be {channels_first!r}.", "Pass True or False.", "import_model")
    file = read(path)
    _refuse_unknown(file)
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        return _convert(file, channels_first)


def _refuse_unknown(file: File) -> None:
    """Standard operators on plain constants need no converter, since they are computed here."""
    live, unknown = {each.name for each in file.inputs}, dict[str, Node]()
    for node in file.nodes:
        is_standard = node.domain == STANDARD and onnx.defs.has(node.op) and not node.op.startswith(_NEVER_CONSTANT)
        if is_standard and (node.op in _MEASURES or live.isdisjoint(node.proto.input)):
            continue
        live.update(filter(None, node.proto.output))
        is_turned = node.domain == CHANNELS_LAST and node.op in ("Conv", "MaxPool", "BatchNormalization")
        if (node.domain, node.op) not in CONVERTERS and not is_turned:
            unknown.setdefault(f"{node.proto.domain}::{node.op}" if node.domain else node.op, node)
    if unknown:
        (name, node), *others = unknown.items()
        also = f" Nor can {', '.join(name for name, _ in others)}." if others else ""
        remedy = _REMEDIES.get(node.op, "Export the model without it, and apply it in PyTorch to the imported parts.")
        raise UnsupportedError(f"the operator {name} cannot be imported.{also}", remedy, node.label)


def _convert(file: File, channels_first: bool) -> nn.Module:
    known: dict[str, Operand] = {name: Constant(array) for name, array in file.constants.items()}
    inputs = []
    for each in file.inputs:
        is_turned = channels_first and len(each.shape) > 2
        inputs.append(_sample(each, file.inputs[0], is_turned))
        known[each.name] = permute(inputs[-1], to_last(len(each.shape))) if is_turned else inputs[-1]
    fixes_sizes = False
    for node in file.nodes:
        call = Call(node, [known[name] if name else None for name in node.proto.input])
        results = _convert_channels_last(call) if node.domain == CHANNELS_LAST else _convert_node(call)
        known.update(zip(filter(None, node.proto.output), results, strict=True))
        fixes_sizes |= call.fixes_sizes
    model = assemble(inputs, [as_value(known[name]) for name in file.outputs], fixes_sizes)
    _refuse_open_sizes(file, model)
    return model


def _sample(given: Input, first: Input, is_turned: bool) -> Value:
    x = torch.randn(given.shape, dtype=torch.float32)
    x = x.permute(to_first(x.dim())).contiguous() if is_turned else x
    return Value(None, x, batch=Batch(0, 1, given.shape[0]) if _is_batched(given, first) else None)


def _is_batched(given: Input, first: Input) -> bool:
    is_alike = given.shape[:1] == first.shape[:1] and (0 in given.open_axes) == (0 in first.open_axes)
    return bool(given.shape) and is_alike


def _refuse_open_sizes(file: File, model: ImportedGraph) -> None:
    """Steps that hold only for the made-up sizes would be wrong for the user's."""
    for each in file.inputs:
        is_free = _is_batched(each, file.inputs[0]) and not model.runs_in_parts
        for axis in each.open_axes:
            if not (axis == 0 and is_free) and (model.fixes_sizes or model.runs_in_parts):
                cause = f"it leaves dimension {axis} of the input {each.name!r} open, and its operators need that size."
                raise UnsupportedError(cause, "Export it with a fixed input shape.", file.name)


def _convert_channels_last(call: Call) -> Sequence[Operand]:
    """These are the standard operators, with their input, their weight and their result turned."""
    count = 2 if call.node.op == "Conv" else 1
    turned = [x if x is None or x.rank < 3 else transposed(x, to_first(x.rank)) for x in call.inputs[:count]]
    standard = Call(attrs.evolve(call.node, domain=STANDARD), [*turned, *call.inputs[count:]])
    results = _convert_node(standard)
    call.fixes_sizes = standard.fixes_sizes
    return [x if x.rank < 3 else transposed(x, to_last(x.rank)) for x in results]


def _convert_node(call: Call) -> Sequence[Operand]:
    node = call.node
    if node.domain == STANDARD and (folded := _fold(call)) is not None:
        return folded
    try:
        converted = CONVERTERS[node.domain, node.op](call)
    except CoreError as error:
        raise type(error)(error.cause, error.remedy, node.label) from error.__cause__
    except (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
        _ = call.expected  # a node that is invalid raises here, and says so
        raise call.unsupported(f"this form of it cannot be imported: {error}") from error
    results = converted if isinstance(converted, list) else [converted]
    if len(results) != len(call.expected):
        raise call.unsupported("only its first output can be imported.")
    for result, expected in zip(results, call.expected, strict=True):
        verify(node, call.arrays, expected, result.tensor.numpy())
        if isinstance(result, Value) and not np.isfinite(expected).all():  # a random input can leave the domain
            result.sample = result.tensor.nan_to_num(1.0, 1.0, -1.0)
    return results


def _fold(call: Call) -> list[Constant] | None:
    """The results, if they are constants. Arithmetic on a quantized one is left to its converter."""
    if call.node.op in _MEASURES:
        call.fixes_sizes = call.fixes_sizes or isinstance(call.inputs[0] if call.inputs else None, Value)
        return [Constant(array) for array in call.expected]
    constants = [x for x in call.inputs if isinstance(x, Constant)]
    if any(isinstance(x, Value) for x in call.inputs):
        return None
    if call.node.op in _MOVES and call.expected and constants[0].array.dtype == np.float32:
        return [_moved(call, constants[0], place) for place in range(len(call.expected))]
    if any(x.format is not None for x in constants):
        return None
    return [Constant(single_precision(array)) for array in call.expected]


def _moved(call: Call, constant: Constant, place: int) -> Constant:
    return constant.moved(lambda x: torch.tensor(reference.run(call.node, [x.numpy(), *call.arrays[1:]])[place]))
