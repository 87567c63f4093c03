"""`write_build`: a folder that FINN builds as it stands."""

import difflib
import inspect
import itertools
import numbers
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from core import Artifact, ConfigError
from core_plugin_finn.building import script, steps
from core_plugin_finn.building.samples import draw_inputs
from core_plugin_finn.execution import execute
from core_plugin_finn.manager import FINNManager

BOARDS = (
    *("AUP-ZU3_8GB", "KV260_SOM", "Pynq-Z1", "Pynq-Z2", "RFSoC2x2", "RFSoC4x2", "Ultra96", "Ultra96-V2", "ZCU102"),
    *("ZCU104", "ZCU111", "U50", "U55C", "U200", "U250", "U280", "V80", "VCK190", "VEK280"),
)
_NEVER_BUILT = ("Cast", "DequantizeLinear", "Sum", "DepthToSpace", "LogSoftmax", "Exp", "ArgMax", "Flatten", "Squeeze")


def write_build(
    artifact: Artifact,
    folder: str | os.PathLike[str],
    *,
    board: str,
    target_fps: float,
    clock_mhz: float = 100,
    inputs: Any = None,
) -> Path:
    """Writes `model.onnx`, `input.npy`, `expected_output.npy` and `build.py`, and returns the folder.

    Args:
        artifact: What `core.export(model, "finn", ...)` returned.
        folder: It is made if need be. A `build.py` there with changes beyond its settings is kept as `build.py.old`.
        board: One that FINN knows, such as "Pynq-Z1" or "ZCU104", or an FPGA part.
        target_fps: The frame rate that FINN folds the layers for.
        clock_mhz: The design's clock.
        inputs: A batch of the model's first input, for FINN to verify on. By default, the example and drawn values.
    """
    settings = checked_settings(board, target_fps, clock_mhz)
    if not isinstance(artifact, Artifact) or not isinstance(artifact.manager, FINNManager):
        what = f"a file for '{artifact.manager.name}'" if isinstance(artifact, Artifact) else type(artifact).__name__
        raise ConfigError(f"it got {what}.", 'Pass what `core.export(model, "finn", example)` returns.', "write_build")
    model = artifact.model
    if any(node.op_type == "DebugMarker" for node in model.graph.node):
        remedy = "Call `enable_debug(model, inp=False, out=False)`, and export again."
        raise ConfigError("the file has DebugMarker nodes, which FINN cannot build.", remedy, "write_build")
    given = draw_inputs(artifact) if inputs is None else _checked_batch(inputs, artifact.example[0])
    fed = [artifact.manager._encoded([x.unsqueeze(0), *artifact.example[1:]])[0] for x in given]
    expected = [execute(model, [x])[model.graph.output[0].name] for x in fed]  # FINN feeds only the first input
    path = Path(folder).expanduser()
    try:
        path.mkdir(parents=True, exist_ok=True)
        artifact.save(path / "model.onnx")
        np.save(path / "input.npy", np.concatenate(fed))
        np.save(path / "expected_output.npy", np.concatenate(expected))
        _write_script(path / "build.py", _script(model, settings))
    except OSError as error:
        raise ConfigError(f"the folder cannot be written: {error}", "Choose another `folder`.", "write_build") from None
    return path


def checked_settings(board: Any, target_fps: Any, clock_mhz: Any) -> dict[str, Any]:
    """The script's constants."""
    names = {_bare(name): name for name in BOARDS} | {"kv260": "KV260_SOM"}
    is_part = isinstance(board, str) and re.fullmatch(r"(?ai)xc[a-z0-9]+(-[a-z0-9]+)+", board.strip())
    if not is_part and _bare(str(board)) not in names:
        close = [f"Did you mean {names[x]!r}? " for x in difflib.get_close_matches(_bare(str(board)), names, 1)]
        remedy = f"{''.join(close)}Pass one of {', '.join(BOARDS)}, or an FPGA part such as 'xc7z020clg400-1'."
        raise ConfigError(f"FINN has no board {board!r}.", remedy, "`board`")
    for name, value in (("clock_mhz", clock_mhz), ("target_fps", target_fps)):
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 1 <= float(value) < np.inf:
            raise ConfigError(f"it cannot be {value!r}.", "Pass a number from 1 up.", f"`{name}`")
    if target_fps > clock_mhz * 1e6:
        cause = f"it is more than one frame in each cycle of {clock_mhz} MHz."
        raise ConfigError(cause, "Lower it, or raise `clock_mhz`.", "`target_fps`")
    if is_part:  # FINN goes by the family's name in lower case. Grades such as `2MP` keep theirs
        family, _, rest = board.strip().partition("-")
        board = f"{family.lower()}-{rest}"
    else:
        board = names[_bare(board)]
    return {"BOARD": board, "TARGET_FPS": round(float(target_fps)), "CLOCK_NS": 1000 / float(clock_mhz)}


