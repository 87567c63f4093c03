"""Recognises the models and files of other tools, so that an error can point to the right page."""

import os
from collections.abc import Iterable
from typing import Any

from torch import nn

from core._torch import comes_from
from core.errors import ConfigError

FROM_BREVITAS = "docs/from-brevitas.md shows how to rebuild the network from `core.nn` and bring its weights along."
FROM_ONNX = (
    "core-quant starts from PyTorch, and ONNX is what it writes. Pass the PyTorch model or checkpoint that the file "
    "came from: see docs/quantize.md for a float one, and docs/from-brevitas.md for one of Brevitas."
)
_BREVITAS_KEYS = (".tensor_quant.", "fused_activation_quant_proxy.", "scaling_impl.")


def refuse_brevitas(model: nn.Module) -> None:
    for path, module in model.named_modules():
        if comes_from(type(module), "brevitas"):
            raise ConfigError("it is a Brevitas module.", FROM_BREVITAS, path or type(model).__name__)


def brevitas_key(keys: Iterable[str]) -> str | None:
    """The first of a checkpoint's keys that is a Brevitas quantizer's."""
    return next((key for key in keys if any(part in f".{key}" for part in _BREVITAS_KEYS)), None)


def is_onnx(value: Any) -> bool:
    """Whether it is the name of an ONNX file, or one that is loaded."""
    if isinstance(value, str | os.PathLike):
        return str(value).lower().endswith((".onnx", ".qonnx", ".ort"))
    return type(value).__name__ in ("ModelProto", "ModelWrapper", "InferenceSession")
