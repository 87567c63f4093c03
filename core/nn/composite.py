"""What attention and the recurrent layers share: they keep torch's parameters, and lend them to linear layers."""

import copy
from collections.abc import Callable
from typing import Any, Self

from torch import Tensor, nn

from core.errors import ConfigError, some_of
from core.nn.layer import Quant, QuantLayer
from core.nn.linear import QuantLinear
from core.quant import Quantizer
from core.quant.specs import Spec
from core.quant.state import check_checkpoint


class QuantProjection(QuantLinear):
    """A linear layer whose `weight` and `bias` are rows of another module's parameters, which so keep their names."""

    def __init__(self, owner: nn.Module, weight: tuple[str, slice | None], bias: tuple[str, slice | None]) -> None:
        """`weight` and `bias` are a parameter's name, and its rows unless they are all."""
        super().__init__(1, 1, device="meta", weight_quant=None)
        self._parameters.clear()
        self._sources = {"weight": weight, "bias": bias}
        self.borrow_from(owner)
        self.out_features, self.in_features = self.weight.shape
        self.train(owner.training)

    def borrow_from(self, owner: nn.Module) -> None:
        self.__dict__["owner"] = owner  # and not a child

    def whole(self, name: str) -> Any:
        """The owner's tensor of which `weight` or `bias` is a part."""
        return getattr(self.owner, self._sources[name][0], None)

    def __getattr__(self, name: str) -> Any:
        if name not in ("weight", "bias") or "owner" not in self.__dict__:
            return super().__getattr__(name)
        tensor, rows = self.whole(name), self._sources[name][1]
        return tensor if tensor is None or rows is None else tensor[rows]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "bias") and "owner" in self.__dict__:
            remedy = f"Assign to `{self._sources[name][0]}` of the {type(self.owner).__name__}, or use `copy_`."
            raise ConfigError(f"its `{name}` is borrowed.", remedy, self)
        super().__setattr__(name, value)

    def reset_parameters(self) -> None:
        """They are the owner's."""

    def _set_quantizer(self, slot: str, quant: Quant) -> None:
        super()._set_quantizer(slot, quant)
        if isinstance(quant, Spec):
            getattr(self, slot).to(self.weight.device)


class CompositeLayer(nn.Module):
    """Its quantizers are those of the layers inside it, which export and PTQ see one by one."""

    def compose(self) -> None:
        """Adds the inner layers, without quantizers, to torch's layer."""
        raise NotImplementedError

    def _fill(self, **quants: Quant) -> None:
        """Gives each linear layer inside a quantizer of its own for each of these slots."""
        for path, layer in self.named_modules():
            for slot, quant in quants.items() if isinstance(layer, QuantLinear) else ():
                try:
                    setattr(layer, slot, own_copy(quant))
                except ConfigError as error:
                    raise ConfigError(error.cause, error.remedy, f"{type(self).__name__}.{path}.{slot}") from None

    def _lend(self) -> None:
        """A shallow copy, as DataParallel makes, has the original's inner layers."""
        for layer in self.modules():
            if isinstance(layer, QuantProjection) and layer.owner is not self:
                layer.borrow_from(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._lend()
        return super()._apply(fn, recurse)  # type: ignore[no-any-return]

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._lend()
        for layer in self.modules():  # before this layer's parameters are overwritten
            if isinstance(layer, QuantLayer):
                check_checkpoint(layer)
        super()._load_from_state_dict(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.endswith("_quant") or isinstance(value, Spec | Quantizer):
            inner = some_of(f"`{path}`" for path, layer in self.named_modules() if isinstance(layer, QuantLayer))
            raise ConfigError(f"it has no `{name}`.", f"Assign to the layers inside it: {inner}.", type(self).__name__)
        super().__setattr__(name, value)


def own_copy(quant: Quant) -> Quant:
    return copy.deepcopy(quant) if isinstance(quant, Quantizer) else quant


def parameter_of(layer: nn.Module, name: str) -> Any:
    """The tensor that holds a layer's `weight` or `bias`."""
    return layer.whole(name) if isinstance(layer, QuantProjection) else getattr(layer, name, None)
