"""`estimate`: FINN's own figures for a model, which need not be trained."""

import copy
import json
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import onnx
from qonnx.core.datatype import DataType
from torch import nn

import core
from core import ConfigError, CoreError, NotCalibratedError, UnsupportedError
from core_plugin_finn.building.folder import checked_settings, write_build
from core_plugin_finn.transforms.names import MATRIX_OPS

_GET_FINN = (
    "Install finn-plus in an environment of its own (`pip install finn-plus psutil`; it needs no Vivado for this), and "
    "pass that environment's interpreter as `python=`. Or run the script of `write_build` in AMD's FINN container."
)
_FEEDERS = ("ConvolutionInputGenerator", "DownSampler", "FMPadding")


@attrs.frozen
class LayerEstimate:
    """One of FINN's hardware layers.

    Attributes:
        name: FINN's name for it.
        layer: The model's layer that it computes or feeds, if that has weights.
        lut: Look-up tables. FINN has no model for some small layers, and gives 0 for those.
        bram: Block RAMs of 18 kbit.
        uram: UltraRAMs.
        dsp: DSP slices.
        cycles: Clock cycles for one frame.
        fps: The frame rate that it could keep up.
        accumulator_bits: The width that FINN gives a matrix layer's sums, or None.
    """

    name: str
    layer: str
    lut: int
    bram: int
    uram: int
    dsp: int
    cycles: int
    fps: float
    accumulator_bits: int | None = None


@attrs.frozen(repr=False)
class Estimate:
    """What `estimate` returns. It prints as a table. `lut`, `bram`, `uram` and `dsp` are the sums over `layers`.

    Attributes:
        fps: That of the slowest layer.
    """

    board: str
    layers: tuple[LayerEstimate, ...]
    lut: int
    bram: int
    uram: int
    dsp: int
    fps: float

    def __repr__(self) -> str:
        def figures(each: "LayerEstimate | Estimate") -> list[str]:
            rate = f"{each.fps:,.0f}" if each.fps < np.inf else ""
            return [*(f"{count:,}" for count in (each.lut, each.bram, each.uram, each.dsp)), rate]

        rows = [["Layer", "In FINN", "Accumulator", "LUT", "BRAM18", "URAM", "DSP", "Frames/s"]]
        rows += [[each.layer, each.name, str(each.accumulator_bits or ""), *figures(each)] for each in self.layers]
        rows += [["Total", self.board, "", *figures(self)]]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map("{:{}{}}".format, row, "<<>>>>>>", widths)).rstrip() for row in rows)


