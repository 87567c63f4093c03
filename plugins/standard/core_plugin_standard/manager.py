"""The manager of the `standard` target."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import onnx
import onnxruntime
from torch import Tensor

from core import ConfigError
from core.backend import LoweredModel
from core.nn import WeightedLayer
from core_plugin_standard.arithmetic import RuntimeArithmetic
from core_plugin_standard.handlers import HANDLERS
from core_plugin_standard.recipe import RECIPE
from core_plugin_standard.runtime import RuntimeManager
from core_plugin_standard.transforms import (
    AdmitFloat8,
    DequantizeLate,
    DropMarks,
    FenceInexactFusions,
    KeepNormsApart,
    MarkKernels,
    PackWeights,
    QuantizeEarly,
    ToQOperator,
    ToScan,
)


class StdONNXManager(RuntimeManager):
    """Standard ONNX that a default ONNX Runtime session computes right, with integer kernels where it has them.

    Args:
        form: "qdq" writes QuantizeLinear and DequantizeLinear around float operators. "qoperator" writes QLinearConv,
            QLinearMatMul and MatMulInteger.
        dynamic_axes: Sizes that may vary besides the batch, by input name, as `{"x": {2: "height", 3: "width"}}`.
    """

    name = "standard"
    executor = f"ONNX Runtime {onnxruntime.__version__}"
    handlers = HANDLERS
    onnx_passes: Sequence[Any] = (
        QuantizeEarly(),
        DequantizeLate(),
        FenceInexactFusions(),
        KeepNormsApart(),
        "eliminate_unused_initializer",
    )
    recipe = RECIPE
    arithmetic = RuntimeArithmetic()

    def __init__(self, *, form: str = "qdq", **options: Any) -> None:
        super().__init__(**options)
        if form not in ("qdq", "qoperator"):
            raise ConfigError(f"`form` cannot be {form!r}.", "Pass 'qdq' or 'qoperator'.", f"target '{self.name}'")
        self._marks = DropMarks()
        self._to_qoperator = ToQOperator() if form == "qoperator" else None
        if self._to_qoperator is not None:
            self.onnx_passes = (*self.onnx_passes, self._to_qoperator, "eliminate_unused_initializer")

    def write(self, lowered: LoweredModel) -> onnx.ModelProto:
        joins = (each.site for each in lowered.handlers if not isinstance(each.site.layer, WeightedLayer))
        mark = MarkKernels({f"{site.key}/output" for site in joins if isinstance(site.arithmetic, RuntimeArithmetic)})
        last = ToScan(), self._marks, PackWeights(), "eliminate_unused_initializer"
        passes, self.onnx_passes = self.onnx_passes, (mark, AdmitFloat8(), *self.onnx_passes, *last)
        try:
            return super().write(lowered)
        finally:
            self.onnx_passes = passes

    def inspect(self, model: onnx.ModelProto, inputs: Sequence[Tensor], keys: Collection[str]) -> Mapping[str, Any]:
        readable = model if self._to_qoperator is None else self._to_qoperator.with_readouts(model)
        return super().inspect(self._marks.with_readouts(readable), inputs, keys)
