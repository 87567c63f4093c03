"""The quantizers that specs build: one for each place that a scale can come from."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from core.errors import CalibrationError, ConfigError
from core.kernels import extremes, final_scale, native_for
from core.quant import distributed, warmup
from core.quant.base import not_calibrated
from core.quant.format import Format, Role
from core.quant.learned_bits import LearnedBits, SizedQuantizer
from core.quant.recomputation import RecentFits, is_recomputing
from core.quant.reservoir import Reservoir
from core.quant.scale_rules import MSE, AbsMax, Fit, Fixed, Learned, ScaleRule
from core.quant.state import SavedQuantizer
from core.tensor import Grid

# The range given to a tensor of zeros. A weight's is small, so that an integer bias beside it keeps its precision.
_ZERO_ACTIVATION_RANGE = 1.0
_ZERO_WEIGHT_RANGE = 2.0**-10
_MOMENTUM = 0.1
_PASSING_SAMPLE = 1 << 18
_TRACKING_SAMPLE = 1 << 16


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
        self.widens = not isinstance(rule, Fixed)

    def description(self) -> dict[str, Any]:
        options = ("kind", "bits", "signed", "narrow", "symmetric", "power_of_two", "rounding", "channels")
        described = self._describe_bits(self.form.bits) | {"scale": self._describe_scale()}
        return {option: getattr(self.form, option) for option in options} | described

    def learn_bits(self, bits: LearnedBits) -> None:
        super().learn_bits(bits)
        self._forms = {each: attrs.evolve(self.form, bits=each) for each in range(bits.min_bits, bits.max_bits + 1)}

    @property
    def current_form(self) -> Format:
        return self.form if self.learned_bits is None else self._forms[self._bits_now()]

    def _fitted(self, rule: ScaleRule, rows: Tensor, counts: Tensor | None = None) -> Fit:
        form = self.current_form
        return self.form.same_range(*rule.fit(rows, form, counts), form)

    def _describe_scale(self) -> str:
        values = [repr(value) for value in attrs.asdict(self.rule).values() if value is not None]  # type: ignore[arg-type]
        return f"{type(self.rule).__name__}({', '.join(values)})"

    def _fit(self, x: Tensor) -> Fit:
        if not x.numel():
            return (x.new_zeros(self.form.channels or 1),) * 2
        rule = self._data_rule
        return self._fitted(rule, self.form.rows(x, any_order=rule.takes_any_order))

    @property
    def _data_rule(self) -> ScaleRule:
        """A learned scale's given start says nothing about data, so with data at hand the default rule serves."""
        return MSE() if isinstance(self.rule, Learned) and self._given_start else self.rule

    @property
    def _given_start(self) -> Fixed | None:
        start = self.rule.init if isinstance(self.rule, Learned) else None
        return start if isinstance(start, Fixed) and (self.form.symmetric or start.zero_point is not None) else None

    def _grid(self, shape: tuple[int, ...], scale: Tensor, zero_point: Tensor, growth: Tensor | None = None) -> Grid:
        """The grid of an unrounded fit."""
        form = self.current_form
        scale, zero_point = form.same_range(scale, zero_point, self.form)
        scale = final_scale(scale, self.scale_of_zeros, form.power_of_two, growth)
        whole = form.whole_zero_point(zero_point)
        return form.grid(scale.reshape(shape), None if whole is None else whole.reshape(shape))

    @property
    def scale_of_zeros(self) -> float:
        return (_ZERO_ACTIVATION_RANGE if self.is_activation else _ZERO_WEIGHT_RANGE) / self.form.max_code

    def _native_for(self, x: Tensor, *state: Tensor) -> Any:
        """The native kernels, if they can work out the scale for `x` themselves."""
        form = self.form
        native = native_for(x, *state)
        if native is None or not form.symmetric or form.kind != "int" or self.constraint is not None:
            return None
        if self.learned_bits is not None:
            return None
        if form.channels is not None:
            form.scale_shape(x, self)  # raises for another number of channels
        return None if self._is_watched else native


class FixedQuantizer(RuleQuantizer):
    """Its grid is given in full by the spec."""

    rule: Fixed

    def grid(self, x: Tensor, input_grid: Grid | None = None) -> Grid:
        shape = self.form.scale_shape(x, self)
        values = self.rule.values
        scale = x.new_full(shape, values[0]) if len(values) == 1 else x.new_tensor(values).reshape(shape)
        zero_point = None if self.form.symmetric else torch.full_like(scale, float(self.rule.zero_point or 0))
        return self.current_form.grid(scale, zero_point)

    @property
    def _is_steady(self) -> bool:
        return True


class FollowingQuantizer(RuleQuantizer):
    """Its grid follows the tensor at every call, so it has no state. For weights and biases."""

    def grid(self, x: Tensor, input_grid: Grid | None = None) -> Grid:
        return self._grid(self.form.scale_shape(x, self), *self._fit(x))

    def _values(self, x: Tensor, relu: bool = False) -> Tensor | None:
        native = self._native_for(x) if type(self.rule) is AbsMax and not (relu or self.clip_gradient) else None
        return None if native is None else native.quantize_by_abs_max(x, self.scale_of_zeros, self.form)


