"""Functions that compute in torch, and become one ONNX node each in an export."""

import contextvars
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from core._torch import private
from core.errors import PluginError

# Marks the nodes of placeholders, which constant folding must leave as they are.
PLACEHOLDER_MARK = "core.placeholder"
# Set while the core writes the nodes itself, from the calls that a TorchFunctionMode hears.
LISTENING = contextvars.ContextVar("listening", default=False)


class Placeholder:
    """See `placeholder`."""

    def __init__(self, body: Callable[..., Tensor], name: str, version: int) -> None:
        domain, _, self.op_type = name.rpartition("::")
        self.domain = "" if domain == "ai.onnx" else domain
        self.version = version
        self.body = body
        self._signature = inspect.signature(body)
        if not self.op_type.isidentifier():
            raise PluginError(f"'{name}' does not name an operator.", "Write it as 'domain::Op'.", body.__name__)
        functools.update_wrapper(self, body)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if not torch.onnx.is_in_onnx_export():
            return self.body(*args, **kwargs)
        if LISTENING.get():
            return handle_torch_function(self, (), *args, **kwargs)
        with private("untraced")():  # the body gives the shape and the type, and stays out of the graph
            result = self.body(*args, **kwargs)
        inputs, attributes = self.split(args, kwargs)
        options: dict[str, Any] = {
            "dtype": result.dtype,
            "shape": result.shape,
            "metadata_props": {PLACEHOLDER_MARK: "1"},
        }
        name, version = f"{self.domain}::{self.op_type}", self.version if self.domain else None
        return torch.onnx.ops.symbolic(name, inputs, attributes, version=version, **options)

    def split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Tensor | None], dict[str, Any]]:
        """The node's inputs, and its attributes with their defaults. An attribute of None is left out."""
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        inputs: list[Tensor | None] = []
        attributes: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            kind = self._signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_POSITIONAL:
                inputs += value
            elif kind is inspect.Parameter.VAR_KEYWORD:
                attributes |= value
            elif kind is not inspect.Parameter.KEYWORD_ONLY and (value is None or isinstance(value, Tensor)):
                inputs.append(value)
            else:
                attributes[name] = value
        while inputs and inputs[-1] is None:
            inputs.pop()
        if any(isinstance(value, Tensor) for value in attributes.values()):
            remedy = "Make it a positional argument, or pass `.tolist()`."
            cause = "a placeholder's keyword is a tensor, but attributes are plain values."
            raise PluginError(cause, remedy, self.op_type)
        return inputs, {name: value for name, value in attributes.items() if value is not None}


def placeholder(name: str, version: int = 1) -> Callable[[Callable[..., Tensor]], Placeholder]:
    """Makes a function stand for the ONNX node `domain::Op`. A name without a domain is a standard operator.

    Positional arguments are the node's inputs, keywords are its attributes, and the body is its arithmetic, which
    returns one tensor. The body must not read values into Python, since the exporter runs it on shapes alone.
    `version` is that of the domain; standard operators follow the file's opset.
    """
    return lambda body: Placeholder(body, name, version)
