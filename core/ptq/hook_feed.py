"""Feeds the layers of a model that cannot be recorded, by running its own code."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from core.graph.randomness import kept_random_state
from core.graph.recording.trace import close
from core.nn.bypass import Bypass
from core.nn.layer import Value
from core.nn.weighted import WeightedLayer
from core.ptq.batches import running, size_of
from core.ptq.feeds import Feed
from core.ptq.holdout import Split
from core.ptq.originals import Originals, changeable
from core.ptq.outputs import float_tensors, outputs_of
from core.ptq.stacks import Stack, Stop, answering, copied, skipping, stacks_of
from core.tensor.quant_tensor import exact

Progress = dict[Stack, tuple[int, Any]]  # how many of a stack's blocks are finished, and the last one's result


class HookFeed(Feed):
    """Each run starts at the top, and stops once it has what was asked for.

    Where the model has a stack of blocks, such as a transformer's layers, the finished ones are skipped: the last
    one's result is kept for each batch. A trial shows first that the model then computes the same.
    """

    def __init__(self, model: nn.Module, data: Split, originals: Originals, cache_bytes: int) -> None:
        super().__init__(model, data, originals, cache_bytes)
        self._bypass, self._changeable = Bypass(model), changeable(model)
        paths = {layer: path for path, layer in model.named_modules() if isinstance(layer, WeightedLayer)}
        stacks = stacks_of(model)
        with self._bypass.of_all():
            self._calls = [self._calls_of([*paths, *sum(stacks, ())], at) for at in range(len(self.batches))]
            self._stacks = [stack for stack in stacks if self._can_skip(stack)]
        self.layers = {paths[x]: x for calls in self._calls for x in calls if x in paths}
        holders = {x: block for stack in self._stacks for block in stack for x in block.modules()}
        members: dict[nn.Module, list[str]] = {}
        for path, layer in self.layers.items():
            members.setdefault(holders.get(layer, layer), []).append(path)
        self._modules = {tuple(block): module for module, block in members.items()}
        self.blocks = list(self._modules)
        self._progress: dict[tuple[int, bool], Progress] = {}
        self._sizes: dict[tuple[int, bool], int] = {}

    def rewind(self) -> None:
        self._progress.clear()

    def inputs(self, path: str, index: int) -> Iterator[tuple[Value, Tensor]]:
        layer = self.layers[path]
        first = layer if self._open is None else self._modules[self._open]
        both = (self._watch(layer, index, in_float, first, takes_result=False) for in_float in (False, True))
        for x, wanted in zip(*both, strict=False):
            x = layer._enter(x)
            yield x if layer.input_quant is None else layer.input_quant(x), exact(layer._enter(wanted))

    def outputs(self, index: int, in_float: bool = False) -> list[Tensor]:
        assert self._open is not None
        module = self._modules[self._open]
        return float_tensors(self._watch(module, index, in_float, module, takes_result=True))

    def is_waiting(self, index: int) -> bool:
        return (index, True) in self._progress

    def _watch(self, module: nn.Module, index: int, in_float: bool, first: nn.Module, takes_result: bool) -> list[Any]:
        """The inputs or the results of the module's calls. Every block that ends before `first` starts is finished."""
        seen: list[Any] = []
        calls = self._calls[index]
        count = calls.count(module)

        def note(_: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            result = forward(*args, **kwargs) if takes_result else (*args, *kwargs.values())[0]
            if len(seen) + 1 == count:
                seen.append(result)
                raise Stop
            seen.append(copied(result))
            return result if takes_result else forward(*args, **kwargs)

        if count:
            with contextlib.ExitStack() as stack:
                stack.enter_context(self._as_it_was() if in_float else contextlib.nullcontext())
                stack.enter_context(self._resuming((index, in_float), calls[: calls.index(first)], first))
                stack.enter_context(answering([module], note))
                self._run(index)
        return seen

    @contextlib.contextmanager
    def _resuming(self, key: tuple[int, bool], earlier: Sequence[nn.Module], first: nn.Module) -> Iterator[None]:
        progress = self._progress.pop(key, {})

        def keep(stack: Stack, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            result = forward(*args, **kwargs)
            progress[stack] = stack.index(block) + 1, copied(result)
            return result

        with contextlib.ExitStack() as patches:
            for stack in (each for each in self._stacks if self._runs_in_order(each, key[0])):
                finished = [block for block in stack if block in earlier and first not in block.modules()]
                count, result = progress.get(stack, (0, None))
                patches.enter_context(skipping(stack[:count], result))
                patches.enter_context(answering(finished[count:][-1:], functools.partial(keep, stack)))
            yield
        self._sizes[key] = size_of(float_tensors([result for _, result in progress.values()]))
        if sum(self._sizes.values()) <= self.cache_bytes:
            self._progress[key] = progress
        else:
            del self._sizes[key]

    @contextlib.contextmanager
    def _as_it_was(self) -> Iterator[None]:
        now = [x.data for x in self._changeable]
        try:
            for x in self._changeable:
                x.data = self.originals[id(x)]
            with self._bypass.of_all():
                yield
        finally:
            for x, data in zip(self._changeable, now, strict=True):
                x.data = data

    def _run(self, index: int) -> None:
        with contextlib.suppress(Stop), running(self.model, self.batches[index], index), kept_random_state():
            self.batch(index).cloned().call(self.model)

    def _calls_of(self, modules: Sequence[nn.Module], index: int) -> list[Any]:
        calls: list[nn.Module] = []
        with contextlib.ExitStack() as hooks:
            for module in dict.fromkeys(modules):
                hooks.enter_context(module.register_forward_pre_hook(lambda module, args: calls.append(module)))
            self._run(index)
        return calls

    def _runs_in_order(self, stack: Stack, index: int) -> bool:
        return tuple(module for module in self._calls[index] if module in stack) == stack

    def _can_skip(self, stack: Stack) -> bool:
        """Whether each block's result, and the model's, follows from the result of the block before alone."""
        holders = Counter(x for module in self.model.modules() for x in module.children())
        is_shared = any(holders[x] > 1 for block in stack for x in block.modules() if isinstance(x, WeightedLayer))
        if is_shared or not self._runs_in_order(stack, 0):
            return False
        results: list[Any] = []

        def note(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            results.append(copied(result := forward(*args, **kwargs)))
            return result

        def stop(*args: Any, **kwargs: Any) -> None:
            note(*args, **kwargs)
            raise Stop

        with answering(stack, note):
            wanted = outputs_of(self.model, self.batches[0])
        with contextlib.suppress(Exception):
            for count in range(1, len(stack)):
                with skipping(stack[:count], results[count - 1]), answering([stack[count]], stop):
                    self._run(0)
                if not _alike(float_tensors(results.pop()), float_tensors(results[count])):
                    return False
            with skipping(stack, results[-1]):
                return _alike(outputs_of(self.model, self.batches[0]), wanted)
        return False


def _alike(a: Sequence[Tensor], b: Sequence[Tensor]) -> bool:
    return len(a) == len(b) and all(map(close, a, b))
