"""The quantizers that specs build: one for each place that a scale can come from."""

import contextlib
import enum
import math
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from core.errors import ConfigError
from core.kernels import final_scale
from core.quant import pairs, warmup
from core.quant.base import not_calibrated
from core.quant.block_scales import BlockRule
from core.quant.format import Format, Role
from core.quant.learned_bits import LearnedBits, SizedQuantizer
from core.quant.moving_average import MOMENTUM, MovingAverage
from core.quant.observer import Observer
from core.quant.scale_rules import MSE, AbsMax, Fit, Fixed, Learned, MinMax, ScaleRule
from core.quant.shortcut import by_abs_max, kernels_for
from core.quant.state import SavedQuantizer
from core.tensor import Grid
from core.tensor.grid import snap

# The range given to a tensor of zeros. A weight's is small, so that an integer bias beside it keeps its precision.
_ZERO_ACTIVATION_RANGE = 1.0
_ZERO_WEIGHT_RANGE = 2.0**-10
# `steps` before any data. It is so far below any count that, in an average of state_dicts, `steps` still tells what
# share of them had a scale. The others held zeros, so the average is divided by that share.
_NO_STEPS = -(2.0**40)
_LEAST_SHARE = 1e-5
EXTREME_RULES = (AbsMax, MinMax, BlockRule)  # they read nothing but the extremes


class RuleQuantizer(SizedQuantizer):
    """Puts a scale rule's results on a format.

    Under a learned width, `form` and all fits stay those of the initial one. So the range survives a change of width.
    """

    _fuses = True

    def __init__(self, form: Format, rule: ScaleRule, role: Role) -> None:
        super().__init__()
        self.form = form
        self.rule = rule
        self.is_activation = role.kind == "activation"
        # A clipped weight could never come back into range without a gradient, unless the range itself learns.
        self.clip_gradient = self.is_activation or isinstance(rule, Learned)
        self.widens = not isinstance(rule, Fixed | BlockRule) and form.scale_type is None

    def description(self) -> dict[str, Any]:
        options = ("kind", "bits", "signed", "narrow", "symmetric", "power_of_two", "rounding", "channels")
        described = self._describe_bits(self.form.bits) | {"scale": self._describe_scale()}
        form = self.form
        later = {
            "minifloat": form.minifloat and form.minifloat.name,
            "group_size": form.blocks and form.blocks.size,
            "dynamic": True if form.dynamic else None,
            "overflow": None if form.overflow == "saturate" else form.overflow,
            "accumulator_bits": form.accumulator_bits,
            "scale_type": form.scale_type,
            "signed_scale": form.signed_scale or None,
        }
        described |= {option: value for option, value in later.items() if value is not None}
        return {option: getattr(form, option) for option in options} | described

    def learn_bits(self, bits: LearnedBits) -> None:
        super().learn_bits(bits)
        self._forms = {each: attrs.evolve(self.form, bits=each) for each in range(bits.min_bits, bits.max_bits + 1)}

    @property
    def current_form(self) -> Format:
        return self.form if self.learned_bits is None else self._forms[self._bits_now()]

    def fit_to_rows(self, rows: Tensor, counts: Tensor | None = None, rule: ScaleRule | None = None) -> Fit:
        """The unrounded scale and zero point for each row, by `rule` or else by the quantizer's own."""
        form = self.current_form
        return self.form.same_range(*(rule or self._data_rule).fit(rows, form, counts), form)

    def fit_to(self, x: Tensor) -> Fit:
        if not x.numel():
            return (x.new_zeros(math.prod(self.form.scale_shape(x, self))),) * 2
        rule, blocks = self._data_rule, self.form.blocks
        counts = None if blocks is None or isinstance(rule, EXTREME_RULES) else blocks.counts(x.detach())
        return self.fit_to_rows(self.form.rows(x, any_order=rule.takes_any_order), counts)

    def _describe_scale(self) -> str:
        values = [repr(value) for value in attrs.asdict(self.rule).values() if value is not None]  # type: ignore[arg-type]
        return f"{type(self.rule).__name__}({', '.join(values)})"

    @property
    def _data_rule(self) -> ScaleRule:
        """A learned scale's given start says nothing about data, so with data at hand the default rule serves."""
        return MSE() if isinstance(self.rule, Learned) and self._given_start else self.rule

    @property
    def _given_start(self) -> Fixed | None:
        start = self.rule.init if isinstance(self.rule, Learned) else None
        return start if isinstance(start, Fixed) and (self.form.symmetric or start.zero_point is not None) else None

    def _grid(
        self, x: Tensor | None, shape: tuple[int, ...], scale: Tensor, zero_point: Tensor, growth: Tensor | None = None
    ) -> Grid:
        """The grid of an unrounded fit to `x`."""
        form = self.current_form
        scale, zero_point = form.same_range(scale, zero_point, self.form)
        if not self.rule.is_final:
            scale = form.stored(final_scale(scale, self.scale_of_zeros, form.power_of_two, growth))
        whole = form.whole_zero_point(zero_point)
        return form.grid(scale.reshape(shape), None if whole is None else whole.reshape(shape), x, self.training)

    def _by_groups(self, x: Tensor, fit: Fit, growth: Tensor | None = None) -> Tensor:
        """The quantized matrix, without a scale for each of its values. A language model's are large."""
        grid = self._grid(None, (-1, 1), *fit, growth)
        return snap(x.reshape(len(grid.scale), -1), grid, self.clip_gradient).view(x.shape)

    def _has_whole_groups(self, x: Tensor) -> bool:
        form = self.form
        if form.scale_type is None or form.blocks is None or self.is_activation or self.constraint or self._is_watched:
            return False
        return x.dim() == 2 and x.dtype == torch.float32 and x.numel() == (form.channels or 0) * (form.blocks.size or 0)

    @property
    def scale_of_zeros(self) -> float:
        return (_ZERO_ACTIVATION_RANGE if self.is_activation else _ZERO_WEIGHT_RANGE) / self.form.highest


