"""Keeps products in true float32, and float64 away from devices that lack it."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

NO_FLOAT64 = {"mps"}  # Apple's GPUs
_backends: Any = torch.backends
# By device: the switches that let a product round its factors to TF32 or bfloat16. cuDNN's is on by default.
SWITCHES: dict[str, tuple[Any, ...]] = {
    "cuda": (_backends.cuda.matmul, _backends.cudnn.conv),
    "cpu": (_backends.mkldnn.matmul, _backends.mkldnn.conv),
}
_EXACT = ("ieee", "none")
_lock, _users, _before = threading.Lock(), dict[str, int](), dict[str, list[str]]()


def widest_dtype(x: Tensor) -> torch.dtype:
    return torch.float32 if x.device.type in NO_FLOAT64 else torch.float64


def in_float64(x: Tensor) -> Tensor:
    """On the CPU, if its own device lacks the type."""
    return (x.cpu() if x.device.type in NO_FLOAT64 else x).double()


def rounds_products(device: str) -> bool:
    """Whether products need `exact_products`. Compiled code cannot switch, and follows the user's settings."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return bool(_users.get(device)) or any(each.fp32_precision not in _EXACT for each in SWITCHES.get(device, ()))


def exact_products(device: str) -> contextlib.AbstractContextManager[Any]:
    """Sets autocast and TF32 aside. With either, the next quantizer would give other codes than the hardware's."""
    # torch 2.9 cannot compile the question whether a device has autocast.
    has_autocast = device in ("cpu", "cuda") or (device != "meta" and torch.amp.is_autocast_available(device))
    is_cast = has_autocast and torch.is_autocast_enabled(device)
    no_autocast: Any = torch.autocast(device, enabled=False) if is_cast else contextlib.nullcontext()
    return _switched_off(device, no_autocast) if rounds_products(device) else no_autocast


@contextlib.contextmanager
def _switched_off(device: str, inner: contextlib.AbstractContextManager[Any]) -> Iterator[None]:
    """The switches serve the whole process, so the first thread to come sets them and the last to go resets them."""
    switches = SWITCHES[device]
    with _lock:
        _users[device] = _users.get(device, 0) + 1
        if _users[device] == 1:
            _before[device] = [each.fp32_precision for each in switches]
            for each in switches:
                each.fp32_precision = "ieee"
    try:
        with inner:
            yield
    finally:
        with _lock:
            for each, setting in zip(switches, _before[device], strict=True) if _users[device] == 1 else ():
                each.fp32_precision = "none"  # which follows the switch for all backends, as it may have done before
                if each.fp32_precision != setting:
                    each.fp32_precision = setting
            _users[device] -= 1
