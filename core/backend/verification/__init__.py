"""Runs an exported file and compares it with the model."""

from core.backend.verification.outputs import LayerMatch, Verification

__all__ = ["LayerMatch", "Verification"]
