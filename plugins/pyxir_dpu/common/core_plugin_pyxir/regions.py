"""Says which layers run on the CPU, and when that leaves the DPU's layers in more than one region."""

from collections.abc import Mapping, Sequence

from core.backend import BaseHandler, Site
from core_plugin_pyxir.handlers.base import DPUHandler, Stage

SPLIT = (
    "That splits the DPU region. PyXIR keeps only one part, and runs the others on the CPU in float, without the "
    "DPU's rounding."
)

Sources = dict[Stage, set[Stage]]


def report_placement(handlers: Sequence[BaseHandler], owners: Mapping[Site, BaseHandler]) -> None:
    sources = _sources(handlers, owners)
    between = _between(sources)
    for stage in sources:
        if stage in between or (stage.reason is not None and not stage.is_free):
            split = f" {SPLIT}" * (stage in between)
            owners[stage.site].warn(f"it runs on the CPU, since {stage.reason}.{split}", stage.remedy, stage.site)
    starts = _starts(sources)
    if len(starts) > 1 and not between:
        cause = f"no layer on the DPU connects it to the call `{starts[0].site.key}`. {SPLIT}"
        remedy = "Start both from one layer, join them with a sum or `cat`, or export them one by one."
        owners[starts[1].site].warn(cause, remedy)


def _sources(handlers: Sequence[BaseHandler], owners: Mapping[Site, BaseHandler]) -> Sources:
    """The stages in order, each with those that feed it."""
    sources: Sources = {}
    ends: dict[BaseHandler | None, set[Stage]] = {}
    for handler in handlers:
        last = {stage for site in handler.site.producers if site for stage in ends.get(owners.get(site), ())}
        for stage in handler.stages if isinstance(handler, DPUHandler) else ():
            sources[stage], last = last, {stage}
        ends[handler] = last
    return sources


def _between(sources: Sources) -> set[Stage]:
    """The CPU's stages that lie on a way from the DPU back to it."""
    on_dpu = {stage for stage in sources if stage.reason is None}
    after, before = set(on_dpu), set(on_dpu)
    for stage, feeding in sources.items():
        if feeding & after:
            after.add(stage)
    for stage in reversed(sources):
        if stage in before:
            before |= sources[stage]
    return (after & before) - on_dpu


def _starts(sources: Sources) -> list[Stage]:
    """The first stage of each connected part on the DPU."""
    regions: list[set[Stage]] = []
    for stage, feeding in sources.items():
        if stage.reason is None:
            joined = [region for region in regions if region & feeding]
            regions = [region for region in regions if region not in joined] + [{stage}.union(*joined)]
    firsts = {next(stage for stage in sources if stage in region) for region in regions}
    return [stage for stage in sources if stage in firsts]
