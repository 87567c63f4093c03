"""The order of work in a check and an export: trace a copy, ask the handlers, write the file, verify it."""

import warnings
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import torch
from torch import nn

from core._files import PathLike, require_writable
from core.backend.artifact import Artifact
from core.backend.binding import bind
from core.backend.lowered import LoweredModel, Structured
from core.backend.matching import match_handlers
from core.backend.registry import Registry
from core.backend.report import Problem, Report, raise_errors
from core.backend.steps import guarded, in_several_files, serialized
from core.backend.verification.outputs import noise_warnings
from core.backend.verification.samples import describe_samples, drawn_batches, example_batch
from core.backend.widths import at_extreme_widths
from core.errors import ConfigError, CoreError, PluginError, grouped_warnings, warn
from core.graph.inputs import unwrap
from core.graph.isolation import discarding, isolated
from core.graph.losses import find_losses, sample_count
from core.graph.notes import notes
from core.graph.recording.replay import scrambled
from core.graph.sites.examples import Example, calibrated_ranges
from core.graph.sites.preparation import Prepared, copy_with_example, prepare, require_calibration
from core.quant.provisional import quantizers_of


class Pipeline:
    """One use of a `BaseManager`. It calls only the methods of that contract, so a target cannot replace a step."""

    def __init__(self, manager: Any) -> None:
        self.manager, self.registry = manager, Registry(type(manager))

    def check(self, model: nn.Module, example: Any, rehearse: bool, binds: bool = False) -> Report:
        """With `binds`, the same trace serves to give the model the target's arithmetic."""
        problems: list[Problem] = []
        if oversize := self.oversize(model):
            return Report(self.manager.name, oversize)
        with isolated():
            copy, found = copy_with_example(model, example)
            try:
                with discarding(copy):
                    prepared, lowered, report = self._lower(copy, found, provisional=True, replayed=rehearse)
                    problems += report.problems
                    if binds:
                        bind(model, list(prepared.sites.values()), self.manager.arithmetic)
                    if lowered is not None and rehearse:
                        problems += self._build(prepared, lowered, report, verify=True).report.problems
                        problems += at_extreme_widths(model, lambda twin: self._lower(twin, found, True, False)[2])
            except PluginError:
                raise
            except CoreError as error:
                problems.append(Problem(error.layer or type(copy).__name__, error.cause, error.remedy))
        return Report(self.manager.name, problems)

    def export(self, model: nn.Module, example: Any, path: PathLike | None, verify: bool) -> Artifact:
        if path is not None:
            require_writable(path)
        with isolated():
            # A verified file is read back from its bytes, so it holds none of the model's memory.
            prepared, lowered, report = self._lower_or_raise(model, example, may_share=verify)
            losses = _losses(prepared)
            report = Report(self.manager.name, [*report.problems, *losses])
            artifact = self._build(prepared, lowered, report, verify)
        # Warnings about speed stay in the report. These are about what the file takes and gives.
        noisy = noise_warnings(prepared, artifact.verification) if artifact.verification else []
        with grouped_warnings():
            for problem in (*self._shape_warnings(prepared), *losses, *noisy):
                warn(problem.message, problem.remedy, problem.layer)
        if path is not None:
            artifact.save(path)
        return artifact

    def constrain(self, model: nn.Module, example: Any) -> None:
        with isolated():
            twin, found = copy_with_example(model, example)
            own = dict(zip(map(id, quantizers_of(twin)), quantizers_of(unwrap(model)), strict=True))
            with discarding(twin):
                sites = list(self._prepare(twin, found, provisional=True, replayed=False).sites.values())
                # In the deep copy, the model's own quantizers stand in for the twin's.
                constraints = deepcopy(dict(self.manager.constraints(sites)), dict(own))
        for quantizer in own.values():
            quantizer.constraint = constraints.get(quantizer)
        bind(unwrap(model), sites, self.manager.arithmetic)

    def jit_trace(self, model: nn.Module, example: Any) -> Any:
        with isolated(), warnings.catch_warnings():
            prepared, lowered, _ = self._lower_or_raise(model, example, may_share=False)
            for site in prepared.sites.values():
                if site.layer is not None:  # one that a handler calls through its site becomes a constant
                    site.layer.requires_grad_(False)
            warnings.simplefilter("ignore")  # of TorchScript's deprecation, and of sizes that were checked above
            return torch.jit.trace(Structured(lowered, prepared.trace), lowered.example, strict=False)

    def oversize(self, model: nn.Module) -> list[Problem]:
        """The error for a model that the target's file cannot hold. It takes no time."""
        weights = [x for x in unwrap(model).parameters() if not nn.parameter.is_lazy(x)]
        size, limit = 4 * sum(x.numel() for x in weights), self.manager.max_weight_bytes
        if limit is None or size <= limit:
            return []
        message = (
            f"its weights take {size / 1e9:.3g} GB in the file, and this target's hold {limit / 1e9:.3g} GB at most."
        )
        return [
            Problem(type(unwrap(model)).__name__, message, "Export it in parts, or for a target such as 'standard'.")
        ]

    def _prepare(self, copy: nn.Module, example: Example, provisional: bool, replayed: bool) -> Prepared:
        return prepare(copy, example, self.registry.handled_classes, self.manager.single_sample, provisional, replayed)

    def _lower(
        self, copy: nn.Module, example: Example, provisional: bool, replayed: bool = True
    ) -> tuple[Prepared, LoweredModel | None, Report]:
        """The lowered model is None if the report holds an error."""
        prepared = self._prepare(copy, example, provisional, replayed)
        if self.manager.dynamic_axes is not None:
            options = self.manager.dynamic_axes, self.registry.handled_classes, self.manager.dynamic_batch
            prepared = prepared.with_free_sizes(*options)
        handlers, problems = match_handlers(prepared, self.manager, self.registry)
        cautions = *self._shape_warnings(prepared), *self._debug_warnings(prepared)
        report = Report(self.manager.name, [*cautions, *problems])
        dynamic = self.manager.dynamic_batch and prepared.batch_obstacle is None
        if not report.ok:
            return prepared, None, report
        return prepared, LoweredModel(prepared.trace, prepared.sites, handlers, dynamic, prepared.free.axes), report

    def _lower_or_raise(self, model: nn.Module, example: Any, may_share: bool) -> tuple[Prepared, LoweredModel, Report]:
        raise_errors(Report(self.manager.name, self.oversize(model)))
        try:
            copy, found = copy_with_example(model, example, may_share)
        except ConfigError:
            if example is None:  # a model that never ran lacks scales as well as a shape, and that matters more
                require_calibration(unwrap(model))
            raise
        prepared, lowered, report = self._lower(copy, found, provisional=False)
        raise_errors(report)
        assert lowered is not None
        return prepared, lowered, report

    def _build(self, prepared: Prepared, lowered: LoweredModel, report: Report, verify: bool) -> Artifact:
        manager = self.manager
        model = guarded(manager, "finish", manager.apply_model_transforms(guarded(manager, "write", lowered)))
        if not verify:
            return Artifact(manager, model, prepared, lowered, report)
        if not in_several_files(manager, model, "model"):  # those are saved for each run
            content = serialized(manager, model)  # what is verified is read back from the bytes that will be saved
            if manager.serialize.__module__ != "core.backend.manager":  # else the model is those bytes, or that text
                del model
                model = guarded(manager, "deserialize", content)
            del content
        artifact = Artifact(manager, model, prepared, lowered, report)
        samples = [example_batch(prepared)], drawn_batches(prepared, lowered.batched)
        artifact.verification = artifact._verify(prepared, *samples, describe_samples(prepared))
        artifact.report = Report(manager.name, [*report.problems, *noise_warnings(prepared, artifact.verification)])
        return artifact

    def _shape_warnings(self, prepared: Prepared) -> Iterator[Problem]:
        name = type(prepared.trace.model).__name__
        if prepared.example.guess:
            yield Problem(name, f"{prepared.example.guess}.", "Pass `example=` to be sure.", "warning")
        for caution in prepared.free.cautions[:1]:
            yield Problem(name, caution, "Give the file sizes like the example's.", "warning")
        if self.manager.dynamic_batch and prepared.batch_obstacle:
            message = f"the file takes only the example's batch size, because {prepared.batch_obstacle}."
            remedy = "Use `x.shape[0]`, `-1` or `flatten(1)` for the batch, or pass `dynamic_batch=False`."
            yield Problem(name, message, remedy, "warning")

    def _debug_warnings(self, prepared: Prepared) -> Iterator[Problem]:
        """For targets that know `enable_debug`, and so have `debug_markers`."""
        name, writes = type(prepared.trace.model).__name__, getattr(self.manager, "debug_markers", None)
        if writes is None or not any(notes(node).marks for node in prepared.trace.graph.nodes):
            return
        if writes:
            message = "debugging is on, so the file holds DebugMarker nodes, which hardware compilers refuse."
            remedy = "Before the real build, call `enable_debug(model, inp=False, out=False)`."
        else:
            message = f"debugging is on, but target '{self.manager.name}' writes no DebugMarker nodes."
            remedy = "Read each layer's values in the file under `NAME/output`."
        yield Problem(name, message, remedy, "warning")


def _losses(prepared: Prepared) -> list[Problem]:
    """Looks at the example, and at other values like it where it has too few."""
    model, example = prepared.trace.model, prepared.example.inputs
    count = sample_count(model, example, is_real_data=False)
    if count > example.batch_size and prepared.batch_obstacle is None and example.batched[0]:
        more = example.take(count)
        example = more.replace([*scrambled(more).tensors[:1], *more.tensors[1:]])
        example.tensors[0][:1] = more.tensors[0][:1]
    may_be_unsigned = all(low >= 0 for low, _ in calibrated_ranges(model).values())
    return [Problem(*loss, "warning") for loss in find_losses(model, [example], False, may_be_unsigned)]
