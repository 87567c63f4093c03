"""A quantized factor and offset for each channel: what hardware makes of a batch norm."""

from copy import deepcopy
from typing import Any, Self

import torch
from torch import Tensor, nn

from core._options import is_whole, require, strict_options
from core._torch import BatchNorm
from core.errors import ConfigError, warn
from core.nn.layer import Quant, layer_options
from core.nn.weighted import INT8, WeightedLayer, WeightLayout

_TOLERATED_ERROR = 0.2  # of the result's root mean square


class _ScaleBias(nn.Module):
    """Stands where the other layers have torch's, and makes the parameters before the quantizers."""

    def __init__(self, num_features: int, bias: bool, device: Any, dtype: Any) -> None:
        super().__init__()
        self.num_features = num_features
        self.weight = nn.Parameter(torch.ones(num_features, device=device, dtype=dtype))
        self.register_parameter("bias", nn.Parameter(torch.zeros_like(self.weight)) if bias else None)


@strict_options
class QuantScaleBias(WeightedLayer, _ScaleBias):  # type: ignore[misc]
    """`x * weight + bias`, with a weight and a bias for each entry of dimension 1. It starts as the identity."""

    _was_batch_norm = True  # a batch norm's `weight` and `bias` would load, and mean something else

    def __init__(
        self,
        num_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        weight_quant: Quant = INT8,
        bias_quant: Quant = None,
        input_quant: Quant = None,
        output_quant: Quant = None,
        return_quant_tensor: bool = False,
    ) -> None:
        require(is_whole(num_features) and num_features > 0, self, "num_features", num_features, "a count")
        super().__init__(int(num_features), bias, device, dtype, **layer_options(locals()))

    @classmethod
    def from_batch_norm(cls, norm: nn.Module, **options: Any) -> Self:
        """A new layer that computes what `norm` does in eval mode, apart from rounding. `options` are its keywords.

        It warns if the rounding of the gains changes the result by over 20% (root mean square).
        """
        require(isinstance(norm, BatchNorm), cls.__name__, "norm", type(norm), "one of torch's batch norms")
        assert isinstance(norm, BatchNorm)
        if type(norm).forward not in (BatchNorm.forward, nn.SyncBatchNorm.forward) or "forward" in vars(norm):
            cause = f"{type(norm).__name__} has a `forward` of its own, which would be lost."
            raise ConfigError(cause, "Split it into a plain batch norm and the rest.", cls.__name__)
        if any(map(nn.parameter.is_lazy, norm.buffers())):
            raise ConfigError("the lazy batch norm has no size yet.", "Train it first.", cls.__name__)
        if norm.running_var is None or norm.running_mean is None:
            cause = "the batch norm takes its statistics from each batch, so no constants stand for it."
            raise ConfigError(cause, "Train it with `track_running_stats=True`.", cls.__name__)
        like = norm.running_var if norm.weight is None else norm.weight
        layer = cls(len(like), True, like.device, like.dtype, **options).train(norm.training)
        assert layer.bias is not None
        with torch.no_grad():
            gain, offset = affine_of(norm)
            layer.weight.copy_(gain.to(like.dtype)).requires_grad_(norm.weight is None or norm.weight.requires_grad)
            layer.bias.copy_(offset.to(like.dtype)).requires_grad_(norm.bias is None or norm.bias.requires_grad)
        layer._warn_if_far_from(norm, cls.__name__)
        return layer

    @torch.no_grad()
    def _warn_if_far_from(self, norm: BatchNorm, name: str) -> None:
        """Warns if rounding the gains ruins the result, as when a near-constant channel's huge gain sets the scale."""
        if self.weight_quant is None or not self.weight_quant.calibrated:
            return
        assert norm.running_mean is not None
        assert norm.running_var is not None
        (gain, offset), mean, variance = affine_of(norm), norm.running_mean.cpu(), norm.running_var.cpu()
        rounded = deepcopy(self.weight_quant).eval()(self.weight_by_output(self.weight)).value.flatten().cpu()
        error = ((rounded - gain).square() * (variance + mean.square())).sum()
        share = float((error / (gain.square() * variance + (gain * mean + offset).square()).sum()).sqrt())
        if share > _TOLERATED_ERROR:
            sizes = f"The largest is {gain.abs().max():.3g}, and the median {gain.abs().median():.3g}."
            remedy = "Give its `weight_quant` more bits or `per_channel=True`, or keep the batch norm."
            warn(f"rounding the batch norm's gains changes its result by about {share:.0%}. {sizes}", remedy, name)

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"{self.num_features}, bias={self.bias is not None}"

    def apply_weight(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if x.dim() < 2 or x.shape[1] != self.num_features:
            cause = f"it has {self.num_features} channels, but got the shape {tuple(x.shape)}."
            raise ConfigError(cause, "Pass a batch with its channels in dimension 1.", self)
        shape = (-1, *[1] * (x.dim() - 2))
        return x * weight.reshape(shape) if bias is None else x * weight.reshape(shape) + bias.reshape(shape)

    def weight_by_output(self, weight: Tensor) -> Tensor:
        return weight[:, None]

    def weight_as_stored(self, by_output: Tensor) -> Tensor:
        return by_output[:, 0]

    @property
    def weight_layout(self) -> WeightLayout:
        return WeightLayout(self.num_features, self.num_features, self.num_features, 1)


def affine_of(norm: BatchNorm) -> tuple[Tensor, Tensor]:
    """The gain and the offset of a batch norm in eval mode, in float64 on the CPU."""
    assert norm.running_mean is not None
    assert norm.running_var is not None
    gain = torch.rsqrt(norm.running_var.cpu().double() + norm.eps) * (1 if norm.weight is None else norm.weight.cpu())
    return gain, (0 if norm.bias is None else norm.bias.cpu()) - norm.running_mean.cpu().double() * gain
