"""What all handlers share, and what those share whose node computes a result and rounds it."""

from collections.abc import Sequence
from typing import Any, ClassVar

import attrs
import torch
from torch import Tensor, nn

from core import Grid
from core.backend import Site
from core.backend.onnx import ONNXBaseHandler
from core_plugin_pyxir import placeholders
from core_plugin_pyxir.arithmetic import rounded
from core_plugin_pyxir.formats import departures, position_of
from core_plugin_pyxir.limits import RELU6_POSITION, Limits
from core_plugin_pyxir.placeholders import annotations
from core_plugin_pyxir.sites import MATRICES, fused_after, is_copy, operation, origin

ACTIVATION_SPEC = '`Int(8, signed=True, power_of_two=True, rounding="half_up")`'
LEAKY_REMEDY = "Put it right after an ordinary convolution whose result nothing else reads, or use a ReLU."
_CONSTANT_SPEC = "`Int(8, power_of_two=True)`, for a weight with `scale=Learned()`"


@attrs.frozen
class Stage:
    """A node to be placed. `reason` says why it is left on the CPU; with None, it is on the DPU."""

    site: Site
    reason: str | None = None
    remedy: str = ""
    is_free: bool = False  # it computes nothing, and matters only if it splits the region


class DPUHandler(ONNXBaseHandler):
    """The base of the DPU targets' handlers.

    Attributes:
        placeholder: The function of its main node.
        stages: Where its nodes run, in order.
        rounds_inputs: Whether its first node has `vai_quant_in`.
        only_moves: Whether its result holds the values of its input, unchanged.
        pending: The position to which the model rounds its result, where its own nodes do not. PyXIR's form leaves
            that to the readers.
    """

    takes_encoded = True
    placeholder: ClassVar[Any] = None

    def __init__(self) -> None:
        super().__init__()
        self.stages: list[Stage] = []
        self.rounds_inputs = self.only_moves = False
        self.pending: int | None = None

    @property
    def limits(self) -> Limits:
        limits: Limits = self.manager.limits
        return limits

    @property
    def target(self) -> str:
        name: str = self.manager.name
        return name

    @property
    def _is_qdq(self) -> bool:
        return bool(self.manager.form == "qdq")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        result = super().forward(*args, **kwargs)
        return self._rounded(result, self.pending)

    def decode(self, result: Any) -> Any:
        return result if self.pending is None or self._is_qdq else rounded(result, self.pending)

    def _rounded(self, x: Any, position: int | None) -> Any:
        """Through a node that only rounds, if the form has one."""
        if position is None or not self._is_qdq:
            return x
        return placeholders.rounding(x, **annotations([position], position))

    def input_positions(self) -> list[int]:
        """A fault in a position's format is reported where its quantizer is."""
        self.rounds_inputs = True
        grids = [None if found is None else found.output_grid for found in map(origin, self.site.producers)]
        if None in grids:
            remedy = f"Put a `QuantIdentity` with {ACTIVATION_SPEC} before it, or give it such an `input_quant`."
            self.error("its input is not quantized.", remedy)
        return [0 if grid is None else position_of(grid) for grid in grids]

    def position(self, grid: Grid | None, what: str, is_activation: bool = True, site: Site | None = None) -> int:
        remedy = f"Quantize it with {ACTIVATION_SPEC if is_activation else _CONSTANT_SPEC}."
        if grid is None:
            self.error(f"its {what} is not quantized.", remedy)
            return 0
        if found := departures(grid, is_activation):
            self.error(f"its {what} has {' and '.join(found)}, which the DPU's format lacks.", remedy, site)
        return position_of(grid)

    def position_error(self, cause: str) -> None:
        """For positions that do not fit together. After an earlier error, they mean nothing."""
        if not self.has_failed:
            self.error(cause, self.manager.constrain_remedy)

    def padded(self, x: Tensor, pads: Sequence[int], position: int) -> Tensor:
        """Through a Pad node, if there is any padding."""
        if not any(pads):
            return x
        return placeholders.pad(x, pads=[0, 0, *pads[:2], 0, 0, *pads[2:]], **annotations([position], position))

    def keep_bounds(self, low: float, high: float, position: int | None = None) -> None:
        """Those of a Clip. On a grid, clipping to the rounded bounds is the same as rounding after the clip."""
        bounds = torch.tensor([low, high], dtype=torch.float32)
        if position is not None:  # a bound that saturation comes before stays as it was written
            is_idle = bounds * torch.tensor([-1, 1]) * 2.0**position >= 128
            bounds = torch.where(is_idle, bounds, rounded(bounds, position))
        self.register_buffer("low", bounds[0].clone())
        self.register_buffer("high", bounds[1].clone())

    def clipped(self, x: Tensor) -> Tensor:
        return placeholders.clip(x, self.low, self.high)

    def _clip_stage(self, site: Site, position: int | None) -> Stage:
        """Call it after `keep_bounds`. `position` is that of the convolution's result, if the clip is part of one."""
        if not self._is_qdq:
            return Stage(site, "PyXIR cannot express a ReLU6 or any other clip for the DPU", "Use a ReLU.")
        if position is None or [float(self.get_buffer(name)) for name in ("low", "high")] != [0, 6]:
            return Stage(site, "the DPU's only clip is a ReLU6 that is part of a convolution", "Use a ReLU.")
        if position < RELU6_POSITION:
            reason = f"the DPU's ReLU6 stops at the code 96, which is {96 * 2.0**-position:g} at position {position}"
            return Stage(site, reason, f"Use a ReLU, or give its quantizer `scale=Fixed(2**-{RELU6_POSITION})`.")
        return Stage(site)


