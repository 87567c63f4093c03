"""The verbs. Import them from `core`."""

from core.workflow.bit_loss import BitWidthLoss
from core.workflow.catalog import targets
from core.workflow.checkpoints import load_checkpoint
from core.workflow.costs import summary
from core.workflow.deployment import check, export, verify
from core.workflow.integers import save_integers
from core.workflow.page import write_report
from core.workflow.quantization import quantize
from core.workflow.swapping import quantize_layers

__all__ = [
    "BitWidthLoss",
    "check",
    "export",
    "load_checkpoint",
    "quantize",
    "quantize_layers",
    "save_integers",
    "summary",
    "targets",
    "verify",
    "write_report",
]
