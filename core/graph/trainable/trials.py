"""A working copy of a model, on which recordings are made and tried."""

import contextlib
import enum
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from core.errors import TraceError
from core.graph.inputs import Inputs
from core.graph.leaves import is_trainable_leaf
from core.graph.module import skeleton
from core.graph.notes import notes
from core.graph.objects import contents
from core.graph.randomness import same_draws
from core.graph.recording.execution import prune
from core.graph.recording.trace import close, listen
from core.graph.runtime import GuardError
from core.graph.trainable.codegen import assemble
from core.graph.trainable.modes import merged
from core.graph.trainable.program import Program
from core.graph.trainable.recorder import TrainingRecorder
from core.graph.wrappers import guard
from core.tensor.quant_tensor import plain

_MANY_CALLS = 10**9


class Outcome(enum.Enum):
    """How a recording compares with its model on some inputs. Later ones are worse."""

    REFUSED = enum.auto()  # the model itself fails on them
    EQUAL = enum.auto()
    GUARDED = enum.auto()  # the recording raises, naming the line
    DIFFERS = enum.auto()


class Trials:
    """Each run starts from the same tensors and the same random state.

    Attributes:
        originals: The values of the model's parameters and buffers, which it gets back after each run.
        modes: The values of `training` that are recorded and compared.
        last_guard: The message of the last guard that failed.
    """

    def __init__(self, model: nn.Module, originals: list[Tensor], name: str, modes: tuple[bool, ...]) -> None:
        self.model, self.originals, self.name, self.modes = model, originals, name, modes
        self.last_guard = ""
        self._saved = list(zip((*model.parameters(), *model.buffers()), originals, strict=True))
        self._flags = {mode: self._flags_after(mode) for mode in (True, False)}
        pairs = ((x, saved.cpu()) for x, saved in self._saved)
        if not all(x.equal(saved) or x.nan_to_num().equal(saved.nan_to_num()) for x, saved in pairs):
            raise TraceError("its `train` method changes its tensors.", "Let it switch modes and nothing else.", name)

    def record(self, inputs: Inputs) -> Program:
        recorders = [self._record(inputs, mode) for mode in self.modes]
        held = {path: flag for path, flag in self._flags[True].items() if flag == self._flags[False][path]}
        graph = merged(recorders[-1].graph, recorders[0].graph, self._flags[True].keys() - held.keys())
        reads_sizes, sizes = any(x.reads_sizes for x in recorders), [n for x in recorders for n in x.suspect_sizes]
        return Program(graph, inputs, self.name, held, reads_sizes, suspect_sizes=frozenset(sizes))

    def compare(self, program: Program, *cases: Inputs) -> Outcome:
        """The worst outcome over the cases and the modes."""
        return max(self.outcomes(program, *cases), key=lambda outcome: outcome.value)

    def outcomes(self, program: Program, *cases: Inputs) -> set[Outcome]:
        module = assemble(program, skeleton(self.model))
        return {self._compare(module, inputs, mode) for inputs in cases for mode in self.modes}

    def scalars(self, inputs: Inputs) -> int:
        """How many of the model's results are single numbers, as losses are. 0 if it fails."""
        with contextlib.suppress(Exception), self._fresh(self.model, self.modes[-1]):
            return sum(isinstance(x, Tensor) and not x.dim() for x in contents(inputs.cloned().call(self.model)))
        return 0

    def numbers(self) -> dict[tuple[nn.Module, str], Any]:
        """The plain numbers that the model's modules hold."""
        items = ((module, *item) for module in self.model.modules() for item in vars(module).items())
        return {(module, name): x for module, name, x in items if type(x) in (int, float)}

    @contextlib.contextmanager
    def much_later(self, before: dict[tuple[nn.Module, str], Any]) -> Iterator[bool]:
        """Moves each number that has changed since `before`, such as a step count, far ahead. Tells if there is one."""
        moving = {key: x for key, x in self.numbers().items() if x != before.get(key, x) and x == x}
        for (module, name), x in moving.items():
            vars(module)[name] = x + (x - before[module, name]) * _MANY_CALLS
        try:
            yield bool(moving)
        finally:
            for (module, name), x in moving.items():
                vars(module)[name] = x

    def _compare(self, module: nn.Module, inputs: Inputs, training: bool) -> Outcome:
        try:
            expected = self._run(self.model, inputs, training)
        except Exception:
            return Outcome.REFUSED
        try:
            found = self._run(module, inputs, training)
        except GuardError as error:
            self.last_guard = error.cause
            return Outcome.GUARDED
        except (RuntimeError, IndexError, ValueError, TypeError):  # such as a size that was baked in
            return Outcome.DIFFERS
        return Outcome.EQUAL if len(found) == len(expected) and all(map(_equal, found, expected)) else Outcome.DIFFERS

    def _run(self, module: nn.Module, inputs: Inputs, training: bool) -> list[Any]:
        """The outputs and, after them, the buffers."""
        with self._fresh(module, training):
            # A GraphModule's own `__call__` prints the errors that are expected here.
            result = inputs.cloned().call(module if module is self.model else module.forward)
            found = map(plain, contents((result, *self.model.buffers())))
            return [x.clone() if isinstance(x, Tensor) else x for x in found]

    def _record(self, inputs: Inputs, training: bool) -> TrainingRecorder:
        def is_whole(module: nn.Module) -> bool:
            return module is not self.model and is_trainable_leaf(module)

        with self._fresh(self.model, training), torch.enable_grad():
            # Only a result that takes part in the gradient says which of an autograd function's results it is.
            tracked = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs.tensors]
            recorder, result = listen(TrainingRecorder, self.model, inputs.replace(tracked), is_whole)
            recorder.finish(result)
        prune(recorder.graph, keep=must_stay)
        return recorder

    @contextlib.contextmanager
    def _fresh(self, module: nn.Module, training: bool) -> Iterator[None]:
        module.train(training)
        try:
            with same_draws(self.model):
                yield
        finally:
            for tensor, saved in self._saved:
                tensor.data.copy_(saved)

    def _flags_after(self, mode: bool) -> dict[str, bool]:
        self.model.train(mode)
        return {path: module.training for path, module in self.model.named_modules()}


def must_stay(node: fx.Node) -> bool:
    return node.target is guard or notes(node).has_effect


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return close(a, b)
    return type(a) is type(b) and (not isinstance(a, int | float | str) or a == b)
