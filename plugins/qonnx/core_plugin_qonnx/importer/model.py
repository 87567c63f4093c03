"""The module that `import_model` returns. It holds its program as plain data, and none of the file's text."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from core import ConfigError, QuantTensor
from core.nn import QuantCat

PROGRAM_VERSION = 1

# (kind, target, operands, options). The kind says whether the target is a "number", or names a "layer", a "tensor" or
# a "function". Operands are places in the list of results, which starts with the model's inputs.
Step = tuple[str, Any, tuple[int, ...], dict[str, Any]]


def _repeat_for_batch(constant: Tensor, x: Tensor, dim: int) -> Tensor:
    return constant.expand(*[x.shape[dim] if each == dim else -1 for each in range(constant.dim())])


# Pickles hold these keys, so each keeps its meaning.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": torch.abs,
    "add": operator.add,
    "amax": torch.amax,
    "amin": torch.amin,
    "argmax": torch.argmax,
    "clamp": torch.clamp,
    "conv1d": F.conv1d,
    "conv2d": F.conv2d,
    "conv3d": F.conv3d,
    "conv_transpose1d": F.conv_transpose1d,
    "conv_transpose2d": F.conv_transpose2d,
    "conv_transpose3d": F.conv_transpose3d,
    "div": operator.truediv,
    "erf": torch.erf,
    "exp": torch.exp,
    "expand": lambda x, sizes: x.expand(sizes),
    "flatten": lambda x: x.flatten(1),
    "index_select": lambda x, index, dim: torch.index_select(x, dim, index),
    "linear": F.linear,
    "log": torch.log,
    "matmul": torch.matmul,
    "maximum": torch.maximum,
    "mean": torch.mean,
    "minimum": torch.minimum,
    "mul": operator.mul,
    "neg": operator.neg,
    "pad": F.pad,
    "permute": lambda x, dims: x.permute(dims),
    "pow": operator.pow,
    "reciprocal": torch.reciprocal,
    "repeat": lambda x, counts: x.repeat(counts),
    "repeat_for_batch": _repeat_for_batch,
    "reshape": lambda x, shape: x.reshape(shape),
    "select": torch.select,
    "slice": lambda x, dim, bounds: x[(*[slice(None)] * dim, slice(*bounds))],
    "sqrt": torch.sqrt,
    "sub": operator.sub,
    "sum": torch.sum,
}


class ImportedGraph(nn.Module):
    """Runs the steps of a file with any number of inputs. Its layers are its children.

    Attributes:
        input_shapes: The file's. Those that start with the same size as the first have a batch dimension.
        fixes_sizes: Whether the steps hold only for these shapes, apart from the batch.
        runs_in_parts: Whether they hold only for the file's batch size, so that a larger batch is split.
    """

    example_input_array: Tensor | tuple[Tensor, ...]

    def __init__(
        self,
        steps: Sequence[Step],
        outputs: Sequence[int],
        input_shapes: Sequence[tuple[int, ...]],
        *,
        fixes_sizes: bool,
        runs_in_parts: bool,
    ) -> None:
        super().__init__()
        self._version_of_program = PROGRAM_VERSION
        self._steps, self._outputs = tuple(steps), tuple(outputs)
        self._last_reads = {operand: place for place, step in enumerate(steps) for operand in step[2]}
        self.input_shapes, self.fixes_sizes, self.runs_in_parts = tuple(input_shapes), fixes_sizes, runs_in_parts

    def forward(self, *inputs: Tensor) -> Any:
        self._require_fitting(inputs)
        outputs = self._run_in_parts(inputs) if self.runs_in_parts else self._run(inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        results: list[Any] = [*inputs]
        for place, (kind, target, operands, options) in enumerate(self._steps):
            if kind == "number":
                results.append(target)
            elif kind == "tensor":
                results.append(getattr(self, target))
            else:
                function = getattr(self, target) if kind == "layer" else FUNCTIONS[target]
                results.append(call(function, [results[operand] for operand in operands], options))
            for operand in operands:
                if self._last_reads[operand] == place and operand not in self._outputs:
                    results[operand] = None
        return [plain(results[place]) for place in self._outputs]

    def _run_in_parts(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        size, given = self.input_shapes[0][0], inputs[0].shape[0]
        if given == size:
            return self._run(inputs)
        if given % size or not given:
            cause = f"the file's operators work across its first dimension of {size}, and the input has {given}."
            raise ConfigError(cause, f"Pass a multiple of {size}.", type(self).__name__)
        is_batched = [shape[:1] == (size,) for shape in self.input_shapes]
        parts = [
            self._run([x[start : start + size] if split else x for x, split in zip(inputs, is_batched, strict=True)])
            for start in range(0, given, size)
        ]
        return [torch.cat(torch.atleast_1d(results)) for results in zip(*parts, strict=True)]

    def _require_fitting(self, inputs: Sequence[Tensor]) -> None:
        if len(inputs) != len(self.input_shapes):
            cause = f"the file has {len(self.input_shapes)} inputs, and the call {len(inputs)}."
            raise ConfigError(cause, "Pass them in the file's order.", type(self).__name__)
        for x, shape in zip(inputs, self.input_shapes, strict=True):
            if isinstance(x, np.ndarray):
                raise ConfigError("it got a NumPy array.", "Pass `torch.from_numpy(array)`.", type(self).__name__)
            if x.dim() != len(shape) or (self.fixes_sizes and tuple(x.shape[1:]) != shape[1:]):
                cause = f"the file takes the shape {shape}, and the input has {tuple(x.shape)}."
                raise ConfigError(cause, "Pass a batch of samples in the file's shape.", type(self).__name__)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state["_version_of_program"]) > PROGRAM_VERSION:
            cause = f"its program has format version {version}, and this release reads up to {PROGRAM_VERSION}."
            raise ConfigError(cause, "Upgrade core-plugin-qonnx.", type(self).__name__)
        super().__setstate__(state)


class ImportedModel(ImportedGraph):
    """A file with one input. The signature lets the core tell that input from the label in a batch."""

    def forward(self, input: Tensor) -> Any:  # type: ignore[override]
        return super().forward(input)


def call(function: Callable[..., Any], operands: Sequence[Any], options: dict[str, Any]) -> Any:
    return function(list(operands)) if isinstance(function, QuantCat) else function(*operands, **options)


def plain(x: Tensor | QuantTensor) -> Tensor:
    return x.value if isinstance(x, QuantTensor) else x
