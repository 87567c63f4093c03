"""The HTML of `write_report`. It has no script, and loads nothing."""

import html
import math
from collections.abc import Mapping

from core.graph.sites.costs import describe
from core.ptq.sensitivities import Sensitivity
from core.workflow.observation import Observed, Usage
from core.workflow.summary import Summary

_STYLE = """
:root { color-scheme: light dark; }
body { font: 15px/1.4 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem; }
section { display: flex; flex-wrap: wrap; gap: .5rem 1.5rem; padding: .8rem 0; border-top: 1px solid #8885; }
section > div { width: 15rem; }
h2 { font-size: 1.15rem; }
h3 { font-size: 1rem; margin: 0; overflow-wrap: anywhere; }
section p, figure { margin: 0; }
figure, svg { width: 16rem; }
figcaption, small { font-size: .8rem; opacity: .8; }
figure small { display: flex; justify-content: space-between; }
svg { display: block; height: 4rem; fill: #3b82c4; background: #8881; }
.headline { font-size: 1.3rem; }
.caveat { border-left: 4px solid #d9822b; padding-left: .8rem; }
table { width: 100%; border-collapse: collapse; font-size: .85rem; margin-bottom: 2rem; }
th { text-align: left; }
td, th { padding: 0 .6rem 0 0; }
td:first-child { overflow-wrap: anywhere; width: 30%; }
td.number, th.number { text-align: right; white-space: nowrap; width: 4.5rem; }
td > div { height: .8rem; background: #d9822b; }
a { color: inherit; }
"""
_CHART = (
    "With only this layer quantized: the signal-to-noise ratio of the model's output, and the layer's share of the "
    "noise. In the order in which the layers run."
)
_DETAILS = (
    "The most harmful come first. A layer's own error is how much its quantizers change its result on the same input "
    "(root mean square). A histogram counts the values at each code, on a logarithmic scale."
)
_SLOTS = ("input_quant", "weight_quant", "bias_quant")  # as the data meets them


def page(name: str, layers: Mapping[str, Observed], harm: Sensitivity, samples: int, costs: Summary | None) -> str:
    title = html.escape(f"Quantization of {name}")
    totals = costs._totals() if costs else "Costs are missing, since they need a float32 model that can be traced."
    caveat = harm._caveat() and f'<p class="caveat">{html.escape(harm._caveat())}</p>'
    ranks = {path: rank for rank, path in enumerate(harm)}
    sections = "\n".join(_section(path, rank, harm[path], layers[path], costs) for path, rank in ranks.items())
    return (
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><title>{title}</title>'
        f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style></head>\n'
        f'<body><h1>{title}</h1><p class="headline">The output differs from float by <b>{_error(harm.sqnr)}</b>, '
        f"on {samples:,} sample{'s' * (samples != 1)}.</p>{caveat}<p>{totals}</p>"
        f"\n<h2>Where the error comes from</h2><p>{_CHART}</p>{_chart([x for x in layers if x in ranks], ranks, harm)}"
        f"\n<h2>Layers</h2><p>{_DETAILS}</p>\n{sections}\n</body></html>\n"
    )


def _error(sqnr: float) -> str:
    return f"{10 ** min(-sqnr / 20, 100):.2%}" + (f" ({sqnr:.1f} dB)" if math.isfinite(sqnr) else "")


def _chart(paths: list[str], ranks: Mapping[str, int], harm: Sensitivity) -> str:
    shares = harm.shares
    largest = max(shares.values(), default=0.0) or 1.0
    rows = "".join(
        f'<tr><td><a href="#layer-{ranks[path]}">{html.escape(path)}</a></td>'
        f'<td class="number">{f"{harm[path]:.1f} dB" if harm[path] < math.inf else "exact"}</td>'
        f'<td class="number">{shares[path]:.1%}</td>'
        f'<td><div style="width:{shares[path] / largest:.1%}"></div></td></tr>'
        for path in paths
    )
    header = '<tr><th>Layer</th><th class="number">SQNR</th><th class="number">Share</th><th></th></tr>'
    return f"<table>{header}{rows}</table>"


def _section(path: str, rank: int, sqnr: float, observed: Observed, costs: Summary | None) -> str:
    calls = [each for each in (costs.layers if costs else ()) if each.name == path]
    notes = [calls[0].type] if calls else []
    if size := sum(each.size_bits for each in calls):
        notes.append(f"{size:,} bits")
    if operations := sum(each.bit_operations for each in calls):
        notes.append(f"{operations:,} bit operations")
    if width := max((each.accumulator_bits or 0 for each in calls), default=0):
        notes.append(f"{width}-bit accumulator")
    slots = sorted(observed.usages, key=lambda slot: _SLOTS.index(slot) if slot in _SLOTS else len(_SLOTS))
    return (
        f'<section id="layer-{rank}"><div><h3>{html.escape(path)}</h3><p>At the output {_error(sqnr)}</p>'
        f"<p>Own error {observed.error:.2%}</p><small>{html.escape(', '.join(notes))}</small></div>"
        f"{''.join(_figure(slot, observed.usages[slot]) for slot in slots)}</section>"
    )


def _figure(slot: str, usage: Usage) -> str:
    grid, heights = usage.grid, usage.counts.double().log1p()
    tops = (heights / heights.max().clamp(min=1) * 100).tolist()
    bars = "".join(f"M{index} 100v-{top:.0f}h.9v{top:.0f}z" for index, top in enumerate(tops) if top)
    beyond = "wrapped" if grid.overflow == "wrap" else "clipped"
    clipped = f"{usage.clipped_share:.2%} {beyond}" if grid.is_uniform or grid.minifloat else ""
    low, high = (-grid.minifloat.largest, grid.minifloat.largest) if grid.minifloat else (grid.min_code, grid.max_code)
    step = f", {'scale' if grid.minifloat else 'step'} {float(grid.scale):.3g}" if grid.per_tensor else ""
    return (
        f"<figure><figcaption><b>{html.escape(slot)}</b> {describe(grid)}{step}<br>{clipped}"
        f'</figcaption><svg role="img" aria-label="Histogram" viewBox="0 0 {len(tops)} 100" preserveAspectRatio="none">'
        f'<path d="{bars}"/></svg><small><span>{low:,}</span><span>{high:,}</span></small></figure>'
    )
