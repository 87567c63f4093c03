"""ONNX files in ONNX Runtime sessions whose only changed option is the number of threads."""

import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx
import torch
from onnxruntime import InferenceSession, SessionOptions
from torch import Tensor, nn

INTEGER_CONVOLUTIONS = ("QLinearConv", "ConvInteger")
WARM_UP_ROUNDS = 10
ROUNDS = 200


@dataclass(frozen=True)
class Profile:
    size: int
    integer_convolutions: int
    convolutions: int
    latency: float


def session_options() -> SessionOptions:
    """As many threads as torch has."""
    options = SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return options


def export_float(model: nn.Module, image: Tensor, path: Path) -> Path:
    """One file, weights included, for batches of one image or, given several, of any size."""
    shapes = ({0: "batch"},) if len(image) > 1 else None
    torch.onnx.export(
        model, (image,), path, input_names=["input"], dynamic_shapes=shapes, external_data=False, verbose=False
    )
    return path


def logits_of(path: Path, images: Tensor) -> Tensor:
    session = _session(path, session_options())
    return torch.cat([torch.from_numpy(session.run(None, _feed(session, image))[0]) for image in images.split(1)])


def profile(paths: Mapping[str, Path], image: Tensor) -> dict[str, Profile]:
    seconds = latencies(paths, image)
    return {
        name: Profile(path.stat().st_size, _integer_convolutions(path), _operators(path)["Conv"], seconds[name])
        for name, path in paths.items()
    }


def latencies(paths: Mapping[str, Path], image: Tensor, rounds: int = ROUNDS) -> dict[str, float]:
    """Median seconds. The files take turns, so that a change in the machine's load affects all alike."""
    options = session_options()
    # The threads of a session that has had its turn would otherwise spin, and slow the next one.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    sessions = {name: _session(path, options) for name, path in paths.items()}
    times: dict[str, list[float]] = {name: [] for name in paths}
    for _ in range(WARM_UP_ROUNDS + rounds):
        for name, session in sessions.items():
            feed = _feed(session, image)
            start = time.perf_counter()
            session.run(None, feed)
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[WARM_UP_ROUNDS:]) for name, seconds in times.items()}


def _integer_convolutions(path: Path) -> int:
    """Counted in the graph that the session really runs."""
    with tempfile.TemporaryDirectory() as folder:
        optimized = Path(folder) / "optimized.onnx"
        options = session_options()
        options.optimized_model_filepath = str(optimized)
        options.log_severity_level = 3  # it warns that the saved graph suits this CPU alone
        _session(path, options)
        operators = _operators(optimized)
    return sum(operators[name] for name in INTEGER_CONVOLUTIONS)


def _operators(path: Path) -> Counter[str]:
    return Counter(node.op_type for node in onnx.load(path).graph.node)


def _session(path: Path, options: SessionOptions) -> InferenceSession:
    return InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _feed(session: InferenceSession, image: Tensor) -> dict[str, object]:
    return {session.get_inputs()[0].name: image.contiguous().numpy()}
