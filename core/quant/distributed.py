"""Gives the ranks of a distributed run the same scales."""

import contextlib
import inspect
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from core._torch import fsdp_parameters, fsdp_state
from core.errors import ConfigError

Summary = tuple[Tensor, Tensor | None]  # rows of values, and how many each stands for


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def is_sharded(module: object) -> bool:
    """Whether `fully_shard` was applied to this module."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def groups_of(module: Any) -> list[Any]:
    """The process groups among which a module's wrapper shares the data. With several, they are a mesh's dimensions."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return [module.process_group]
    for each in filter(is_sharded, module.modules()) if is_sharded(module) else ():
        if (parameters := fsdp_parameters(fsdp_state(each)())) is not None:
            return list(parameters.mesh_info.mesh.get_all_groups())
    return []


def groups_within(model: nn.Module) -> list[Any]:
    """The process groups of the model's wrapper, or else the group of all ranks."""
    return next(filter(None, map(groups_of, model.modules())), [dist.group.WORLD]) if is_distributed() else []


@contextlib.contextmanager
def resharding(model: nn.Module) -> Iterator[None]:
    """Without a backward pass, FSDP leaves copies in the place of some parameters, and a change to those is lost."""
    sharded: list[Any] = [module for module in model.modules() if is_sharded(module)]
    try:
        for module in sharded:
            module.reshard()
        yield
    finally:
        for module in sharded:
            module.reshard()


def require_whole(model: nn.Module) -> None:
    if any(map(is_sharded, model.modules())):
        remedy = "Gather them with `get_model_state_dict` and `full_state_dict=True`, and load that into a plain model."
        raise ConfigError("its parameters are sharded by FSDP.", remedy, type(model).__name__)


def running_groups() -> list[Any]:
    """The process groups of the DDP or FSDP wrapper that is running. Without one, the ranks may not be in step."""
    frame = inspect.currentframe() if is_distributed() else None
    while frame is not None:
        # No private name is matched: FSDP's own frames, as around a registered method, are known by their package.
        is_fsdps = frame.f_globals.get("__name__", "").startswith("torch.distributed.")
        is_call = is_fsdps or frame.f_code.co_name in ("forward", nn.Module.__call__.__name__)
        if is_call and (groups := groups_of(frame.f_locals.get("self"))):
            return groups
        frame = frame.f_back
    return []


def mean_fit(fit: tuple[Tensor, Tensor], has_values: bool, groups: Sequence[Any]) -> tuple[Tensor, Tensor, Any]:
    """The mean scale and zero point of the ranks that saw a range, and 1 if any rank saw values, else 0."""
    scale, zero_point = fit[0].float(), fit[1].float()
    if not groups:
        return scale, zero_point, float(has_values)
    counts = (scale > 0).float()
    totals = torch.stack([scale, zero_point * counts, counts, torch.full_like(scale, has_values)])
    for group in groups:
        dist.all_reduce(totals, group=group)
    scale, zero_point = totals[:2] / totals[2].clamp(min=1)
    return scale, zero_point, totals[3, 0].clamp(max=1)


def gathered(value: Any, groups: Sequence[Any]) -> list[Any]:
    """Every rank's value, in the same order on each."""
    values = [value]
    for group in groups:
        parts: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(parts, values, group)
        values = [each for part in parts for each in part]
    return values


def pooled(summary: Summary | None, groups: Sequence[Any], device: torch.device) -> Summary | None:
    """One summary of all that the ranks saw."""
    if not groups:
        return summary
    sent = summary and tuple(None if x is None else x.numpy(force=True) for x in summary)
    parts: list[Any]
    parts = [[x if x is None else torch.tensor(x) for x in part] for part in gathered(sent, groups) if part is not None]
    if not parts:
        return None
    rows = torch.cat([values for values, _ in parts], 1).to(device)
    if all(counts is None for _, counts in parts):
        return rows, None
    return rows, torch.cat([torch.ones_like(x) if counts is None else counts for x, counts in parts], 1).to(device)
