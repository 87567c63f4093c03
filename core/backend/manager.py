"""The contract of a target: what it fills in, and the verbs that it gets. `pipeline.py` has the order of work."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from core._files import PathLike
from core._options import reject_unknown, require
from core.backend.artifact import Artifact
from core.backend.handler import BaseHandler
from core.backend.lowered import LoweredModel
from core.backend.pipeline import Pipeline
from core.backend.report import Report
from core.backend.steps import transformed
from core.errors import ConfigError, PluginError, TraceError, UnsupportedError, warn
from core.graph.sites.site import Site
from core.quant import Quantizer, Recipe
from core.quant.arithmetic import Arithmetic


class BaseManager(ABC):
    """A target. It knows nothing of any file format: a subclass says how to `write` and `run` its own.

    One instance serves one export, and takes that export's options in `__init__`.

    Attributes:
        name: The name that users pass as `target`.
        executor: What `run` uses, for the verification report.
        handlers: Its handler classes. Plugins can add more.
        model_transforms: Functions from what `write` gave to its replacement, in order. Plugins' ones run after them.
        recipe: How `core.quantize` prepares a float model for it. With None, that verb refuses the target.
        arithmetic: What its integer kernels compute. `quantize` and `constrain` give it to a model's layers.
        dynamic_batch: Whether its files take any batch size. It is also an option of each export.
        dynamic_axes: Further sizes that may vary, as for `torch.onnx.export`. A manager that can write such a file sets
            it from its option of that name. The core then checks the model, and verifies the file, at other sizes.
        single_sample: Whether its files take one sample, whatever the example. The core loops over larger batches.
        max_weight_bytes: The most that the model's parameters may take in float32. A larger model is refused at once.
    """

    name: ClassVar[str] = ""
    executor: str = "the target's own executor"
    handlers: ClassVar[Sequence[type[BaseHandler]]] = ()
    model_transforms: ClassVar[Sequence[Any]] = ()
    recipe: ClassVar[Recipe | None] = None
    arithmetic: ClassVar[Arithmetic | None] = None
    dynamic_batch: bool = False
    dynamic_axes: Mapping[Any, Any] | None = None
    single_sample: ClassVar[bool] = False
    max_weight_bytes: ClassVar[int | None] = None

    def __init__(self, *, dynamic_batch: bool | None = None, **unknown: Any) -> None:
        reject_unknown(f"target '{self.name}'", unknown, ["dynamic_batch"])
        if dynamic_batch is not None:
            require(isinstance(dynamic_batch, bool), self, "dynamic_batch", dynamic_batch, "True or False")
            if dynamic_batch and self.single_sample:
                raise ConfigError("its files take one sample.", "Leave out `dynamic_batch`.", f"target '{self.name}'")
            self.dynamic_batch = dynamic_batch

    @abstractmethod
    def write(self, lowered: LoweredModel) -> Any:
        """The target's form of the model, in memory."""

    @abstractmethod
    def run(self, model: Any, *inputs: Tensor) -> Sequence[Any]:
        """Executes `model`, in its real consumer if possible.

        It takes real values. It returns a tensor or an array of them for each of the lowered model's `output_names`,
        in the model's type.
        """

    def executor_for_timing(self, model: Any) -> Callable[..., Any]:
        """What `core.compare` times: `run`, unless that loads the file anew or sets options that users would not."""
        return lambda *inputs: self.run(model, *inputs)

    def verifying(self) -> AbstractContextManager[Any]:
        """The context in which the model is compared with the file.

        It may settle what torch leaves open, such as the order of equal values. A handler must then warn of that.
        """
        return nullcontext()

    def inspect(self, model: Any, inputs: Sequence[Tensor], keys: Collection[str]) -> Mapping[str, Any] | None:
        """The values inside `model` at the sites with these keys, as far as they can be read, before any `decode`.

        With None, the handlers' values stand in for them, and only the outputs come from `run`.
        """
        return None

    def finish(self, model: Any) -> Any:
        """The last step, after the transforms: the place to validate `model`."""
        return model

    def serialize(self, model: Any) -> bytes | str:
        """The content of the file. Override it and `deserialize`, unless `write` returns bytes or text."""
        if not isinstance(model, bytes | str):
            cause = f"a {type(model).__name__} cannot be saved."
            raise PluginError(cause, "Override `serialize` and `deserialize`.", type(self).__name__)
        return model

    def deserialize(self, content: bytes) -> Any:
        """Undoes `serialize`. Verification runs what this gives, so it covers the saved bytes."""
        remedy = "Override `deserialize`, to give what `run` takes."
        raise PluginError("its files cannot be read back for verification.", remedy, type(self).__name__)

    def keeps(self, site: Site) -> bool:
        """Whether an ordinary torch layer or function that has no handler may stay as it is. If not, it is an error.

        One that stays is among the lowered model's `handlers`, with nothing prepared.
        """
        return False

    def review(self, handlers: Sequence[BaseHandler]) -> None:
        """Looks at the whole model, once all handlers are prepared. It reports through their `error` and `warn`."""
        return

    def constraints(self, sites: Sequence[Site]) -> Mapping[Quantizer, Callable[[Tensor], Tensor]]:
        """The `constraint` of each of the sites' quantizers that needs one. They may refer to any of the quantizers."""
        return {}

    @classmethod
    def constrain(cls, model: nn.Module, example: Any = None) -> None:
        """Gives the model the target's `arithmetic`, and ties its scales so that they stay legal. It works in place.

        `core.quantize` does this itself. Call it on a model built by hand, and again after replacing a quantizer.
        """
        if cls.constraints is not BaseManager.constraints:
            Pipeline(cls()).constrain(model, example)
        elif cls.arithmetic is not None:
            try:
                Pipeline(cls()).constrain(model, example)
            except (ConfigError, TraceError, UnsupportedError) as error:  # the model is legal without it
                warn(f"it does not get the target's arithmetic, since {error.cause}", error.remedy, error.layer)

    @classmethod
    def apply_model_transforms(cls, model: Any) -> Any:
        """Runs `model_transforms`, then the plugins' transforms. One that returns None has worked in place."""
        return transformed(cls, model)

    @classmethod
    def check(cls, model: nn.Module, example: Any = None, *, rehearse: bool = True, **options: Any) -> Report:
        """See `core.check`."""
        require(isinstance(rehearse, bool), "check", "rehearse", rehearse, "True or False")
        return Pipeline(cls(**options)).check(model, example, rehearse)

    @classmethod
    def export(
        cls, model: nn.Module, example: Any = None, path: PathLike | None = None, *, verify: bool = True, **options: Any
    ) -> Artifact:
        """See `core.export`."""
        return Pipeline(cls(**options)).export(model, example, path, verify)

    @classmethod
    def jit_trace(cls, module: nn.Module, input_t: Any) -> torch.jit.ScriptModule:
        """The lowered model in TorchScript: it takes the input tensors in order, and computes as the target does.

        For a `single_sample` target it takes one sample, as the file does.
        """
        traced: torch.jit.ScriptModule = Pipeline(cls()).jit_trace(module, input_t)
        return traced
