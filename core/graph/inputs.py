"""A model's arguments and results as flat, named lists of tensors."""

import inspect
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor, nn

from core._torch import comes_from, compiled_model, pytree
from core.errors import ConfigError
from core.graph.devices import redirected
from core.graph.foreign import FROM_ONNX, is_onnx
from core.tensor.quant_tensor import is_quant_tensor, plain


@attrs.frozen(eq=False)
class Tree:
    """Nested containers, apart from the tensors in them, which are named after their place."""

    names: tuple[str, ...]
    _leaves: tuple[Any, ...]  # `Tensor`, the class, stands where a tensor was
    _spec: Any

    @classmethod
    def split(cls, value: Any, stem: str = "", taken: Iterable[str] = ()) -> tuple["Tree", list[Tensor]]:
        """Names start with `stem` unless a key gives one, and avoid those `taken`."""
        found, spec = pytree.tree_flatten_with_path(value, is_leaf=is_quant_tensor)
        items = [(path, _from_numpy(leaf) if isinstance(leaf, np.ndarray) else plain(leaf)) for path, leaf in found]
        used, names = set(taken), []
        for path, leaf in items:
            if isinstance(leaf, Tensor):
                words = [re.sub(r"^[\[.]'?|'?\]$", "", str(key)) for key in path]
                name = "_".join(words if words and not words[0].isdigit() else [stem, *words])
                names.append(unique(name, used))
        leaves = tuple(Tensor if isinstance(leaf, Tensor) else leaf for _, leaf in items)
        return cls(tuple(names), leaves, spec), [leaf for _, leaf in items if isinstance(leaf, Tensor)]

    @property
    def constants(self) -> list[Any]:
        """The leaves that are not tensors."""
        return [leaf for leaf in self._leaves if leaf is not Tensor]

    def join(self, tensors: Sequence[Any]) -> Any:
        remaining = iter(tensors)
        return self._spec.unflatten([next(remaining) if leaf is Tensor else leaf for leaf in self._leaves])


