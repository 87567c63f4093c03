"""Writes a model for a target."""

from typing import Any

from torch import nn

from core._files import PathLike
from core.backend.artifact import Artifact
from core.workflow.targets import Target, manager_for


def export(
    model: nn.Module,
    target: Target,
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
        verify: False skips the comparison, which runs on the example and on three seeded batches of 2 to 32 samples.
        options: The target's own.

    Raises:
        NotCalibratedError: A scale is not set.
        TraceError: `forward` cannot be recorded.
        UnsupportedError: The target cannot express the model. The message lists every such layer.
        VerificationError: The file computes something else. The message names the first layer that differs.
    """
    return manager_for(target).export(model, example, path, verify=verify, **options)
