"""Graph passes that make ONNX Runtime fuse what it computes exactly, and nothing else."""

from core_plugin_standard.transforms.dequantize_late import DequantizeLate
from core_plugin_standard.transforms.fences import FenceInexactFusions, KeepNormsApart
from core_plugin_standard.transforms.float8 import AdmitFloat8
from core_plugin_standard.transforms.marks import DropMarks
from core_plugin_standard.transforms.packing import PackWeights
from core_plugin_standard.transforms.patterns import MarkKernels
from core_plugin_standard.transforms.qoperator import ToQOperator
from core_plugin_standard.transforms.quantize_early import QuantizeEarly
from core_plugin_standard.transforms.scan import ToScan

__all__ = [
    "AdmitFloat8",
    "DequantizeLate",
    "DropMarks",
    "FenceInexactFusions",
    "KeepNormsApart",
    "MarkKernels",
    "PackWeights",
    "QuantizeEarly",
    "ToQOperator",
    "ToScan",
]
