"""Takes a file through FINN's own builder, by the script of `write_build`, and reads what the builder leaves."""

import contextlib
import io
import json
import logging
import os
import runpy
import shutil
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import attrs
import numpy as np
import onnx

from core_plugin_finn import write_build
from core_plugin_finn.building import script

HARDWARE = "finn.custom_op.fpgadataflow"
STAGES = ("tidy_up", "streamline", "minimize_bit_width_initial")  # later ones need Vivado to run


@attrs.define
class Design:
    """What came of a file.

    Attributes:
        outputs: For each stage that runs in Python, the outputs on all samples, flattened and side by side.
        streamlined: The nodes after streamlining.
        software: The nodes that were not converted.
        layers: The specialised layers of the one partition.
        floats: Those of them with a float stream.
        resources: FINN's estimate.
    """

    outputs: dict
    streamlined: list
    software: list
    layers: list
    floats: list
    resources: dict

    def count(self, *prefixes):
        return sum(layer.startswith(prefixes) for layer in self.layers)

    def assert_gives(self, expected, tolerance=0.0):
        parts = expected if isinstance(expected, list | tuple) else [expected]
        expected = np.concatenate([part.detach().reshape(len(part), -1) for part in parts], 1)
        for stage, outputs in self.outputs.items():
            np.testing.assert_allclose(outputs, expected, rtol=0, atol=tolerance, err_msg=stage)


def build(artifact, inputs):
    """Exits unless FINN builds and verifies the folder. `inputs` holds samples as the file takes them."""
    with tempfile.TemporaryDirectory() as name:
        folder = write_build(artifact, name, board="Pynq-Z1", target_fps=1000, inputs=artifact.example[0])
        return build_folder(folder, inputs)


def build_file(proto, inputs, expected):
    """The same for any file that needs no custom steps."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        onnx.save(proto, folder / "model.onnx")
        np.save(folder / "input.npy", inputs[:1])
        np.save(folder / "expected_output.npy", expected[:1])
        shutil.copy(script.__file__, folder / "build.py")
        return build_folder(folder, inputs)


def build_folder(folder, inputs):
    with beside_finn():
        if settings := sys.modules.get("finn.util.settings"):
            settings._SETTINGS = None  # they name the last build's folder
        runpy.run_path(str(folder / "build.py"), run_name="__main__")
        models = {stage: saved_model(folder, stage) for stage in STAGES}
        outputs = {stage: _run(model, np.asarray(inputs)) for stage, model in models.items() if len(inputs)}
    built = saved_model(folder, "generate_estimate_reports")
    types = {
        node.name: {built.get_tensor_datatype(x).name for x in (node.input[0], *node.output)}
        for node in built.graph.node
    }
    return Design(
        outputs,
        streamlined=[node.op_type for node in models["streamline"].graph.node],
        software=[node.op_type for node in models[STAGES[-1]].graph.node if not node.domain.startswith(HARDWARE)],
        layers=[node.op_type for node in built.graph.node],
        floats=[node.op_type for node in built.graph.node if "FLOAT32" in types[node.name]],
        resources=json.loads((folder / "output/report/estimate_layer_resources.json").read_bytes())["total"],
    )


def saved_model(folder, stage):
    from qonnx.core.modelwrapper import ModelWrapper

    return ModelWrapper(onnx.load(Path(folder, "output", "intermediate_models", f"step_{stage}.onnx")))


@contextlib.contextmanager
def beside_finn():
    """Importing FINN takes longer than a build, so builds share a process. This undoes what one sets."""
    printed = io.StringIO()
    try:
        with mock.patch.dict(os.environ, NUM_DEFAULT_WORKERS="1"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
                yield
    except SystemExit as stop:
        raise AssertionError(f"{stop}\n{printed.getvalue()[-3000:]}") from None
    finally:
        logging.root.setLevel(logging.WARNING)
        for logger in (logging.root, *logging.root.manager.loggerDict.values()):
            for handler in [x for x in getattr(logger, "handlers", ()) if type(x) is logging.FileHandler]:
                logger.removeHandler(handler)
                handler.close()


def _run(model, inputs):
    from finn.core.onnx_exec import execute_onnx

    name = model.get_first_global_in()
    runs = [execute_onnx(model, {name: x.reshape(model.get_tensor_shape(name))}) for x in inputs]
    return np.stack([np.concatenate([run[value.name].flatten() for value in model.graph.output]) for run in runs])
