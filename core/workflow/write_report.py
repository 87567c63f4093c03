"""One HTML page on what quantization did. It has no script, and loads nothing."""

import contextlib
import html
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from core._files import PathLike, require_writable, write_whole
from core.errors import ConfigError, TraceError, UnsupportedError
from core.graph.batches import Calls, non_finite_input
from core.graph.inputs import Inputs
from core.graph.isolation import eval_copy, isolated
from core.workflow.observation import Observed, Usage, observe
from core.workflow.summary import Summary, describe, summary

_STYLE = """
:root { color-scheme: light dark; }
body { font: 15px/1.4 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem; }
section { display: flex; flex-wrap: wrap; gap: .5rem 1.5rem; padding: .8rem 0; border-top: 1px solid #8885; }
section > div { width: 15rem; }
h2 { font-size: 1rem; margin: 0; overflow-wrap: anywhere; }
section p, figure { margin: 0; }
figure, svg { width: 16rem; }
figcaption, small { font-size: .8rem; opacity: .8; }
figure small { display: flex; justify-content: space-between; }
svg { display: block; height: 4rem; fill: #3b82c4; background: #8881; }
progress { width: 100%; accent-color: #d9822b; }
"""
_LEGEND = (
    "A layer's error is how much its quantizers change its result on the same input, as a share of that result (root "
    "mean square). The largest come first. A histogram counts the values at each code, on a logarithmic scale."
)
_SLOTS = ("input_quant", "weight_quant", "bias_quant")  # as the data meets them


def write_report(model: nn.Module, batches: Iterable[Any], path: PathLike) -> None:
    """Writes each layer's formats and cost, its histograms, the share that it clips and the error that it adds.

    Args:
        model: A trained or calibrated model. It is left as it was.
        batches: As for `calibrate`.
        path: Where to save the page.
    """
    require_writable(path)
    with isolated():
        copy, costs = eval_copy(model), None
        name, stream = type(copy).__name__, _calls(copy, batches)
        first = next(stream, None)
        if first is None:
            raise ConfigError("there is no data to report on.", "Pass at least one batch with samples in it.", name)
        layers = observe(copy, itertools.chain([first], stream))
        if not layers:
            raise ConfigError("nothing in it is quantized.", "Pass a model with the layers of `core.nn`.", name)
        with contextlib.suppress(TraceError, UnsupportedError):  # the page then says that the costs are missing
            args, kwargs = first.as_call(first.tensors)
            costs = summary(model, dict(first.signature.bind(*args, **kwargs).arguments) if kwargs else args)
    write_whole(path, _page(name, layers, costs).encode())


def _calls(model: nn.Module, batches: Iterable[Any]) -> Iterator[Inputs]:
    for index, inputs in enumerate(Calls(model, batches)):
        if non_finite_input(inputs):
            raise ConfigError(f"batch {index} holds NaN or infinity.", "Remove them.", type(model).__name__)
        if inputs.batch_size:
            yield inputs


def _page(name: str, layers: dict[str, Observed], costs: Summary | None) -> str:
    title = html.escape(f"Quantization of {name}")
    missing = "Costs are missing, since they need a float32 model that can be traced."
    totals = missing if costs is None else costs._totals()
    ordered = sorted(layers.items(), key=lambda item: -item[1].error)
    largest = max((each.error for each in layers.values() if math.isfinite(each.error)), default=0.0)
    sections = "\n".join(_section(path, each, largest, costs) for path, each in ordered)
    return (
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><title>{title}</title>'
        f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style></head>\n'
        f"<body><h1>{title}</h1><p>{totals}</p><p>{_LEGEND}</p>\n{sections}\n</body></html>\n"
    )


def _section(path: str, observed: Observed, largest: float, costs: Summary | None) -> str:
    calls = [each for each in (costs.layers if costs else ()) if each.name == path]
    error = observed.error
    decibels = f" ({-20 * math.log10(error):.1f} dB)" if 0 < error < math.inf else ""
    notes = [calls[0].type] if calls else []
    if size := sum(each.size_bits for each in calls):
        notes.append(f"{size:,} bits")
    if operations := sum(each.bit_operations for each in calls):
        notes.append(f"{operations:,} bit operations")
    if width := max((each.accumulator_bits or 0 for each in calls), default=0):
        notes.append(f"{width}-bit accumulator")
    slots = sorted(observed.usages, key=lambda slot: _SLOTS.index(slot) if slot in _SLOTS else len(_SLOTS))
    return (
        f"<section><div><h2>{html.escape(path)}</h2><p>Error {error:.2%}{decibels}</p>"
        f'<progress value="{min(error / (largest or 1), 1):.3f}"></progress>'
        f"<small>{html.escape(', '.join(notes))}</small></div>"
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
