"""GGUF's block formats: the spec whose grid is just that of each, and its bytes."""

from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from core import QuantTensor
from core.quant import MX, Int, Learned

BLOCK = 32
_STORED: dict[str, Any] = {"group_size": BLOCK, "scale_type": "float16"}
Q4_0 = Int(4, signed_scale=True, scale=Learned(), **_STORED)
Q4_1 = Int(4, symmetric=False, scale=Learned(), **_STORED)
Q5_0 = Int(5, signed_scale=True, scale=Learned(), **_STORED)
Q8_0 = Int(8, **_STORED)
MXFP4 = MX("e2m1")
_BY_OPTIONS: dict[Any, Int] = {(4, True): Q4_0, (4, False): Q4_1, (5, True): Q5_0, (8, True): Q8_0}
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_ROWS = 4096  # packed at a time


def nearest_format(spec: Any) -> Any:
    """The format that a plain `Int` stands for, with its scale rule if it has one. Any other spec is left as it is."""
    known = _BY_OPTIONS.get((spec.bits, spec.symmetric)) if isinstance(spec, Int) else None
    if known is None or spec.group_size not in (None, BLOCK):
        return spec
    is_plain = attrs.evolve(spec, group_size=None, scale=None) == Int(spec.bits, symmetric=spec.symmetric)
    return attrs.evolve(known, scale=spec.scale or known.scale) if is_plain else spec


def format_of(weight: QuantTensor) -> str | None:
    """The name of the format that holds this weight exactly, by its grid and its present scales."""
    grid = weight.grid
    if grid.block != (1, BLOCK) or weight.shape[1] % BLOCK:
        return None
    scale, zero_point = _by_block(weight)
    if grid.kind == "float":
        return "MXFP4" if grid.name == "e2m1" and bool((torch.frexp(scale).mantissa == 0.5).all()) else None
    if not grid.is_uniform or not _is_float16(scale):
        return None
    if grid.signed and grid.bits in (4, 5) and bool(((zero_point == 0) | (zero_point == -1)).all()):
        return f"Q{grid.bits}_0"
    if grid.signed and grid.bits == 8 and not zero_point.any():
        return "Q8_0"
    return "Q4_1" if (grid.bits, grid.signed) == (4, False) and _is_float16(scale * zero_point) else None


def packed(weight: QuantTensor, name: str) -> Any:
    """Bytes, with a row for each of the weight's."""
    parts = (x.cpu().split(_ROWS) for x in (weight.value.detach(), *_by_block(weight)))
    return torch.cat([_blocks(name, *rows).flatten(1) for rows in zip(*parts, strict=True)]).numpy()


def _blocks(name: str, values: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    scale, zero_point = scale[..., None], zero_point[..., None]
    steps = values.unflatten(1, (-1, BLOCK)) / scale
    if name == "MXFP4":
        codes = torch.bucketize(steps.abs(), torch.tensor(_E2M1)) + 8 * (steps < 0)
        return torch.cat([(torch.frexp(scale).exponent + 126).to(torch.uint8), _halves(codes)], -1)
    steps = steps.round().int()
    if name == "Q8_0":
        return torch.cat([_float16(scale), steps.to(torch.int8).view(torch.uint8)], -1)
    if name == "Q4_1":
        return torch.cat([_float16(scale), _float16(-scale * zero_point), _halves(steps + zero_point.int())], -1)
    sign = 1 + 2 * zero_point.int()
    codes = steps * sign + (8 if name == "Q4_0" else 16)
    fifth_bits = [torch.from_numpy(np.packbits((codes >> 4).numpy(), -1, "little"))] if name == "Q5_0" else []
    return torch.cat([_float16(scale * sign), *fifth_bits, _halves(codes & 15)], -1)


def _halves(codes: Tensor) -> Tensor:
    """Byte j holds the values j and j + 16."""
    return (codes[..., : BLOCK // 2] | codes[..., BLOCK // 2 :] << 4).to(torch.uint8)


def _float16(x: Tensor) -> Tensor:
    return x.half().contiguous().view(torch.uint8)


def _is_float16(x: Tensor) -> bool:
    return torch.equal(x.half().float(), x)


def _by_block(weight: QuantTensor) -> tuple[Tensor, Tensor]:
    grid = weight.grid
    scale = grid.compact(grid.scale).detach()
    return scale, torch.zeros_like(scale) if grid.zero_point is None else grid.compact(grid.zero_point).detach()
