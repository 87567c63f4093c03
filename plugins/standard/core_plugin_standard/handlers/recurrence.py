"""The loop of a recurrent layer. It writes one step between marks, which `ToScan` then makes the body of a Scan."""

import torch
from torch import Tensor

from core.backend import Recurrence, Site, placeholder
from core.backend.onnx import ONNXBaseHandler
from core_plugin_standard.placeholders import MARKS


@placeholder(f"{MARKS}::Step")
def one_step(sequence: Tensor) -> Tensor:
    return sequence[0].clone()


@placeholder(f"{MARKS}::State")
def state(first: Tensor) -> Tensor:
    return first.clone()


@placeholder(f"{MARKS}::Loop")
def loop(sequence: Tensor, step: Tensor, *states: Tensor, reverse: int) -> Tensor:
    """`states` are the marks of those before the step, and then those after it."""
    return states[0].new_empty(sequence.shape[0], *states[0].shape)


@placeholder(f"{MARKS}::Last")
def last_state(steps: Tensor, mark: Tensor, *, index: int) -> Tensor:
    return mark.clone()


class RecurrenceHandler(ONNXBaseHandler):
    handled_layer = Recurrence
    gives_way_for = (Recurrence,)

    def prepare_for_export(self, site: Site) -> None:
        """Only the hidden state can be read from a Scan, so no other rounding inside it could be verified."""
        for name, sites in site.inner.items():
            for each in (each for each in sites if each.quantizes):
                if name != "hidden" or each.part != "input_quant":
                    self.error("inside the loop, only the hidden state can be quantized.", "Set it to None.", each)
                elif (grid := each.output_grid) and grid.dynamic and (grid.block or grid.zero_point is not None):
                    cause = "inside the loop, a dynamic scale can have neither groups nor a zero point."
                    self.error(cause, "Use `Int(8, dynamic=True)`.", each)

    def symbolic_execution(self, gates: Tensor, h: Tensor | None = None, c: Tensor | None = None) -> tuple[Tensor, ...]:
        layer = self.site.layer
        assert isinstance(layer, Recurrence)
        if not torch.onnx.is_in_onnx_export():
            return layer.forward(gates, h, c)
        step, before = one_step(gates), [state(x) for x in layer.first_states(gates, gates.shape[1], h, c)]
        after = layer.step(self.inner["hidden"], getattr(self.inner, "projection", None), step, *before)
        steps = loop(gates, step, *before, *after, reverse=int(layer.reverse))
        return steps, *[last_state(steps, mark, index=index) for index, mark in enumerate(before)]
