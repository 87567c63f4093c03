"""Batch norms, activations, arithmetic with constants, and the quantizers into which all of these are folded."""

from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from core import UnsupportedError
from core import nn as qnn
from core.backend import Site, torch_functions
from core_plugin_finn.handlers.base import StreamHandler, varying
from core_plugin_finn.host import HostInput
from core_plugin_finn.layout import as_table, by_channel
from core_plugin_finn.operand import Operand, Quantization
from core_plugin_finn.streams import Step, Stream
from core_plugin_finn.tail import Tail
from core_plugin_finn.thresholds import MAX_BITS, not_monotone

QUANTIZERS = (qnn.QuantActivation, qnn.QuantHardTanh, qnn.QuantIdentity, qnn.QuantReLU, qnn.QuantSigmoid, qnn.QuantTanh)
SUMS = torch_functions("add __add__ __radd__ sub subtract __sub__ __rsub__")
_DIVISIONS = torch_functions("div divide true_divide __truediv__")
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm)
_COPIES = (
    *(qnn.QuantDropout, nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.AlphaDropout),
    *torch_functions("dropout dropout1d dropout2d clone contiguous detach float"),
)
_AFFINE = (
    qnn.QuantScaleBias,
    *_NORMS,
    *_DIVISIONS,
    *torch_functions("mul multiply __mul__ __rmul__ neg negative __neg__"),
)
# A model may end in one of these without a quantizer: each is one ONNX node, which FINN can leave at the end.
_ENDINGS = (nn.ReLU, nn.Sigmoid, nn.Tanh, *torch_functions("relu sigmoid tanh"))
_ACTIVATIONS = (
    *_ENDINGS,
    *(nn.Hardtanh, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.SELU, nn.CELU, nn.Softplus, nn.Softsign, nn.Hardsigmoid),
    *(nn.LogSigmoid, nn.GELU, nn.SiLU, nn.Mish, nn.Hardswish),
    *torch_functions("relu6 hardtanh leaky_relu elu selu celu softplus softsign hardsigmoid logsigmoid clamp clip"),
    *torch_functions("clamp_min clamp_max gelu silu mish hardswish"),
)
_ALL = (*QUANTIZERS, *_COPIES, *_AFFINE, *_ACTIVATIONS)
_SWEEP = torch.linspace(-16, 16, 1025).unsqueeze(1)


class ElementwiseHandler(StreamHandler):
    """Only the last quantizer of a run of elementwise sites writes a node."""

    handled_layer = _ALL

    def lower(self, site: Site, *operands: Operand) -> Stream:
        if len(operands) > 1:
            cause = "both of its operands depend on the input, and FINN's thresholds take one."
            raise UnsupportedError(cause, "Join branches by adding or concatenating them.")
        return self.fold(site, operands[0])

    def fold(self, site: Site, operand: Operand, copies: int = 1) -> Stream:
        """Applies `site` to an operand that has `copies` neighbouring channels for each of the site's."""
        if not site.is_a(*_COPIES):  # a qnn.QuantIdentity is an nn.Identity
            operand.require_channels()
            step = _step(site).widened(copies)
            operand.stream = operand.stream.then(step)
            if step.learned and not step.affine:
                message = "its function has parameters. If training makes it both fall and rise, FINN cannot take it."
                self.warn(message, "Keep it monotone: a PReLU's slopes must not turn negative.", site)
        if not site.quantizes or _is_wide_enough(site):
            return operand.stream
        assert site.output_grid is not None
        quantization = Quantization(site.output_grid, len(operand.shape), copies)
        if _is_quantized_again(site):
            return operand.stream.then(quantization.step(site.name))
        if self.manager.integer_input and not operand.stream.wire.whole:
            host = HostInput(self.site, operand, quantization)
            self.manager._host_inputs[host.name] = host
        else:
            operand.quantize(quantization)
        return operand.stream

    def hands_on(self) -> Site | None:
        writes = len(self.operands) != 1 or len(self.operands[0].nodes) > 0  # type: ignore[arg-type]
        return None if writes else self.site.producers[varying(self.site)[0]]


class SoftmaxHandler(StreamHandler):
    handled_layer = (nn.Softmax, nn.LogSoftmax, *torch_functions("softmax log_softmax"))

    def lower(self, site: Site, *operands: Operand) -> Stream:
        self.leave_rest_to_host("FINN has no integer softmax", "Make it the end.")
        self.warn("it runs in software, after the hardware's last layer.", "Leave it out if only the label matters.")
        return operands[0].stream

    def ending(self) -> Tail | None:
        return self.scale_output(self.stream, self.site.call)


