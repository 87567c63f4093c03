"""The order of work in an export, and the steps that a target fills in."""

import functools
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from core._files import PathLike, require_writable
from core._options import reject_unknown, require
from core.backend.artifact import Artifact
from core.backend.handler import BaseHandler
from core.backend.lowered import LoweredModel, Structured
from core.backend.matching import build_handlers
from core.backend.registry import Registry
from core.backend.report import Problem, Report, raise_errors
from core.backend.verification.outputs import noise_warnings
from core.backend.verification.samples import LOOPED_SAMPLES, sample_batches
from core.backend.widths import at_extreme_widths
from core.errors import ConfigError, CoreError, PluginError, warn
from core.graph.inputs import unwrap
from core.graph.isolation import isolated
from core.graph.sites.examples import Example
from core.graph.sites.preparation import Prepared, copy_with_example, prepare, require_calibration
from core.graph.sites.site import Site
from core.ptq.transaction import quantizers_of
from core.quant import Quantizer, Recipe


class BaseManager(ABC):
    """A target. It knows nothing of any file format: a subclass says how to `write` and `run` its own.

    One instance serves one export, and takes that export's options in `__init__`.

    Attributes:
        name: The name that users pass as `target`.
        executor: What `run` uses, for the verification report.
        handlers: Its handler classes. Plugins can add more.
        model_transforms: Functions from what `write` gave to its replacement, in order. Plugins' ones run after them.
        recipe: How `core.quantize` prepares a float model for it. With None, that verb refuses the target.
        dynamic_batch: Whether its files take any batch size. It is also an option of each export.
        single_sample: Whether its files take one sample, whatever the example. The core loops over larger batches.
    """

    name: ClassVar[str] = ""
    executor: str = "the target's own executor"
    handlers: ClassVar[Sequence[type[BaseHandler]]] = ()
    model_transforms: ClassVar[Sequence[Any]] = ()
    recipe: ClassVar[Recipe | None] = None
    dynamic_batch: bool = False
    single_sample: ClassVar[bool] = False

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
            raise PluginError(
                f"a {type(model).__name__} cannot be saved.",
                "Override `serialize` and `deserialize`.",
                type(self).__name__,
            )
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
        """Ties the model's scales together, in place, so that neither training nor calibration can make them illegal.

        `core.quantize` does this itself. Call it on a model built by hand, and again after replacing a quantizer.
        """
        if cls.constraints is BaseManager.constraints:
            return
        manager = cls()
        with isolated():
            twin, found = copy_with_example(model, example)
            own = dict(zip(map(id, quantizers_of(twin)), quantizers_of(unwrap(model)), strict=True))
            prepared = prepare(twin, found, manager._registry.handled_classes, cls.single_sample, True, False)
            # In the copy, the model's own quantizers stand in for the twin's.
            constraints = deepcopy(dict(manager.constraints(list(prepared.sites.values()))), dict(own))
        for quantizer in own.values():
            quantizer.constraint = constraints.get(quantizer)

    @classmethod
    def apply_model_transforms(cls, model: Any) -> Any:
        """Runs `model_transforms`, then the plugins' transforms. One that returns None has worked in place."""
        added = Registry(cls).added["core_transforms"]
        for transform, origin in [(own, cls.__name__) for own in cls.model_transforms] + added:
            try:
                result = transform(model)
                if result is not None and not isinstance(result, type(model)):
                    raise TypeError(f"it returned a {type(result).__name__} for a {type(model).__name__}")
            except CoreError:
                raise
            except Exception as error:
                name = getattr(transform, "__name__", type(transform).__name__)
                raise PluginError(
                    f"its transform `{name}` failed: {error!r}.", "Report this to its makers.", origin
                ) from error
            model = model if result is None else result
        return model

    @classmethod
    def check(cls, model: nn.Module, example: Any = None, **options: Any) -> Report:
        """See `core.check`."""
        return cls(**options)._check(model, example, rehearse=True)

    @classmethod
    def export(
        cls, model: nn.Module, example: Any = None, path: PathLike | None = None, *, verify: bool = True, **options: Any
    ) -> Artifact:
        """See `core.export`."""
        manager = cls(**options)
        if path is not None:
            require_writable(path)
        with isolated():
            prepared, lowered, report = manager._lower_or_raise(model, example)
            artifact = manager._build(prepared, lowered, report, verify)
        # Warnings about speed stay in the report. These are about what the file takes and gives.
        noisy = noise_warnings(artifact.verification) if artifact.verification else []
        for problem in (*manager._shape_warnings(prepared), *noisy):
            warn(problem.message, problem.remedy, problem.layer)
        if path is not None:
            artifact.save(path)
        return artifact

    @classmethod
    def jit_trace(cls, module: nn.Module, input_t: Any) -> torch.jit.ScriptModule:
        """The lowered model in TorchScript: it takes the input tensors in order, and computes as the target does.

        For a `single_sample` target it takes one sample, as the file does.
        """
        with isolated():
            prepared, lowered, _ = cls()._lower_or_raise(module, input_t)
            for site in prepared.sites.values():
                if site.layer is not None:  # one that a handler calls through its site becomes a constant
                    site.layer.requires_grad_(False)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of TorchScript's deprecation, and of sizes that were checked above
                structured = Structured(lowered, prepared.trace)
                traced: torch.jit.ScriptModule = torch.jit.trace(structured, lowered.example, strict=False)
        return traced

    @functools.cached_property
    def _registry(self) -> Registry:
        return Registry(type(self))

    def _check(self, model: nn.Module, example: Any, rehearse: bool) -> Report:
        """Only a rehearsal of the export shows whether the ordinary operators come out right."""
        problems: list[Problem] = []
        with isolated():
            copy, found = copy_with_example(model, example)
            try:
                prepared, lowered, report = self._lower(copy, found, provisional=True, replayed=rehearse)
                problems += report.problems
                if lowered is not None and rehearse:
                    problems += self._build(prepared, lowered, report, verify=True).report.problems
                    problems += at_extreme_widths(model, lambda twin: self._lower(twin, found, True, False)[2])
            except PluginError:
                raise
            except CoreError as error:
                problems.append(Problem(error.layer or type(copy).__name__, error.cause, error.remedy))
        return Report(self.name, problems)

    def _lower(
        self, copy: nn.Module, example: Example, provisional: bool, replayed: bool = True
    ) -> tuple[Prepared, LoweredModel | None, Report]:
        prepared = prepare(copy, example, self._registry.handled_classes, self.single_sample, provisional, replayed)
        handlers, problems = build_handlers(prepared, self)
        report = Report(self.name, [*self._shape_warnings(prepared), *self._model_problems(prepared), *problems])
        dynamic = self.dynamic_batch and prepared.batch_obstacle is None
        return prepared, LoweredModel(prepared.trace, prepared.sites, handlers, dynamic) if report.ok else None, report

    def _lower_or_raise(self, model: nn.Module, example: Any) -> tuple[Prepared, LoweredModel, Report]:
        try:
            copy, found = copy_with_example(model, example)
        except ConfigError:
            if example is None:  # a model that never ran lacks scales as well as a shape, and that matters more
                require_calibration(unwrap(model))
            raise
        prepared, lowered, report = self._lower(copy, found, provisional=False)
        raise_errors(report)
        assert lowered is not None
        return prepared, lowered, report

    def _model_problems(self, prepared: Prepared) -> list[Problem]:
        """What a family of targets has to say about the model as a whole."""
        return []

    def _shape_warnings(self, prepared: Prepared) -> list[Problem]:
        name, found = type(prepared.trace.model).__name__, []
        if prepared.example.guess:
            found.append(Problem(name, f"{prepared.example.guess}.", "Pass `example=` to be sure.", "warning"))
        if self.dynamic_batch and prepared.batch_obstacle:
            message = f"the file takes only the example's batch size, because {prepared.batch_obstacle}."
            remedy = "Use `x.shape[0]`, `-1` or `flatten(1)` for the batch, or pass `dynamic_batch=False`."
            found.append(Problem(name, message, remedy, "warning"))
        return found

    def _step(self, method: Callable[[Any], Any], argument: Any) -> Any:
        """Calls a method that the target has filled in."""
        try:
            return method(argument)
        except CoreError:
            raise
        except Exception as error:
            remedy = f"Report this to the makers of `{type(self).__module__}`."
            raise PluginError(f"its `{method.__name__}` failed: {error!r}.", remedy, f"target '{self.name}'") from error

    def _content(self, model: Any) -> bytes:
        content = self._step(self.serialize, model)
        if not isinstance(content, bytes | str):
            cause = f"its `serialize` gave a {type(content).__name__}."
            raise PluginError(cause, "Return bytes or text.", f"target '{self.name}'")
        return content.encode() if isinstance(content, str) else content

    def _build(self, prepared: Prepared, lowered: LoweredModel, report: Report, verify: bool) -> Artifact:
        model = self._step(self.finish, self.apply_model_transforms(self._step(self.write, lowered)))
        if verify:
            content = self._content(model)
            if type(self).serialize is not BaseManager.serialize:
                model = self._step(self.deserialize, content)
            del content
        artifact = Artifact(self, model, prepared, lowered, report)
        if verify:
            is_cut = prepared.looped and prepared.example.inputs.batch_size > LOOPED_SAMPLES
            description = (
                f"{'the start of ' * is_cut}{prepared.example.origin}, and seeded random inputs that span its range"
            )
            artifact.verification = artifact._verify(prepared, sample_batches(prepared, lowered.batched), description)
            artifact.report = Report(self.name, [*report.problems, *noise_warnings(artifact.verification)])
        return artifact
