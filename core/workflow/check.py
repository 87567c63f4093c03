"""Asks a target what it makes of a model."""

from typing import Any

from torch import nn

from core.backend.report import Report
from core.workflow.targets import Target, manager_for


def check(model: nn.Module, target: Target, example: Any = None, *, rehearse: bool = True, **options: Any) -> Report:
    """Finds everything that `target` would refuse or run badly. It works before training, with provisional scales.

    Args:
        model: A float32 model. It is left as it was.
        target: As for `export`.
        example: As for `export`.
        rehearse: Whether to write and verify a trial file too. Only that shows whether ordinary torch operators come
            out right, and whether the batch size can vary. False asks the handlers alone, in about the time of a trace.
        options: The target's own.
    """
    # A manager's own `check` may predate the option.
    options = options if rehearse is True else options | {"rehearse": rehearse}
    return manager_for(target).check(model, example, **options)
