"""Reads and runs `.tflite` files as their users do, with nothing of the plugin's."""

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from tflite_micro.python.tflite_micro import runtime

import core

TARGETS = ("tflite", "tflite_micro")
NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if isinstance(code, int)}


def parsed(content):
    return schema.ModelT.InitFromPackedBuf(content)


def operators(content):
    model = parsed(content)
    return [NAMES[model.operatorCodes[each.opcodeIndex].builtinCode] for each in model.subgraphs[0].operators]


def interpreter_for(content, target, arena_size=1 << 26):
    """A function from the arrays of the file's inputs to that of its first output."""
    if target == "tflite":
        interpreter = Interpreter(model_content=content)
        runner = interpreter.get_signature_runner()
        names = [each.name.decode() for each in parsed(content).signatureDefs[0].inputs]
        return lambda *arrays: next(iter(runner(**dict(zip(names, arrays, strict=True))).values()))
    interpreter = runtime.Interpreter.from_bytes(content, arena_size=arena_size)

    def call(*arrays):
        for index, x in enumerate(arrays):
            interpreter.set_input(x, index)
        interpreter.invoke()
        return interpreter.get_output(0)

    return call


def results(content, target, *batches):
    """Real values in and out. A tensor whose shape differs in the file has its channels last there."""
    graph, call = parsed(content).subgraphs[0], interpreter_for(content, target)
    inputs, output = [graph.tensors[index] for index in graph.inputs], graph.tensors[graph.outputs[0]]

    def codes(x, tensor):
        x = x if x.shape == tuple(tensor.shape) and x.dim() != 4 else x.movedim(1, -1)
        steps = np.rint(x.contiguous().numpy() / tensor.quantization.scale[0])
        return (steps + tensor.quantization.zeroPoint[0]).clip(-128, 127).astype(np.int8)

    samples = zip(*[batch.split(1) for batch in batches], strict=True)
    found = np.concatenate([call(*map(codes, sample, inputs)) for sample in samples])
    return torch.tensor(found.astype(np.float32) - int(output.quantization.zeroPoint[0])) * output.quantization.scale[0]


def deployed(model, target, *batches, **options):
    """The calibrated model and its file's content."""
    quantized = core.quantize(model.eval(), target, tuple(x[:1] for x in batches), **options)
    core.calibrate(quantized, [batches], progress=False)
    artifact = core.export(quantized, target, verify=False)
    assert not [each for each in artifact.report.problems if "does not round" in each.message]
    return quantized.eval(), artifact.model


@torch.no_grad()
def mismatches(quantized, content, target, *batches):
    found, expected = results(content, target, *batches), quantized(*batches)
    found = found if found.shape == expected.shape and found.dim() != 4 else found.movedim(-1, 1)
    assert found.shape == expected.shape
    return int((found != expected).sum())
