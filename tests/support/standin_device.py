"""A stand-in accelerator named `gpu`, for a torch without one. Its tensors lie in host memory, under CUDA's rules.

Importing it changes torch for the whole process, so tests use it in a process of their own.
"""

import functools

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("gpu")
torch.autograd.set_multithreading_enabled(False)
torch.gpu.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]

DEVICE = torch.device("gpu", 0)
LACKING = set()  # the types that it refuses, as Apple's GPUs refuse float64

_aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_host_storages = {}
_TAKES_HOST_INDICES = ("index", "index_put", "index_put_", "_index_put_impl_")


def _is_on_device(x):
    return isinstance(x, torch.Tensor) and not x.is_cpu and not x.is_meta


def _device_storage(storage):
    _host_storages[storage.data_ptr()] = storage
    return torch._C._construct_storage_from_data_pointer(storage.data_ptr(), DEVICE, storage.nbytes())


def _host_storage(storage):
    return _host_storages[storage.data_ptr()] if storage.nbytes() else torch.UntypedStorage(0, device="cpu")


def _point_at(x, host):
    layout = host.storage_offset(), host.shape, host.stride()
    _aten.set_.source_Storage_storage_offset.redispatch(_CPU, x, _device_storage(host.untyped_storage()), *layout)
    return x


def _on_device(host):
    if host.dtype in LACKING:
        raise TypeError(f"the device has no {host.dtype}")
    return _point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def _on_host(x):
    layout = x.storage_offset(), x.shape, x.stride()
    return torch.empty(0, dtype=x.dtype, device="cpu").set_(_host_storage(x.untyped_storage()), *layout)


def _refuse_mixing(name, args, flat, written):
    """Only a CPU scalar, or an index, may meet a tensor of the device."""
    if any(isinstance(x, torch.Generator) and x.device.type == "cpu" for x in flat):
        raise RuntimeError(f"Expected a 'gpu' device type for generator but found 'cpu' ({name})")
    host = [x for x in flat if isinstance(x, torch.Tensor) and not _is_on_device(x) and (x.dim() or id(x) in written)]
    if name in _TAKES_HOST_INDICES and _is_on_device(args[0]):
        host = [x for x in host if x.is_floating_point()]
    if host:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found gpu:0 and cpu ({name})")


def _mapped(function, x):
    return type(x)(_mapped(function, each) for each in x) if isinstance(x, list | tuple) else function(x)


@functools.cache
def _described(op):
    """Its name, its parameters, and those of them that it writes to and that are tensors."""
    parameters = op._schema.arguments
    written = [each.name for each in parameters if each.alias_info and each.alias_info.is_write]
    tensors = {each.name for each in parameters if str(each.type) == "Tensor"}
    return op._schema.name.removeprefix("aten::"), [each.name for each in parameters], written, tensors


def _run(op, *args, **kwargs):
    name, parameters, writes, tensors = _described(op)
    given, flat, twins = dict(zip(parameters, args, strict=False)) | kwargs, [], {}
    written = {id(given.get(each)) for each in writes}
    _mapped(flat.append, list(given.values()))
    _refuse_mixing(name, args, flat, written)

    def to_host(x):
        if not _is_on_device(x):
            return torch.device("cpu") if isinstance(x, torch.device) else x
        host = _on_host(x).clone() if id(x) in written and not x.numel() else _on_host(x)  # it may be resized
        twins[id(host)] = host, x
        return host

    def to_device(y):
        return y if not isinstance(y, torch.Tensor) else twins[id(y)][1] if id(y) in twins else _on_device(y)

    hosted = [
        torch.tensor(x, device="cpu") if key in tensors and isinstance(x, int | float) else _mapped(to_host, x)
        for key, x in given.items()
    ]
    result = op(*hosted[: len(args)], **dict(zip(kwargs, hosted[len(args) :], strict=True)))
    for host, x in twins.values() if writes else ():
        if (host.shape, host.stride()) != (x.shape, x.stride()):
            _point_at(x, host)
    return _mapped(to_device, result)


def _copy(source, target, non_blocking=False):
    (_on_host(target) if _is_on_device(target) else target).copy_(_on_host(source) if _is_on_device(source) else source)
    return target


def _clone(storage, plain=torch.UntypedStorage.clone):
    return _device_storage(_host_storage(storage).clone()) if storage.device.type == "gpu" else plain(storage)


_kernels, _fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
_fallback.fallback(_run, "PrivateUse1")
_kernels.impl("_copy_from", _copy, "PrivateUse1")
_VIEWS = _aten.as_strided.default, _aten.view.default, _aten._reshape_alias.default, _aten.unfold.default
for _op in (*_VIEWS, _aten.set_.source_Storage_storage_offset):
    _kernels.impl(_op, lambda *args, op=_op: op.redispatch(_CPU, *args), "PrivateUse1")
for _name in ("convolution", "convolution_backward", "native_layer_norm", "native_group_norm"):
    _op = getattr(_aten, _name).default
    _kernels.impl(_op, lambda *args, op=_op, **kwargs: _run(op, *args, **kwargs), "PrivateUse1")
torch.UntypedStorage.clone = _clone