@attrs.frozen(eq=False)
class Inputs:
    """One call's arguments, in the order of `forward`'s parameters."""

    tree: Tree
    tensors: Sequence[Tensor]
    signature: inspect.Signature

    @classmethod
    def bind(cls, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Inputs":
        signature = inspect.signature(unwrap(model).forward)
        name = type(model).__name__
        try:
            arguments = dict(signature.bind(*args, **kwargs).arguments)
        except TypeError as error:
            names = ", ".join(signature.parameters)
            remedy = f"Pass a tensor, a tuple of arguments or a dict of keywords for ({names})."
            raise ConfigError(f"the input does not fit `forward`: {error}.", remedy, name) from None
        for parameter in signature.parameters.values():
            if parameter.kind is parameter.VAR_KEYWORD:
                arguments.update(arguments.pop(parameter.name, {}))
        if any(map(is_quant_tensor, pytree.tree_leaves(arguments, is_leaf=is_quant_tensor))):
            remedy = "Pass plain tensors, and let a QuantIdentity at the start of the model quantize them."
            raise ConfigError("the input holds a QuantTensor.", remedy, name)
        refuse_packed(arguments, name)
        tree, tensors = Tree.split(pytree.tree_map(lambda leaf: _as_tensor(model, leaf), arguments))
        if not tensors:
            kinds = " and ".join(dict.fromkeys(f"`{type(leaf).__name__}`" for leaf in tree.constants)) or "nothing"
            remedy = "Pass the tensors that `forward` takes, after the same tokenizer or transforms as in training."
            raise ConfigError(f"the input holds no tensor, but {kinds}.", remedy, name)
        return cls(tree, [tensor.detach() for tensor in tensors], signature)

    @classmethod
    def of_example(cls, model: nn.Module, example: Any) -> "Inputs":
        """A copy, on the CPU, of the example that a verb was given."""
        inputs = cls.bind(model, *example_call(example)).to("cpu").cloned()
        if inputs.batch_size == 0:
            raise ConfigError("the example is an empty batch.", "Pass at least one sample.", type(model).__name__)
        return inputs

    def as_call(self, tensors: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments and keywords for `forward`, with `tensors` in the tensors' places."""
        arguments = self.tree.join(tensors)
        named = {name: arguments.pop(name) for name in self.signature.parameters if name in arguments}
        bound = inspect.BoundArguments(self.signature, named)
        return bound.args, {**bound.kwargs, **arguments}

    def as_example(self) -> Any:
        """The same call, as the verbs take it."""
        args, kwargs = self.as_call(self.tensors)
        return self.tree.join(self.tensors) if kwargs else args

    def replace(self, tensors: Sequence[Tensor]) -> "Inputs":
        return Inputs(self.tree, tensors, self.signature)

    def without(self, names: Collection[str]) -> "Inputs":
        """The same call, with these arguments left out."""
        arguments = {name: value for name, value in self.tree.join(self.tensors).items() if name not in names}
        return Inputs(*Tree.split(arguments), self.signature)

    def to(self, device: torch.device | str) -> "Inputs":
        return self.replace([tensor.to(device) for tensor in self.tensors])

    def cloned(self) -> "Inputs":
        """For a model that may change its inputs in place."""
        return self.replace([tensor.clone(memory_format=torch.contiguous_format) for tensor in self.tensors])

    @property
    def batch_size(self) -> int:
        """The first dimension of the first tensor that has one."""
        return next((len(tensor) for tensor in self.tensors if tensor.dim()), 1)

    @property
    def batched(self) -> list[bool]:
        """Which tensors have the batch as their first dimension."""
        return [tensor.dim() > 0 and len(tensor) == self.batch_size for tensor in self.tensors]

    @property
    def batch_dims(self) -> tuple[tuple[int, int], ...]:
        """Those dimensions, each as the index of its tensor and 0."""
        return tuple((index, 0) for index, flag in enumerate(self.batched) if flag)

    def take(self, size: int, start: int = 0, batched: Sequence[bool] | None = None) -> "Inputs":
        """`size` samples from `start` on, beginning again when they run out."""
        pairs = zip(self.tensors, batched or self.batched, strict=True)
        return self.replace(
            [x[torch.arange(start, start + size, device=x.device) % len(x)] if flag else x for x, flag in pairs]
        )

    def call(self, model: Callable[..., Any]) -> Any:
        args, kwargs = self.as_call(self.tensors)
        with redirected(getattr(model, "__self__", model)):
            return model(*args, **kwargs)


def _from_numpy(array: np.ndarray) -> Tensor:
    """A copy. torch itself takes neither negative strides nor a foreign byte order."""
    if array.dtype.kind not in "biufc":
        remedy = "Pass an array of numbers, with all its rows of one length."
        raise ConfigError(f"the input is a numpy array of type {array.dtype}.", remedy)
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))


def float_type(model: nn.Module) -> torch.dtype:
    """That of the model's first weight."""
    return next((x.dtype for x in model.parameters() if x.is_floating_point()), torch.float32)


def _as_tensor(model: nn.Module, leaf: Any) -> Any:
    """An array or a data frame as a tensor. float64, which numpy gives unasked, becomes the model's type."""
    if isinstance(leaf, Tensor | np.generic) or not hasattr(leaf, "__array__"):
        return leaf
    tensor = _from_numpy(np.asarray(leaf))
    return tensor.to(float_type(model)) if tensor.dtype == torch.float64 else tensor


def example_call(example: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """The arguments and keywords that an example stands for: a tensor, a tuple of arguments or a dict of keywords."""
    if isinstance(example, Mapping):
        return (), example
    return example if isinstance(example, tuple | list) else (example,), {}


def unique(name: str, used: set[str]) -> str:
    """`name`, numbered if it is among `used`, to which the result is added."""
    result, number = name, 1
    while result in used:
        number += 1
        result = f"{name}_{number}"
    used.add(result)
    return result


def refuse_packed(value: Any, name: str) -> None:
    """It is a tuple, whose lengths would be taken for inputs or labels."""

    def is_packed(x: Any) -> bool:
        return isinstance(x, nn.utils.rnn.PackedSequence)

    if any(map(is_packed, pytree.tree_leaves(value, is_leaf=is_packed))):
        raise ConfigError("the input holds a PackedSequence.", "Pass the padded batch, or pack it in `forward`.", name)


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside a data-parallel or `torch.compile` wrapper."""
    if is_onnx(model):
        raise ConfigError("the model is an ONNX file.", FROM_ONNX)
    if not isinstance(model, nn.Module):
        raise ConfigError(f"the model is a {type(model).__name__}.", "Pass a `torch.nn.Module` as the first argument.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    return unwrap(compiled_model(model)) if comes_from(type(model), "torch._dynamo") else model
