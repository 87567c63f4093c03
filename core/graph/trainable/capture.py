"""`trace`: records a model in both modes, and holds the result against it."""

import contextlib
from collections import OrderedDict
from typing import Any

import torch
from torch import fx, nn

from core._torch import comes_from
from core.errors import ConfigError, TraceError
from core.graph.inputs import Inputs, unwrap
from core.graph.isolation import copy_of, discarding, isolated
from core.graph.leaves import is_trainable_leaf
from core.graph.module import skeleton
from core.graph.recording.replay import scrambled, unrepeatable
from core.graph.scripted import wrap_scripts
from core.graph.trainable.codegen import assemble
from core.graph.trainable.optional import with_optional_arguments
from core.graph.trainable.program import Program
from core.graph.trainable.sizes import generalize, resized
from core.graph.trainable.trials import Outcome, Trials
from core.quant.provisional import provisional_scales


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
    name, copy = type(unwrap(model)).__name__, _rooted(copy_of(model, on_cpu=True))
    if any(nn.parameter.is_lazy(x) for x in (*copy.parameters(), *copy.buffers())):
        raise ConfigError("it has lazy layers that are not built yet.", "Run the model once first.", name)
    inputs = Inputs.of_example(copy, example)
    for module in copy.modules():
        if not isinstance(module, torch.jit.ScriptModule):
            module._backward_hooks, module._backward_pre_hooks = OrderedDict(), OrderedDict()
    with discarding(copy), provisional_scales(copy, for_all=True):
        trials = Trials(copy, [*unwrap(model).parameters(), *unwrap(model).buffers()], name, modes)
        if inputs.batch_size == 1 and any(inputs.batched):
            # Batch norm cannot train on one sample, and other code takes shortcuts for it.
            with contextlib.suppress(TraceError):
                return _checked(trials, inputs.take(2), inputs)
        return _checked(trials, inputs, inputs)


def _checked(trials: Trials, inputs: Inputs, example: Inputs) -> Program:
    """Records on `inputs`, which are the example or two copies of it."""
    program, other, numbers = trials.record(inputs), scrambled(inputs), trials.numbers()
    # Where no size reached Python, two trials cover the example, other values and another batch size.
    size = 2 if inputs is not example or inputs.batch_size == 3 else 3
    cases = example, resized(inputs, inputs.batch_dims, size)
    is_general = not program.reads_sizes and trials.outcomes(program, *cases) == {Outcome.EQUAL}
    if not is_general and trials.compare(program, inputs, other) is not Outcome.EQUAL:
        raise unrepeatable(trials.name, program.graph, trials.record(other).graph)
    with trials.much_later(numbers) as keeps_count:
        if keeps_count and trials.compare(program, other) is Outcome.DIFFERS:
            raise unrepeatable(trials.name, program.graph, trials.record(other).graph)
    if not is_general:
        generalize(program, trials)
        if inputs is not example and trials.compare(program, example) is not Outcome.EQUAL:
            raise TraceError("it goes another way on a batch of one.", layer=trials.name)
    return with_optional_arguments(program, trials)


def _rooted(model: nn.Module) -> nn.Module:
    """A graph cannot call its own root. A model that is one quantized or scripted layer becomes the child `layer`."""
    model = wrap_scripts(model)
    if not is_trainable_leaf(model) or comes_from(type(model), "torch"):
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
