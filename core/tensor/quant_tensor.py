"""A tensor together with the grid that it lies on."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import attrs
import torch
from torch import Tensor

from core._torch import pytree
from core.errors import UnsupportedError
from core.kernels.precision import in_float64
from core.tensor.grid import Grid
from core.tensor.nesting import leaves, map_leaves
from core.tensor.rules import RULES, Operand


@attrs.define(eq=False, repr=False, on_setattr=attrs.setters.NO_OP)
class QuantTensor:
    """Dequantized values, and the grid that they lie on.

    It stands in for a tensor in any torch function or method. Those whose result lies on a known grid return a
    QuantTensor; all others see `value` and return plain tensors. In-place methods are refused.

    It is no Tensor subclass, since one of those would keep a stale scale after `+=`.
    """

    # float16 and bfloat16 cannot tell all codes apart, so values are held in float32 at least and cast when read.
    _wide: Tensor = attrs.field(alias="value")
    grid: Grid
    _dtype: torch.dtype | None = attrs.field(default=None, alias="dtype")

    @property
    def value(self) -> Tensor:
        """`(codes - zero_point) * scale`, as a plain tensor that carries gradients."""
        return cast(self._wide, self.dtype)

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype or self._wide.dtype

    @property
    def scale(self) -> Tensor:
        return self.grid.scale

    @property
    def zero_point(self) -> Tensor:
        return torch.zeros_like(self.scale) if self.grid.zero_point is None else self.grid.zero_point

    @property
    def bit_width(self) -> int:
        return self.grid.bits

    @property
    def signed(self) -> bool:
        return self.grid.signed

    def codes(self) -> Tensor:
        """The integers or bit patterns, as int64. Past about 2^22, where float32 blurs them, the nearest."""
        if not torch.compiler.is_dynamo_compiling() and bool(self._wide.isnan().any()):
            raise UnsupportedError("NaN has no code.", "Find where the NaN enters the network.", "QuantTensor")
        return self._to_nearest().encode(in_float64(self._wide)).to(self._wide.device)

    @property
    def is_valid(self) -> bool:
        """Whether every value lies on the grid and within its range, to within float noise."""
        values = in_float64(self._wide.detach())
        steps, nearest = values / in_float64(self.scale.detach()), self._to_nearest().steps(values.nan_to_num())
        # Sums carry the noise of their largest terms, so the slack follows the largest value.
        largest = nearest.abs().max() if nearest.numel() else 0.0
        return bool(((steps - nearest).abs() <= 1e-3 + 8 * torch.finfo(self._wide.dtype).eps * largest).all())

    def _to_nearest(self) -> Grid:
        """The grid, for values that lie on it already, apart from float noise."""
        scale, zero_point = (x if x is None else in_float64(x) for x in (self.scale, self.grid.zero_point))
        plainly: dict[str, Any] = {"rounding": "half_even", "shift": None, "overflow": "saturate"}
        return attrs.evolve(self.grid, scale=scale, zero_point=zero_point, **plainly)  # type: ignore[arg-type]

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _dispatch(function, *args, **(kwargs or {}))

    def _method(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Every Tensor method, property and operator comes through here, where the tracer listens."""
        return _dispatch(function, self, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        member = None if name.startswith("_") else getattr(Tensor, name, None)
        if member is None:
            raise AttributeError(f"'QuantTensor' object has no attribute {name!r}")
        if inspect.isroutine(member):
            return functools.partial(self._method, member)
        return self._method(member.__get__)

    def __iter__(self) -> Iterator[Any]:
        yield from self.unbind(0)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec) if spec else repr(self)

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return f"QuantTensor({self.value}, scale={self.scale.detach()}, bits={self.bit_width}, signed={self.signed})"

    if TYPE_CHECKING:

        def __add__(self, other: Any) -> Any: ...
        def __radd__(self, other: Any) -> Any: ...
        def __getitem__(self, index: Any) -> Any: ...


def plain(x: Any) -> Any:
    """The value of a QuantTensor; anything else as it is."""
    return x.value if isinstance(x, QuantTensor) else x


def exact(x: Any) -> Any:
    """Like `plain`, but before any cast to a 16-bit type."""
    return x._wide if isinstance(x, QuantTensor) else x


def grid_of(x: object) -> Grid | None:
    return x.grid if isinstance(x, QuantTensor) else None


def is_quant_tensor(x: object) -> bool:
    return isinstance(x, QuantTensor)


def is_tensor(x: object) -> bool:
    return isinstance(x, (Tensor, QuantTensor))


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype == dtype:
        return x
    if dtype == torch.float16:  # rounding up to the next code must not turn the largest float16 into infinity
        x = x.clamp(-65504.0, 65504.0)
    return x.to(dtype)