def _bare(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


def _checked_batch(inputs: Any, example: torch.Tensor) -> torch.Tensor:
    batch = torch.as_tensor(inputs) if isinstance(inputs, torch.Tensor | np.ndarray) else None
    if batch is None or batch.shape[1:] != example.shape[1:] or not len(batch) or not batch.is_floating_point():
        remedy = f"Pass a float tensor of the shape (batch, {', '.join(map(str, example.shape[1:]))})."
        raise ConfigError("they are no batch of the model's first input.", remedy, "`inputs`")
    if not batch.isfinite().all():
        raise ConfigError("they hold NaN or infinity.", "Pass samples of the model's real data.", "`inputs`")
    return batch.detach().float().cpu()


def _custom_steps(model: onnx.ModelProto) -> Iterator[tuple[str, Callable[..., Any]]]:
    """Each with the step of FINN's that follows it, or that it runs itself."""
    nodes = model.graph.node
    kinds, reads = {node.op_type for node in nodes}, [name for node in nodes for name in node.input[:1]]
    if "ConvTranspose" in kinds:
        yield "step_streamline", steps.step_transposed_convolutions
    if "Resize" in kinds:
        yield "step_convert_to_hw", steps.step_upsampling
    if "Pad" in kinds:
        yield "step_convert_to_hw", steps.step_padding_for_amd
    constants, integers = ({x.name for x in model.graph.initializer}, model.graph.quantization_annotation)
    operands = {node.input[1] for node in nodes if node.op_type in ("Add", "Mul")}
    joins = operands - constants or operands & {each.tensor_name for each in integers} or len(set(reads)) < len(reads)
    depthwise = any(each.name == "group" and each.i > 1 for node in nodes for each in node.attribute)
    if (
        joins
        or depthwise
        or kinds & {"Concat", "MaxPool", "MaxPoolNHWC", "QuantAvgPool2d"}
        or kinds >= {"Conv", "TopK"}
    ):
        yield "step_convert_to_hw", steps.step_layers_for_amd
    on_host = set[str]()
    for node in nodes:
        on_host.update(node.output if node.op_type == "Cast" or on_host.intersection(node.input) else ())
    if any(node.output[0] in on_host and node.op_type not in _NEVER_BUILT for node in nodes):
        yield "step_convert_to_hw", steps.step_convert_without_host


def _script(model: onnx.ModelProto, settings: dict[str, Any]) -> str:
    text, chosen = inspect.getsource(script), list(_custom_steps(model))
    for name, value in settings.items():  # each is a number, or a name that `checked_settings` has matched
        text = re.sub(rf"(?m)^{name} = \S+", f"{name} = {value!r}", text)
    if not chosen:
        return text
    head, rest = text.split("CUSTOM_STEPS: dict[str, Any] = {}")
    sources = "".join(f"\n\n{inspect.getsource(step)}" for _, step in chosen)
    names = {own: [step.__name__ for place, step in chosen if place == own] for own, _ in chosen}
    for own, listed in names.items():
        listed += [] if steps.step_convert_without_host.__name__ in listed else [f'"{own}"']
    lines = "".join(f'    "{own}": [{", ".join(listed)}],\n' for own, listed in names.items())
    return f"{head}{sources}\n\nCUSTOM_STEPS = {{  # what runs in the place of FINN's steps\n{lines}}}{rest}"


def _write_script(path: Path, text: str) -> None:
    def without_settings(source: bytes) -> bytes:
        return re.sub(rb"(?m)^(BOARD|TARGET_FPS|CLOCK_NS) = \S+", b"", source)

    if path.exists() and without_settings(path.read_bytes()) != without_settings(text.encode()):
        names = (path.with_name(f"build.py.old{count or ''}") for count in itertools.count())
        path.rename(next(name for name in names if not name.exists()))
    path.write_bytes(text.encode())
    path.chmod(0o755)  # for `finn run`
