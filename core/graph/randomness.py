"""Keeps the core's runs of a model apart from the random streams of the caller, and of its other threads."""

import contextlib
import contextvars
import functools
import random
import re
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from core._torch import overriding, private
from core.errors import warn

# The torch functions that are watched for draws.
_MAY_DRAW = re.compile(
    "rand|drop|bernoulli|normal_?$|uniform|nomial|poisson|exponential|geometric|cauchy|rrelu|gumbel|gamma|dirichlet"
    "|fractional|attention|lstm|gru|rnn"
)
_generator: contextvars.ContextVar[torch.Generator | None] = contextvars.ContextVar("generator", default=None)


def is_alone() -> bool:
    """Whether no other thread could be drawing random numbers. tqdm's monitor draws none."""
    return sum(not type(each).__module__.startswith("tqdm") for each in threading.enumerate()) == 1


@contextlib.contextmanager
def kept_random_state() -> Iterator[None]:
    """Undoes any draw from torch, Python and numpy, unless it may be another thread's, whose stream would repeat."""
    was_alone, states = is_alone(), (torch.get_rng_state(), random.getstate(), np.random.get_state())
    try:
        yield
    finally:
        if was_alone and is_alone():
            torch.set_rng_state(states[0])
            random.setstate(states[1])
            np.random.set_state(states[2])


def never_rewound() -> contextlib.AbstractContextManager[Any]:
    """Stops torch's exporter from putting the generator back afterwards, which would repeat another thread's draws."""
    if private("rng_keeper"):
        return overriding("rng_keeper", contextlib.nullcontext)
    if not is_alone():
        warn("this release of torch may rewind other threads' random numbers.", "Export in a process of its own.")
    return contextlib.nullcontext()


@contextlib.contextmanager
def same_draws(model: nn.Module) -> Iterator[None]:
    """Each run inside it gets the same random numbers, from a generator of its own. Use it in `kept_random_state`.

    Draws in TorchScript and in native extensions are out of sight. They need torch's own generator to be seeded.
    """
    token = _generator.set(torch.Generator().manual_seed(0))
    is_scripted = any(isinstance(getattr(each, "script", each), torch.jit.ScriptModule) for each in model.modules())
    seeds = is_scripted or is_alone()
    try:
        with torch.random.fork_rng(devices=[], enabled=seeds), _Watch():
            if seeds:
                torch.default_generator.manual_seed(0)
            yield
    finally:
        _generator.reset(token)


def draws_so_far() -> list[bytes]:
    """A value that changes whenever this thread draws from torch."""
    generators = [_generator.get(), torch.default_generator if is_alone() else None]
    return [each.get_state().numpy().tobytes() for each in generators if each is not None]


class _Watch(TorchFunctionMode):
    """Like any mode, it also turns off the fast path of torch's attention, whose last bits no recording has."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _redirecting()() if _MAY_DRAW.search(getattr(func, "__name__", "")) else contextlib.nullcontext():
            return func(*args, **(kwargs or {}))


@functools.cache
def _redirecting() -> Any:
    """The dispatch mode that hands the generator to each operator that draws."""
    base: Any = private("TorchDispatchMode") or private("TorchDispatchMode")()

    class Redirect(base):  # type: ignore[misc]
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # which would import it

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            if torch.Tag.nondeterministic_seeded in func.tags and kwargs.get("generator") is None:
                with contextlib.suppress(RuntimeError):  # it takes no generator
                    return func.overloadpacket(*args, **kwargs | {"generator": _generator.get()})
            return func(*args, **kwargs)

    return Redirect
