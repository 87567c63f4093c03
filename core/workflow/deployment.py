"""Check a model against a target, export it, and verify the file. None of these changes the caller's model."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from core.backend import BaseManager
from core.backend.artifact import Artifact
from core.backend.files import PathLike
from core.backend.report import Report
from core.backend.verification import Verification
from core.errors import ConfigError
from core.workflow.catalog import manager_for


def check(model: nn.Module, target: str | type[BaseManager], example: Any = None, **options: Any) -> Report:
    """Finds everything that `target` would refuse or run badly. It works before training, with provisional scales.

    The arguments are those of `export`.
    """
    return manager_for(target).check(model, example, **options)


def export(
    model: nn.Module,
    target: str | type[BaseManager],
    example: Any = None,
    path: PathLike | None = None,
    *,
    verify: bool = True,
    **options: Any,
) -> Artifact:
    """Writes the model, as it computes in eval mode, for `target`. Then runs the file and compares the two.

    Args:
        model: A trained or calibrated float32 model.
        target: A name from `core.targets()`, or a manager class.
        example: A tensor, a tuple of arguments or a dict of keywords. Without it, the shapes that `calibrate` saw are
            used, else `model.example_input_array`, else the last input shape of the first quantized layer.
        path: Where to save the file, once it is verified.
        verify: False skips the comparison.
        options: The target's own.

    Raises:
        NotCalibratedError: A scale is not set.
        TraceError: `forward` cannot be recorded.
        UnsupportedError: The target cannot express the model. The message lists every such layer.
        VerificationError: The file computes something else. The message names the first layer that differs.
    """
    return manager_for(target).export(model, example, path, verify=verify, **options)


def verify(model: nn.Module, artifact: Artifact, batches: Iterable[Any]) -> Verification:
    """Compares an artifact with `model` on more data: tensors, `(input, label)` pairs or dicts.

    Raises:
        VerificationError: They differ by more than float noise.
    """
    if not isinstance(artifact, Artifact):
        raise ConfigError(f"the artifact is a {type(artifact).__name__}.", "Pass what `core.export` returned.")
    return artifact._verify_on(model, batches)
