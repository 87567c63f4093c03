"""What both managers share."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from core import ConfigError, Problem, Verification, VerificationError
from core.backend import Job, WeightsManager, warn
from core_plugin_llm import loading
from core_plugin_llm.architectures import require_family, structure_problems, tensors_of, values_of
from core_plugin_llm.rotation import rotate_values

REPORT_IT = (
    "If the model has changed since the export, export it again. Otherwise report it to the makers of the target."
)
_FLOAT_NOISE = 1e-3
Calls = Iterable[Mapping[str, Any]]


class LanguageModelManager(WeightsManager):
    def __init__(self, *, tokenizer: Any = None, **options: Any) -> None:
        super().__init__(**options)
        if tokenizer is not None and not hasattr(tokenizer, "backend_tokenizer"):
            remedy = "Pass what `transformers.AutoTokenizer.from_pretrained` returns."
            raise ConfigError(f"`tokenizer` cannot be a {type(tokenizer).__name__}.", remedy, f"target '{self.name}'")
        self.tokenizer = tokenizer

    @classmethod
    def accept(cls, model: nn.Module) -> None:
        require_family(model)

    @classmethod
    def adapt(cls, model: Any) -> None:
        model.config.dtype = torch.float32
        rotate_values(model)

    @classmethod
    def job(cls, source: str, text: str, samples: int, length: int) -> Job:
        return loading.job(source, text, samples, length)

    @classmethod
    @torch.no_grad()
    def measure(cls, model: nn.Module, batches: Sequence[Any]) -> Mapping[str, float]:
        losses = [float(model(**batch, labels=batch["input_ids"]).loss) for batch in batches]
        return {"perplexity": math.exp(sum(losses) / len(losses))}

    def problems(self, model: Any) -> Iterator[Problem]:
        yield from structure_problems(model, self.name)
        rows, name = len(model.get_input_embeddings().weight), type(model).__name__
        if self.tokenizer is not None and (count := max(self.tokenizer.get_vocab().values()) + 1) > rows:
            yield Problem(name, f"the tokenizer has {count} tokens, and the model {rows}.", "Pass the model's own.")

    def require_equal(self, model: nn.Module, found: Iterable[tuple[str, Tensor]]) -> None:
        """`found` has the file's tensors, in the order and under the names of the model's."""
        for (name, own), (_, other) in zip(tensors_of(model), found, strict=True):
            if not torch.equal(values_of(own), other):
                layer, _, kind = name.rpartition(".")
                raise VerificationError(f"its `{kind}` in the file is not the model's.", REPORT_IT, layer)


def warn_of_wider_format(path: str, inputs: int, size: int, wider: str) -> None:
    cause = f"groups of {size} do not divide its {inputs} inputs, so it gets {wider}."
    warn(
        cause, "That is as accurate, and only larger. Set its `weight_quant` in `overrides` to choose otherwise.", path
    )


def tensor_names(model: nn.Module) -> list[str]:
    """Those of `tensors_of`, in its order."""
    return [name for name, _ in model.named_parameters(remove_duplicate=False) if "_quant." not in name]


def sample_tokens(model: Any) -> Tensor:
    shape = 1, min(32, model.config.max_position_embeddings // 2)
    return torch.randint(len(model.get_input_embeddings().weight), shape, generator=torch.Generator().manual_seed(0))


def logits_of(model: Any, call: Mapping[str, Any]) -> Tensor:
    arguments = {name: x.to(model.device) for name, x in call.items() if name in ("input_ids", "attention_mask")}
    logits: Tensor = model(**arguments, use_cache=False).logits
    return logits.cpu()


def relative_error(found: Tensor, wanted: Tensor) -> float:
    """The root mean square, as a share of the spread of the logits, whose mean a softmax ignores."""
    found, wanted = (x - x.mean(-1, keepdim=True) for x in (found, wanted))
    return float((found - wanted).norm() / wanted.norm().clamp(min=1e-30))


def compared(consumer: Any, model: Any, calls: Calls | None, executor: str) -> Verification:
    """`consumer` is a model of transformers with equal weights, so only the order of its sums can differ."""
    samples, largest, worst = 0, 0.0, 0.0
    for call in [{"input_ids": sample_tokens(model)}] if calls is None else calls:
        found, wanted = logits_of(consumer, call), logits_of(model, call)
        samples, largest = samples + len(wanted), max(largest, float((found - wanted).abs().max()))
        if not (error := relative_error(found, wanted)) <= _FLOAT_NOISE:
            cause = f"its logits in {executor} differ by {error:.2%} of their spread."
            raise VerificationError(cause, REPORT_IT, type(model).__name__)
        worst = max(worst, error)
    inputs = f"{'seeded tokens' if calls is None else 'the given batches'}, with equal weights"
    return Verification(not largest, executor, inputs, samples, largest, {}, worst)
