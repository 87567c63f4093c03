"""Graph passes that make ONNX Runtime fuse what it computes exactly, and nothing else."""

from core_plugin_standard.transforms.dequantize_late import DequantizeLate
from core_plugin_standard.transforms.fences import FenceInexactFusions
from core_plugin_standard.transforms.patterns import MarkKernels
from core_plugin_standard.transforms.qoperator import ToQOperator
from core_plugin_standard.transforms.quantize_early import QuantizeEarly

__all__ = ["DequantizeLate", "FenceInexactFusions", "MarkKernels", "QuantizeEarly", "ToQOperator"]
