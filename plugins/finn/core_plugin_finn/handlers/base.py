"""What all of this target's handlers share."""

import operator
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from core import UnsupportedError
from core.backend import BaseHandler, Site, torch_functions
from core.backend.onnx import ONNXBaseHandler
from core.nn import QuantLayer
from core_plugin_finn.datatypes import IntType
from core_plugin_finn.operand import Operand
from core_plugin_finn.streams import Stream, Wire
from core_plugin_finn.tail import Place, Tail


def varying(site: Site) -> list[int]:
    """The places, among a site's tensor arguments, of those that depend on the model's inputs."""
    return [index for index, constant in enumerate(site.constants) if constant is None]


class StreamHandler(ONNXBaseHandler):
    """Takes and gives the file's own tensors. A subclass raises `UnsupportedError` for what FINN cannot build.

    Attributes:
        operands: The site's tensor arguments, without the constants.
        stream: What the result stands for.
        takes_tuples: Whether the site may return several tensors.
    """

    takes_encoded = True
    takes_tuples = False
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
        self.in_software = site in self.manager._in_software or (not operands and not site.constants)
        if self.in_software:
            self.operands, self.takes_encoded = nn.ModuleList(), False
            return
        if not operands:
            self.constant = nn.Buffer(site.call().detach())
            return
        try:
            with torch.no_grad():
                if site.output_shape is None and not self.takes_tuples:
                    raise UnsupportedError("it returns several tensors.", "Have it return only its values.")
                if any(x.is_meta and x.dtype != torch.float32 for x in _tensors(site.args, site.kwargs)):
                    remedy = "Convert it outside the model. For a design on integers, pass `integer_input=True`."
                    raise UnsupportedError("its input is not float32, as FINN's tensors are.", remedy)
                self.stream = self.lower(site, *operands)
                if self.last_site.is_output or self.manager._in_software.intersection(self.last_site.users):
                    self.tail = self.ending()
        except UnsupportedError as error:
            self.error(error.cause, error.remedy, next((x for x in self.absorbed if x.name == error.layer), site))
            self.stream = _stand_in(self.last_site)
        self.manager._streams[self.last_site] = self.stream

    def symbolic_execution(self, *args: Any, **kwargs: Any) -> Any:
        tensors = _tensors(args, kwargs)
        if self.in_software:
            is_item = self.site.function is operator.getitem  # of a tuple, for which a site has no grids
            return operator.getitem(*args) if is_item else BaseHandler.forward(self, *args, **kwargs)
        if not self.operands:
            return self.constant
        pairs = zip(self.operands, varying(self.site), strict=True)
        return self.compute(*[operand(tensors[index]) for operand, index in pairs])

    def decode(self, result: Tensor) -> Any:
        if not self.operands:
            return result
        if self.tail is not None:
            return self.tail(result)
        assert self.last_site.output_shape is not None
        return self.stream.real_like(result).reshape(self.last_site.output_shape)

    def hands_on(self) -> Site | None:
        """The site before this one, if this one writes no node and gives the same tensor."""
        return None

    def ending(self) -> Tail | None:
        """What gives the model's values, for an output or for software."""
        return self.scale_output(self.stream)

    def leave_rest_to_host(self, what: str, remedy: str) -> None:
        """Has all that follows from the result run as it is, in software."""
        rest = following(self.last_site)
        sources = {each.producers[index] for each in rest for index in varying(each)}
        if any(isinstance(each.layer, QuantLayer) for each in rest) or sources - {self.last_site, *rest}:
            raise UnsupportedError(f"{what}, and stops at software between its layers.", remedy)
        self.manager._in_software.update(rest)

    def _operand(self, site: Site, index: int) -> Operand:
        producer = site.producers[index]
        stream: Stream = self.manager._streams.get(producer) or Stream(Wire(whole=False))
        if producer is None or producer.next is not site:
            stream = stream.shared()
        return Operand(stream, site.input_shapes[index], site.input_grids[index])

    def scale_output(
        self,
        stream: Stream,
        last: Callable[[Tensor], Any] | None = None,
        shape: torch.Size | None = None,
        place: Place | None = None,
    ) -> Tail:
        """`last` is a function of the real values, in `shape`. By default, the export's options say the `place`."""
        site = self.last_site
        if stream.steps and (function := stream.steps[-1].ending) is not None:
            message = f"`{stream.steps[-1].name}` is not quantized, so it runs in float after the last integer layer."
            self.warn(message, "Quantize it, or accept that.")
            stream, after = Stream(stream.wire, stream.steps[:-1]), last
            last = function if after is None else lambda x: after(function(x))
        affine = stream.affine()
        if affine is None:
            name = next(step.name for step in stream.steps if not step.affine)
            cause = f"it is an output, but `{name}` is not followed by a quantizer, so FINN has no thresholds for it."
            raise UnsupportedError(cause, "Use a quantized activation there, or apply the function outside the model.")
        gain, offset = affine
        wire = stream.wire
        if wire.negate_weights is not None and self.manager._in_software.issuperset(site.users):
            sign = torch.where(gain < 0, -1.0, 1.0).double()  # a TopK can then stand in for the scaling
            wire.negate_weights(sign)
            wire.multiply(sign)
            gain = gain * sign
        shape = shape or site.output_shape
        assert shape is not None
        if place is None and self.manager.integer_output:
            if last is not None or not wire.whole or self.manager._in_software.intersection(site.users):
                remedy = (
                    "End the model with a quantized activation or a layer with weights, and do the rest outside it."
                )
                raise UnsupportedError("it gives floats, but with `integer_output=True` the file has none.", remedy)
            place = "outside"
        has_software = bool(self.manager._in_software.intersection(site.users))
        is_relu = site.is_a(nn.ReLU, *torch_functions("relu"))  # the one float function that FINN builds exactly
        on_host = self.manager.integer_input or wire.reshaped or len(shape) == 3
        on_host = wire.whole and (on_host or has_software or (last is not None and not is_relu))
        return Tail(gain, offset, shape, last, place or ("host" if on_host else "hardware"))


def following(site: Site) -> set[Site]:
    """All the sites that depend on this one."""
    found, waiting = set[Site](), list(site.users)
    while waiting:
        if (each := waiting.pop()) not in found:
            found.add(each)
            waiting += each.users
    return found


def _stand_in(site: Site) -> Stream:
    """For a site that was refused, so that the sites after it report only their own problems."""
    grid = site.output_grid
    gain = 1.0 if grid is None else grid.scale.min()
    binary = grid is not None and grid.kind == "binary"
    return Stream(Wire(low=0, high=1, gain=gain, datatype=IntType(2, signed=False), binary=binary))


def _tensors(args: Any, kwargs: Any) -> list[Tensor]:
    given = [x for each in (*args, *kwargs.values()) for x in (each if isinstance(each, list | tuple) else [each])]
    return [x for x in given if isinstance(x, Tensor)]
