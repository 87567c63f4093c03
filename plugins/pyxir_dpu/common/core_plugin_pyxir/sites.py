"""What a site does, and which quantizer gives a tensor its position."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from core.backend import Site
from core.nn import QuantActivation, QuantCat, QuantConv2d, QuantDropout, QuantEltwiseAdd, QuantLinear
from core_plugin_pyxir.arithmetic import LEAKY_SLOPE
from core_plugin_pyxir.windows import Window, pool_window


def functions(names: str) -> tuple[Any, ...]:
    """The torch functions and Tensor methods of these names."""
    found = [getattr(owner, name, None) for name in names.split() for owner in (torch, Tensor, F)]
    return tuple(dict.fromkeys(function for function in found if callable(function)))


COPIES = (
    *(QuantDropout, nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.AlphaDropout),
    *functions("dropout dropout1d dropout2d clone contiguous detach float"),
)
RESHAPES = (nn.Flatten, nn.Unflatten, *functions("flatten unflatten view reshape squeeze unsqueeze"))
TRANSPOSES = functions("permute transpose")
MATRICES = (QuantConv2d, QuantLinear)
SUMS = (QuantEltwiseAdd, *functions("add __add__ __radd__"))
CATS = (QuantCat, *functions("cat concat concatenate"))
MAX_POOLS = (nn.MaxPool2d, nn.AdaptiveMaxPool2d, *functions("max_pool2d adaptive_max_pool2d"))
AVERAGES = (nn.AvgPool2d, nn.AdaptiveAvgPool2d, *functions("avg_pool2d adaptive_avg_pool2d mean"))


def _clamp(min: float | None = None, max: float | None = None) -> nn.Module | None:
    if min == 0 and max is None:
        return nn.ReLU()
    limit = torch.finfo(torch.float32).max
    low, high = -limit if min is None else min, limit if max is None else max
    return nn.Hardtanh(low, high) if low < high else None


# By the function's name: what makes its layer from the arguments after the first.
_LAYERS: dict[str, Callable[..., nn.Module | None]] = {
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "leaky_relu": nn.LeakyReLU,
    "hardtanh": nn.Hardtanh,
    "clamp": _clamp,
    "clip": _clamp,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "max_pool2d": nn.MaxPool2d,
    "adaptive_max_pool2d": nn.AdaptiveMaxPool2d,
    "avg_pool2d": nn.AvgPool2d,
    "adaptive_avg_pool2d": nn.AdaptiveAvgPool2d,
}
_MAKERS = {function: maker for name, maker in _LAYERS.items() for function in functions(name)}
_MAX_POOL_ARGUMENTS = ("kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices")


def is_one_of(site: Site, kinds: tuple[Any, ...]) -> bool:
    return site.function in kinds if site.layer is None else any(cls in kinds for cls in type(site.layer).__mro__)


def operation(site: Site) -> Any:
    """The torch layer that does what an activation or a pool does, before any quantizer. None if there is none."""
    if site.layer is not None:
        layer = site.layer.module if isinstance(site.layer, QuantActivation) else site.layer
        ours = ("torch.", "core.", f"{__package__}.")
        foreign = [cls for cls in type(layer).__mro__ if not cls.__module__.startswith(ours)]
        return None if any({"forward", "compute"} & vars(cls).keys() for cls in foreign) else layer
    if len(site.constants) != 1 or not site.args:
        return None
    options, named = site.args[1:], site.kwargs
    if site.function in functions("mean"):
        dims = options[0] if options else named.get("dim", named.get("axis"))
        is_spatial = isinstance(dims, tuple | list) and {dim % 4 for dim in dims} == {2, 3}
        return nn.AdaptiveAvgPool2d(1) if is_spatial else None
    if site.function in functions("max_pool2d"):  # the layer takes them in another order
        options, named = (), dict(zip(_MAX_POOL_ARGUMENTS, options, strict=False)) | named
    return _MAKERS[site.function](*options, **named) if site.function in _MAKERS else None


def window_of(site: Site) -> Window | None:
    pool, shape = operation(site), site.input_shapes[0]
    return None if pool is None or len(shape) != 4 else pool_window(pool, shape)


def is_copy(site: Site) -> bool:
    """Whether it hands on its input, apart from what its own quantizer does."""
    if is_one_of(site, (*AVERAGES, *MAX_POOLS)):
        window = window_of(site)
        return window is not None and window.is_idle and window.is_uniform and site.output_shape == site.input_shapes[0]
    return is_one_of(site, COPIES) and (site.layer is None or operation(site) is not None)


def keeps_position(site: Site) -> bool:
    """Whether its result has its input's position in the file, whatever quantizer it has."""
    selects = is_one_of(site, (*RESHAPES, *TRANSPOSES, *MAX_POOLS, *CATS))
    return selects or is_copy(site) or isinstance(operation(site), nn.ReLU)


def origin(site: Site | None) -> Site | None:
    """The quantizer on whose grid a site's result lies. For a concatenation, that of its first part."""
    while site is not None and not site.quantizes:
        site = site.producers[0] if site.producers and keeps_position(site) else None
    return site


def fused_after(site: Site) -> list[Site]:
    """The sites up to the quantizer that rounds a layer's result: copies, and one activation at most. Or none."""
    chain: list[Site] = []
    following, has_activation = site.next, False
    while following is not None:
        if not is_copy(following):
            if has_activation or not _fuses(operation(following)):
                break
            has_activation = True
        chain.append(following)
        if following.quantizes:
            return chain
        following = following.next
    return []


def _fuses(function: Any) -> bool:
    if isinstance(function, nn.LeakyReLU):
        return function.negative_slope == LEAKY_SLOPE
    return isinstance(function, nn.ReLU | nn.Hardtanh)


def is_never_negative(site: Site | None) -> bool:
    waiting, seen = [site], set()
    while waiting:
        each = waiting.pop()
        if each is None:
            return False
        function = operation(each)
        if each in seen or isinstance(function, nn.ReLU | nn.Sigmoid):
            continue
        if isinstance(function, nn.Hardtanh) and function.min_val >= 0:
            continue
        if not (keeps_position(each) or is_one_of(each, (*SUMS, *AVERAGES))):
            return False
        seen.add(each)
        waiting += each.producers
    return True
