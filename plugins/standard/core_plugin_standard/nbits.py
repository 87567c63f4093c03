"""Linear layers as MatMulNBits, which keeps its weights packed in memory too."""

import functools
import math
from typing import Any

import onnx
import onnxruntime
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from core import Grid, QuantTensor
from core.backend import placeholder
from core_plugin_standard.dynamic import DynamicRounding

BLOCKS = (16, 32, 64, 128, 256)
USUAL_BLOCK = 128  # for weights that have no groups
_ROUNDS_INPUT = 4  # the `accuracy_level` at which the kernel rounds each block of its input to int8


def packed(codes: Tensor, bits: int) -> Tensor:
    """Along the last dimension, with the first code in a byte's lowest bits."""
    parts = F.pad(codes, (0, -codes.shape[-1] % (8 // bits))).unflatten(-1, (-1, 8 // bits))
    return torch.sum(parts << torch.arange(0, 8, bits), -1).to(torch.uint8)


def _unpacked(data: Tensor, bits: int) -> Tensor:
    return torch.stack([(data >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], -1).flatten(-2).float()


@placeholder("com.microsoft::MatMulNBits")
def matmul_nbits(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    K: int,
    N: int,
    bits: int,
    block_size: int,
    accuracy_level: int,
) -> Tensor:
    zeros = 2 ** (bits - 1) if zero_points is None else _unpacked(zero_points, bits)[:, : scales.shape[1], None]
    if accuracy_level == _ROUNDS_INPUT:
        grid = Grid(scale=x.new_ones(1), bits=8, block=(block_size,), dynamic="AbsMax")
        x = DynamicRounding(grid, x.shape)(x)
    return F.linear(x, ((_unpacked(codes, bits) - zeros) * scales[..., None]).flatten(1)[:, :K])


def container_bits(grid: Grid) -> int:
    return 2 if grid.bits <= 2 else 4 if grid.bits <= 4 else 8


def block_for(weight: QuantTensor) -> int | None:
    """The largest block of the kernel over which the scales stay the same, if there is one."""
    grid, inputs = weight.grid, weight.shape[1]
    if not grid.is_integer or grid.bits > 8 or (grid.block is None and grid.scale.shape[-1:].numel() > 1):
        return None
    if grid.block is None or grid.block[-1] >= inputs:
        return next(size for size in BLOCKS if size >= min(inputs, USUAL_BLOCK))
    return size if (size := math.gcd(grid.block[-1], BLOCKS[-1])) in BLOCKS else None


class NBitsProduct(nn.Module):
    def __init__(self, weight: QuantTensor, block: int, rounds_input: bool) -> None:
        super().__init__()
        (outputs, inputs), bits = weight.shape, container_bits(weight.grid)
        offset = 2 ** (bits - 1) * weight.signed
        scales, zeros = (
            x.detach().expand(weight.shape)[:, ::block] for x in (weight.scale, weight.zero_point + offset)
        )
        self.codes = nn.Buffer(
            packed(F.pad(weight.codes() + offset, (0, -inputs % block)).view(outputs, -1, block), bits)
        )
        self.scales = nn.Buffer(scales.contiguous())
        self.zero_points = None if (zeros == 2 ** (bits - 1)).all() else nn.Buffer(packed(zeros.long(), bits))
        self.options: dict[str, Any] = {"K": inputs, "N": outputs, "bits": bits, "block_size": block}
        self.options["accuracy_level"] = _ROUNDS_INPUT if rounds_input else 0

    def forward(self, x: Tensor) -> Tensor:
        return matmul_nbits(x, self.codes, self.scales, self.zero_points, **self.options)


@functools.cache
def rounds_as_stated(bits: int, block: int) -> bool:
    """Whether the kernel here rounds its input as `matmul_nbits` says. That differs by width, block and processor."""
    generator, shape = torch.Generator().manual_seed(0), (16, 2 * block)
    codes, x = torch.randint(2**bits, shape, generator=generator).float(), torch.randn(shape, generator=generator)
    grid = Grid(scale=torch.ones(()), bits=bits, signed=False, zero_point=torch.ones(()))
    product = NBitsProduct(QuantTensor(codes - 1, grid), block, rounds_input=True)
    feeds = {name: tensor.numpy() for name, tensor in product.named_buffers()}
    node = onnx.helper.make_node("MatMulNBits", ["x", *feeds], ["y"], domain="com.microsoft", **product.options)
    source, result = ([onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in "xy")
    constants = [onnx.numpy_helper.from_array(array, name) for name, array in feeds.items()]
    opsets = [onnx.helper.make_opsetid("", 18), onnx.helper.make_opsetid("com.microsoft", 1)]
    model = onnx.helper.make_model(
        onnx.helper.make_graph([node], "probe", source, result, constants), opset_imports=opsets, ir_version=8
    )
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    found, stated = torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), product(x)
    return bool((found - stated).norm() < 1e-4 * stated.norm())
