"""Refuses a site whose grids its handler has not claimed."""

from core.backend.handler import AsIsHandler, BaseHandler
from core.backend.report import Problem
from core.graph.sites.site import Site, layer_tensors
from core.tensor import Grid
from core.tensor.quant_tensor import grid_of

# For a handler that computes on real values, and reads no grid.
EVERY_GRID: tuple[str, ...] = ("int", "binary", "float", "grouped", "dynamic", "wrapping")
_OTHER_TARGET = ", or choose another target."
# What each claim beside a kind is about, and how to do without it.
_FEATURES = {
    "grouped": ("has a scale for each group", "Use `Int`, and leave out `group_size`"),
    "dynamic": ("has scales that are found at run time", "Leave out `dynamic=True` and calibrate the model"),
    "wrapping": ("wraps around", "Use `overflow='saturate'`"),
}


def unclaimed_grid(handler: type[BaseHandler], site: Site, target: str) -> Problem | None:
    """An ordinary operator that stays as it is computes on real values, and so takes any grid."""
    claimed = vars(handler).get("grid_kinds", BaseHandler.grid_kinds)
    claimed = (claimed,) if isinstance(claimed, str) else claimed
    grids = [("input", grid, False) for grid in site.input_grids] + [("result", site.output_grid, site.quantizes)]
    for what, grid, rounds in [*grids, *((name, grid_of(x), True) for name, x in layer_tensors(site).items())]:
        if grid is None or handler is AsIsHandler:
            continue
        start = f"{site.part}: its {what}" if site.part else f"its {what}"
        if grid.kind not in claimed:
            kinds = " and ".join(kind for kind in claimed if kind not in _FEATURES)
            message = f"{start} is {grid.name}, and target '{target}' takes only {kinds} grids here."
            return Problem(
                site.name, message, "Quantize it with a spec of such a kind, as `Int` is for int" + _OTHER_TARGET
            )
        for feature in _features(grid, rounds):
            if feature not in claimed:
                cause, remedy = _FEATURES[feature]
                return Problem(
                    site.name, f"{start} {cause}, which target '{target}' cannot write here.", remedy + _OTHER_TARGET
                )
    return None


def _features(grid: Grid, rounds: bool) -> list[str]:
    """Values that have wrapped around are ordinary integers to the layers that read them."""
    found = {"grouped": grid.block is not None, "dynamic": grid.dynamic, "wrapping": rounds and grid.overflow == "wrap"}
    return [feature for feature, holds in found.items() if holds]
