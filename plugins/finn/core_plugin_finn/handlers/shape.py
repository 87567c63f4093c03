"""Changes of shape."""

import attrs
from torch import Tensor, nn

from core import UnsupportedError
from core.backend import Site, torch_functions
from core_plugin_finn.handlers.base import StreamHandler
from core_plugin_finn.operand import Operand
from core_plugin_finn.streams import Stream


class ReshapeHandler(StreamHandler):
    handled_layer = (nn.Flatten, nn.Unflatten, *torch_functions("flatten unflatten view reshape squeeze unsqueeze"))

    def lower(self, site: Site, *operands: Operand) -> Stream:
        (operand,) = operands
        before, after, stream = operand.shape, site.output_shape, operand.stream
        assert after is not None
        self.shape = (*after, 1) if len(after) == 3 and before != after else after  # a sequence is held as an image
        if before != after:
            stream = Stream(attrs.evolve(stream.wire, negate_weights=None, reshaped=True), stream.steps)
        if stream.channels == 1 or before[:2] == after[:2]:
            return stream
        if after == (1, before.numel()):
            return stream.flattened(before[2:].numel())
        cause = "it mixes channels that still have scales, biases or batch norms of their own."
        raise UnsupportedError(cause, "Put a quantized activation with one scale before it.")

    def compute(self, *tensors: Tensor) -> Tensor:
        (x,) = tensors
        return x if len(self.shape) == 3 or x.shape == self.shape else x.reshape(self.shape)
