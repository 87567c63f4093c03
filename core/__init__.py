"""core-quant: quantized neural networks for PyTorch. What you train is what the hardware computes."""

from core import backend, function, graph, nn, ptq, quant
from core.backend.artifact import Artifact
from core.backend.report import Problem, Report
from core.backend.verification import Verification
from core.errors import (
    CalibrationError,
    ConfigError,
    CoreError,
    NotCalibratedError,
    PluginError,
    TraceError,
    UnsupportedError,
    VerificationError,
)
from core.ptq import calibrate
from core.tensor import Grid, QuantTensor
from core.workflow import check, export, quantize, quantize_layers, targets, verify

__all__ = [
    "Artifact",
    "CalibrationError",
    "ConfigError",
    "CoreError",
    "Grid",
    "NotCalibratedError",
    "PluginError",
    "Problem",
    "QuantTensor",
    "Report",
    "TraceError",
    "UnsupportedError",
    "Verification",
    "VerificationError",
    "backend",
    "calibrate",
    "check",
    "export",
    "function",
    "graph",
    "nn",
    "ptq",
    "quant",
    "quantize",
    "quantize_layers",
    "targets",
    "verify",
]
