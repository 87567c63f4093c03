"""Compares an exported file with its model on further data."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from core.backend.artifact import Artifact
from core.backend.verification.outputs import Verification
from core.errors import ConfigError


def verify(model: nn.Module, artifact: Artifact, batches: Iterable[Any]) -> Verification:
    """Compares an artifact with `model` on more data: tensors, `(input, label)` pairs or dicts.

    Raises:
        VerificationError: They differ by more than float noise.
    """
    if not isinstance(artifact, Artifact):
        raise ConfigError(f"the artifact is a {type(artifact).__name__}.", "Pass what `core.export` returned.")
    return artifact._verify_on(model, batches)
