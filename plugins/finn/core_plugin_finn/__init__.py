"""The `finn` target: FINN-ONNX with whole-number thresholds, verified in qonnx."""

from core.backend import hooks_for
from core_plugin_finn.building.estimates import estimate
from core_plugin_finn.building.folder import write_build
from core_plugin_finn.manager import FINNManager

__all__ = ["FINNManager", "estimate", "export_finn_onnx", "write_build"]

export_finn_onnx = FINNManager.export_onnx
core_managers, core_handlers, core_placeholders, core_transforms = hooks_for(FINNManager)
