"""Warns of the layers that the DPU lacks, and of positions that amd-quark would move for AMD's compiler."""

from collections.abc import Iterator, Sequence

from core.backend import BaseHandler
from core_plugin_pyxir.handlers import AvgPool2dHandler, DPUHandler, EltwiseAddHandler
from core_plugin_pyxir.handlers.matrix import MatrixHandler

# From amd-quark 0.13, which is stricter here than the DPU's reference software.
_MAX_BIAS_SHIFT = 15
_MAX_ADD_SHIFT = 7


def review_qdq(handlers: Sequence[BaseHandler]) -> None:
    for handler in handlers:
        if not isinstance(handler, DPUHandler):
            continue
        for stage in handler.stages:
            if stage.reason is not None and not stage.is_free:
                handler.warn(f"it runs on the CPU, since {stage.reason}.", stage.remedy, stage.site)
        for cause, remedy in () if handler.has_failed else _departures(handler):
            handler.warn(f"{cause}. AMD's compiler may not take it.", remedy)


def _departures(handler: DPUHandler) -> Iterator[tuple[str, str]]:
    if isinstance(handler, AvgPool2dHandler) and handler.output is not None and handler.output != handler.input:
        cause = f"its input has the position {handler.input} and its result {handler.output}"
        remedy = f"Give its result's quantizer {_fixed(handler.input)}, and call `constrain` again."
        yield f"{cause}, where amd-quark gives a pool one position", remedy
    elif isinstance(handler, MatrixHandler) and handler.bias is not None:
        weight, bias = (handler.quant[f"vai_quant_{kind}"][1] for kind in ("weights", "biases"))
        if (shift := handler.input + weight - bias) > _MAX_BIAS_SHIFT:
            remedy = f"Give its `weight_quant` {_fixed(weight - 1)}, and call `constrain` again."
            yield f"its bias needs a shift by {shift}, where amd-quark allows {_MAX_BIAS_SHIFT}", remedy
    elif isinstance(handler, EltwiseAddHandler) and handler.output is not None:
        inputs = handler.quant["vai_quant_in"][1::2]
        if (shift := max(*inputs, handler.output) - min(inputs)) > _MAX_ADD_SHIFT:
            remedy = f"Give the finer of its inputs and its result {_fixed(min(inputs) + _MAX_ADD_SHIFT)}."
            yield f"its sum needs a shift by {shift}, where amd-quark allows {_MAX_ADD_SHIFT}", remedy


def _fixed(position: int) -> str:
    return f"`scale=Fixed(2**{-position})`"
