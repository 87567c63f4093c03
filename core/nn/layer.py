"""What all quantized layers share."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from core._options import is_whole, require, suggestion
from core._torch import comes_from
from core.errors import ConfigError
from core.kernels import wide_dtype
from core.quant import Quantizer
from core.quant.format import Role
from core.quant.specs import Spec
from core.quant.state import check_checkpoint
from core.tensor import Grid, QuantTensor
from core.tensor.quant_tensor import cast, exact

Value = Tensor | QuantTensor
Quant = Spec | Quantizer | None
_SLOTS = ("input_quant", "weight_quant", "bias_quant", "act_quant", "output_quant")


class QuantLayer(nn.Module, ABC):
    """The base of quantized layers: `input_quant`, then `compute`, then `output_quant`.

    A layer computes in float32 at least and hands its result back in the type of its input. A quantizer slot takes a
    spec, a Quantizer (which is then shared) or None, in the constructor or by assignment later. A subclass can assign
    `weight_quant` and `bias_quant`, after its `weight` and `bias`, and `act_quant`, and call them in `compute`.

    Args:
        input_quant: Quantizes the input.
        output_quant: Quantizes the output.
        return_quant_tensor: Return a QuantTensor, if the output lies on a grid.
        channels: The size of dimension 1, which per-channel activation scales need in advance.
        args, kwargs: For the torch layer that follows this class in the MRO.

    Attributes:
        homogeneous: Set it in a subclass whose `compute` works on each channel alone, and turns a positive factor on a
            channel into the same factor on the result, as a pool does. Equalization then reaches across it.
        quantizer_slots: The names under which the layer may hold a quantizer. A subclass can add its own. The slot
            `NAME_quant` is for the layer's tensor `NAME` if it has one, and else for an activation.
    """

    homogeneous: ClassVar[bool] = False
    quantizer_slots: ClassVar[tuple[str, ...]] = _SLOTS
    input_quant: Quantizer | None
    output_quant: Quantizer | None
    # The shape of the last input: a hint for `export`, and no part of the saved state.
    _input_shape: torch.Size | None = None

    def __init__(
        self,
        *args: Any,
        input_quant: Quant = None,
        output_quant: Quant = None,
        return_quant_tensor: bool = False,
        channels: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        require(isinstance(return_quant_tensor, bool), self, "return_quant_tensor", return_quant_tensor, "a bool")
        require(channels is None or (is_whole(channels) and channels > 0), self, "channels", channels, "a count")
        self.return_quant_tensor = return_quant_tensor
        self._channels = None if channels is None else int(channels)
        self._set_quantizer("input_quant", input_quant)
        self._set_quantizer("output_quant", output_quant)

    @abstractmethod
    def compute(self, x: Value) -> Value:
        """The layer's own operation. It says which grid its output lies on by returning a QuantTensor."""

    def quant_constants(self, input_grid: Grid | None = None) -> dict[str, Value] | None:
        """The tensors that a call computes with, such as `weight` and `bias`, as QuantTensors where they are quantized.

        `summary`, `save_integers` and `Site.weight` read them. With None, they watch the quantizers during a call.
        """
        return None

    def count_products(self, input_shape: torch.Size, output_shape: torch.Size) -> int:
        """How many multiplications by weights a call on a whole batch takes. `summary` and `BitWidthLoss` read it."""
        return 0

    def forward(self, input: Value) -> Value:
        if type(input) is Tensor and input.dtype == torch.float32 and self._needs_no_grid:
            self.__dict__["_input_shape"] = input.shape
            if (y := self._compute_values(input)) is not None:
                return y
        x = self._enter(input)
        if self.input_quant is not None:
            x = self.input_quant(x)
        return self._leave(self.compute(x), input.dtype)

    @property
    def _needs_no_grid(self) -> bool:
        return not self.return_quant_tensor and self.output_quant is None and self.input_quant is None

    def _compute_values(self, x: Tensor) -> Tensor | None:
        """The values that `compute` would give, if the layer has a quicker way to them, without any grid."""
        return None

    def _enter(self, x: Value) -> Value:
        """Notes the input's shape, and widens a 16-bit type."""
        if not isinstance(x, (Tensor, QuantTensor)) or not x.dtype.is_floating_point:  # torch 2.9 compiles no `|`
            given = x.dtype if isinstance(x, Tensor) else f"a {type(x).__name__}"
            remedy = "Pass a floating-point tensor, such as `x.float()`. In a pair, the input comes before the label."
            raise ConfigError(f"the input is {given}.", remedy, self)
        self.__dict__["_input_shape"] = exact(x).shape
        return QuantTensor(exact(x), x.grid) if isinstance(x, QuantTensor) else x.to(wide_dtype(x.dtype))

    def _leave(self, y: Value, dtype: torch.dtype) -> Value:
        if self.output_quant is not None:
            y = self.output_quant(y)
        dtype = self._result_dtype(dtype)
        if self.return_quant_tensor and isinstance(y, QuantTensor):
            return y if y.dtype == dtype else QuantTensor(exact(y), y.grid, dtype)
        return cast(exact(y), dtype)

    def _float_forward(self, x: Value) -> Value:
        """The forward of the torch layer that this one subclasses."""
        result: Value = super().forward(x)
        return result

    def _result_dtype(self, input_dtype: torch.dtype) -> torch.dtype:
        return input_dtype

    def _role(self, slot: str) -> Role:
        name, kind = f"{type(self).__name__}.{slot}", slot.removesuffix("_quant")
        tensor = None if kind in ("input", "act", "output") else getattr(self, kind, None)
        if kind in ("weight", "bias") or isinstance(tensor, Tensor):
            kind = "bias" if "bias" in kind else "weight"
            shape = None if tensor is None else tuple(tensor.shape)
            return Role(name=name, kind=kind, channels=shape[0] if shape else None, shape=shape)
        return Role(name=name, channels=self._channels, axis=1, features=None if self._channels else -1)

    def _set_quantizer(self, slot: str, quant: Quant) -> None:
        if isinstance(quant, Spec):
            quant = quant.build(self._role(slot)).train(self.training)
            for tensor in [*self.parameters(recurse=False), *self.buffers()][:1]:
                quant.to(tensor.device)
        if quant is not None and not isinstance(quant, Quantizer):
            remedy = "Pass a spec such as `Int(8)`, a Quantizer instance, or None."
            raise ConfigError(f"`{slot}` cannot be {quant!r}.", remedy, type(self).__name__)
        super().__setattr__(slot, quant)  # type: ignore[arg-type]

    def __setattr__(self, name: str, value: Any) -> None:
        is_slot = name in self.quantizer_slots
        # A user's subclass may fill any slot, and keep specs under other names.
        if (
            (is_slot or isinstance(value, Spec))
            and comes_from(type(self), "core")
            and not (is_slot and hasattr(self, name))
        ):
            raise ConfigError(f"it has no `{name}`.", suggestion(name, slots_of(self)), type(self).__name__)
        if is_slot:
            self._set_quantizer(name, value)
        else:
            super().__setattr__(name, value)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        check_checkpoint(self)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def slots_of(layer: QuantLayer) -> list[str]:
    """The slots that this layer has, filled or empty."""
    return [slot for slot in layer.quantizer_slots if hasattr(layer, slot)]


def layer_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """Of a constructor's `locals()`, the keywords that it hands on to `QuantLayer` and `WeightedLayer`."""
    names = ("input_quant", "weight_quant", "bias_quant", "output_quant", "return_quant_tensor", "channels")
    return {name: arguments[name] for name in names if name in arguments}
