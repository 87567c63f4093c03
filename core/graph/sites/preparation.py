"""From the caller's model to the sites of a traced copy."""

import os
from typing import Any

import attrs
import torch
from torch import fx, nn

from core.errors import ConfigError, CoreError, NotCalibratedError, UnsupportedError
from core.graph.inputs import Inputs, unwrap
from core.graph.isolation import eval_copy, has_own_code
from core.graph.recording.execution import prune
from core.graph.recording.replay import checked_trace
from core.graph.recording.trace import Trace, record
from core.graph.sites.examples import Example, find_example
from core.graph.sites.free_sizes import FreeSizes, free_sizes, named_axes
from core.graph.sites.site import Site, find_sites
from core.quant.base import Quantizer, not_calibrated
from core.quant.provisional import provisional_scales


@attrs.frozen(eq=False)
class Prepared:
    trace: Trace
    sites: dict[fx.Node, Site]
    example: Example
    batch_obstacle: str | None  # why the graph holds at the example's batch size alone
    looped: bool = False  # whether the trace takes one sample, and a batch such as the example is run in a loop
    free: FreeSizes = attrs.field(factory=FreeSizes)

    def with_free_sizes(self, asked: Any, handled: Any, dynamic_batch: bool) -> "Prepared":
        """`asked` is the option `dynamic_axes`."""
        axes = named_axes(asked, self.trace, dynamic_batch and self.batch_obstacle is None)
        if not any(axes):
            return self
        free = free_sizes(self.trace, axes, handled)
        for node, site in self.sites.items():
            site.has_free_sizes = any(source in free.moving for source in node.all_input_nodes)
        return attrs.evolve(self, free=free)

    def pieces(self, inputs: Inputs) -> list[Inputs]:
        """`inputs` as the file takes them."""
        if not self.looped:
            return [inputs]
        return [inputs.take(1, start, self.example.inputs.batched) for start in range(inputs.batch_size)]


def copy_with_example(model: nn.Module, example: Any, may_share: bool = True) -> tuple[nn.Module, Example]:
    """With `may_share`, the copy is not kept, so it needs no weights of its own if no foreign code can change them."""
    copy = eval_copy(model, may_share and not has_own_code(unwrap(model)))
    if isinstance(example, str | os.PathLike):
        raise ConfigError("the example is a path.", f"Pass it as `path={str(example)!r}`.", type(copy).__name__)
    if example is not None:
        return copy, Example(Inputs.of_example(copy, example), "the example")
    scout = eval_copy(copy, shares_weights=True)  # trying shapes overwrites hints, and sets provisional scales
    return copy, find_example(scout, lambda: provisional_scales(scout))


def described(model: nn.Module, example: Any, provisional: bool = True) -> Prepared:
    """The sites of a copy of the model, for a verb that involves no target."""
    return prepare(*copy_with_example(model, example), (), False, provisional, replayed=not provisional)


def prepare(
    model: nn.Module, example: Example, handled: Any, single: bool, provisional: bool = False, replayed: bool = True
) -> Prepared:
    """`model` is a copy. With `provisional`, scales that are not set yet are taken from the example.

    With `single`, it traces one sample. Without `replayed`, the trace is not checked, and serves only to ask handlers.
    """
    _require_float32(model, example.inputs)
    _require_numbers(model)
    if provisional:
        with provisional_scales(model):
            record(model, example.inputs, handled)
    inputs = example.inputs.take(1) if single else example.inputs
    try:
        trace, obstacle = checked_trace(model, inputs, handled) if replayed else (record(model, inputs, handled), None)
        prune(trace.graph)  # of its guards
    except CoreError as error:
        if inputs.batch_size == example.inputs.batch_size or isinstance(error, NotCalibratedError):
            raise
        note = " This target's files take one sample, so the model was run on the example's first."
        raise type(error)(error.cause + note, error.remedy, error.layer) from error
    sites, outputs = find_sites(trace)
    looped = single and obstacle is None and all(y.shape[:1] == (1,) for y in outputs)
    return Prepared(trace, sites, example if looped else attrs.evolve(example, inputs=inputs), obstacle, looped)


def require_calibration(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, Quantizer) and not module.calibrated:
            raise not_calibrated(name)


def _require_numbers(model: nn.Module) -> None:
    """A buffer may hold infinity, as a mask does."""
    broken = [name for name, parameter in model.named_parameters() if not _is_finite(parameter)]
    broken += [name for name, buffer in model.named_buffers() if buffer.isnan().any()]
    if broken:
        layer, _, tensor = broken[0].rpartition(".")
        remedy = "Training has diverged: go back to an earlier checkpoint."
        raise UnsupportedError(f"its `{tensor}` holds NaN or infinity.", remedy, layer or type(model).__name__)


def _is_finite(x: torch.Tensor) -> bool:
    return bool(x.sum().isfinite() or x.isfinite().all())  # the first is far quicker, but can overflow


def _require_float32(model: nn.Module, inputs: Inputs) -> None:
    remedy = "Pass `copy.deepcopy(model).float()` and a float32 example."
    named = [*model.named_parameters(), *zip(inputs.tree.names, inputs.tensors, strict=True)]
    for name, tensor in named:
        if tensor.is_floating_point() and tensor.dtype != torch.float32:
            raise UnsupportedError(f"it is {tensor.dtype}, and models are exported in float32.", remedy, name)
