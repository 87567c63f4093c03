"""The verbs. Import them from `core`."""

from core.workflow.catalog import targets
from core.workflow.deployment import check, export, verify

__all__ = ["check", "export", "targets", "verify"]
