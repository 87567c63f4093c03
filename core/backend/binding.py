"""Gives a model's layers the arithmetic of a target, with links to the quantizers round them."""

from collections import Counter
from collections.abc import Iterator, Sequence

from torch import nn

from core.graph.sites.site import Site
from core.nn import QuantAdaptiveAvgPool2d, QuantAvgPool2d, QuantEltwiseAdd, QuantUpsample, WeightedLayer
from core.nn.activation import ActivationLayer
from core.nn.kernel import KERNEL, Kernel, Link, Place
from core.nn.merge import QuantProduct
from core.nn.resample import QuantResample
from core.quant.arithmetic import Arithmetic

_KERNELS = (WeightedLayer, QuantEltwiseAdd, QuantProduct, QuantAvgPool2d, QuantAdaptiveAvgPool2d)


def bind(model: nn.Module, sites: Sequence[Site], arithmetic: Arithmetic | None) -> None:
    """`sites` are those of a copy. A layer that is called twice gets one only if it rounds its own result."""
    layers: dict[str, nn.Module] = dict(model.named_modules(remove_duplicate=False))
    for layer in layers.values():
        vars(layer).pop(KERNEL, None)
    if arithmetic is None:
        return

    def owner(site: Site) -> nn.Module:
        return layers.get(site.name, model)

    def places(site: Site, reader: Site) -> list[Place]:
        """Only those below the two layers' common ancestor, which may be taken out of the model as a whole."""
        paths = [each for each in layers if each and f"{site.name}.".startswith(f"{each}.")]
        parts = [each.rpartition(".") for each in paths if not f"{reader.name}.".startswith(f"{each}.")]
        return [(layers[parent], name, layers[parent + dot + name]) for parent, dot, name in parts]

    def link(site: Site | None, forward: bool, reader: Site) -> Link | None:
        if site is None or (forward and not arithmetic.fuses(site)):
            return None
        if site.quantizes:
            return Link(owner(site), site.part or "act_quant", places(site, reader))
        if forward:
            return link(site.next, forward, reader)
        keeps_codes = arithmetic.fuses(site) and not isinstance(site.operation, nn.ReLU | nn.Hardtanh)
        return link(site.producers[0], forward, reader) if keeps_codes else None

    calls = list(_kernel_sites(sites, arithmetic))
    counts = Counter(map(owner, calls))
    for site in calls:
        has_weight = isinstance(site.layer, WeightedLayer)  # its bias needs the grid that the input carries
        if counts[owner(site)] == 1 or (has_weight and getattr(owner(site), "output_quant", None) is not None):
            inputs = (None,) if has_weight else tuple(link(each, False, site) for each in site.producers)
            output = Link(owner(site), "act_quant") if site.quantizes else link(site.next, True, site)
            vars(owner(site))[KERNEL] = Kernel(arithmetic, inputs, output, isinstance(site.layer, QuantResample))


def _kernel_sites(sites: Sequence[Site], arithmetic: Arithmetic) -> Iterator[Site]:
    """An arithmetic that does not write `apply` is never asked about the layers for it."""
    has_apply, fused = type(arithmetic).apply is not Arithmetic.apply, set[Site]()
    for site in sites:
        is_function = isinstance(site.layer, ActivationLayer | QuantResample) and not site.part
        is_function |= isinstance(site.layer, QuantUpsample) and not site.selects
        if isinstance(site.layer, _KERNELS) or (has_apply and is_function and site not in fused):
            yield site
        elif site not in fused:
            continue
        is_rounded = site.quantizes or isinstance(site.layer, QuantResample)
        if not is_rounded and site.next is not None and arithmetic.fuses(site.next):
            fused.add(site.next)
