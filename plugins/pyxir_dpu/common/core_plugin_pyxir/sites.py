"""What a site does, and which quantizer gives a tensor its position."""

from typing import Any

from torch import nn

from core.backend import Site, torch_functions
from core.nn import QuantCat, QuantConv2d, QuantDropout, QuantEltwiseAdd, QuantLinear
from core_plugin_pyxir.arithmetic import LEAKY_SLOPE
from core_plugin_pyxir.windows import Window, pool_window

COPIES = (
    *(QuantDropout, nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.AlphaDropout),
    *torch_functions("dropout dropout1d dropout2d clone contiguous detach float"),
)
RESHAPES = (nn.Flatten, nn.Unflatten, *torch_functions("flatten unflatten view reshape squeeze unsqueeze"))
TRANSPOSES = torch_functions("permute transpose")
MATRICES = (QuantConv2d, QuantLinear)
SUMS = (QuantEltwiseAdd, *torch_functions("add __add__ __radd__"))
CATS = (QuantCat, *torch_functions("cat concat concatenate"))
MAX_POOLS = (nn.MaxPool2d, nn.AdaptiveMaxPool2d, *torch_functions("max_pool2d adaptive_max_pool2d"))
AVERAGES = (nn.AvgPool2d, nn.AdaptiveAvgPool2d, *torch_functions("avg_pool2d adaptive_avg_pool2d mean"))


def operation(site: Site) -> Any:
    """`site.operation`, or None if a user's subclass has changed what the layer computes."""
    ours = ("torch.", "core.", f"{__package__}.")
    foreign = [cls for cls in type(site.operation).__mro__ if not cls.__module__.startswith(ours)]
    return None if any({"forward", "compute"} & vars(cls).keys() for cls in foreign) else site.operation


def window_of(site: Site) -> Window | None:
    pool, shape = operation(site), site.input_shapes[0]
    return pool_window(pool, shape) if isinstance(pool, nn.Module) and len(shape) == 4 else None


def is_copy(site: Site) -> bool:
    """Whether it hands on its input, apart from what its own quantizer does."""
    if site.is_a(*AVERAGES, *MAX_POOLS):
        window = window_of(site)
        return window is not None and window.is_idle and window.is_uniform and site.output_shape == site.input_shapes[0]
    return site.is_a(*COPIES) and (site.layer is None or operation(site) is not None)


def keeps_position(site: Site) -> bool:
    """Whether its result has its input's position in the file, whatever quantizer it has."""
    is_selection = site.selects and operation(site) is not None and not isinstance(site.operation, nn.Hardtanh)
    return is_selection or site.is_a(*CATS) or is_copy(site)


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
        if not (keeps_position(each) or each.is_a(*SUMS, *AVERAGES)):
            return False
        seen.add(each)
        waiting += each.producers
    return True
