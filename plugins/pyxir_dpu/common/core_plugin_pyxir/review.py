"""What shows only in the model as a whole: what is never rounded, what can drift, and what PyXIR cannot follow."""

from collections.abc import Mapping, Sequence

from torch import nn

from core.backend import BaseHandler, Site
from core_plugin_pyxir.constraints import ties
from core_plugin_pyxir.handlers.base import DPUHandler, RoundingHandler
from core_plugin_pyxir.handlers.matrix import MatrixHandler
from core_plugin_pyxir.handlers.merge import ConcatHandler
from core_plugin_pyxir.limits import AGREED_ADD_SPREAD
from core_plugin_pyxir.qdq.review import review_qdq
from core_plugin_pyxir.regions import report_placement
from core_plugin_pyxir.sites import operation

Owners = Mapping[Site, BaseHandler]

_DRIFT = "training can move its scales apart until the DPU cannot run it."


def review(handlers: Sequence[BaseHandler], constrain_remedy: str, is_qdq: bool) -> None:
    owners = {site: handler for handler in handlers for site in (handler.site, *handler.absorbed)}
    if is_qdq:
        review_qdq(handlers)
    else:
        _review_for_pyxir(handlers, owners)
    _report_drift(handlers, owners, constrain_remedy)


def _review_for_pyxir(handlers: Sequence[BaseHandler], owners: Owners) -> None:
    for handler in handlers:
        is_pending = isinstance(handler, DPUHandler) and handler.pending is not None
        if is_pending and (reader := _unrounded_reader(handler, owners)):
            remedy = "Leave out this quantizer, or let only convolutions, linear layers, pools, sums and `cat` read it."
            handler.error(f"the file has no node that only rounds, so {reader} would get its result unrounded.", remedy)
        if isinstance(handler, ConcatHandler) and _confuses_pyxir(handler.site, owners):
            handler.warn(
                "PyXIR drops a Concat's positions, and its external quantizer fails to restore them from these inputs.",
                "For that quantizer, join only results of convolutions without activations, which nothing else reads.",
            )
        if _feeds_several_relus(handler, owners):
            handler.warn(
                "several ReLUs read it. PyXIR drops their positions, and its external quantizer restores only one.",
                "Call the ReLU once, and use its result twice.",
            )
    report_placement(handlers, owners)


def _report_drift(handlers: Sequence[BaseHandler], owners: Owners, constrain_remedy: str) -> None:
    for handler in [each for each in handlers if isinstance(each, MatrixHandler) and each.can_drift][:1]:
        handler.warn(_DRIFT, constrain_remedy)
    for site, a, b, octaves in ties(list(owners)):
        is_loose = any(each.widens and each.constraint is None for each in (a, b))
        if a is not b and is_loose and octaves <= AGREED_ADD_SPREAD and site in owners:
            owners[site].warn(_DRIFT, constrain_remedy)


def _unrounded_reader(handler: BaseHandler, owners: Owners) -> str | None:
    site = handler.last_site
    if site.is_output:
        return "the caller"
    for user in site.users:
        reader = owners.get(user)
        if not isinstance(reader, DPUHandler) or reader.rounds_inputs:  # any other handler gets decoded values
            continue
        if found := _unrounded_reader(reader, owners) if reader.only_moves else f"`{user.name}`":
            return found
    return None


def _feeds_several_relus(handler: BaseHandler, owners: Owners) -> bool:
    site = handler.last_site
    return _writer(site, owners)[0] and sum(isinstance(operation(user), nn.ReLU) for user in site.users) > 1


def _confuses_pyxir(concat: Site, owners: Owners) -> bool:
    """PyXIR copies a lost position from a neighbour by the index of the edge, from a list that has just one."""
    kept, forked = zip(*[_writer(source, owners) for source in concat.producers], strict=True)
    return any(map(all, zip(kept, forked, strict=True))) or (any(kept) and not all(kept[1:]))


def _writer(site: Site | None, owners: Owners) -> tuple[bool, bool]:
    """Whether PyXIR keeps the positions of the node that writes a site's result, and whether it has several readers."""
    if site is None or (handler := owners.get(site)) is None:
        return False, False
    if isinstance(handler, DPUHandler) and handler.only_moves:
        kept, forked = _writer(site.producers[0], owners)
        return kept, forked or len(site.users) > 1
    return isinstance(handler, RoundingHandler) and handler.activation is None, len(site.users) > 1
