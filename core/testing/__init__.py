"""The conformance suite for targets."""

from core.testing.conformance import check_target

__all__ = ["check_target"]
