"""Upsampling, pixel shuffles and padding, which move an image's values and change none."""

import functools
from collections.abc import Sequence
from typing import Any

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from core import UnsupportedError
from core.backend import Site, torch_functions
from core.nn import QuantUpsample, WeightedLayer
from core_plugin_finn.handlers.elementwise import ElementwiseHandler, elementwise_run, keeps_zero
from core_plugin_finn.layout import channels_first, channels_last
from core_plugin_finn.operand import Operand
from core_plugin_finn.placeholders import depth_to_space, pad_by, resize_by, transpose
from core_plugin_finn.streams import VECTORS, Stream
from core_plugin_finn.tail import Tail


class _MovingHandler(ElementwiseHandler):
    def quantize_first(self, operand: Operand, run: Sequence[Site], copies: int = 1) -> None:
        """Takes over `run` up to its last quantizer, and applies it before the move, where the values are fewer."""
        end = max((index for index, site in enumerate(run, 1) if site.quantizes), default=0)
        for site in run[:end]:
            self.absorb(site)
        for site in run[:end]:
            try:
                operand.stream = self.fold(site, operand, copies)
            except UnsupportedError as error:
                raise UnsupportedError(error.cause, error.remedy, site.name) from None

    def hands_on(self) -> Site | None:
        return None


