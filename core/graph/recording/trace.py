"""Runs a model once, on real tensors, and returns what it did as a graph."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import attrs
import torch
from torch import Tensor, fx, nn

from core._torch import overriding
from core.errors import CoreError, TraceError
from core.graph.inputs import Inputs, Tree
from core.graph.leaves import detach_layers, is_leaf
from core.graph.notes import notes
from core.graph.recording.execution import Step, evaluate, execute, prune
from core.graph.recording.lines import failing_line
from core.graph.recording.recorder import Recorder
from core.graph.scripted import is_scripted
from core.graph.wrappers import guard
from core.tensor.quant_tensor import plain

IsWhole = Callable[[nn.Module], bool]

_PIECE = 1 << 20
_Recorder = TypeVar("_Recorder", bound=Recorder)


@attrs.frozen(eq=False)
class Trace:
    """A model's graph in eval mode. Unless `reads_sizes`, no size reached Python, and the graph holds at every size."""

    model: nn.Module
    graph: fx.Graph
    example: Inputs
    outputs: Tree
    reads_sizes: bool
    suspect_sizes: frozenset[int]

    def run_model(self, inputs: Inputs) -> list[Tensor]:
        return Tree.split(inputs.cloned().call(self.model))[1]

    def replays(self, inputs: Inputs, expected: list[Tensor], step: Step = evaluate) -> bool:
        """Whether the graph gives the model's `expected` outputs."""
        try:
            found = execute(self.graph, inputs.cloned().tensors, step).outputs()
        except (RuntimeError, IndexError, ValueError):  # such as a size that was baked in
            return False
        return len(found) == len(expected) and all(map(close, map(plain, found), expected))


def record(model: nn.Module, example: Inputs, handled: tuple[type, ...] = ()) -> Trace:
    """Traces `model`, which must be a copy of the caller's. Layers of the `handled` classes are single nodes."""
    name = type(model).__name__
    for path, module in model.named_modules():
        if is_scripted(module):
            remedy = "Put the module that it was scripted from in its place."
            raise TraceError("a TorchScript module cannot be exported.", remedy, path or name)
    recorder, result = listen(Recorder, model, example, functools.partial(is_leaf, handled=handled))
    outputs, tensors = Tree.split(result, "output", taken=example.tree.names)
    if not tensors or any(constant is not None for constant in outputs.constants):
        kinds = "".join({f", such as a {type(x).__name__}" for x in outputs.constants[-1:] if x is not None})
        remedy = "Return tensors, alone or in tuples, lists and dicts. "
        remedy += "For transformers, set `config.use_cache = False`."
        raise TraceError(f"the model returns something other than tensors{kinds}.", remedy, name)
    return Trace(
        model, finished(recorder, tensors), example, outputs, recorder.reads_sizes, frozenset(recorder.suspect_sizes)
    )


def finished(recorder: Recorder, outputs: list[Tensor]) -> fx.Graph:
    """The recorder's graph, with these outputs, its guards and nothing unused. Each layer's node can run on its own."""
    recorder.output(outputs)
    for marked_as, node in recorder.marks.items():
        notes(node).marks += (marked_as,)
    prune(recorder.graph, keep=lambda node: node.target is guard)
    detach_layers(recorder.graph)
    return recorder.graph


def listen(kind: type[_Recorder], model: nn.Module, example: Inputs, is_whole: IsWhole) -> tuple[_Recorder, Any]:
    """Runs the model under a new recorder, and returns that and the result. Whole modules are single nodes.

    Libraries such as transformers take shortcuts that depend on values, unless they see that they are being compiled.
    So a model that cannot be recorded is run once more, and told that it is.
    """
    try:
        return _listen(kind, model, example, is_whole)
    except TraceError as error:
        with contextlib.suppress(CoreError), overriding("is_compiling", True):  # as `torch.export` sets it
            return _listen(kind, model, example, is_whole)
        raise error


def _listen(kind: type[_Recorder], model: nn.Module, example: Inputs, is_whole: IsWhole) -> tuple[_Recorder, Any]:
    recorder = kind(model)
    inputs = example.cloned()
    for input_name, tensor in zip(inputs.tree.names, inputs.tensors, strict=True):
        recorder.input(input_name, tensor)
    with _listening(model, recorder, is_whole):
        try:
            with recorder:
                return recorder, inputs.call(model)
        except CoreError:
            raise
        except Exception as error:
            raise example_error(model, example, error, recorder.scope) from error


def example_error(model: nn.Module, example: Inputs, error: Exception, scope: list[str]) -> TraceError:
    given = ", ".join(f"{tuple(x.shape)} of {x.dtype}" for x in example.tensors)
    cause = f"the model fails on the example, {given}: {type(error).__name__}: {error} ({failing_line(error)})"
    remedy = "Pass an `example` that the model runs on, with its batch dimension."
    return TraceError(cause, remedy, next(filter(None, reversed(scope)), type(model).__name__))


@contextlib.contextmanager
def _listening(model: nn.Module, recorder: Recorder, is_whole: IsWhole) -> Iterator[None]:
    """Wraps each instance's `forward`. Hooks then run outside a layer's node, and are recorded as the code they are."""

    def scoped(path: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        recorder.scope.append(path)
        result = forward(*args, **kwargs)
        recorder.scope.pop()  # not after an error, whose place is then still known
        return result

    def hooked(hook: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer, recorder.in_hook = recorder.in_hook, True  # hooks often log values; the replay shows if that matters
        try:
            return hook(*args, **kwargs)
        finally:
            recorder.in_hook = outer

    with contextlib.ExitStack() as undo:
        for path, module in model.named_modules():
            if isinstance(module, torch.jit.ScriptModule):  # inside its wrapper
                continue
            forward = module.forward
            if "forward" in vars(module):
                undo.callback(vars(module).__setitem__, "forward", forward)
            else:
                undo.callback(vars(module).pop, "forward")
            if is_whole(module):
                forward = functools.partial(recorder.call_layer, path, module, forward)
            vars(module)["forward"] = functools.partial(scoped, path, forward)
            for hooks in (module._forward_pre_hooks, module._forward_hooks):
                undo.callback(_restore, hooks, dict(hooks))
                hooks.update({key: functools.partial(hooked, hook) for key, hook in hooks.items()})
        yield


def _restore(hooks: dict[int, Any], originals: dict[int, Any]) -> None:
    hooks.update({key: hook for key, hook in originals.items() if key in hooks})


def close(a: Tensor, b: Tensor) -> bool:
    """Both run the same kernels, so only the memory layout can make them differ, and only in the last bits."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if not a.is_floating_point() or not a.numel():
        return torch.equal(a, b)
    parts = [*zip(a.flatten().split(_PIECE), b.flatten().split(_PIECE), strict=True)]  # logits can be large
    largest = max(float(y.nan_to_num(0.0, 0.0, 0.0).abs().max()) for _, y in parts)
    return all(torch.allclose(x, y, rtol=1e-6, atol=1e-6 * largest, equal_nan=True) for x, y in parts)
