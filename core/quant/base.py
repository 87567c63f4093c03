"""The contract that every quantizer keeps."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, final

import attrs
import torch
from torch import Tensor, nn

from core._torch import has_global_hooks
from core.errors import ConfigError, NotCalibratedError
from core.kernels import wide_dtype
from core.tensor import Grid, QuantTensor
from core.tensor.grid import is_power_of_two, snap
from core.tensor.quant_tensor import exact, grid_of


class Quantizer(nn.Module, ABC):
    """Chooses a grid for a tensor. Subclass it, write `grid`, and pass an instance wherever a layer takes a spec.

    `forward` is final: targets trust that a tensor's values follow from its grid alone.

    Attributes:
        clip_gradient: Whether the gradient stops at values outside the grid's range.
        widens: Whether a weight's scale may be made larger than `grid` says, so that an `IntBias` fits.
        constraint: A function from the scale that `grid` chose to the one that is used, with which a target keeps
            several scales in step. It is pickled with the model, and is no part of the `state_dict`.
    """

    clip_gradient: bool = True
    widens: bool = True
    constraint: Callable[[Tensor], Tensor] | None = None
    _fuses: ClassVar[bool] = False  # whether `grid` needs neither the tensor's gradient nor its grid
    _bypass: Callable[[Any], Any] | None = None  # stands in for `forward` inside `core.unquantized`

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "forward" in vars(cls):
            cause = "a Quantizer cannot override `forward`, since targets rely on its arithmetic."
            raise ConfigError(cause, "Override `grid` instead.", cls.__name__)

    @abstractmethod
    def grid(self, x: Tensor, input_grid: Grid | None = None) -> Grid:
        """The grid for `x`, which is float32 or float64. In eval mode this must change no state.

        `input_grid` is the grid of the layer's input for a weight, of the sum of products for a bias, and of `x` itself
        for an activation. It is None where there is no such grid.
        """

    @property
    def calibrated(self) -> bool:
        """Whether `grid` can be called in eval mode."""
        return True

    def calibrating(self) -> contextlib.AbstractContextManager[None]:
        """The context in which `core.calibrate` runs the model, in eval mode.

        A quantizer that learns from data watches its inputs inside it, and sets its state on a clean exit.
        """
        return contextlib.nullcontext()

    @final  # type: ignore[misc]
    def forward(
        self, x: Tensor | QuantTensor, input_grid: Grid | None = None, *, min_scale: Tensor | None = None
    ) -> QuantTensor:
        """Moves `x` onto its grid. A layer passes `min_scale` to keep an integer bias in range."""
        if not x.dtype.is_floating_point:
            raise ConfigError(f"the input is {x.dtype}, not floating point.", "Convert it with `.float()`.", self)
        if self._bypass is not None:
            return self._bypass(x)  # type: ignore[no-any-return]
        return self._quantized(x, input_grid, min_scale, relu=False)

    def _quantized(self, x: Any, input_grid: Grid | None, min_scale: Tensor | None, relu: bool) -> QuantTensor:
        wide = exact(x).to(wide_dtype(x.dtype))
        seen = wide.detach().relu() if relu and not self._is_steady else wide
        grid = self.grid(seen, grid_of(x) if input_grid is None else input_grid)
        if not isinstance(grid, Grid):
            raise ConfigError(f"`grid` returned a {type(grid).__name__}.", "Return a `core.Grid`.", self)
        if (
            min_scale is not None and self.widens and grid.is_uniform and grid.block is None
        ):  # a binary scale is the weight itself
            grid = _widened(grid, min_scale)
        if self.constraint is not None:
            grid = attrs.evolve(grid, scale=self.constraint(grid.scale))
        dtype = None if x.dtype == wide.dtype else x.dtype
        return QuantTensor(snap(wide, grid, self.clip_gradient, relu), grid, dtype)

    def _rectified(self, x: Tensor | QuantTensor) -> QuantTensor:
        """`self(relu(x))`, in one step where nothing needs the ReLU's own result.

        Gradient checkpointing runs a call twice and needs the same operations both times. So the choice of path, here
        and in `_values`, must not depend on whether the warm-up is over.
        """
        if self._fuses and not self._is_watched:
            return self._quantized(x, None, None, relu=True)
        result: QuantTensor = self(x.relu())
        return result

    def _values(self, x: Tensor, relu: bool = False) -> Tensor | None:
        """The values that calling it would give, if it has a quicker way to them for a layer that needs no grid."""
        return None

    @property
    def _is_steady(self) -> bool:
        """Whether `grid` does not read the tensor's values."""
        return False

    @property
    def _is_watched(self) -> bool:
        return self._bypass is not None or is_watched(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_bypass"}


def is_watched(module: nn.Module) -> bool:
    """Whether a hook or a patched `forward` needs the module to be called, which rules out any shortcut."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooks or has_global_hooks() or "forward" in module.__dict__)


def not_calibrated(quantizer: Quantizer | str) -> NotCalibratedError:
    cause = "its scale is not set, because the model was neither trained nor calibrated."
    return NotCalibratedError(cause, "Train the model, or call `core.calibrate(model, batches)`.", quantizer)


def _widened(grid: Grid, min_scale: Tensor) -> Grid:
    """`grid` with no scale below `min_scale`, which has one entry for each channel. Powers of two stay such."""
    needed = (min_scale.amax() if grid.per_tensor else min_scale).reshape(grid.scale.shape)
    needed = torch.where(is_power_of_two(grid.scale), torch.exp2(torch.log2(needed).ceil()), needed)
    return attrs.evolve(grid, scale=torch.maximum(grid.scale, needed))