def elementwise_run(site: Site) -> list[Site]:
    """The elementwise sites that follow, each as the only reader of the one before."""
    following = site.next
    if following is None or len(varying(following)) != 1 or not following.is_a(*_ALL, *SUMS):
        return []
    return [following, *elementwise_run(following)]


def keeps_zero(site: Site) -> bool:
    """Whether an elementwise site gives 0 for 0, whatever it learns."""
    is_sign = site.output_grid is not None and site.output_grid.kind == "binary"
    return not is_sign and (site.is_a(*_COPIES) or isinstance(site.operation, nn.ReLU | nn.LeakyReLU))


def _is_wide_enough(site: Site) -> bool:
    """Whether the site's format holds all of its input's, as that of an accumulator layer may."""
    given, grid = site.input_grids[0], site.output_grid
    if given is None or grid is None or not isinstance(site.layer, nn.Identity) or grid.bits <= MAX_BITS:
        return False
    is_plain = given.zero_point is None and grid.zero_point is None and torch.equal(given.scale, grid.scale)
    return is_plain and grid.min_code <= given.min_code and given.max_code <= grid.max_code


def _is_quantized_again(site: Site) -> bool:
    return any(each.quantizes and not _is_wide_enough(each) for each in elementwise_run(site))


def _step(site: Site) -> Step:
    """The site's function, before its quantizer."""
    shape = site.input_shapes[varying(site)[0]]
    layer, rank = site.layer, len(shape)
    function: Callable[[Tensor], Any] = layer.activate if isinstance(layer, QUANTIZERS) else site.call
    if isinstance(layer, _NORMS) and layer.running_mean is None:
        raise UnsupportedError("it takes its statistics from each batch.", "Set `track_running_stats=True`.")
    if site.function in _DIVISIONS and (varying(site) != [0] or site.kwargs.get("rounding_mode")):
        raise UnsupportedError("only a true division by a constant can be folded.", "Use a quantizer to round.")
    constants = [by_channel(constant, rank) for constant in site.constants if constant is not None]
    if any(constant is None for constant in constants):
        cause = "its constant varies within a channel, and FINN has one set of thresholds for each channel."
        raise UnsupportedError(cause, "Use one value for each channel, flatten first, or do this outside the model.")
    if site.output_shape != shape:
        raise UnsupportedError("it changes its input's shape.", "Give its constant no more channels than the input.")
    inner = site.operation
    state = [*inner.parameters(), *inner.buffers()] if isinstance(inner, nn.Module) else []
    state = [] if isinstance(inner, QUANTIZERS) else state
    is_uniform = all(each is not None and each.numel() == 1 for each in (*constants, *state))
    channels = 1 if is_uniform and not isinstance(layer, _NORMS) else shape[1]

    def apply(table: Tensor) -> Tensor:
        images = table.reshape(*table.shape, *[1] * (rank - 2))
        result: Tensor = function(images.expand(-1, max(channels, table.shape[1]), *images.shape[2:]).clone())
        return result.flatten(1)

    affine = site.is_a(*_AFFINE, *SUMS)
    step = Step(name=site.name, apply=apply, channels=channels, affine=affine, learned=bool(constants or state))
    step = attrs.evolve(step, ending=site.call) if site.is_a(*_ENDINGS) and not site.quantizes else step
    if isinstance(layer, qnn.QuantActivation):
        _require_elementwise(step, function, shape)
    if not step.affine:
        _require_monotone(site, step)
    return step


def _require_elementwise(step: Step, function: Callable[[Tensor], Tensor], shape: torch.Size) -> None:
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    table, expected = as_table(x), as_table(function(x.clone()))
    try:
        pairs = [(step.apply(table), expected), (step.apply(table[:1, : step.channels]), expected[:1, : step.channels])]
        agrees = all(a.shape == b.shape and torch.allclose(a, b, atol=1e-6, equal_nan=True) for a, b in pairs)
    except (RuntimeError, IndexError):
        agrees = False
    if not agrees:
        cause = "its function does not treat each element alone and alike."
        raise UnsupportedError(cause, "Give it a function of one number, or a module with parameters for each channel.")


def _require_monotone(site: Site, step: Step) -> None:
    """Tries the function itself, so that the answer holds whatever range the weights before it give."""
    values, grid = step.apply(_SWEEP), site.output_grid
    if site.quantizes and grid is not None and grid.kind == "binary":
        values = (values >= 0).float()
    elif site.quantizes and grid is not None and not grid.signed and grid.zero_point is None:
        values = values.clamp(min=0)
    change = values.diff(dim=0)
    if ((change > 1e-5).any(0) & (change < -1e-5).any(0)).any():
        raise not_monotone()