class FixedQuantizer(RuleQuantizer):
    """Its grid is given in full by the spec."""

    rule: Fixed

    def grid(self, x: Tensor, input_grid: Grid | None = None) -> Grid:
        shape = self.form.scale_shape(x, self)
        values = self.rule.values
        scale = x.new_full(shape, values[0]) if len(values) == 1 else x.new_tensor(values).reshape(shape)
        zero_point = None if self.form.symmetric else torch.full_like(scale, float(self.rule.zero_point or 0))
        return self.current_form.grid(scale, zero_point, x, self.training)

    @property
    def _is_steady(self) -> bool:
        return True


class FollowingQuantizer(RuleQuantizer):
    """Its grid follows the tensor at every call, so it has no state. For weights, biases and dynamic activations."""

    _free_options = (*SizedQuantizer._free_options, "pair_limit")

    def __init__(self, form: Format, rule: ScaleRule, role: Role) -> None:
        super().__init__(form, rule, role)
        self.clip_gradient = False

    def description(self) -> dict[str, Any]:
        return super().description() | ({} if self.form.pair_limit is None else {"pair_limit": self.form.pair_limit})

    def grid(self, x: Tensor, input_grid: Grid | None = None) -> Grid:
        shape = self.form.scale_shape(x, self)
        scale, zero_point = self.fit_to(x)
        if self.form.pair_limit is not None and x.numel():
            largest = pairs.pair_sums(x.detach()).reshape(len(scale), -1).amax(1)
            scale = torch.maximum(scale, largest / (self.form.pair_limit - pairs.MARGIN))
        return self._grid(x, shape, scale, zero_point)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """The checkpoint's limit holds, or its lack of one, so that the weights keep their codes."""
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if (saved := self._saved_description(state_dict, prefix)) is not None:
            self.form = attrs.evolve(self.form, pair_limit=saved.get("pair_limit"))

    def _values(self, x: Tensor, relu: bool = False) -> Tensor | None:
        if self._has_whole_groups(x):
            return self._by_groups(x, self.fit_to(x))
        return by_abs_max(self, x) if type(self.rule) is AbsMax and not (relu or self.clip_gradient) else None


def share_with_scale(steps: Tensor) -> Tensor:
    """1, except in an average that began before there was a scale. It is never 0."""
    return (1 - steps.clamp(max=0) / _NO_STEPS).clamp(min=_LEAST_SHARE)


def holds_scale(steps: Tensor) -> Tensor:
    return (steps != 0) & (share_with_scale(steps) > _LEAST_SHARE)


class Phase(enum.Enum):
    """Where a `TrackingQuantizer` takes the scale for its next call from."""

    OBSERVING = enum.auto()  # calibration is running: from each batch
    AVERAGING = enum.auto()  # training has not finished the warm-up: from the moving average, which the call updates
    UNSET = enum.auto()  # eval mode, and no data was seen: a weight's from itself, and an activation has none
    STEADY = enum.auto()  # from its state


