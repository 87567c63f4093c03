"""The verbs. Import them from `core`."""

from core.workflow.catalog import targets
from core.workflow.deployment import check, export, verify
from core.workflow.quantization import quantize
from core.workflow.swapping import quantize_layers

__all__ = ["check", "export", "quantize", "quantize_layers", "targets", "verify"]