def lone_relu_stage(site: Site, limits: Limits) -> Stage:
    if limits.lone_relu and len(site.input_shapes[0]) == 4:
        return Stage(site)
    remedy = "Put it right after a convolution or a sum whose result nothing else reads."
    return Stage(site, "the DPU has a ReLU only as part of a convolution or a sum", remedy)


class RoundingHandler(DPUHandler):
    """Computes a layer together with the activation and the quantizer after it, so that it rounds once.

    Attributes:
        activation: The torch layer that stands for the activation, or None.
        output: The position of the result, or None if it is not rounded.
    """

    def __init__(self) -> None:
        super().__init__()
        self.activation: Any = None
        self.output: int | None = None

    def fuse(self, has_relu: bool, has_leaky: bool = False, required: bool = True) -> None:
        """Call it after the layer's own stage is in `stages`. The flags say which activations the DPU has here."""
        chain = fused_after(self.site)
        for site in chain:
            self.absorb(site)
        acting = next((site for site in chain if not is_copy(site)), None)
        self.activation = None if acting is None else operation(acting)
        if not chain:
            if required:
                remedy = f"Let a quantized ReLU alone read its result, or give it an `output_quant`: {ACTIVATION_SPEC}."
                self.error("the DPU rounds its result to 8 bits, but no quantizer follows it directly.", remedy)
            return
        self.output = self.position(chain[-1].output_grid, "result", site=chain[-1])
        if acting is None:
            return
        if isinstance(self.activation, nn.Hardtanh):
            self.keep_bounds(self.activation.min_val, self.activation.max_val, self.output)
            self.stages.append(self._clip_stage(acting, self.output if self.site.is_a(*MATRICES) else None))
        elif isinstance(self.activation, nn.LeakyReLU) and not has_leaky:
            self.error(f"the DPU cannot apply a leaky ReLU to the result of `{self.site.name}`.", LEAKY_REMEDY, acting)
        elif self.stages[-1].reason is None and not has_relu:
            self.stages.append(lone_relu_stage(acting, self.limits))

    def activated(self, y: Tensor) -> Tensor:
        """The activation's node has the position after it on both sides, as the node before it has for its result."""
        if self.activation is None or self.output is None:
            return y
        if isinstance(self.activation, nn.Hardtanh):
            clipped: Tensor = self._rounded(self.clipped(y), self.output)
            return clipped
        node = placeholders.relu if isinstance(self.activation, nn.ReLU) else placeholders.leaky_relu
        return node(y, **annotations([self.output], self.output))