class TrackingQuantizer(RuleQuantizer):
    """Its grid comes from training batches or from calibration, and stands still in eval mode.

    `scale` and `zero_point` are running averages, unrounded; a scale of 0 means that no range was seen yet. A learned
    scale stops that average after its warm-up, and the parameter `growth` multiplies it. Because the parameter is
    relative and logarithmic, one learning rate suits scales of any size, the scale stays positive, and weight decay
    pulls it toward the measured scale rather than toward zero.
    """

    scale: Tensor
    zero_point: Tensor | None
    steps: Tensor
    growth: nn.Parameter | None
    # What is known of `steps`. Once these are set, the device is not asked again. Compiled code depends on them.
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
        self._observed: Reservoir | None = None
        self._handle, self._recent = warmup.register(self), RecentFits()
        self.reset()

    @property
    def calibrated(self) -> bool:
        return self.has_scale or not self.is_activation

    @property
    def has_scale(self) -> bool:
        """Until it does, a weight's scale is found anew at each call."""
        if not self._has_scale:
            self._has_scale = bool(self.steps > 0)
        return self._has_scale

    def grid(self, x: Tensor, input_grid: Grid | None = None) -> Grid:
        shape = self.form.scale_shape(x, self)
        if self._observed is not None:
            # Each batch passes on its own best grid, so that the order of the batches does not matter.
            return self._grid(shape, *self._observe(self._observed, x))
        if self._is_steady:
            fit = self._state
        elif torch.compiler.is_dynamo_compiling():
            fit = warmup.fit_outside_the_graph(x, self._handle, len(self.scale))
        else:
            fit = self._unsteady_fit(x)
        return self._grid(shape, *fit, self.growth)

    def _unsteady_fit(self, x: Tensor) -> Fit:
        fit = self.current_fit(x)
        self._is_warm = self.has_warmed_up
        return fit

    def current_fit(self, x: Tensor) -> Fit:
        """In training, it takes `x` into account until the warm-up ends."""
        if self.training:
            if not self.has_warmed_up:
                if is_recomputing():
                    return self._recent.fit_for(x) or self._state
                self._track(x)
                self._recent.add(x, self._state)
                self._has_scale = self.has_scale  # so that compiled code for eval mode finds it known
        elif not self.has_scale:
            if self.is_activation:
                raise not_calibrated(self)
            return self._fit(x)
        return self._state

    @property
    def has_warmed_up(self) -> bool:
        """A scale that is not learned never does."""
        return self._warmup is not None and math.ceil(float(self.steps)) >= self._warmup

    @property
    def _state(self) -> Fit:
        return self.scale, self.scale if self.zero_point is None else self.zero_point

    @property
    def _is_steady(self) -> bool:
        return self._observed is None and (self._is_warm if self.training else self._has_scale)

    def _values(self, x: Tensor, relu: bool = False) -> Tensor | None:
        scale: Any = self._buffers["scale"]  # far quicker than the attribute
        growth: Any = self._parameters.get("growth")
        native = None if growth is None or not self.clip_gradient else self._native_for(x, scale, growth)
        if native is None or not (scale.numel() == growth.numel() == (self.form.channels or 1)):
            return None
        if not self._is_steady:
            if self._observed is not None or not (self.training or self.has_scale):
                return None
            scale = self._unsteady_fit(x.detach().relu() if relu else x)[0]
        return native.quantize_learned(x, scale, growth, self.scale_of_zeros, self.form, relu)  # type: ignore[no-any-return]

    @property
    def is_calibrating(self) -> bool:
        return self._observed is not None

    @contextlib.contextmanager
    def calibrating(self, rule: ScaleRule | None = None, groups: Sequence[Any] = ()) -> Iterator[None]:
        """`rule` stands in for the spec's. An activation's scale is fitted to the data of all ranks in `groups`."""
        self._observed = observed = Reservoir()
        try:
            yield
        finally:
            self._observed = None
            last = vars(self).pop("_last_weight", None)
        summary = observed.summary() if observed else None
        if self.is_activation:
            summary = distributed.pooled(summary, groups, self.scale.device)
        if summary is not None:
            rows, counts = summary
            self._start_from(*self._fitted(rule or self._data_rule, rows, counts))
        elif last is not None:
            self._start_from(*last[1])

    def refit(self, weight: Tensor, importance: Tensor) -> None:
        """Starts again from this weight. The search for the least error counts each element by its `importance`."""
        counts = self.form.rows(importance.expand_as(weight)) if self.seeks_least_error else None
        self._start_from(*self._fitted(self._data_rule, self.form.rows(weight), counts))

    @property
    def seeks_least_error(self) -> bool:
        return isinstance(self._data_rule.init if isinstance(self._data_rule, Learned) else self._data_rule, MSE)

    def assume_scale(self) -> None:
        """Lets the model run when its values do not matter."""
        self._start_from(torch.ones_like(self.scale), torch.zeros_like(self.scale))

    def reset(self) -> None:
        super().reset()
        self.forget_scale()

    @torch.no_grad()
    def forget_scale(self) -> None:
        """A learned width stays."""
        for tensor in (self._buffers["format"], self.scale, self.zero_point, self.steps, self.growth):
            if tensor is not None:
                tensor.zero_()
        self._has_scale = self._is_warm = False
        if start := self._given_start:
            self._start_from(*start.fit(self.scale[:, None], self.form))

    @torch.no_grad()
    def _start_from(self, scale: Tensor, zero_point: Tensor) -> None:
        """Sets the state in place, so that an optimizer built earlier keeps training it, and ends the warm-up."""
        self.scale.copy_(scale)
        if self.zero_point is not None:
            self.zero_point.copy_(zero_point)
        if self.growth is not None:
            self.growth.zero_()
            if self.form.power_of_two:  # half an octave below the power of two, so that it can move both ways
                self.scale.copy_(torch.exp2(torch.log2(self.scale).ceil() - 0.5))
        self.steps.fill_(self._warmup or math.ceil(1 / _MOMENTUM))
        self._has_scale, self._is_warm = True, self._warmup is not None

    @torch.no_grad()
    def _track(self, x: Tensor) -> None:
        # One batch that overflows must not ruin the scale for good.
        finite = x.nan_to_num(0.0, 0.0, 0.0)
        is_long = self.is_activation and self.seeks_least_error and x.numel()
        fit = self._sampled_fit(self.form.rows(finite), _TRACKING_SAMPLE) if is_long else self._fit(finite)
        groups = distributed.running_groups() if self.is_activation else ()
        scale, zero_point, has_values = distributed.mean_fit(fit, bool(x.numel()), groups)
        self.steps.add_(has_values)
        weight = torch.where(self.scale > 0, (1 / self.steps).clamp(min=_MOMENTUM), 1.0) * (scale > 0)
        self.scale.lerp_(scale, weight)
        if self.zero_point is not None:
            self.zero_point.lerp_(zero_point, weight)

    def _observe(self, observed: Reservoir, x: Tensor) -> Fit:
        """Takes `x` into account, and returns its own fit. A weight comes again with every batch, and counts once."""
        last: tuple[Tensor, Fit] | None = vars(self).get("_last_weight")
        if last is not None and torch.equal(last[0], x):
            return last[1]
        if not x.numel():
            return self._fit(x)
        rows = self.form.rows(x)
        if not bool(torch.stack(extremes(rows)).isfinite().all()):
            remedy = "Remove NaN and infinity from the data and the weights. The earlier scales are kept."
            raise CalibrationError("NaN or infinity reached it during calibration.", remedy, self)
        if last is not None and not observed:  # several weights share this quantizer
            observed.add(self.form.rows(last[0]))
        if self.is_activation or last is not None:
            observed.add(rows)
        if self.is_activation:  # this fit serves only the layers after it
            return self._sampled_fit(rows, _PASSING_SAMPLE)
        fit = self._fitted(self._data_rule, rows)
        vars(self)["_last_weight"] = x.detach(), fit
        return fit

    def _sampled_fit(self, rows: Tensor, limit: int) -> Fit:
        """Of a row that is longer than `limit`, it takes the extremes and evenly spaced values."""
        if rows.shape[1] <= limit:
            return self._fitted(self._data_rule, rows)
        stride = rows.shape[1] // limit * 2 + 1
        sample = torch.cat([torch.stack(extremes(rows), 1), rows[:, ::stride]], 1)
        counts = torch.full_like(sample, stride)
        counts[:, :2] = 1
        return self._fitted(self._data_rule, sample, counts)

    def _describe_scale(self) -> str:
        return "running" if self.growth is None else "learned"

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        is_readable = not self.steps.is_meta
        self._has_scale, self._is_warm = is_readable and bool(self.steps > 0), is_readable and self.has_warmed_up

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._handle, self._recent = warmup.register(self), RecentFits()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in ("_handle", "_recent")}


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
                "IntBias lies on the grid input scale x weight scale, but the layer has no per-tensor input scale.",
                "Give the layer an `input_quant`, or set `return_quant_tensor=True` on the layer that feeds it, with "
                "`per_channel=False` and nothing in between that leaves the grid. Or use `bias_quant=None`.",
                self,
            )
        return Grid(scale=input_grid.scale, bits=self.bits)

    def min_weight_scale(self, bias: Tensor, input_scale: Tensor) -> Tensor:
        """The smallest weight scales at which `bias` fits. At 32 bits, half the range is left for the products."""
        limit = min((1 << (self.bits - 1)) - 1, 1 << 30)
        return bias.detach().abs() / (input_scale.detach().reshape(()) * limit)
