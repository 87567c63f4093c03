"""Files of int8 operators: the `tflite` target for LiteRT, and `tflite_micro` for TFLite Micro."""

from core.backend import hooks_for
from core_plugin_tflite.firmware import Requirements, requirements, write_c_array
from core_plugin_tflite.managers import LiteRTManager, MicroManager

__all__ = ["LiteRTManager", "MicroManager", "Requirements", "requirements", "write_c_array"]

core_managers, core_handlers, core_placeholders, core_transforms = hooks_for(LiteRTManager, MicroManager)
