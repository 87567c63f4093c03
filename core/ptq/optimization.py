"""Runs the methods one after another, and keeps each only if it helps on held-out data."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
from torch import Tensor, nn

from core._tables import as_html, as_text
from core._torch import comes_from
from core.errors import TraceError, warn
from core.graph.inputs import Inputs
from core.graph.isolation import release_memory
from core.nn import QuantLayer
from core.nn.composite import CompositeLayer
from core.ptq.batches import size_of
from core.ptq.calibration import observe, set_scales
from core.ptq.equalization import equalize_regions
from core.ptq.fitting import feed_for, fit_layers
from core.ptq.headroom import Headroom, WholeRange
from core.ptq.holdout import Split, count_of, first_of, split
from core.ptq.originals import Originals, changeable
from core.ptq.outputs import Judge
from core.ptq.reconstruction import reconstruct
from core.ptq.smoothing import smooth
from core.ptq.transaction import snapshot_of
from core.ptq.variations import variations_for
from core.quant.observer import Observer
from core.quant.provisional import quantizers_of
from core.quant.quantizers import TrackingQuantizer
from core.quant.scale_rules import ScaleRule
from core.quant.snapshot import Snapshot

Test = Callable[[Judge, Tensor, Tensor], bool]  # of the errors before and after

_ENOUGH_SAMPLES = 32
_SAMPLES_FOR_GPTQ = 100  # from which it can be counted on
_LEAST_SECONDS, _TIMES_NORMAL = 1000, 2.2  # the default time budget
_TRIAL_VALUES, _TRIAL_SAMPLES = 1 << 26, 8  # the activations that set the scales of a trial, and the fewest samples
_SURVEY_VALUES = 3 << 26, 1 << 30  # those that equalization looks at, for each effort
_RULES = ("headroom", Headroom, Judge.costs_little), ("whole ranges", WholeRange, Judge.surely_helps)
_HEADER = ("Step", "SQNR before (dB)", "After (dB)", "Gain (dB)", "Kept")


@attrs.frozen
class Step:
    """What one method did to the SQNR of the model's outputs on the held-out samples.

    Attributes:
        name: `equalize`, `headroom`, `whole ranges`, `gptq` (with bias correction) or `learned rounding`.
            If `equalize` fails by itself, `equalize with whole ranges` is tried, and then `equalize for gptq`.
            That may lose a little, and stays only if the result after GPTQ is better than it was at first.
        before: In dB.
        after: In dB.
        kept: If not, the step was undone.
    """

    name: str
    before: float
    after: float
    kept: bool

    @property
    def gain(self) -> float:
        return 0.0 if self.after == self.before else self.after - self.before


@attrs.frozen(repr=False)
class Optimization:
    """What `optimize` returns. It prints as a table.

    Attributes:
        steps: Those that were tried, in order. Those before `gptq` are judged with scales from a part of the data.
        sqnr: That of the result on the held-out samples, in dB. None if there were none.
        samples: How many the steps learned from.
        held_out: How many judged them. These also serve the last calibration.
    """

    steps: tuple[Step, ...]
    sqnr: float | None
    samples: int
    held_out: int

    def __repr__(self) -> str:
        return f"{as_text(_HEADER, self._rows(), (1, 2, 3))}\n{self._totals()}" if self.steps else self._totals()

    def _repr_html_(self) -> str:
        return f"{as_html(_HEADER, self._rows(), (1, 2, 3))}<p>{self._totals()}</p>"

    def _rows(self) -> Iterator[list[str]]:
        for each in self.steps:
            yield [
                each.name,
                f"{each.before:.1f}",
                f"{each.after:.1f}",
                f"{each.gain:+.1f}",
                "yes" if each.kept else "no",
            ]

    def _totals(self) -> str:
        if self.sqnr is None:
            return "Calibrated only, since no sample could be held out."
        return f"SQNR {self.sqnr:.1f} dB on {self.held_out} held-out samples, after learning from {self.samples}."


@attrs.frozen(kw_only=True)
class Options:
    rule: ScaleRule | None
    is_high: bool
    time_budget: float | None
    cache_bytes: int
    progress: bool
    may_count_on_gptq: bool = True


class _Trials:
    """The steps so far, and the errors that the model has after them."""

    def __init__(self, model: nn.Module, held: Sequence[Inputs]) -> None:
        self.judge, self.steps = Judge(model, held), list[Step]()
        self.errors: Tensor
        self.way_back: tuple[Snapshot, Tensor] | None = None  # the model and its errors before a step that needs GPTQ

    def start(self) -> None:
        self.errors = self.judge.errors()

    def keeps(self, name: str, test: Test = Judge.helps) -> bool:
        """Judges the model as it is now. If that is no better, the caller must undo the step."""
        before, after = self.errors, self.judge.errors()
        is_kept = test(self.judge, before, after)
        self.steps.append(Step(name, self.judge.sqnr(before), self.judge.sqnr(after), is_kept))
        self.errors = after if is_kept else before
        return is_kept


def run_steps(
    model: nn.Module, batches: Sequence[Inputs], rest: Iterable[Inputs], count: int | None, options: Options
) -> Optimization:
    """`batches` are in the cache, and `rest` serve only calibration. `count` is the number of both."""
    start, data, everything = time.monotonic(), split(model, batches), itertools.chain(batches, rest)
    _warn_if_little(model, data)
    if not data.held:
        set_scales(model, everything, options.rule, options.progress, count)
        return Optimization((), None, count_of(data.fit), 0)
    trials = _Trials(model, data.held)
    unset = [each for each in quantizers_of(model) if isinstance(each, TrackingQuantizer) and not each.calibrated]
    kind = _prepare(model, data, trials, options)
    for quantizer in unset:  # or else one that no data reaches would keep a trial's scale
        quantizer.forget_scale()
    rule = options.rule if kind is None else kind(count_of(batches))
    if any(map(_needs_data, quantizers_of(model))):
        set_scales(model, everything, rule, options.progress, count)
    else:
        set_scales(model, data.fit[:1], rule, False, 1)
    release_memory()
    trials.start()
    room = options.cache_bytes - size_of(x for inputs in batches for x in inputs.tensors)
    tensors, before = changeable(model), snapshot_of(model)
    originals = Originals()
    feed = feed_for(model, data, originals, room)
    release_memory()
    originals.fill(model)  # only now, since recording the model takes memory too
    gptq_start = time.monotonic()
    fit_layers(feed, options.progress)
    gptq_seconds = time.monotonic() - gptq_start
    feed.rewind()
    release_memory()
    if not trials.keeps("gptq"):
        before.restore()
        for x in tensors:
            x.copy_(originals[id(x)])
        originals.release()
    if trials.way_back and not trials.judge.helps(trials.way_back[1], trials.errors):
        trials.way_back[0].restore()
        return run_steps(model, batches, (), len(batches), attrs.evolve(options, may_count_on_gptq=False))
    if options.is_high:
        before = snapshot_of(model, tensors)
        data = attrs.evolve(data, variations=variations_for(data.fit[0], count_of(data.fit)))
        seconds = options.time_budget or max(_LEAST_SECONDS, _TIMES_NORMAL * (time.monotonic() - start))
        reconstruct(feed.again(data), start + seconds, gptq_seconds, options.progress)
        release_memory()
        if not trials.keeps("learned rounding"):
            before.restore()
    return Optimization(tuple(trials.steps), trials.judge.sqnr(trials.errors), count_of(data.fit), count_of(data.held))


def _prepare(model: nn.Module, data: Split, trials: _Trials, options: Options) -> type[Headroom] | None:
    """Equalizes if that helps, and returns the scale rule that does, if any. The scales are those of a trial."""
    few = first_of(data.fit, max(_TRIAL_VALUES // data.values, _TRIAL_SAMPLES))
    few = few if any(map(_needs_data, quantizers_of(model))) else few[:1]
    wants_room = options.rule is None and any(map(Headroom.serves, quantizers_of(model)))

    def tries(name: str, kind: type[Headroom], test: Test, seen: Mapping[Any, Observer]) -> bool:
        for quantizer, observer in seen.items():
            if kind.serves(quantizer) and (fit := observer.result(quantizer, kind(count_of(few)), ())):
                quantizer.start_from(*fit)
        return trials.keeps(name, test)

    before = snapshot_of(model, rescalable(model))
    observers = observe(model, few, options.rule)
    trials.start()
    calibrated, at_first = snapshot_of(model), trials.errors

    def suits_gptq(scales: Snapshot) -> bool:
        """A trial hides what equalization gains: its few samples clip, and GPTQ has yet to mend the weights."""
        if not options.may_count_on_gptq or count_of(data.fit) + count_of(data.held) < _SAMPLES_FOR_GPTQ:
            return False
        scales.restore()
        return trials.keeps("equalize for gptq", Judge.may_be_harmless)

    if equalize_all(model, data, options.progress, is_asked=False, thorough=options.is_high):
        equalized, scales = observe(model, few, options.rule), snapshot_of(model)
        if trials.keeps("equalize", Judge.surely_helps):
            observers = equalized
        elif wants_room and tries("equalize with whole ranges", WholeRange, Judge.surely_helps, equalized):
            return WholeRange  # it leaves each channel's extremes at the ends of the range, where clipping costs most
        elif suits_gptq(scales):
            observers, trials.way_back = equalized, (before, at_first)
        else:
            before.restore()
            calibrated.restore()
    kept = [kind for name, kind, test in _RULES if wants_room and tries(name, kind, test, observers)]
    return kept[-1] if kept else None


def equalize_all(model: nn.Module, data: Split, progress: bool, is_asked: bool, thorough: bool = False) -> bool:
    """Whether anything was rescaled. Unless it `is_asked`, it spares what a model's other methods could read."""
    batches = first_of(data.fit, max(_SURVEY_VALUES[thorough] // data.values, _TRIAL_SAMPLES))
    is_careful, done, failure = not is_asked and _has_own_code(model), set[str](), None
    try:
        done = done if is_careful else equalize_regions(model, batches, progress)
    except TraceError as error:
        failure = error
    is_smoothed = smooth(model, batches, done, is_careful, progress)
    if failure is not None and is_asked and not is_smoothed:
        raise failure
    return is_smoothed or bool(done)


def rescalable(model: nn.Module) -> list[Tensor]:
    """The tensors that any method may change, apart from the quantizers' own."""
    return [*changeable(model), *[x for x in model.parameters() if x.dim() == 1]]


def _needs_data(quantizer: nn.Module) -> bool:
    if isinstance(quantizer, TrackingQuantizer):
        return quantizer.is_activation
    return not comes_from(type(quantizer), "core")


def _has_own_code(module: nn.Module) -> bool:
    """A quantized layer's code sees only that layer's inputs."""
    if isinstance(module, QuantLayer | CompositeLayer):
        return False
    return not comes_from(type(module), "core", "torch") or any(map(_has_own_code, module.children()))


def _warn_if_little(model: nn.Module, data: Split) -> None:
    samples, name = count_of(data.fit) + count_of(data.held), type(model).__name__
    remedy = f"Pass at least {_ENOUGH_SAMPLES} samples, and about a hundred if you can."
    if not data.held and samples > 1:
        cause = "it takes only whole batches, and one batch is too little data to hold any out. It was only calibrated."
        warn(cause, "Pass several batches.", name)
    elif not data.held:
        warn("one sample is too little data to hold any out, so it was only calibrated.", remedy, name)
    elif samples < _ENOUGH_SAMPLES:
        warn(f"{samples} samples are too little data to set its ranges well, or to judge the steps.", remedy, name)