class UpsampleHandler(_MovingHandler):
    handled_layer = (QuantUpsample, nn.Upsample, F.interpolate)

    def lower(self, site: Site, *operands: Operand) -> Stream:
        (operand,) = operands
        before, after = _sizes(site, operand)
        self.factors = [max(new // old, 1) for old, new in zip(before, after, strict=True)]
        places = _numbered(operand.shape)
        repeated = places
        for dim, factor in enumerate(self.factors[: places.dim() - 2], 2):
            repeated = repeated.repeat_interleave(factor, dim)
        if not torch.equal(site.call(places), repeated):
            remedy = (
                'Use `mode="nearest"` with a whole `scale_factor`, and a convolution after it to smooth the result.'
            )
            raise UnsupportedError("FINN resizes only by repeating each pixel a whole number of times.", remedy)
        self.quantize_first(operand, elementwise_run(site))
        operand.to_integers()
        self.roi, self.scales = nn.Buffer(torch.empty(0)), nn.Buffer(torch.tensor([1.0, *self.factors, 1.0]))
        return Stream(attrs.evolve(operand.stream.wire, reshaped=False), operand.stream.steps)

    def compute(self, *tensors: Tensor) -> Tensor:
        if self.factors == [1, 1]:
            return tensors[0]
        return channels_first(resize_by(*self.factors)(channels_last(tensors[0]), self.roi, self.scales))


class PadHandler(_MovingHandler):
    handled_layer = (
        *(nn.ConstantPad1d, nn.ConstantPad2d, nn.ZeroPad1d, nn.ZeroPad2d, nn.ReflectionPad1d, nn.ReflectionPad2d),
        *(nn.ReplicationPad1d, nn.ReplicationPad2d, nn.CircularPad1d, nn.CircularPad2d, *torch_functions("pad")),
    )
    gives_way_for = handled_layer

    def lower(self, site: Site, *operands: Operand) -> Stream:
        (operand,) = operands
        before, after = _sizes(site, operand)
        places = _numbered(operand.shape)
        result = site.call(places)
        corner = [*(result == 1).nonzero()[:1, 2:].flatten().tolist(), 0, 0][:2]
        self.amounts = [*corner, *(new - old - start for old, new, start in zip(before, after, corner, strict=True))]
        sides = [self.amounts[dim + side] for dim in reversed(range(places.dim() - 2)) for side in (0, 2)]
        if min(self.amounts) < 0 or not torch.equal(result, F.pad(places, sides)):
            remedy = "Pad with zeros. To crop, leave out the padding of a convolution; to add channels, use one."
            raise UnsupportedError("FINN pads only with zeros, and only around an image or a sequence.", remedy)
        run = elementwise_run(site)
        self.quantize_first(operand, run[: next((i for i, each in enumerate(run) if not keeps_zero(each)), len(run))])
        scale, wire = operand.to_multiples(), operand.stream.wire
        self.pads, self.axes = nn.Buffer(torch.tensor(self.amounts)), nn.Buffer(torch.tensor([1, 2]))
        self.zero = nn.Buffer(torch.zeros(()))
        bounds: dict[str, Any] = {"low": wire.low.clamp(max=0), "high": wire.high.clamp(min=0)}
        return Stream(attrs.evolve(wire, gain=scale, offset=0.0, binary=False, reshaped=False, **bounds))

    def compute(self, *tensors: Tensor) -> Tensor:
        if not any(self.amounts):
            return tensors[0]
        return channels_first(pad_by(self.amounts)(channels_last(tensors[0]), self.pads, self.zero, self.axes))


class PixelShuffleHandler(_MovingHandler):
    """The last one is left to the host. Any other is a Transpose between two Reshapes, which finn-plus builds."""

    handled_layer = (nn.PixelShuffle, *torch_functions("pixel_shuffle"))
    gives_way_for = handled_layer

    def lower(self, site: Site, *operands: Operand) -> Stream:
        (operand,) = operands
        if len(operand.shape) != 4:
            raise UnsupportedError("its input is no batch of images.", "Give it (batch, channels, height, width).")
        assert site.output_shape is not None
        self.block = site.output_shape[2] // operand.shape[2]
        copies, run = self.block**2, elementwise_run(site)
        self.quantize_first(operand, run, copies)
        operand.to_integers()
        self.is_last = not (run or [site])[-1].users
        if self.is_last:
            self.leave_rest_to_host("FINN leaves the last pixel shuffle to the host", "End the model here.")
            return operand.stream
        if operand.stream.channels > 1:
            operand.to_multiples()
        wire, steps = operand.stream.wire, operand.stream.steps
        groups = {name: getattr(wire, name).view(-1, min(copies, len(getattr(wire, name)))) for name in VECTORS}
        if any(step.channels > 1 for step in steps) or (len(wire.gain) > 1 and groups["gain"].diff().any()):
            cause = "it mixes channels that have scales of their own."
            raise UnsupportedError(cause, "Put a quantized activation with one scale before it or after it.")
        vectors: dict[str, Any] = {name: group.amax(1) for name, group in groups.items()}
        vectors["low"] = groups["low"].amin(1)
        return Stream(attrs.evolve(wire, negate_weights=None, reshaped=False, **vectors), steps)

    def compute(self, *tensors: Tensor) -> Tensor:
        (x,), block = tensors, self.block
        if self.is_last or block == 1:
            return x
        _, channels, height, width = x.shape
        x = channels_last(x).reshape(1, height, width, channels // block**2, block, block)
        return channels_first(transpose(x, perm=[0, 1, 4, 2, 5, 3]).reshape(1, height * block, width * block, -1))

    def ending(self) -> Tail | None:
        if not self.is_last:
            return super().ending()
        is_uniform = self.stream.channels == 1 and self.stream.affine() is not None and not self.last_site.users
        place: Any = "host" if not self.manager.integer_output else "outside" if is_uniform else None
        if place is None:
            cause = "with `integer_output=True` its result needs one scale, and nothing in float after it."
            remedy = "End the model with a quantized activation that has one scale."
            if (before := self.site.producers[0]) is not None and isinstance(before.layer, WeightedLayer):
                remedy += f' With `core.quantize`: `overrides={{"{before.name}.output_quant": Int(8)}}`.'
            raise UnsupportedError(cause, remedy)
        shuffle = functools.partial(depth_to_space, blocksize=self.block)
        return self.scale_output(self.stream, shuffle, self.site.input_shapes[0], place)


def _sizes(site: Site, operand: Operand) -> tuple[list[int], list[int]]:
    """The height and width, before and after. A sequence is an image that is one wide."""
    operand.require_channels()
    if len(operand.shape) < 3 or site.output_shape is None:
        remedy = "Do it before the model, or while the tensor is still (batch, channels, length) or an image."
        raise UnsupportedError("its input is a vector, and FINN moves only the pixels of images and sequences.", remedy)
    return [*operand.shape[2:], 1][:2], [*site.output_shape[2:], 1][:2]


def _numbered(shape: torch.Size) -> Tensor:
    """Each place holds its own number, from 1, in all channels."""
    return torch.arange(1.0, shape[2:].numel() + 1).view(shape[2:]).expand(shape).contiguous()
