"""The contract of a target whose consumer has its own code for the architecture, so that a file holds weights alone."""

import shutil
import tempfile
import weakref
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from core._files import PathLike, require_writable, require_writable_folder, write_folder, write_whole
from core._options import require
from core.backend.artifact import Artifact
from core.backend.manager import BaseManager
from core.backend.report import Problem, Report, raise_errors
from core.backend.steps import guarded
from core.backend.verification.outputs import Verification
from core.errors import ConfigError, CoreError, PluginError, UnsupportedError, grouped_warnings, warn
from core.graph.batches import Calls
from core.graph.inputs import unwrap
from core.graph.isolation import eval_mode, isolated, release_memory
from core.quant.specs import Spec


class Job(NamedTuple):
    """What `core-quant quantize` works on. `options` go to the export."""

    model: nn.Module
    calibration: Sequence[Any]
    held_out: Sequence[Any]
    options: Mapping[str, Any]


class WeightsManager(BaseManager):
    """A target that needs no example and no trace. It has no handlers and no recipe, and sees the model itself.

    `core.quantize` then swaps the layers with weights, as `quantize_layers` does, and the result keeps its class.

    Attributes:
        writes_folder: Whether the export is a folder of files, rather than one.
    """

    writes_folder: bool = False

    @classmethod
    @abstractmethod
    def accept(cls, model: nn.Module) -> None:
        """Raises UnsupportedError for an architecture that the consumer lacks. Every verb calls it before any work."""

    @classmethod
    @abstractmethod
    def spec_for(cls, model: nn.Module, path: str, wanted: Spec | None) -> Spec | None:
        """The file's own format for the weight of the layer at `path`, or None for float.

        `wanted` is the caller's. It is None for an embedding, and a layer tied to one, unless the caller has chosen.
        A format that this returns must come back unchanged, and so should one that `problems` will refuse.
        """

    @classmethod
    def adapt(cls, model: nn.Module) -> None:
        """Changes the new model in place before any scale is set, as by a rotation that folds into its weights."""
        return

    @abstractmethod
    def problems(self, model: nn.Module) -> Iterable[Problem]:
        """What keeps this model's formats from being written, and what to warn of."""

    @abstractmethod
    def write_to(self, model: nn.Module, path: Path) -> None:
        """Writes the file, or makes the folder. `path` is a temporary one, which becomes `Artifact.model`."""

    @abstractmethod
    def verify(self, model: nn.Module, path: Path, calls: Iterable[Mapping[str, Any]] | None) -> Verification:
        """Compares what was written with the model, and raises VerificationError if they differ.

        `calls` hold the keywords of each call that the user gave. With None, it chooses its own.
        """

    @abstractmethod
    def run(self, model: Any, *inputs: Any, **named: Any) -> Any:
        """What the model would return, from the file at the path `model`."""

    @classmethod
    def job(cls, source: str, text: str, samples: int, length: int) -> Job:
        """For the command: loads the model that `source` names, and cuts `text` into samples of this length."""
        raise UnsupportedError(f"target '{cls.name}' cannot load a model by its name.", "Call `core.quantize`.")

    @classmethod
    def measure(cls, model: nn.Module, batches: Sequence[Any]) -> Mapping[str, float]:
        """For the command: figures by name, such as the perplexity, to print for the float and the quantized model."""
        return {}

    def write(self, lowered: Any) -> Any:
        raise PluginError("it takes no traced model.", "Use `write_to`.", f"target '{self.name}'")

    @classmethod
    def check(cls, model: nn.Module, example: Any = None, *, rehearse: bool = True, **options: Any) -> Report:
        """It looks at the formats alone, and writes nothing."""
        require(isinstance(rehearse, bool), "check", "rehearse", rehearse, "True or False")
        return cls(**options)._report(unwrap(model))

    @classmethod
    def export(
        cls, model: nn.Module, example: Any = None, path: PathLike | None = None, *, verify: bool = True, **options: Any
    ) -> Artifact:
        if isinstance(example, str | Path):
            raise ConfigError("the example is a path.", f"Pass it as `path={str(example)!r}`.", type(model).__name__)
        if path is not None:
            cls.require_writable(path)
        manager, model = cls(**options), unwrap(model)
        raise_errors(report := manager._report(model))
        artifact = WeightsArtifact(manager, report)
        with isolated(), eval_mode(model), torch.no_grad():
            guarded(manager, "write_to", model, artifact.model)
            release_memory()
            if verify:
                artifact.verification = manager.verify(model, artifact.model, None)
        with grouped_warnings():
            for problem in report.problems:
                warn(problem.message, problem.remedy, problem.layer)
        if path is not None:
            artifact.save(path)
        return artifact

    @classmethod
    def require_writable(cls, path: PathLike) -> None:
        (require_writable_folder if cls.writes_folder else require_writable)(path)

    def _report(self, model: nn.Module) -> Report:
        try:
            self.accept(model)
            with isolated(), eval_mode(model), torch.no_grad():
                return Report(self.name, [*_broken_weights(model), *self.problems(model)])
        except PluginError:
            raise
        except CoreError as error:
            return Report(self.name, [Problem(error.layer or type(model).__name__, error.cause, error.remedy)])


class _Temporary(type(Path())):  # type: ignore[misc]
    """Unlike a plain path, it can have a finalizer."""


class WeightsArtifact(Artifact):
    """Its `model` is the path of a temporary file or folder, which lasts as long as that object does."""

    def __init__(self, manager: WeightsManager, report: Report) -> None:
        self.manager, self.report, self.example, self.verification = manager, report, (), None
        self.model = _Temporary(folder := tempfile.mkdtemp(), "model")
        weakref.finalize(self.model, shutil.rmtree, folder, ignore_errors=True)

    def save(self, path: PathLike) -> None:
        if self.manager.writes_folder:
            write_folder(path, self.model)
        else:
            write_whole(path, self.model)

    def run(self, *inputs: Any, **named: Any) -> Any:
        with isolated(), torch.no_grad():
            return self.manager.run(self.model, *inputs, **named)

    def _verify_on(self, model: nn.Module, batches: Iterable[Any]) -> Verification:
        model = unwrap(model)
        calls = (x.tree.join(x.tensors) for x in Calls(model, batches))
        with isolated(), eval_mode(model), torch.no_grad():
            result: Verification = self.manager.verify(model, self.model, calls)
        if not result.samples:
            raise ConfigError("there is no data to verify on.", "Pass at least one batch with samples in it.")
        return result


def _broken_weights(model: nn.Module) -> Iterator[Problem]:
    for name, x in model.named_parameters():
        if not (x.sum().isfinite() or x.isfinite().all()):
            layer, _, tensor = name.rpartition(".")
            yield Problem(layer, f"its `{tensor}` holds NaN or infinity.", "Go back to an earlier checkpoint.")
