"""Elementwise functions followed by a quantizer."""

from collections.abc import Callable
from typing import Any

import attrs
from torch import Tensor, nn

from core._options import is_real, require, strict_options
from core.nn.kernel import KERNEL, as_the_kernel
from core.nn.layer import Quant, QuantLayer, Value, layer_options
from core.nn.weighted import INT8
from core.quant import Quantizer
from core.quant.format import Role
from core.tensor.quant_tensor import plain

_NEVER_NEGATIVE = (nn.ReLU, nn.Sigmoid, nn.Hardsigmoid, nn.Softplus)


class ActivationLayer(QuantLayer):
    """`activate`, then `act_quant`."""

    act_quant: Quantizer | None

    def activate(self, x: Value) -> Value:
        """The function, before quantization."""
        return self._float_forward(x)

    def compute(self, x: Value) -> Value:
        quantizer = self.act_quant
        if quantizer is not None and type(self) is QuantReLU and (self.training or KERNEL not in self.__dict__):
            return quantizer._rectified(x)
        y = self._activated(x)
        return y if quantizer is None else quantizer(y)

    def _activated(self, x: Value) -> Value:
        """`activate`, as the target's kernel computes it if there is one."""
        y: Value = as_the_kernel(self, lambda kernel: kernel.apply(self._function(), x), lambda: self.activate(x), x)
        return y

    def _compute_values(self, x: Tensor) -> Tensor | None:
        quantizer: Any = self._modules.get("act_quant")  # far quicker than the attribute
        if quantizer is None or type(self) not in (QuantReLU, QuantIdentity) or KERNEL in self.__dict__:
            return None
        values: Tensor | None = quantizer._values(x, type(self) is QuantReLU)
        return values

    def _role(self, slot: str) -> Role:
        return attrs.evolve(super()._role(slot), signed=slot == "input_quant" or not _never_negative(self._function()))

    def _function(self) -> object:
        return self


@strict_options
class _PlainActivation(ActivationLayer):
    """An activation whose torch layer has no options that matter. `inplace` is accepted and has no effect."""

    def __init__(
        self,
        act_quant: Quant = INT8,
        *,
        input_quant: Quant = None,
        return_quant_tensor: bool = False,
        channels: int | None = None,
        inplace: bool = False,
    ) -> None:
        super().__init__(input_quant=input_quant, return_quant_tensor=return_quant_tensor, channels=channels)
        self._set_quantizer("act_quant", act_quant)


class QuantIdentity(_PlainActivation, nn.Identity):  # type: ignore[misc]
    """A quantizer as a layer, such as for the network's input."""


class QuantReLU(_PlainActivation, nn.ReLU):  # type: ignore[misc]
    """`nn.ReLU`, then a quantizer that is unsigned unless its spec says otherwise."""


class QuantSigmoid(_PlainActivation, nn.Sigmoid):  # type: ignore[misc]
    """`nn.Sigmoid`, then a quantizer that is unsigned unless its spec says otherwise."""


class QuantTanh(_PlainActivation, nn.Tanh):  # type: ignore[misc]
    """`nn.Tanh`, then a quantizer."""


@strict_options
class QuantHardTanh(ActivationLayer, nn.Hardtanh):  # type: ignore[misc]
    """`nn.Hardtanh`, then a quantizer. With `min_val=0, max_val=6` it is a quantized ReLU6."""

    def __init__(
        self,
        act_quant: Quant = INT8,
        *,
        min_val: float = -1.0,
        max_val: float = 1.0,
        input_quant: Quant = None,
        return_quant_tensor: bool = False,
        channels: int | None = None,
        inplace: bool = False,
    ) -> None:
        require(is_real(min_val), self, "min_val", min_val, "a finite number")
        require(is_real(max_val) and max_val > min_val, self, "max_val", max_val, "a finite number above `min_val`")
        super().__init__(min_val, max_val, **layer_options(locals()))
        self._set_quantizer("act_quant", act_quant)


@strict_options
class QuantActivation(ActivationLayer):
    """Any elementwise module or function, then a quantizer."""

    def __init__(
        self,
        module: Callable[[Tensor], Tensor],
        act_quant: Quant = INT8,
        *,
        input_quant: Quant = None,
        return_quant_tensor: bool = False,
        channels: int | None = None,
    ) -> None:
        is_instance = callable(module) and not isinstance(module, type)
        require(is_instance, self, "module", module, "an instance, as `nn.GELU()`")
        super().__init__(return_quant_tensor=return_quant_tensor, channels=channels)
        self.module = module
        self._set_quantizer("input_quant", input_quant)
        self._set_quantizer("act_quant", act_quant)

    def activate(self, x: Value) -> Value:
        tensor = plain(x)
        # Like every quantized layer, this one leaves its input alone.
        return self.module(tensor.clone() if getattr(self.module, "inplace", False) else tensor)

    def _function(self) -> object:
        return self.module


def _never_negative(function: object) -> bool:
    return isinstance(function, _NEVER_NEGATIVE) or (isinstance(function, nn.Hardtanh) and function.min_val >= 0)
