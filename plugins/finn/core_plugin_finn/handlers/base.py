"""What all of this target's handlers share."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from core import UnsupportedError
from core.backend import Site
from core.backend.onnx import ONNXBaseHandler
from core_plugin_finn.datatypes import IntType
from core_plugin_finn.operand import Operand
from core_plugin_finn.streams import Stream, Wire
from core_plugin_finn.tail import Tail


def varying(site: Site) -> list[int]:
    """The places, among a site's tensor arguments, of those that depend on the model's inputs."""
    return [index for index, constant in enumerate(site.constants) if constant is None]


class StreamHandler(ONNXBaseHandler):
    """Takes and gives the file's own tensors. A subclass raises `UnsupportedError` for what FINN cannot build.

    Attributes:
        operands: The site's tensor arguments, without the constants.
        stream: What the result stands for.
    """

    takes_encoded = True
    stream: Stream

    @abstractmethod
    def lower(self, site: Site, *operands: Operand) -> Stream:
        """Prepares the operands and the site's own nodes."""

    def compute(self, *tensors: Tensor) -> Tensor:
        """The site's own nodes. Most elementwise sites have none."""
        return tensors[0]

    def prepare_for_export(self, site: Site) -> None:
        operands = [self._operand(site, index) for index in varying(site)]
        self.layer, self.operands = site.layer, nn.ModuleList(operands)
        self.tail: Tail | None = None
        if not operands:
            self.constant = nn.Buffer(site.call().detach())
            return
        try:
            with torch.no_grad():
                if site.output_shape is None:
                    raise UnsupportedError("it returns several tensors.", "Have it return only its values.")
                if any(x.is_meta and x.dtype != torch.float32 for x in _tensors(site.args, site.kwargs)):
                    remedy = "Convert it outside the model. For a design on integers, pass `integer_input=True`."
                    raise UnsupportedError("its input is not float32, as FINN's tensors are.", remedy)
                self.stream = self.lower(site, *operands)
                if self.last_site.is_output:
                    self.tail = self._tail()
        except UnsupportedError as error:
            self.error(error.cause, error.remedy)
            self.stream = _stand_in(self.last_site)
        self.manager._streams[self.last_site] = self.stream

    def symbolic_execution(self, *args: Any, **kwargs: Any) -> Tensor:
        if not self.operands:
            return self.constant
        tensors = _tensors(args, kwargs)
        pairs = zip(self.operands, varying(self.site), strict=True)
        return self.compute(*[operand(tensors[index]) for operand, index in pairs])

    def decode(self, result: Tensor) -> Tensor:
        if not self.operands:
            return result
        if self.tail is not None:
            return self.tail(result)  # type: ignore[no-any-return]
        assert self.last_site.output_shape is not None
        return self.stream.real_like(result).reshape(self.last_site.output_shape)

    def hands_on(self) -> Site | None:
        """The site before this one, if this one writes no node and gives the same tensor."""
        return None

    def on_host(self) -> tuple[Stream, Callable[[Tensor], Tensor] | None]:
        """For an output: the stream to scale, and a last function of its real values."""
        return self.stream, None

    def _operand(self, site: Site, index: int) -> Operand:
        producer = site.producers[index]
        stream: Stream = self.manager._streams.get(producer) or Stream(Wire(whole=False))
        if producer is None or producer.next is not site:
            stream = stream.shared()
        return Operand(stream, site.input_shapes[index], site.input_grids[index])

    def _tail(self) -> Tail:
        site, (stream, last) = self.last_site, self.on_host()
        affine = stream.affine()
        if affine is None:
            name = next(step.name for step in stream.steps if not step.affine)
            cause = f"it is an output, but `{name}` is not followed by a quantizer, so FINN has no thresholds for it."
            raise UnsupportedError(cause, "Use a quantized activation there, or apply the function outside the model.")
        gain, offset = affine
        wire = stream.wire
        if wire.negate_weights is not None and not site.users:  # a TopK can then stand in for the scaling
            sign = torch.where(gain < 0, -1.0, 1.0).double()
            wire.negate_weights(sign)
            wire.multiply(sign)
            gain = gain * sign
        assert site.output_shape is not None
        on_host = wire.whole and (self.manager.integer_input or wire.reshaped or len(site.output_shape) == 3)
        return Tail(gain, offset, site.output_shape, last, on_host)


def _stand_in(site: Site) -> Stream:
    """For a site that was refused, so that the sites after it report only their own problems."""
    grid = site.output_grid
    gain = 1.0 if grid is None else grid.scale.min()
    binary = grid is not None and grid.kind == "binary"
    return Stream(Wire(low=0, high=1, gain=gain, datatype=IntType(2, signed=False), binary=binary))


def _tensors(args: Any, kwargs: Any) -> list[Tensor]:
    given = [x for each in (*args, *kwargs.values()) for x in (each if isinstance(each, list | tuple) else [each])]
    return [x for x in given if isinstance(x, Tensor)]
