"""Tells, before training, whether learned bit widths can move to where a target refuses them."""

from collections.abc import Callable, Iterator

from torch import nn

from core.backend.report import Problem, Report
from core.graph.inputs import unwrap
from core.graph.isolation import eval_copy
from core.quant.learned_bits import growth_for, learning_bits


def at_extreme_widths(model: nn.Module, ask: Callable[[nn.Module], Report]) -> Iterator[Problem]:
    """A warning for each error that `ask` reports on a copy with all free widths at their least, or their greatest."""
    learning = learning_bits(unwrap(model))
    free = [path for path, each in learning.items() if each.bit_growth.requires_grad and not each.is_frozen]
    for limit in ("min_bits", "max_bits") if free else ():
        twin = eval_copy(model)
        for quantizer in map(learning_bits(twin).__getitem__, free):
            assert quantizer.learned_bits is not None
            quantizer.bit_growth.fill_(growth_for(quantizer.learned_bits, getattr(quantizer.learned_bits, limit)))
        for problem in ask(twin).problems:
            if problem.severity == "error":
                message = f"if the learned widths reach their `{limit}`, {problem.message}"
                yield Problem(problem.layer, message, f"Set `{limit}` in `LearnedBits`. {problem.remedy}", "warning")