class TrackingQuantizer(RuleQuantizer):
    """Holds a scale that comes from data: from an `Observer` in calibration, and from a `MovingAverage` in training.

    `scale` and `zero_point` are unrounded, and a scale of 0 means that no range was seen yet. A learned scale stops
    the average after its warm-up, and the parameter `growth` multiplies it. Because the parameter is relative and
    logarithmic, one learning rate suits scales of any size, the scale stays positive, and weight decay pulls it toward
    the measured scale rather than toward zero.
    """

    scale: Tensor
    zero_point: Tensor | None
    steps: Tensor
    growth: nn.Parameter | None
    _observer: Observer | None = None
    # Cached facts about `steps`, so that a steady call does not wait for the device. Compiled code depends on them.
    _has_scale = _is_warm = False

    def __init__(self, form: Format, rule: ScaleRule, role: Role) -> None:
        super().__init__(form, rule, role)
        zeros = torch.zeros(form.channels or 1, dtype=torch.float32)
        self.register_buffer("scale", zeros.clone())
        self.register_buffer("zero_point", None if form.symmetric else zeros.clone())
        # A float, since an integer would stay 0 under a moving average of state_dicts.
        self.register_buffer("steps", torch.zeros((), dtype=torch.float32))
        self.register_parameter("growth", nn.Parameter(zeros.clone()) if isinstance(rule, Learned) else None)
        self._warmup = (rule.warmup if self.is_activation else 1) if isinstance(rule, Learned) else None
        self._handle, self._average = warmup.register(self), MovingAverage()
        self.reset()

    @property
    def phase(self) -> Phase:
        if self._observer is not None:
            return Phase.OBSERVING
        if self.training:
            return Phase.STEADY if self.has_warmed_up else Phase.AVERAGING
        return Phase.STEADY if self.has_scale else Phase.UNSET

    @property
    def _is_steady(self) -> bool:
        """Whether the phase is known to be `STEADY`, without asking the device."""
        return self._observer is None and (self._is_warm if self.training else self._has_scale)

    @property
    def calibrated(self) -> bool:
        return self.has_scale or not self.is_activation

    @property
    def has_scale(self) -> bool:
        if not self._has_scale:
            self._has_scale = bool(holds_scale(self.steps))
        return self._has_scale

    @property
    def has_warmed_up(self) -> bool:
        """Never true of a scale that is not learned, whose average goes on."""
        return self._warmup is not None and math.ceil(float(self.steps)) >= self._warmup

    @property
    def state(self) -> Fit:
        fit = self.scale, self.scale if self.zero_point is None else self.zero_point
        # Code that is compiled for eval mode must not depend on the warm-up, or its end would cost a compilation.
        if (self.training or not torch.compiler.is_dynamo_compiling()) and self._is_warm:
            return fit
        share = share_with_scale(self.steps)
        return fit[0] / share, fit[1] / share

    @property
    def seeks_least_error(self) -> bool:
        return isinstance(self._data_rule.init if isinstance(self._data_rule, Learned) else self._data_rule, MSE)

    def grid(self, x: Tensor, input_grid: Grid | None = None) -> Grid:
        shape = self.form.scale_shape(x, self)
        if self._observer is not None:
            return self._grid(x, shape, *self._observer.observe(self, x))
        if self._is_steady:
            fit = self.state
        elif torch.compiler.is_dynamo_compiling():
            fit = warmup.fit_outside_the_graph(x, self._handle, len(self.scale))
        else:
            fit, self._is_warm = self.current_fit(x), self.has_warmed_up
        return self._grid(x, shape, *fit, self.growth)

    def current_fit(self, x: Tensor) -> Fit:
        """The fit for a call on `x`, outside calibration."""
        phase = self.phase
        if phase is Phase.UNSET and self.is_activation:
            raise not_calibrated(self)
        if phase is not Phase.AVERAGING:
            return self.fit_to(x) if phase is Phase.UNSET else self.state
        self._start_counting()
        fit: Fit = self._average.update(self, x)
        self.steps.masked_fill_(self.steps == 0, _NO_STEPS)  # the batch was empty
        self._has_scale = self.has_scale  # so that compiled code for eval mode finds it known
        return fit

    @torch.no_grad()
    def _start_counting(self) -> None:
        """Turns a state without data, or an average with one, into a plain scale and a count of steps."""
        for tensor, value in zip((self.scale, self.zero_point), self.state, strict=True):
            if tensor is not None:
                tensor.copy_(value)
        self.steps.copy_(torch.where(self.steps < 0, holds_scale(self.steps) * self._full_steps, self.steps))

    @property
    def _full_steps(self) -> int:
        return self._warmup or math.ceil(1 / MOMENTUM)

    def _values(self, x: Tensor, relu: bool = False) -> Tensor | None:
        scale: Any = self._buffers["scale"]  # far quicker than the attribute
        growth: Any = self._parameters.get("growth")
        if self._is_steady and self._has_whole_groups(x):
            return self._by_groups(x, self.state, growth)
        native = None if growth is None or not self.clip_gradient else kernels_for(self, x, scale, growth)
        if native is None or not (scale.numel() == growth.numel() == (self.form.channels or 1)):
            return None
        if not (self._is_warm and self._is_steady):
            if self.phase in (Phase.OBSERVING, Phase.UNSET):
                return None
            scale, self._is_warm = self.current_fit(x.detach().relu() if relu else x)[0], self.has_warmed_up
        return native.quantize_learned(x, scale, growth, self.scale_of_zeros, self.form, relu)  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def calibrating(self, rule: ScaleRule | None = None, groups: Sequence[Any] = ()) -> Iterator[None]:
        """`rule` stands in for the spec's. An activation's scale is fitted to the data of all ranks in `groups`."""
        self._observer = observer = Observer()
        try:
            yield
        finally:
            vars(self).pop("_observer", None)
        if fit := observer.result(self, rule, groups):
            self.start_from(*fit)

    def reset(self) -> None:
        super().reset()
        self.forget_scale()

    @torch.no_grad()
    def forget_scale(self) -> None:
        """A learned width stays."""
        for tensor in (self._buffers["format"], self.scale, self.zero_point, self.growth):
            if tensor is not None:
                tensor.zero_()
        self.steps.fill_(_NO_STEPS)
        self._has_scale = self._is_warm = False
        if start := self._given_start:
            self.start_from(*start.fit(self.scale[:, None], self.form))

    @torch.no_grad()
    def start_from(self, scale: Tensor, zero_point: Tensor) -> None:
        """Sets the state in place, so that an optimizer built earlier keeps training it, and ends the warm-up."""
        self.scale.copy_(scale)
        if self.zero_point is not None:
            self.zero_point.copy_(zero_point)
        if self.growth is not None:
            self.growth.zero_()
            if self.form.power_of_two:  # half an octave below the power of two, so that it can move both ways
                self.scale.copy_(torch.exp2(torch.log2(self.scale).ceil() - 0.5))
        self.steps.fill_(self._full_steps)
        self._has_scale, self._is_warm = True, self._warmup is not None

    def _describe_scale(self) -> str:
        return "running" if self.growth is None else "learned"

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        unset = _NO_STEPS if self.steps.dtype == torch.float32 else 0
        self.steps.data.nan_to_num_(neginf=unset)  # a checkpoint in float16 makes it infinite
        is_readable = not self.steps.is_meta
        self._has_scale = is_readable and bool(holds_scale(self.steps))
        self._is_warm = is_readable and self.has_warmed_up

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._handle, self._average = warmup.register(self), MovingAverage()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in ("_handle", "_average")}


class BiasQuantizer(SavedQuantizer):
    """Puts a bias on the grid of the sum of products that it is added to."""

    clip_gradient = False

    def __init__(self, bits: int) -> None:
        super().__init__()
        self.bits = bits

    def description(self) -> dict[str, Any]:
        return {"kind": "bias", "bits": self.bits}

    def grid(self, x: Tensor, input_grid: Grid | None = None) -> Grid:
        if input_grid is None:
            raise ConfigError(
                "IntBias lies on the grid input scale x weight scale, but the layer has no per-tensor input scale, or "
                "has groups, minifloats or dynamic scales.",
                "Give the layer an `input_quant`, or set `return_quant_tensor=True` on the layer that feeds it, with "
                "`per_channel=False` and nothing in between that leaves the grid. Or use `bias_quant=None`.",
                self,
            )
        return Grid(scale=input_grid.scale, bits=self.bits)

    def min_weight_scale(self, bias: Tensor, input_scale: Tensor) -> Tensor:
        """The smallest weight scales at which `bias` fits. At 32 bits, half the range is left for the products."""
        limit = min((1 << (self.bits - 1)) - 1, 1 << 30)
        return bias.detach().abs() / (input_scale.detach().reshape(()) * limit)