def estimate(
    model: nn.Module,
    example: Any,
    *,
    board: str,
    target_fps: float,
    clock_mhz: float = 100,
    python: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Estimate:
    """Has FINN's builder estimate each layer's resources and frame rate. The model stays as it is.

    Quantizers without a scale get one from `example`. FINN sizes accumulators by the weights, so training moves the
    figures a little.

    Args:
        board: As for `write_build`, like `target_fps` and `clock_mhz`.
        python: The interpreter that has FINN. By default, this one.
        **options: Those of the export, such as `integer_input`.
    """
    settings = checked_settings(board, target_fps, clock_mhz)
    given = os.path.expanduser(python or sys.executable)
    interpreter = os.path.abspath(shutil.which(given) or given)  # the script runs in another folder
    _require_finn(interpreter)
    try:
        artifact = core.export(model, "finn", example, verify=False, **options)
    except NotCalibratedError:
        core.calibrate(model := copy.deepcopy(model), [example], progress=False)
        artifact = core.export(model, "finn", example, verify=False, **options)
    with tempfile.TemporaryDirectory() as name:
        first = artifact.example[0]
        folder = write_build(artifact, name, board=board, target_fps=target_fps, clock_mhz=clock_mhz, inputs=first)
        command = [interpreter, str(folder / "build.py"), "--estimate"]
        run = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
        if run.returncode:
            last = "\n".join(f"{run.stdout}{run.stderr}".strip().splitlines()[-12:])
            remedy = "If a package is missing, install it beside FINN. `write_build` gives a folder that repeats this."
            raise UnsupportedError(f"FINN's builder failed. It ended with:\n{last}", remedy, type(model).__name__)
        layers = _read(folder / "output", artifact.model, clock_mhz)
    sums = [sum(getattr(each, kind) for each in layers) for kind in ("lut", "bram", "uram", "dsp")]
    result = Estimate(settings["BOARD"], layers, *sums, min(each.fps for each in layers))  # type: ignore[call-arg]
    if result.fps < target_fps:
        slowest = min(layers, key=lambda each: each.fps)
        cause = f"FINN reaches {result.fps:,.0f} frames a second, not {target_fps:,.0f}."
        remedy = "Raise `clock_mhz`, shrink that layer, or set `mvau_wwidth_max` in the script of `write_build`."
        warnings.warn(str(CoreError(cause, remedy, slowest.layer or slowest.name)), stacklevel=2)
    return result


def _require_finn(interpreter: str) -> None:
    probe = [interpreter, "-c", "import importlib.util as u; raise SystemExit(u.find_spec('finn.builder') is None)"]
    try:
        is_missing = subprocess.run(probe, capture_output=True, check=False).returncode
    except OSError as error:
        raise ConfigError(f"it cannot be run: {error}", "Pass the path of a Python interpreter.", "`python`") from None
    if is_missing:
        raise ConfigError(f"it needs FINN, which {interpreter} does not have.", _GET_FINN, "estimate")


def _read(output: Path, exported: onnx.ModelProto, clock_mhz: float) -> tuple[LayerEstimate, ...]:
    reports = (output / "report" / f"estimate_layer_{kind}.json" for kind in ("resources", "cycles"))
    resources, cycles = (json.loads(path.read_bytes()) for path in reports)
    built = onnx.load(output / "intermediate_models" / "step_generate_estimate_reports.onnx")
    owners = _owners(exported, built)

    types = {node.name: x.s.decode() for node in built.graph.node for x in node.attribute if x.name == "accDataType"}
    widths = {name: DataType[text].bitwidth() for name, text in types.items()}

    def row(name: str) -> LayerEstimate:
        counts = [round(resources[name].get(kind, 0)) for kind in ("LUT", "BRAM_18K", "URAM", "DSP")]
        rate = clock_mhz * 1e6 / cycles[name] if cycles[name] else np.inf
        return LayerEstimate(name, owners.get(name, ""), *counts, cycles[name], rate, widths.get(name))  # type: ignore[call-arg]

    return tuple(row(node.name) for node in built.graph.node if node.name in resources)


def _owners(exported: onnx.ModelProto, built: onnx.ModelProto) -> dict[str, str]:
    """The model's layer for FINN's. FINN renames and reorders nodes, so they are known by their weights."""

    def signatures(model: onnx.ModelProto, kinds: tuple[str, ...]) -> list[tuple[str, tuple[int, float]]]:
        constants = {each.name: each for each in model.graph.initializer}
        nodes = [node for node in model.graph.node if node.op_type.startswith(kinds)]
        weights = [onnx.numpy_helper.to_array(constants[node.input[1]]) for node in nodes]
        return [(node.name, (x.size, x.clip(0).sum(dtype=float))) for node, x in zip(nodes, weights, strict=True)]

    waiting = defaultdict(list)
    for name, signature in signatures(exported, MATRIX_OPS):
        waiting[signature].append(name)
    owners = {name: waiting[key].pop(0) for name, key in signatures(built, ("MVAU", "VVAU")) if waiting[key]}
    readers = {node.input[0]: node.name for node in built.graph.node}
    for node in reversed(built.graph.node):
        if node.op_type.startswith(_FEEDERS):
            owners[node.name] = owners.get(readers.get(node.output[0], ""), "")
    return owners
