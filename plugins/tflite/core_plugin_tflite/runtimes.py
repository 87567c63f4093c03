"""The two interpreters: what each can do, and how it runs a file."""

import importlib.metadata
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from tflite_micro.python.tflite_micro import runtime as micro

from core_plugin_tflite.arithmetic import LiteRTArithmetic, MicroArithmetic, TFLiteArithmetic

Call = Callable[[Sequence[Any]], list[Any]]  # from the arrays of the file's inputs to those of its outputs


class Runtime(ABC):
    """
    Attributes:
        has_int4_linear: Whether FULLY_CONNECTED takes int4 with a scale for each output. If not, CONV_2D stands in.
        most_classes: Of a softmax.
    """

    name: str
    version: str
    arithmetic: TFLiteArithmetic
    has_int4_linear: bool = True
    most_classes: int | None = None

    @abstractmethod
    def load(self, content: bytes) -> Call: ...


class LiteRT(Runtime):
    name, version, arithmetic = "LiteRT", importlib.metadata.version("ai-edge-litert"), LiteRTArithmetic()

    def load(self, content: bytes) -> Call:
        interpreter = Interpreter(model_content=content)
        interpreter.allocate_tensors()
        inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()

        def call(arrays: Sequence[Any]) -> list[Any]:
            for details, x in zip(inputs, arrays, strict=True):
                interpreter.set_tensor(details["index"], x)
            interpreter.invoke()
            return [interpreter.get_tensor(details["index"]) for details in outputs]

        return call


class Micro(Runtime):
    name, version, arithmetic = "TFLite Micro", importlib.metadata.version("tflite-micro"), MicroArithmetic()
    has_int4_linear = False
    most_classes = 511  # its shift must stay below 32, so the powers must add up to less than 512

    def load(self, content: bytes) -> Call:
        interpreter = micro.Interpreter.from_bytes(content, arena_size=ample_arena(content))
        count = schema.Model.GetRootAs(content).Subgraphs(0).OutputsLength()

        def call(arrays: Sequence[Any]) -> list[Any]:
            for index, x in enumerate(arrays):
                interpreter.set_input(x, index)
            interpreter.invoke()
            return [interpreter.get_output(index) for index in range(count)]

        return call


def ample_arena(content: bytes) -> int:
    """Room for each tensor on its own, in 32 bits, with a scratch buffer as large."""
    graph = schema.Model.GetRootAs(content).Subgraphs(0)
    sizes = (int(np.prod(graph.Tensors(index).ShapeAsNumpy())) for index in range(graph.TensorsLength()))
    return 2**16 + sum(8 * size + 1024 for size in sizes)
