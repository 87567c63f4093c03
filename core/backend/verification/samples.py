"""The inputs on which an export is verified."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from core.backend.verification.domains import Domain, Use, domains_of
from core.graph.inputs import Inputs
from core.graph.recording.replay import uniform_like
from core.graph.sites.preparation import Prepared

_VALUES_PER_BATCH = 1 << 17
_SAMPLES = range(2, 33)  # in each kind of batch
_MAX_DRAWS = 4
LOOPED_SAMPLES = 8  # of each kind, where the executor takes one at a time


def example_batch(prepared: Prepared) -> Inputs:
    example = prepared.example.inputs
    return example.take(min(example.batch_size, LOOPED_SAMPLES)) if prepared.looped else example


def describe_samples(prepared: Prepared) -> str:
    is_cut = example_batch(prepared).batch_size < prepared.example.inputs.batch_size
    drawn = "seeded random inputs that span its range and that of the scales"
    drawn += f", also at {len(prepared.free.examples)} other sizes" if prepared.free.examples else ""
    return f"{'the start of ' if is_cut else ''}{prepared.example.origin}, and {drawn}"


def drawn_batches(prepared: Prepared, batched: Sequence[bool]) -> Iterator[list[Inputs]]:
    """Seeded batches of three kinds, of 2 to 32 samples each: as many as hold about 131,000 values.

    Each comes with a substitute, for a model that refuses it or gives NaN: one within the example's ranges.
    """
    example = prepared.example.inputs
    per_sample = max(sum(x.numel() for x in example.tensors) // example.batch_size, 1)
    wanted = min(max(_VALUES_PER_BATCH // per_sample, _SAMPLES[0]), _SAMPLES[-1])
    wanted = min(wanted, LOOPED_SAMPLES) if prepared.looped else wanted
    like = example.take(wanted) if any(batched) or prepared.looped else example
    rounds = [(like, kind) for kind in range(3)] * min(max(wanted // like.batch_size, 1), _MAX_DRAWS)
    resized = [each.take(2, batched=example.batched) if any(batched) else each for each in prepared.free.examples]
    domains, generator = domains_of(prepared), torch.Generator().manual_seed(2)
    for like, kind in (*rounds, *zip(resized, itertools.cycle(range(3)))):
        parts = list(zip(like.tensors, domains, strict=True))
        drawn = [_DRAWS[domain.use](kind, x, domain, generator) for x, domain in parts]
        tame = [_tame(new, x, domain, generator) for new, (x, domain) in zip(drawn, parts, strict=True)]
        yield [like.replace(drawn), like.replace(tame), *[like] * (like in resized)]


def _tame(drawn: Tensor, like: Tensor, domain: Domain, generator: torch.Generator) -> Tensor:
    if domain.grid is not None:
        return drawn
    return uniform_like(like, *domain.usual, generator) if domain.use is Use.VALUES else like


def _values(kind: int, like: Tensor, domain: Domain, generator: torch.Generator) -> Tensor:
    """Over the example's range, that of the input's quantizer and a little beyond, and on that quantizer's ties.

    Without such a quantizer, the second kind spans the widest range, and the third lies halfway between the two.
    """
    grid = domain.grid
    if grid is None or kind == 0:
        usual, widest = (uniform_like(like, *bounds, generator) for bounds in (domain.usual, domain.widest))
        if grid is not None and like.dim():  # no other kind goes far past the quantizer's range
            usual[1::2] = widest[1::2]
        return (usual, widest, widest.sign() * (usual * widest).abs().sqrt())[kind]
    scale = grid.scale.detach().amax()
    low, high = grid.step_range
    margin = 1 + (high - low) / 32
    steps = uniform_like(like, low - margin, high + margin, generator)
    return (steps if kind == 1 else torch.round(steps * 2) / 2) * scale


def _indices(kind: int, like: Tensor, domain: Domain, generator: torch.Generator) -> Tensor:
    """Over the example's range; over all that is valid, from 1 as lengths are; and that with zeros for padding."""
    low, high = domain.widest
    bounds = (domain.usual, (min(max(low, 1), high) if low >= 0 else low, high), (low, high))[kind]
    drawn = uniform_like(like, *bounds, generator)
    return drawn.masked_fill(_padding(1, like, generator), 0) if kind == 2 and like.dim() > 1 else drawn


def _mask(kind: int, like: Tensor, domain: Domain, generator: torch.Generator) -> Tensor:
    """Padding gets the value that is rarer in the example, since either may mean it."""
    return like.masked_fill(_padding(kind, like, generator), bool(like.float().mean() < 0.5))


def _additive_mask(kind: int, like: Tensor, domain: Domain, generator: torch.Generator) -> Tensor:
    lowest = min(float(like.min()), domain.widest[0])
    return like.masked_fill(_padding(kind, like, generator), lowest if lowest <= -10 else -torch.inf)


def _padding(kind: int, like: Tensor, generator: torch.Generator) -> Tensor:
    """Along the last dimension: at its end, at its start, or anywhere and in the whole of one sample."""
    if kind == 2 or like.dim() < 2:
        padding = torch.rand(like.shape, generator=generator) < 0.4
        if like.dim() > 1 and len(like) > 1:
            padding[-1] = True
        return padding
    size = like.shape[-1]
    lengths = torch.randint(1, max(size, 2), (len(like), *[1] * (like.dim() - 1)), generator=generator)
    padding = torch.arange(size) >= lengths
    return padding.flip(-1) if kind else padding


_DRAWS = {Use.VALUES: _values, Use.INDICES: _indices, Use.MASK: _mask, Use.ADDITIVE_MASK: _additive_mask}
