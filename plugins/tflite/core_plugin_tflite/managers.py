"""The managers of the `tflite` and `tflite_micro` targets."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor

from core import ConfigError, UnsupportedError, VerificationError
from core.backend import BaseHandler, BaseManager, LoweredModel, Site
from core_plugin_tflite.arena import least_arena
from core_plugin_tflite.recipe import RECIPE
from core_plugin_tflite.runtimes import Call, LiteRT, Micro, Runtime
from core_plugin_tflite.writing.file import File
from core_plugin_tflite.writing.sites import ROUNDING_REMEDY, Handler, build


class _TFLiteManager(BaseManager):
    runtime: ClassVar[Runtime]
    handlers, recipe, single_sample = (Handler,), RECIPE, True
    max_weight_bytes = 4 * (2**31 - 2**24)  # a flatbuffer holds 2 GB, and a weight takes a byte

    def __init__(self, *, float_io: bool = False, **options: Any) -> None:
        super().__init__(**options)
        if not isinstance(float_io, bool):
            raise ConfigError(f"`float_io` cannot be {float_io!r}.", "Pass True or False.", f"target '{self.name}'")
        self._float_io, self.executor = float_io, f"{self.runtime.name} {self.runtime.version}"
        self._loaded: dict[bytes, Call] = {}

    def keeps(self, site: Site) -> bool:
        return True  # `review` refuses what has no operator, with its own remedy

    def review(self, handlers: Sequence[BaseHandler]) -> None:
        self._builder = build(handlers, self.runtime)
        for handler in [each for each in handlers if self._float_io and any(each.site.input_names)][:1]:
            cause = f"{self.runtime.name} rounds a float input that lies halfway between two codes in its own way."
            handler.warn(cause, "Leave out `float_io` if every code must match.")

    @contextlib.contextmanager
    def verifying(self) -> Iterator[None]:
        self._file.rounds_inputs = True
        try:
            yield
        except VerificationError as error:
            if not self._builder.inexact:
                raise
            cause = f"the model does not round here as {self.runtime.name} does, so the file differs from it."
            raise VerificationError(cause, ROUNDING_REMEDY, self._builder.inexact[0]) from error
        finally:
            self._file.rounds_inputs = False

    def write(self, lowered: LoweredModel) -> bytes:
        self._file = File(self._builder, lowered, self._float_io)
        return self._file.content()

    def run(self, model: bytes, *inputs: Tensor) -> Sequence[Any]:
        return self._file.decoded(self._interpreter(model)(self._file.encoded(inputs)))

    def executor_for_timing(self, model: bytes) -> Callable[..., Any]:
        return lambda *inputs: self._interpreter(model)(self._file.encoded(inputs))

    def inspect(self, model: bytes, inputs: Sequence[Tensor], keys: Collection[str]) -> Mapping[str, Any]:
        """It runs the same operators with more outputs."""
        values = {key: x for key, x in self._builder.readable.items() if key in keys}
        if not values:
            return {}
        arrays = self.runtime.load(self._file.content(values))(self._file.encoded(inputs))
        return dict(zip(values, self._file.decoded(arrays, values), strict=True))

    def _interpreter(self, model: bytes) -> Call:
        if model not in self._loaded:
            self._loaded = {model: self.runtime.load(model)}
        return self._loaded[model]


class LiteRTManager(_TFLiteManager):
    """A `.tflite` file that LiteRT's default interpreter computes as the model does.

    Args:
        float_io: Whether the file takes and gives float32, rather than int8 codes.
    """

    name, runtime, arithmetic = "tflite", LiteRT(), LiteRT.arithmetic


class MicroManager(_TFLiteManager):
    """A `.tflite` file that TFLite Micro computes as the model does.

    Args:
        float_io: Whether the file takes and gives float32, rather than int8 codes.
        arena_bytes: The memory that the device has for the arena. A model that needs more is refused.
    """

    name, runtime, arithmetic = "tflite_micro", Micro(), Micro.arithmetic

    def __init__(self, *, float_io: bool = False, arena_bytes: int | None = None, **options: Any) -> None:
        super().__init__(float_io=float_io, **options)
        if arena_bytes is not None and (type(arena_bytes) is not int or arena_bytes <= 0):
            cause = f"`arena_bytes` cannot be {arena_bytes!r}."
            raise ConfigError(cause, "Pass a number of bytes, or None.", f"target '{self.name}'")
        self._arena_bytes = arena_bytes

    def finish(self, model: bytes) -> bytes:
        if self._arena_bytes is not None and (needed := least_arena(model)) > self._arena_bytes:
            largest = max((each.output for each in self._builder.operators), key=lambda x: x.size)
            cause = f"the arena needs {needed} bytes, not {self._arena_bytes}. This result takes {largest.size}."
            remedy = "Use a smaller input, fewer channels or an earlier stride, or raise `arena_bytes`."
            raise UnsupportedError(cause, remedy, largest.name.rpartition("/")[0])
        return model
