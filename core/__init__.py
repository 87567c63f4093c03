"""core-quant: quantized neural networks for PyTorch. What you train is what the hardware computes."""

import importlib
from typing import TYPE_CHECKING, Any

from core import function, nn, quant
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
from core.tensor import Grid, QuantTensor

if TYPE_CHECKING:
    from core import backend, graph, ptq, testing
    from core.backend.artifact import Artifact
    from core.backend.report import Problem, Report
    from core.backend.verification import Verification
    from core.ptq import calibrate
    from core.workflow.bit_loss import BitWidthLoss
    from core.workflow.check import check
    from core.workflow.compare import compare
    from core.workflow.export import export
    from core.workflow.load_checkpoint import load_checkpoint
    from core.workflow.quantize import quantize
    from core.workflow.quantize_layers import quantize_layers
    from core.workflow.save_integers import save_integers
    from core.workflow.summary import summary
    from core.workflow.targets import targets
    from core.workflow.unquantized import unquantized
    from core.workflow.verify import verify
    from core.workflow.write_report import write_report

__all__ = [
    "Artifact",
    "BitWidthLoss",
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
    "compare",
    "export",
    "function",
    "graph",
    "load_checkpoint",
    "nn",
    "ptq",
    "quant",
    "quantize",
    "quantize_layers",
    "save_integers",
    "summary",
    "targets",
    "testing",
    "unquantized",
    "verify",
    "write_report",
]

# What training does not need is loaded on first use.
_PACKAGES = ("backend", "graph", "ptq", "testing")
_HOMES = {"Artifact": "backend.artifact", "Problem": "backend.report", "Report": "backend.report"}
_HOMES |= {"Verification": "backend.verification", "BitWidthLoss": "workflow.bit_loss", "calibrate": "ptq"}

if not TYPE_CHECKING:  # a type checker would take any name for valid

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'core' has no attribute {name!r}")
        module = importlib.import_module(f"core.{name if name in _PACKAGES else _HOMES.get(name, 'workflow.' + name)}")
        globals()[name] = module if name in _PACKAGES else getattr(module, name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
