"""Records a model as a `torch.fx.GraphModule`."""

from core.graph import signatures, wrappers
from core.graph.trainable.capture import trace

__all__ = ["signatures", "trace", "wrappers"]
