"""Asks a target what it makes of a model."""

from typing import Any

from torch import nn

from core.backend import BaseManager
from core.backend.report import Report
from core.workflow.targets import manager_for


def check(model: nn.Module, target: str | type[BaseManager], example: Any = None, **options: Any) -> Report:
    """Finds everything that `target` would refuse or run badly. It works before training, with provisional scales.

    The arguments are those of `export`.
    """
    return manager_for(target).check(model, example, **options)
