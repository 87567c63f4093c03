"""Shares a loop, which releases the GIL, among torch's number of threads.

After each operator, torch's OpenMP threads spin for a while on every core, and any other pool would compete with them.
So the loops run on those very threads. Where that cannot be, as after a fork, they run on Python's. numba's own pools
are either not safe after a fork or not safe from several threads.
"""

import contextlib
import ctypes
import operator
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch

from core._torch import private

GRAIN = 1 << 16  # values; with fewer, another thread costs more than it saves
_MOST_THREADS = 256
_Task = ctypes.CFUNCTYPE(None, ctypes.py_object)


_call = _Task(operator.call)


def _torchs_openmp() -> Any:
    try:
        parallel = ctypes.CDLL(private("library") or None).GOMP_parallel
    except (AttributeError, OSError, TypeError):
        return None
    parallel.argtypes, parallel.restype = (_Task, ctypes.py_object, ctypes.c_uint, ctypes.c_uint), None
    return parallel


def _new_pool() -> ThreadPoolExecutor:
    """It starts its threads when they are first needed."""
    return ThreadPoolExecutor(_MOST_THREADS, thread_name_prefix="core-quant")


def _forget_threads() -> None:
    """A forked process has none of its parent's threads, and OpenMP would wait for them."""
    global _openmp, _pool
    _openmp, _pool = None, _new_pool()


_openmp, _pool = _torchs_openmp(), _new_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)


def spread(loop: Callable[..., Any], count: int, *arguments: Any) -> list[Any]:
    """The results of `loop(start, stop, *arguments)` over parts of `range(count)`, in order."""
    if count < 2 * GRAIN or (threads := torch.get_num_threads()) == 1:
        return [loop(0, count, *arguments)]
    if not getattr(loop, "signatures", True):  # it is compiled here, where Ctrl-C and errors work as usual
        loop(0, 0, *arguments)
    parts = min(threads, count // GRAIN)
    left, results, errors = iter(range(parts)), {}, []

    def work() -> None:
        try:
            for part in left:
                results[part] = loop(count * part // parts, count * (part + 1) // parts, *arguments)
        except BaseException as error:
            errors.append(error)

    if _openmp is None:
        _on_pythons_threads(work, parts)
    else:
        _openmp(_call, work, threads, 0)  # a smaller team would make OpenMP end its other threads
    if errors:
        raise errors[0]
    return [results[part] for part in range(parts)]


def _on_pythons_threads(work: Callable[[], None], count: int) -> None:
    futures: list[Future[None]] = []
    try:
        with contextlib.suppress(RuntimeError):  # the interpreter is shutting down
            futures.extend(_pool.submit(work) for _ in range(count - 1))
        work()
    finally:
        _finish(futures)


def _finish(futures: list[Future[None]]) -> None:
    """Also after Ctrl-C: the loops hold addresses, and the tensors must outlive them."""
    try:
        wait(futures)
    except BaseException:
        _finish(futures)
        raise
