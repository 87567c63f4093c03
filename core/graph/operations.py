"""Says what a call does, whether the model wrote it as a layer or as a function."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, fx, nn

from core.graph.signatures import named_arguments
from core.tensor import Grid, QuantTensor
from core.tensor.nesting import leaves
from core.tensor.quant_tensor import exact, grid_of
from core.tensor.rules import torch_functions

NO_BOUND = torch.finfo(torch.float32).max


def _clamp(min: float | None = None, max: float | None = None) -> nn.Module | None:
    if min == 0 and max is None:
        return nn.ReLU()
    low, high = -NO_BOUND if min is None else min, NO_BOUND if max is None else max
    return nn.Hardtanh(low, high) if low < high else None


def _pool(layer: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
    return lambda stride=None, **options: layer(stride=stride or None, **options)


# By the functions' names: what makes their layer from the arguments after the first.
_LAYERS: dict[str, Callable[..., nn.Module | None]] = {"relu": nn.ReLU, "relu6": nn.ReLU6, "leaky_relu": nn.LeakyReLU}
_LAYERS |= {"hardtanh": nn.Hardtanh, "clamp clip clamp_min": _clamp, "sigmoid": nn.Sigmoid, "tanh": nn.Tanh}
for _kind in ("Max", "Avg"):
    for _dims in (1, 2):
        _LAYERS[f"{_kind.lower()}_pool{_dims}d"] = _pool(getattr(nn, f"{_kind}Pool{_dims}d"))
        _LAYERS[f"adaptive_{_kind.lower()}_pool{_dims}d"] = getattr(nn, f"Adaptive{_kind}Pool{_dims}d")
_MAKERS = {function: maker for names, maker in _LAYERS.items() for function in torch_functions(names)}


def as_layer(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], rank: int) -> nn.Module | None:
    """A new torch layer that does what this call of an activation, a pool or `mean` does. None for any other call.

    `rank` is the input's. A mean over all dimensions after the channels is a global pool, which keeps its dimensions.
    """
    if function in (torch.mean, Tensor.mean):
        dims = leaves(args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis")))
        is_plain = rank in (3, 4) and all(isinstance(dim, int) for dim in dims) and not kwargs.get("dtype")
        is_global = is_plain and {dim % rank for dim in dims} == set(range(2, rank))
        return (nn.AdaptiveAvgPool1d if rank == 3 else nn.AdaptiveAvgPool2d)(1) if is_global else None
    is_known = isinstance(function, Hashable) and function in _MAKERS
    given = named_arguments(function, args, kwargs) if is_known else None
    options = {name: value for name, value in (given or {}).items() if name != "input"}
    if given is None or any(isinstance(leaf, Tensor | fx.Node) for leaf in leaves(options)):
        return None
    try:
        return _MAKERS[function](**options)
    except (TypeError, ValueError, AssertionError):  # options that the layer lacks or refuses
        return None


def hands_on_grid(call: Callable[[QuantTensor], Any], x: Any) -> bool:
    """Whether the results of `call` lie on whatever grid its argument `x` does. QuantTensor's rules are asked."""
    marker = Grid(scale=torch.ones(()), bits=8)
    return all(grid_of(leaf) is marker for leaf in leaves(call(QuantTensor(exact(x), marker))))
