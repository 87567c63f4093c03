"""torch's private names. If a release of torch renames one, `import core` still works, and what needs the name says so.

Other modules use only the private members of `nn.Module` that `MODULE_MEMBERS` lists.
"""

import contextlib
import pkgutil
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from core.errors import UnsupportedError, warn

NAMES = {
    "pytree": "torch.utils._pytree",
    "has_global_hooks": "torch.nn.modules.module:_has_any_global_hook",
    "has_storage": "torch._C:_has_storage",
    "dispatch_modes": "torch._C:_len_torch_dispatch_stack",
    "in_functorch": "torch._C:_are_functorch_transforms_active",
    "backward_task": "torch._C:_current_graph_task_id",
    "library": "torch._C:__file__",
    "is_compiling": "torch.compiler:_is_compiling_flag",
    "is_exporting": "torch.onnx._internal.exporter._flags:_is_onnx_exporting",
    "onnx_registry": "torch.onnx._internal.exporter._registration:ONNXRegistry.from_torchlib",
    "list_operators": "torch._export.utils:_materialize_cpp_cia_ops",
    "rng_keeper": "torch._functorch.aot_autograd:preserve_rng_state",
    "no_function_modes": "torch._C:DisableTorchFunction",
    "set_grad_enabled": "torch._C:_set_grad_enabled",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "untraced": "torch.fx.experimental.proxy_tensor:disable_proxy_modes_tracing",
}
MODULE_MEMBERS = (
    *("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "_apply"),
    *("_load_from_state_dict", "_save_to_state_dict", "_backward_hooks", "_backward_pre_hooks"),
    *("_forward_hooks", "_forward_pre_hooks", "_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs"),
)
_REMEDY = "Upgrade core-quant, or install a release of torch that its README lists."


def _lacks(name: str) -> str:
    return f"torch {torch.__version__} has no `{name}`"


class Missing:
    """Stands in for a private name that torch lacks. It is false, and raises when it is used."""

    def __init__(self, path: str) -> None:
        self.path = path

    def __bool__(self) -> bool:
        return False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise UnsupportedError(f"{_lacks(self.path)}, which this step needs.", _REMEDY)

    def __getattr__(self, name: str) -> Any:
        return self()


def private(name: str) -> Any:
    """The object that `NAMES` lists under this name, or a `Missing`."""
    try:
        return pkgutil.resolve_name(NAMES[name])
    except (ImportError, AttributeError):
        return Missing(NAMES[name])


def _query(name: str, safe_answer: Any, consequence: str = "training takes a slower path") -> Callable[..., Any]:
    """The function of this name, or else one that warns and gives `safe_answer`."""

    def stand_in(*args: Any) -> Any:
        warn(f"{_lacks(NAMES[name])}, so {consequence}.", _REMEDY)
        return safe_answer

    return private(name) or stand_in


@contextlib.contextmanager
def overriding(name: str, value: Any) -> Iterator[None]:
    """Sets a private name for a while."""
    if isinstance(found := private(name), Missing):
        found()
    *path, attribute = NAMES[name].replace(":", ".").split(".")
    owner = pkgutil.resolve_name(".".join(path))
    before = vars(owner)[attribute]
    setattr(owner, attribute, value)
    try:
        yield
    finally:
        setattr(owner, attribute, before)


def _reader(name: str) -> Callable[[Any], Any]:
    """A function that reads this private attribute of one of torch's objects."""

    def read(owner: Any) -> Any:
        found = getattr(owner, name, Missing)
        return Missing(name)() if found is Missing else found

    return read


pytree, set_grad_enabled = private("pytree"), private("set_grad_enabled")
has_global_hooks = _query("has_global_hooks", True)
has_storage = _query("has_storage", False)
dispatch_modes = _query("dispatch_modes", 1)
in_functorch = _query("in_functorch", True)
backward_task = _query("backward_task", -1, "a scale's warm-up counts a checkpointed call twice")

version_of, base_of, storage_id = _reader("_version"), _reader("_base"), _reader("_cdata")
function_of_context, is_erased, compiled_model = _reader("_forward_cls"), _reader("_erased"), _reader("_orig_mod")
conv_forward, conv_pads = _reader("_conv_forward"), _reader("_reversed_padding_repeated_twice")
padding_finder = _reader("_output_padding")
fsdp_state, fsdp_parameters = _reader("_get_fsdp_state"), _reader("_fsdp_param_group")

if TYPE_CHECKING:
    BatchNorm = nn.modules.batchnorm._BatchNorm
    Conv = nn.modules.conv._ConvNd
else:  # found through their public subclasses
    BatchNorm, Conv = nn.BatchNorm2d.__base__, nn.Conv2d.__base__

for _name in sorted(set(MODULE_MEMBERS) - set(dir(nn.Module()))):
    warn(f"{_lacks(f'nn.Module.{_name}')}, so checkpoints, hooks and casts may go wrong.", _REMEDY)


def comes_from(thing: Any, *packages: str) -> bool:
    """Whether a class or a function, or an instance's class, is defined in one of these packages."""
    return f"{getattr(thing, '__module__', '')}.".startswith(tuple(f"{name}." for name in packages))


def is_plain_layer(layer: Any) -> bool:
    """Whether it is one of torch's layers without parameters, which are thin calls of functions."""
    return comes_from(type(layer), "torch.nn") and next(layer.parameters(), None) is None
