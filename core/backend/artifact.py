"""An exported model."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from core._files import PathLike
from core.backend.lowered import LoweredModel
from core.backend.registry import Registry
from core.backend.report import Report
from core.backend.steps import save
from core.backend.verification.outputs import Batches, Verification, verify_file
from core.errors import ConfigError, CoreError, VerificationError
from core.graph.batches import Calls
from core.graph.inputs import Inputs, Tree
from core.graph.isolation import eval_copy, isolated
from core.graph.sites.preparation import Prepared, prepare


class Artifact:
    """What `core.export` returns.

    Attributes:
        model: What the target wrote: a `ModelProto` for ONNX targets.
        verification: How it compared with the model, or None after `verify=False`.
        report: The warnings that `core.check` would give.
        manager: The `BaseManager` that wrote it, with that export's options.
        example: Input tensors that the file takes, in order.
    """

    def __init__(self, manager: Any, model: Any, prepared: Prepared, lowered: LoweredModel, report: Report) -> None:
        self.model = model
        self.report = report
        self.verification: Verification | None = None
        self.manager = manager
        self.example = lowered.example
        self._lowered = lowered
        self._example = prepared.example
        self._looped = prepared.looped
        # For each input, whether `run` and `verify` take any size in its first dimension.
        self._batched = tuple(prepared.example.inputs.batched) if prepared.looped else lowered.batched
        self._outputs = prepared.trace.outputs

    def save(self, path: PathLike) -> None:
        """Writes the file. After a failure, a file that was there before is whole, and no other is left."""
        save(self.manager, self.model, path)

    @isolated()
    def run(self, *inputs: Any, **named: Any) -> Any:
        """Runs the file on tensors or arrays, and returns tensors arranged as the model returns them.

        A file that takes one sample is run once for each sample of the batch.
        """
        (tree, positional), (by_name, keyword) = Tree.split(inputs), Tree.split(named)
        self._require_constants([*tree.constants, *by_name.constants])
        names = self._lowered.input_names
        given = dict(zip(names, positional, strict=False)) | dict(zip(by_name.names, keyword, strict=True))
        if len(positional) + len(keyword) != len(names) or set(given) != set(names):
            raise ConfigError("these are not the file's inputs.", f"Pass the tensors {', '.join(names)}.")
        tensors = self._checked([given[name] for name in names])
        return self._outputs.join(self._run_each(tensors) if self._looped else self._run(tensors))

    def __repr__(self) -> str:
        return f"Artifact(target={self.manager.name!r}, {self.verification or 'Not verified.'})"

    def _run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        try:
            outputs = self.manager.run(self.model, *tensors)
        except CoreError:
            raise
        except Exception as error:
            remedy = "Replace the operator that the message names, or report this to the makers of the target."
            raise VerificationError(f"{self.manager.executor} cannot run the file: {error}", remedy) from error
        return [_as_tensor(x) for x in ([outputs] if isinstance(outputs, Tensor | np.ndarray) else outputs)]

    def _run_each(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        batch = self._example.inputs.replace(tensors)
        if not batch.batch_size:
            return [y[:0] for y in self._run(self._lowered.example)]
        runs = [self._run(batch.take(1, start, self._batched).tensors) for start in range(batch.batch_size)]
        return [torch.cat(parts) for parts in zip(*runs, strict=True)]

    def _outputs_on(self, inputs: Inputs) -> list[Tensor]:
        """The file's outputs for a batch of any size."""
        runs = [(self._run_each if self._looped else self._run)(piece.tensors) for piece in self._fitted(inputs)]
        if any(self._batched) or inputs.batch_size == self._example.inputs.batch_size:
            return runs[0]
        return [torch.cat(parts)[: inputs.batch_size] for parts in zip(*runs, strict=True)]

    def _inspect(self, tensors: Sequence[Tensor], keys: Collection[str]) -> Mapping[str, Tensor]:
        found = self.manager.inspect(self.model, tensors, keys)
        if found is None:
            return self._lowered.inspect(*[x.clone() for x in tensors])[1]
        found = dict(found)  # so that each array is freed as it is copied
        return self._lowered._decoded({key: _as_tensor(found.pop(key)) for key in list(found)})

    def _verify(self, prepared: Prepared, batches: Batches, drawn: Iterable[Batches], description: str) -> Verification:
        with self.manager.verifying():
            return verify_file(prepared, batches, drawn, self._run, self._inspect, self.manager.executor, description)

    def _verify_on(self, model: nn.Module, batches: Iterable[Any]) -> Verification:
        with isolated():
            copy = eval_copy(model)
            handled = Registry(type(self.manager)).handled_classes
            prepared = prepare(copy, self._example, handled, self.manager.single_sample)
            parts = (part for inputs in Calls(copy, batches) for part in self._fitted(inputs))
            result = self._verify(prepared, parts, (), "the given batches")
        if not result.samples:
            raise ConfigError("there is no data to verify on.", "Pass at least one batch with samples in it.")
        return result

    def _fitted(self, inputs: Inputs) -> Iterator[Inputs]:
        """`inputs`, in pieces if the file's batch size is fixed. The last piece is filled up from the start."""
        example = self._example.inputs
        if inputs.tree.names != example.tree.names:
            raise ConfigError("a batch does not hold the file's inputs.", f"Pass {', '.join(example.tree.names)}.")
        self._require_constants(inputs.tree.constants)
        inputs, size = inputs.to("cpu"), inputs.batch_size
        step = size if any(self._batched) else example.batch_size
        for start in range(0, size, step or 1):
            piece = inputs if step == size else inputs.take(step, start, example.batched)
            yield example.replace(self._checked(piece.tensors))

    def _checked(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        lowered = self._lowered
        forms = zip(lowered.example, self._batched, lowered.free_sizes, strict=True)
        for name, x, (like, batched, free) in zip(lowered.input_names, tensors, forms, strict=True):
            sizes: dict[int, Any] = dict(enumerate(like.shape)) | free | ({0: "batch"} if batched else {})
            fits = x.dim() == like.dim() and all(isinstance(n, str) or x.shape[dim] == n for dim, n in sizes.items())
            if x.dtype != like.dtype or not fits:
                shape = ", ".join(map(str, sizes.values()))
                cause = f"the file takes ({shape}) of {like.dtype}, but got {tuple(x.shape)} of {x.dtype}."
                raise ConfigError(cause, "Convert the input, or export with an example like it.", name)
        if self._looped and len({len(x) for x, batched in zip(tensors, self._batched, strict=True) if batched}) > 1:
            raise ConfigError("the inputs hold different numbers of samples.", "Give each the same batch size.")
        return [x.detach().cpu().contiguous() for x in tensors]

    def _require_constants(self, given: list[Any]) -> None:
        baked = self._example.inputs.tree.constants
        if given and given != baked:
            cause = f"arguments other than tensors are fixed in the file as {baked}, but {given} were given."
            raise ConfigError(cause, "Pass the same ones, or export again with these in the example.")


def _as_tensor(x: Any) -> Tensor:
    return x.detach() if isinstance(x, Tensor) else torch.tensor(x)
