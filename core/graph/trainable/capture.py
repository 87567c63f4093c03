"""`trace`: records a model in both modes, and holds the result against it."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx, nn

from core.errors import ConfigError, TraceError
from core.graph.inputs import Inputs, example_call, unwrap
from core.graph.isolation import copy_of, isolated
from core.graph.leaves import is_trainable_leaf
from core.graph.module import skeleton
from core.graph.recording.replay import scrambled, unrepeatable
from core.graph.scripted import wrap_scripts
from core.graph.trainable.codegen import assemble
from core.graph.trainable.program import Program
from core.graph.trainable.sizes import generalize
from core.graph.trainable.trials import Bench, Outcome
from core.quant import Quantizer


def trace(model: nn.Module, example: Any) -> fx.GraphModule:
    """A GraphModule that computes what `model` does, in training and in eval mode, on a copy of its tensors.

    Layers are single nodes, under their own names. On an input for which the model would take another branch, the
    result raises `TraceError`, naming the line.

    Args:
        model: It is left as it was.
        example: A tensor, a tuple of arguments or a dict of keywords. The result takes these arguments.

    Raises:
        TraceError: `forward` cannot be recorded, for example because it branches on a tensor's values.
    """
    with isolated():
        return assemble(checked_program(model, example, (False, True)), skeleton_copy(model))


def skeleton_copy(model: nn.Module) -> nn.Module:
    """A copy of the tensors and layers that the model's program names, on their devices and in their modes."""
    return skeleton(_rooted(copy_of(model)))


def checked_program(model: nn.Module, example: Any, modes: tuple[bool, ...]) -> Program:
    """Call it inside `isolated`."""
    name, copy = type(unwrap(model)).__name__, _rooted(copy_of(model).cpu())
    if any(nn.parameter.is_lazy(x) for x in (*copy.parameters(), *copy.buffers())):
        raise ConfigError("it has lazy layers that are not built yet.", "Run the model once first.", name)
    inputs = Inputs.bind(copy, *example_call(example)).to("cpu").cloned()
    if inputs.batch_size == 0:
        raise ConfigError("the example is an empty batch.", "Pass at least one sample.", name)
    for module in copy.modules():
        if not isinstance(module, torch.jit.ScriptModule):
            module._backward_hooks, module._backward_pre_hooks = OrderedDict(), OrderedDict()
    with _provisional_scales(copy):
        bench = Bench(copy, name, modes)
        if inputs.batch_size == 1 and any(inputs.batched):
            # Batch norm cannot train on one sample, and other code takes shortcuts for it.
            with contextlib.suppress(TraceError):
                program = _checked(bench, inputs.take(2))
                if bench.compare(program, inputs) is Outcome.EQUAL:
                    return program
        return _checked(bench, inputs)


def _checked(bench: Bench, inputs: Inputs) -> Program:
    program, other = bench.record(inputs), scrambled(inputs)
    if bench.compare(program, inputs, other) is not Outcome.EQUAL:
        raise unrepeatable(bench.name, program.graph, bench.record(other).graph)
    with bench.much_later(other) as keeps_count:
        if keeps_count and bench.compare(program, other) is Outcome.DIFFERS:
            raise unrepeatable(bench.name, program.graph, bench.record(other).graph)
    generalize(program, bench)
    return program


def _rooted(model: nn.Module) -> nn.Module:
    """A graph cannot call its own root. A model that is one quantized or scripted layer becomes the child `layer`."""
    model = wrap_scripts(model)
    if not is_trainable_leaf(model) or type(model).__module__.startswith("torch."):
        return model
    root = _Holder(model)
    root.training = model.training
    return root


class _Holder(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, *inputs: Any) -> Any:
        return self.layer(*inputs)


@contextlib.contextmanager
def _provisional_scales(model: nn.Module) -> Iterator[None]:
    """Each batch gets its own best scales, so that no run depends on the one before."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, Quantizer):
                stack.enter_context(module.calibrating())
        yield