def _mutates(name: str) -> bool:
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


# For torch.compile, which cannot read a function's name.
_IN_PLACE = {getattr(owner, name): name for owner in (Tensor, torch) for name in dir(owner) if _mutates(name)}


def _dispatch(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    name = _IN_PLACE.get(function, "") if torch.compiler.is_dynamo_compiling() else getattr(function, "__name__", "")
    _refuse_in_place(name, args, kwargs)
    if kwargs.get("inplace"):  # as in nn.ReLU(inplace=True): a hint about memory, whose result the caller takes
        kwargs["inplace"] = False
    plain_args, plain_kwargs = map_leaves(plain, (args, kwargs))
    result = function(*plain_args, **plain_kwargs)
    rule = RULES.get(function)
    if rule is None or not args or "out" in kwargs:
        return result
    operands = map_leaves(lambda x: Operand(x.grid, x._wide.shape) if is_quant_tensor(x) else x, (args, kwargs))
    grids = rule(function, *operands)
    if grids is None:
        return result
    results = [result] if isinstance(result, Tensor) else list(result)
    wides = results
    if any(is_quant_tensor(leaf) and leaf._dtype for leaf in leaves((args, kwargs))):
        wide_args, wide_kwargs = map_leaves(exact, (args, kwargs))
        wide = function(*wide_args, **wide_kwargs)
        wides = [wide] if isinstance(wide, Tensor) else list(wide)
    each = grids if isinstance(grids, list) else [grids] * len(results)
    wrapped = [_wrap(*parts) for parts in zip(results, wides, each, strict=True)]
    return wrapped[0] if isinstance(result, Tensor) else tuple(wrapped)


def _wrap(result: Tensor, wide: Tensor, grid: Grid | None) -> Tensor | QuantTensor:
    if grid is None or wide.dtype not in (torch.float32, torch.float64):  # indices, or a cast that leaves the grid
        return result
    if grid.scale.device != wide.device:
        zero_point = None if grid.zero_point is None else grid.zero_point.to(wide.device)
        grid = attrs.evolve(grid, scale=grid.scale.to(wide.device), zero_point=zero_point)
    return QuantTensor(wide, grid, None if result.dtype == wide.dtype else result.dtype)


def _refuse_in_place(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (_mutates(name) and args and is_quant_tensor(args[0])) or is_quant_tensor(kwargs.get("out")):
        cause = f"`{name}` would change the values in place, and they would no longer match their scale."
        raise UnsupportedError(cause, "Use the out-of-place form, or work on `.value.clone()`.", "QuantTensor")


def _operator(name: str) -> Callable[..., Any]:
    function = getattr(Tensor, name)
    return lambda self, *args, **kwargs: self._method(function, *args, **kwargs)


# Python looks operators up on the class. There is no `__iadd__`, so `x += y` binds a new tensor with its own grid.
_BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]
_OTHERS = ["neg", "pos", "abs", "eq", "ne", "lt", "le", "gt", "ge", "getitem", "setitem", "len", "bool", "int", "float"]
for _name in (*_BINARY, *[f"r{name}" for name in _BINARY], *_OTHERS, "array"):
    setattr(QuantTensor, f"__{_name}__", _operator(f"__{_name}__"))


_STATIC_FIELDS = tuple(name for name in attrs.fields_dict(Grid) if name not in ("scale", "zero_point"))


def _flatten(x: QuantTensor) -> tuple[list[Any], Any]:
    grid = x.grid
    tensors = [x._wide, grid.scale] + ([] if grid.zero_point is None else [grid.zero_point])
    return tensors, (x._dtype, *[getattr(grid, name) for name in _STATIC_FIELDS])


def _unflatten(tensors: Any, context: Any) -> QuantTensor:
    value, scale, *zero_point = tensors
    grid = Grid.__new__(Grid)  # unchecked, because tree utilities pass leaves of any type through
    dtype, *static = context
    for index, name in enumerate(_STATIC_FIELDS):
        setattr(grid, name, static[index])
    grid.scale, grid.zero_point = scale, zero_point[0] if zero_point else None
    return QuantTensor(value, grid, dtype)


def _flatten_with_keys(x: QuantTensor) -> tuple[list[Any], Any]:
    tensors, context = _flatten(x)
    return list(zip(map(pytree.GetAttrKey, ("value", "scale", "zero_point")), tensors, strict=False)), context


if pytree:
    _named = {"serialized_type_name": "core.QuantTensor", "flatten_with_keys_fn": _flatten_with_keys}
    pytree.register_pytree_node(QuantTensor, _flatten, _unflatten, **_named)
