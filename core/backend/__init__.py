"""What a target is built from. `core.backend.onnx` adds what ONNX targets share."""

from core.backend.handler import BaseHandler
from core.backend.hooks import hookimpl, hooks_for
from core.backend.lowered import LoweredModel
from core.backend.manager import BaseManager
from core.backend.placeholders import placeholder
from core.backend.weights_manager import Job, WeightsManager
from core.errors import warn
from core.graph.sites.site import Site
from core.nn.merge import QuantProduct
from core.nn.recurrence import Recurrence
from core.nn.resample import QuantResample
from core.quant import Recipe
from core.quant.arithmetic import Arithmetic
from core.tensor.grid import sum_range
from core.tensor.rules import torch_functions

__all__ = [
    "Arithmetic",
    "BaseHandler",
    "BaseManager",
    "Job",
    "LoweredModel",
    "QuantProduct",
    "QuantResample",
    "Recipe",
    "Recurrence",
    "Site",
    "WeightsManager",
    "hookimpl",
    "hooks_for",
    "placeholder",
    "sum_range",
    "torch_functions",
    "warn",
]
