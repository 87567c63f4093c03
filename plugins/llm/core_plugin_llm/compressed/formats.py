"""The schemes of compressed-tensors: the spec for each, and its tensors."""

from typing import Any

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from core import QuantTensor
from core.quant import Int, Learned
from core_plugin_llm.base import warn_of_wider_format

_GROUP_SIZES = (128, 64, 32)


def nearest_format(spec: Any, path: str, inputs: int) -> Any:
    """For an `Int` of 4 or 8 bits. Its scales are bfloat16, so that they stay the same in any type that serves it."""
    if not isinstance(spec, Int) or spec.bits not in (4, 8) or attrs.evolve(spec, scale_type=None) != spec:
        return spec
    if spec.signed_scale or spec.power_of_two or spec.pair_limit or spec.accumulator_bits:
        return spec
    wanted = () if spec.per_channel and not spec.group_size else (spec.group_size,) if spec.group_size else _GROUP_SIZES
    size = next((each for each in wanted if inputs % each == 0), None)
    if wanted and size is None:
        warn_of_wider_format(path, inputs, wanted[-1], "8 bits, with a scale for each output")
        return Int(8, per_channel=True, scale_type="bfloat16")
    options: dict[str, Any] = {"narrow": False, "scale": spec.scale or Learned()} if spec.bits == 4 else {}
    return attrs.evolve(spec, group_size=size, per_channel=size is None, scale_type="bfloat16", **options)


def scheme_of(weight: QuantTensor) -> dict[str, Any] | None:
    """The entry `weights` of the configuration, or None if there is no such scheme."""
    grid = weight.grid
    is_int = grid.is_uniform and grid.bits in (4, 8) and (grid.signed or grid.zero_point is not None)
    if not (is_int or grid.name == "e4m3fn") or (grid.block and weight.shape[1] % grid.block[1]):
        return None
    strategy = "group" if grid.block else "channel"
    scheme = {"num_bits": grid.bits, "type": "int" if is_int else "float", "symmetric": grid.zero_point is None}
    return scheme | {"strategy": strategy, "group_size": grid.block and grid.block[1], "dynamic": False}


def format_of(scheme: dict[str, Any]) -> str:
    return "pack-quantized" if scheme["type"] == "int" else "float-quantized"


def stored(weight: QuantTensor, rows: Any, wide_scales: bool) -> dict[str, Tensor]:
    """A layer's tensors, with its outputs in the order `rows`. Codes and zero points count from the lowest."""
    grid = weight.grid

    def by_group(x: Tensor) -> Tensor:
        x = grid.compact(x).detach().cpu()
        return (x if grid.block else x.reshape(-1, 1).expand(len(weight), 1))[rows]

    scale, steps = by_group(grid.scale), grid.steps(weight.value).cpu()[rows]
    result = {"weight_scale": scale.clone() if wide_scales else narrowest(scale)}
    if grid.kind == "float":
        return result | {"weight": steps.to(torch.float8_e4m3fn)}
    lowest = -(2 ** (grid.bits - 1)) if grid.signed else 0
    zero_point = torch.zeros_like(scale) if grid.zero_point is None else by_group(grid.zero_point)
    codes = steps + zero_point.repeat_interleave(steps.shape[1] // scale.shape[1], 1)
    result |= {"weight_packed": _words(codes - lowest, grid.bits), "weight_shape": torch.tensor(weight.shape)}
    if grid.zero_point is not None:
        result["weight_zero_point"] = _words(zero_point.T - lowest, grid.bits).T
    return result


def narrowest(x: Tensor) -> Tensor:
    """In 16 bits, if those hold it."""
    fitting = (y for y in map(x.to, (torch.bfloat16, torch.float16)) if torch.equal(y.to(x.dtype), x))
    return next(fitting, x)


def _words(codes: Tensor, bits: int) -> Tensor:
    """int32, with the first code in the lowest bits."""
    codes = F.pad(codes, (0, -codes.shape[1] % (32 // bits))).to(torch.uint8)
    content = codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
    return content.flatten().view(torch.int32).view(len(codes), -1)
