"""The high effort: goes through the blocks again, and keeps for each the best of three results on held-out data."""

import contextlib
import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from core.errors import warn
from core.ptq.batches import progress_bar, size_of
from core.ptq.feeds import Block, Feed
from core.ptq.fitting import fit_layer
from core.ptq.learned_rounding import can_learn_range, learn, squared_error
from core.ptq.walks import as_it_was
from core.quant import Quantizer
from core.quant.provisional import quantizers_of
from core.quant.snapshot import Snapshot

_TIMES_GPTQ = 2.5
_ALWAYS_FITS = 1 << 28  # bytes


def reconstruct(feed: Feed, deadline: float, gptq_seconds: float, progress: bool) -> None:
    """The three are GPTQ's result so far, a thorough GPTQ after the blocks before, and learning from the better.

    The second is left out if the first took so long that it would leave no time for learning.
    """
    refits = deadline - time.monotonic() > _TIMES_GPTQ * gptq_seconds
    passed: set[Quantizer] = set()
    shares = [sum(feed.layers[path].weight.numel() for path in block) ** 0.5 for block in feed.blocks]  # of the time
    with progress_bar(feed.blocks, "Learning the rounding", "block", progress) as bar:
        for count, block in enumerate(bar):
            if (now := time.monotonic()) >= deadline:
                cause = (
                    f"the time ran out after {count} of {len(feed.blocks)} blocks, and the others keep GPTQ's result."
                )
                warn(cause, "Raise `time_budget`.", type(feed.model).__name__)
                return
            feed.open(block)
            seconds = (deadline - now) * shares[count] / sum(shares[count:])
            feed.variations_end = now + seconds / 2
            _improve(feed, block, passed, now + seconds, deadline, refits)
            feed.originals.release()


def _improve(
    feed: Feed, block: Block, passed: set[Quantizer], share_ends: float, deadline: float, refits: bool
) -> None:
    if size_of(feed.outputs(feed.held[0], in_float=True)) * len(feed.held) > max(feed.cache_bytes // 2, _ALWAYS_FITS):
        return  # such as a language model's logits
    held = {index: feed.outputs(index, in_float=True) for index in feed.held}
    ranges: list[Any] = [each for each in _running(feed) if can_learn_range(each) and each not in passed]
    passed.update(ranges)
    now, was = _tensors(feed, block), _tensors(feed, block, in_float=True)
    parts = [*ranges, *[x for path in block for x in quantizers_of(feed.layers[path])]]
    least = _error(feed, held)

    def refit() -> None:
        for x, original in zip(now, was, strict=True):
            x.copy_(original)
        for path in block:
            if time.monotonic() >= deadline:
                raise TimeoutError
            fit_layer(feed, path, thorough=True)

    def descend() -> None:
        if time.monotonic() < share_ends and (wanted := _float_outputs(feed)):
            learn(feed, block, ranges, wanted, share_ends)

    for attempt in (refit, descend) if refits else (descend,):
        before = Snapshot(parts, now)
        with contextlib.suppress(TimeoutError):
            attempt()
            if (error := _error(feed, held)) < least:
                least = error
                continue
        before.restore()


def _error(feed: Feed, wanted: Mapping[int, list[Tensor]]) -> float:
    return sum(float(squared_error(feed.outputs(index), each)) for index, each in wanted.items())


def _running(feed: Feed) -> list[Quantizer]:
    """The quantizers of the open block. For some models, those before it come too."""
    seen: list[Any] = []
    feed.outputs(0)  # which brings the batch to the block
    with contextlib.ExitStack() as hooks:
        for quantizer in quantizers_of(feed.model):
            hooks.enter_context(quantizer.register_forward_pre_hook(lambda each, args: seen.append(each)))
        feed.outputs(0)
    return list(dict.fromkeys(seen))


def _tensors(feed: Feed, block: Block, in_float: bool = False) -> list[Tensor]:
    """Those that `fit_layer` changes."""
    found: list[Any] = []
    for path in block:
        pair: Any = feed.layers[path], feed.norm_after(path)
        layer, norm = (as_it_was(each, feed.originals) if each and in_float else each for each in pair)
        found += [layer.weight, layer.bias, norm and norm.running_mean]
    return [x.detach() for x in found if isinstance(x, torch.Tensor)]


def _float_outputs(feed: Feed) -> dict[int, list[Tensor]]:
    """For as many batches as half the cache holds, one at least."""
    wanted: dict[int, list[Tensor]] = {}
    room = feed.cache_bytes // 2
    for index in feed.affordable():
        outputs = feed.outputs(index, in_float=True)
        room -= size_of(outputs)
        if wanted and (room < 0 or not feed.is_waiting(index)):
            break
        wanted |= {index: outputs} if outputs else {}
    return wanted
