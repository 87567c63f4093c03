"""The options for scales that several specs share: their checks, and the quantizer that they call for."""

import math
from typing import Any

import attrs

from core._options import is_whole, require
from core.errors import ConfigError
from core.kernels import ROUNDING, STOCHASTIC
from core.quant.blocks import Blocks
from core.quant.format import Format, Role
from core.quant.quantizers import FixedQuantizer, FollowingQuantizer, RuleQuantizer, TrackingQuantizer
from core.quant.scale_rules import Fixed, Learned, ScaleRule


def check_rounding(spec: Any) -> None:
    modes = (*ROUNDING, STOCHASTIC)
    require(
        isinstance(spec.rounding, str) and spec.rounding in modes,
        spec,
        "rounding",
        spec.rounding,
        f"one of {', '.join(modes)}",
    )


def check_scale(spec: Any, symmetric: bool) -> None:
    for option in ("per_channel", "power_of_two"):
        require(isinstance(getattr(spec, option), bool), spec, option, getattr(spec, option), "True or False")
    rule = spec.scale
    require(rule is None or isinstance(rule, ScaleRule), spec, "scale", rule, "a rule, such as Fixed(0.5) or AbsMax()")
    if isinstance(rule, Fixed) and spec.power_of_two:
        exact = all(math.frexp(value)[0] == 0.5 for value in rule.values)
        require(exact, spec, "scale", rule, "a power of two, or `power_of_two=False`")
    if fixed := _fixed_part(rule):
        is_several = spec.per_channel or getattr(spec, "group_size", None) is not None
        require(len(fixed.values) == 1 or is_several, spec, "scale", rule, "one value, or `per_channel=True`")
        require(not (symmetric and fixed.zero_point), spec, "scale", rule, "`symmetric=False` with a zero point")


def check_blocks(spec: Any) -> None:
    size = spec.group_size
    require(
        size is None or (is_whole(size) and size > 0), spec, "group_size", size, "a whole number from 1 up, or None"
    )
    require(isinstance(spec.dynamic, bool), spec, "dynamic", spec.dynamic, "True or False")
    if spec.dynamic:
        holds = not isinstance(spec.scale, Fixed | Learned)
        require(holds, spec, "scale", spec.scale, "a statistic such as `AbsMax()`, or `dynamic=False`")
        require(not spec.per_channel, spec, "per_channel", True, "False: a dynamic scale serves a token or a group")


def built(spec: Any, form: Format, default: ScaleRule, role: Role) -> RuleQuantizer:
    """The quantizer for a spec with these options."""
    rule = spec.scale or default
    size, is_dynamic = getattr(spec, "group_size", None), getattr(spec, "dynamic", False)
    if is_dynamic and role.kind != "activation":
        raise ConfigError(f"`dynamic` is for activations, and this is a {role.kind}.", "Leave it out.", role.name)
    form = attrs.evolve(form, power_of_two=spec.power_of_two, axis=role.axis)
    if size is not None or is_dynamic:
        form = in_blocks(form, role, None if size is None else int(size), rule if is_dynamic else None)
    elif spec.per_channel:
        form = attrs.evolve(form, channels=_channels(role, "`per_channel=True`", role.per_channel_remedy))
    if fixed := _fixed_part(rule):
        if len(fixed.values) not in (1, form.channels):
            cause = (
                f"there are {len(fixed.values)} fixed scales for {form.channels} {'groups' if size else 'channels'}."
            )
            raise ConfigError(cause, f"Give one scale, or one for each {'group' if size else 'channel'}.", role.name)
        if not form.min_code <= (fixed.zero_point or 0) <= form.max_code:
            cause = f"the zero point {fixed.zero_point} is not a code of this grid."
            raise ConfigError(cause, f"Choose one from {form.min_code} to {form.max_code}.", role.name)
    if isinstance(rule, Fixed) and (form.symmetric or rule.zero_point is not None):
        return FixedQuantizer(form, rule, role)
    tracks = (role.kind == "activation" and not is_dynamic) or isinstance(rule, Learned)
    return (TrackingQuantizer if tracks else FollowingQuantizer)(form, rule, role)


def in_blocks(form: Format, role: Role, size: int | None, dynamic: ScaleRule | None) -> Format:
    """`form` with scales for groups or tokens. `dynamic` is the rule that finds an activation's at each call."""
    if role.kind != "activation":
        if role.shape is None:
            raise ConfigError(
                "groups need the tensor's shape.", f"Make the layer's {role.kind} before its quantizer.", role.name
            )
        blocks = Blocks(size=size, axis=min(len(role.shape) - 1, 1))
        return attrs.evolve(form, blocks=blocks, channels=math.prod(blocks.scale_shape(role.shape)))
    if dynamic is not None:
        return attrs.evolve(
            form,
            blocks=Blocks(size=size, axis=role.features),
            dynamic=type(dynamic).__name__ + (", to a power of two" if form.power_of_two else ""),
        )
    assert size is not None
    channels = _channels(role, "`group_size`", "Use `dynamic=True`, or pass `channels=` to the layer.")
    return attrs.evolve(
        form, blocks=Blocks(size=size, axis=role.axis, shared=True), channels=math.ceil(channels / size)
    )


def _channels(role: Role, option: str, remedy: str) -> int:
    if role.channels is None:
        raise ConfigError(f"{option} needs the number of channels when the layer is built.", remedy, role.name)
    return role.channels


def _fixed_part(rule: ScaleRule | None) -> Fixed | None:
    start = rule.init if isinstance(rule, Learned) else rule
    return start if isinstance(start, Fixed) else None
