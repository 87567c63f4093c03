"""ONNX Runtime's static quantization, W8A8.

Weights are uint8, as the activations are: on a CPU without VNNI, int8 weights saturate the integer kernels, and
`reduce_range` avoids that at the cost of a bit. Percentile calibration gave a higher SQNR than MinMax, Entropy and
Distribution. The logits stay float, which raises it a little more.
"""

import contextlib
import io
import time
from pathlib import Path
from unittest import mock

from onnxruntime.quantization import (
    CalibrationDataReader,
    CalibrationMethod,
    QuantFormat,
    QuantType,
    quant_pre_process,
    quantize_static,
)
from torch import Tensor

from measures import Quantized
from onnx_files import session_options


class _Reader(CalibrationDataReader):
    def __init__(self, images: Tensor) -> None:
        self._feeds = ({"input": image.contiguous().numpy()} for image in images.split(1))

    def get_next(self) -> dict[str, object] | None:
        return next(self._feeds, None)


def quantize(float_file: Path, images: Tensor, path: Path) -> Quantized:
    prepared = path.with_suffix(".prepared.onnx")
    # The calibrator takes no session options. Left alone it uses every core, and idle threads count as CPU time.
    with mock.patch("onnxruntime.SessionOptions", session_options), contextlib.redirect_stdout(io.StringIO()):
        start = time.process_time()
        quant_pre_process(float_file, prepared)
        quantize_static(
            prepared,
            path,
            _Reader(images),
            quant_format=QuantFormat.QDQ,
            per_channel=True,
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QUInt8,
            calibrate_method=CalibrationMethod.Percentile,
            extra_options={"CalibPercentile": 99.999, "OpTypesToExcludeOutputQuantization": ["Gemm"]},
        )
        seconds = time.process_time() - start
    return Quantized(path, seconds, "Measured on the file. Timed from the float ONNX file.")


def quantize_for_speed(float_file: Path, images: Tensor, path: Path) -> None:
    """Its quickest form: uint8 activations, and int8 weights for each channel. Those saturate without VNNI."""
    prepared = path.with_suffix(".prepared.onnx")
    quant_pre_process(float_file, prepared)
    types = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QInt8}
    quantize_static(prepared, path, _Reader(images), quant_format=QuantFormat.QDQ, per_channel=True, **types)
