"""hls4ml's recipe for QONNX files, as docs/targets/hls4ml.md gives it, and its C++ simulation."""

import contextlib
import io
import tempfile
import warnings
from pathlib import Path

import numpy as np


def simulate(proto, inputs, io_type="io_parallel"):
    """The outputs, flattened, for `inputs` in torch's layout."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import hls4ml
        from qonnx.core.modelwrapper import ModelWrapper
        from qonnx.transformation.channels_last import ConvertToChannelsLastAndClean
        from qonnx.transformation.gemm_to_matmul import GemmToMatMul
        from qonnx.util.cleanup import cleanup_model

        model, inputs = cleanup_model(ModelWrapper(proto, make_deepcopy=True)), np.asarray(inputs)
        if any(model.get_nodes_by_op_type(op) for op in ("Conv", "MaxPool")):
            model = model.transform(ConvertToChannelsLastAndClean(make_input_channels_last=True))
            inputs = np.moveaxis(inputs, 1, -1)
        model = cleanup_model(model.transform(GemmToMatMul()))
        for node in model.get_nodes_by_op_type("Reshape") if io_type == "io_stream" else ():
            model.rename_tensor(node.output[0], node.name)
        options = {"granularity": "name", "backend": "Vitis", "default_precision": "fixed<48,16>"}
        config = hls4ml.utils.config_from_onnx_model(model, **options)
        design = hls4ml.converters.convert_from_onnx_model(
            model, hls_config=config, output_dir=folder, backend="Vitis", io_type=io_type
        )
        design.write()
        script = Path(folder, "build_lib.sh")  # with these few samples, optimizing takes longer than it saves
        script.write_text(script.read_text().replace("-O3", "-O0"))
        design._compile()
        return np.asarray(design.predict(np.ascontiguousarray(inputs))).reshape(len(inputs), -1)
