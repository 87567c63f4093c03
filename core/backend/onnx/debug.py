"""Records a model's inner tensors, and marks the same tensors in its exported file."""

from collections.abc import Callable
from typing import Any

import attrs
from torch import Tensor, nn

from core._options import require
from core.backend.placeholders import placeholder
from core.errors import ConfigError
from core.graph.inputs import unwrap
from core.graph.recording.recorder import mark
from core.nn import QuantLayer
from core.tensor.nesting import leaves
from core.tensor.quant_tensor import exact, plain


@placeholder("qonnx.custom_op.general::DebugMarker")
def DebugMarker(x: Tensor, *, export_debug_name: str) -> Tensor:
    """Hands on `x`. qonnx also keeps it in its execution context, under `export_debug_name`."""
    return x.clone()


class ONNXDebugHook:
    """What `enable_debug` records into.

    Attributes:
        values: A copy of each watched layer's last input and output, as real values, under `NAME.input` and
            `NAME.output`. Of several tensors, the first is kept.
    """

    def __init__(self) -> None:
        self.values: dict[str, Tensor] = {}

    def clear(self) -> None:
        """Forgets the recorded values. Recording goes on."""
        self.values.clear()


@attrs.frozen(eq=False)
class _Watch:
    """A forward hook, or a forward pre-hook, that records one tensor."""

    hook: ONNXDebugHook
    name: str

    def __call__(self, module: nn.Module, args: Any, kwargs: Any, *output: Any) -> None:
        x = next((leaf for leaf in leaves(output or (args, kwargs)) if isinstance(exact(leaf), Tensor)), None)
        if x is not None:
            mark(exact(x), self.name)
            self.hook.values[self.name] = plain(x).detach().clone()


def enable_debug(
    module: nn.Module,
    hook: ONNXDebugHook | None = None,
    inp: bool = True,
    out: bool = True,
    filter_fn: Callable[[nn.Module], bool] | None = None,
) -> ONNXDebugHook:
    """Records the inputs and outputs of layers at each run, and has each ONNX export mark them with a DebugMarker.

    A call replaces earlier ones, so `enable_debug(model, inp=False, out=False)` turns debugging off.

    Args:
        module: The model. `NAME` is a layer's path in it.
        hook: Where to record. The default is a new one.
        inp: Whether to record inputs.
        out: Whether to record outputs.
        filter_fn: Says whether to watch a module. The default watches the quantized layers. Their parts never count.
    """
    model = unwrap(module)
    require(hook is None or isinstance(hook, ONNXDebugHook), "enable_debug", "hook", hook, "an ONNXDebugHook()")
    require(filter_fn is None or callable(filter_fn), "enable_debug", "filter_fn", filter_fn, "a function of a module")
    hook = ONNXDebugHook() if hook is None else hook
    chosen = filter_fn or (lambda layer: isinstance(layer, QuantLayer))
    inner = {part for layer in model.modules() if isinstance(layer, QuantLayer) for part in layer.children()}
    outer = [(path, layer) for path, layer in model.named_modules() if layer not in inner]
    watched = {path or type(layer).__name__: layer for path, layer in outer if chosen(layer)}
    if (inp or out) and not watched:
        remedy = "Pass a `filter_fn` that is true for a module of the model."
        raise ConfigError("there is no layer to watch.", remedy, type(model).__name__)
    for layer in model.modules():
        _unwatch(layer._forward_pre_hooks, layer._forward_pre_hooks_with_kwargs)
        _unwatch(layer._forward_hooks, layer._forward_hooks_with_kwargs)
    for name, layer in watched.items():
        if inp:  # before the call, which may change its input in place
            layer.register_forward_pre_hook(_Watch(hook, f"{name}.input"), with_kwargs=True)
        if out:
            layer.register_forward_hook(_Watch(hook, f"{name}.output"), with_kwargs=True)
    return hook


def _unwatch(hooks: dict[int, Any], with_kwargs: dict[int, bool]) -> None:
    for key in [key for key, each in hooks.items() if isinstance(each, _Watch)]:
        del hooks[key], with_kwargs[key]
