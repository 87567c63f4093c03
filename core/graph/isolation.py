"""Keeps the caller's model and random state out of reach."""

import contextlib
import copy
import ctypes
import logging
import platform
import threading
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn

from core._torch import Conv, comes_from
from core.errors import ConfigError
from core.graph.closures import Rebinder
from core.graph.devices import cpu_by_default, note_moved, twins_on_cpu
from core.graph.foreign import refuse_brevitas
from core.graph.inputs import unwrap
from core.graph.randomness import kept_random_state
from core.kernels.precision import exact_products
from core.quant.distributed import require_whole
from core.tensor.nesting import leaves
from core.tensor.quant_tensor import exact, is_quant_tensor

_Module = TypeVar("_Module", bound=nn.Module)
_LARGE = 1 << 20  # bytes
_turn = threading.RLock()


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Keeps the random states, and sets aside the caller's default device and its gradient and precision modes.

    Threads take turns, since torch's exporter and the flags that tracing sets serve the whole process.
    """
    with _turn, kept_random_state(), cpu_by_default(), torch.inference_mode(False), torch.no_grad():  # noqa: SIM117
        with exact_products("cpu"):
            yield


@contextlib.contextmanager
def quiet(*loggers: str) -> Iterator[None]:
    """Holds back torch's notes on its own internals, on which a user cannot act."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        for logger in map(logging.getLogger, loggers):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield


def eval_copy(model: nn.Module, shares_weights: bool = False) -> nn.Module:
    """A deep copy on the CPU, in eval mode."""
    result = copy_of(model, shares_weights, on_cpu=True)
    result.eval()
    return result


@contextlib.contextmanager
def discarding(copied: nn.Module) -> Iterator[None]:
    """Frees a copy's parameters on exit. Its graphs hold it in cycles, which would wait for the garbage collector."""
    try:
        yield
    finally:
        for parameter in copied.parameters():
            if type(parameter) is nn.Parameter:
                parameter.data = torch.empty(0, dtype=parameter.dtype)


def has_own_code(model: nn.Module) -> bool:
    """Whether a call runs anything but a recorded graph, the core's layers and torch's."""
    hooked = (each._forward_hooks or each._forward_pre_hooks or "forward" in vars(each) for each in model.modules())
    ours = (comes_from(type(each), "core", "torch.nn") or "_origins" in vars(each) for each in model.modules())
    return any(hooked) or not all(ours)


@contextlib.contextmanager
def unshared(layer: nn.Module | None) -> Iterator[None]:
    """Gives a copied layer weights of its own. Afterwards, those that have not changed are shared again."""
    before = [(x, x.data) for x in layer.parameters(False)] if isinstance(layer, nn.Linear | Conv) else []
    for parameter, data in before:
        parameter.data = data.clone()
    yield
    for parameter, data in before:
        parameter.data = data if torch.equal(parameter, data) else parameter.data
    if sum(data.nbytes for _, data in before) > _LARGE:
        release_memory()


def release_memory() -> None:
    """glibc keeps the gaps that large tensors leave, and seldom fits another into them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def copy_of(model: nn.Module, shares_weights: bool = False, on_cpu: bool = False) -> nn.Module:
    """A deep copy that shares nothing with the model, not even through a closure.

    With `shares_weights`, its convolutions and linear layers share the memory of theirs. That is only for a model that
    the core has made or copied itself, or that has no code of its own.
    """
    model = unwrap(model)
    require_whole(model)
    refuse_brevitas(model)
    held = [leaf for module in model.modules() for leaf in leaves(vars(module))]
    # `deepcopy` refuses tensors with a history, such as a pruned weight or an activation kept for a loss.
    tensors = [*map(exact, held), *[leaf.scale for leaf in held if is_quant_tensor(leaf)]]
    memo: dict[int, Any] = {id(x): x.detach().clone() for x in tensors if isinstance(x, Tensor) and not x.is_leaf}
    if shares_weights:
        memo |= {id(x): nn.Parameter(x.data, x.requires_grad) for x in _read_only_weights(model)}
    moved = twins_on_cpu([*held, *leaves([vars(x) for x in held if _is_record(x)])]) if on_cpu else {}
    memo |= moved
    functions = Rebinder(held, memo)
    try:
        with torch.inference_mode(False):
            result = copy.deepcopy(model, memo)
            _rebind_scripts(model, result, memo)
    except Exception as error:
        remedy = "Delete attributes that `copy.deepcopy` refuses, such as open files and locks, from the model."
        raise ConfigError(f"the model cannot be copied: {error}", remedy, type(model).__name__) from error
    functions.finish()
    if on_cpu:
        nn.Module.cpu(result)  # not a subclass's own, which may note the device
    if moved:
        note_moved(result)
    return result


def _is_record(value: Any) -> bool:
    """Whether it is a plain object, such as a dataclass, that may hold tensors."""
    return hasattr(value, "__dict__") and not (callable(value) or isinstance(value, Tensor | ModuleType))


def _read_only_weights(model: nn.Module) -> list[nn.Parameter]:
    """Those that only convolutions and linear layers hold, and that a traced model's own code cannot change."""
    nodes = model.graph.find_nodes(op="get_attr") if isinstance(model, fx.GraphModule) else []
    read = {node.target for node in nodes}
    exposed = {id(x) for name, x in model.named_parameters(remove_duplicate=False) if name in read}
    others = [each for each in model.modules() if not isinstance(each, nn.Linear | Conv)]
    exposed |= {id(x) for each in others for x in each.parameters(False)}
    return [x for x in model.parameters() if type(x) is nn.Parameter and id(x) not in exposed]


def _rebind_scripts(model: nn.Module, twin: nn.Module, memo: dict[int, Any]) -> None:
    """A copied ScriptModule holds clones, which are neither tied to the rest nor trainable."""
    for module, copied in zip(model.modules(), twin.modules(), strict=False):
        if isinstance(module, torch.jit.ScriptModule):
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None:
                    setattr(copied, name, copy.deepcopy(tensor, memo))


@contextlib.contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Each submodule gets its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, training in modes:
            module.training = training


def bare(layer: _Module) -> _Module:
    """A shallow copy without forward hooks, whose own attributes and children can be replaced freely."""
    result = object.__new__(type(layer))
    for name, value in vars(layer).items():
        is_hooks = name.startswith("_forward_") and isinstance(value, dict)
        vars(result)[name] = OrderedDict() if is_hooks else copy.copy(value) if isinstance(value, dict) else value
    return result
