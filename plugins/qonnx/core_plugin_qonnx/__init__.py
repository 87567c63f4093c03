"""The targets `qonnx`, the general interchange form, and `hls4ml`, the part of it that hls4ml computes right.

`import_model` goes the other way, from a QONNX file to a trainable model.
"""

from core.backend import hooks_for
from core_plugin_qonnx.hls4ml.manager import HLS4MLManager
from core_plugin_qonnx.importer.conversion import import_model
from core_plugin_qonnx.manager import QONNXManager

__all__ = ["HLS4MLManager", "QONNXManager", "export_hls4ml_onnx", "export_qonnx", "import_model"]

export_qonnx = QONNXManager.export_onnx
export_hls4ml_onnx = HLS4MLManager.export_onnx
core_managers, core_handlers, core_placeholders, core_transforms = hooks_for(QONNXManager, HLS4MLManager)
