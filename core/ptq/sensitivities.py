"""What each quantizer alone costs at the model's output."""

from collections.abc import Iterator, Mapping

import attrs
import torch
from torch import nn

from core._options import strict_keywords
from core._tables import as_html, as_text
from core.errors import some_of
from core.graph.batches import Calls
from core.graph.inputs import unwrap
from core.ptq.batches import Batches, checked, progress_bar
from core.ptq.calibration import require_scales
from core.ptq.holdout import in_small_batches
from core.ptq.isolated_errors import already_rounded, isolated_errors
from core.ptq.outputs import decibels
from core.ptq.transaction import trial
from core.quant import Quantizer, distributed

_HEADER = ("Name", "SQNR (dB)", "Share of the noise")


def _worst_first(sqnrs: Mapping[str, float]) -> Mapping[str, float]:
    return dict(sorted(sqnrs.items(), key=lambda item: item[1]))


@attrs.frozen(repr=False, eq=False)
class Sensitivity(Mapping[str, float]):
    """From names to the SQNR, in dB, that the model's outputs have with all else in float. The worst comes first.

    It prints as a table.

    Attributes:
        sqnr: That of the whole model, with all its quantizers.
        already_rounded: The layers whose weights lie on their grids, as after `optimize`. The float weights are gone,
            so no figure here includes what their rounding cost.
    """

    _sqnrs: Mapping[str, float] = attrs.field(converter=_worst_first)
    sqnr: float
    already_rounded: tuple[str, ...]

    def __getitem__(self, name: str) -> float:
        return self._sqnrs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._sqnrs)

    def __len__(self) -> int:
        return len(self._sqnrs)

    @property
    def shares(self) -> dict[str, float]:
        """Each one's part of the sum of their noise powers."""
        powers = (-torch.tensor([*self.values()], dtype=torch.float64, device="cpu") / 10).clamp(max=300)
        return dict(zip(self, (10**powers / (10**powers).sum()).nan_to_num(0.0).tolist(), strict=True))

    def __repr__(self) -> str:
        return f"{as_text(_HEADER, self._rows(), (1, 2))}\n{self._totals()}"

    def _repr_html_(self) -> str:
        return as_html(_HEADER, [*self._rows(), [self._totals()]], (1, 2))

    def _rows(self) -> Iterator[list[str]]:
        return ([name, f"{self[name]:.1f}", f"{share:.1%}"] for name, share in self.shares.items())

    def _totals(self) -> str:
        return f"The whole model has an SQNR of {self.sqnr:.1f} dB. {self._caveat()}".strip()

    def _caveat(self) -> str:
        names = some_of(self.already_rounded)
        cause = f"The weights of {names} are already rounded, so their error is missing here."
        return names and f"{cause} To see it, measure after `calibrate` and before `optimize`."


@strict_keywords
def sensitivity(model: nn.Module, batches: Batches, *, progress: bool = True) -> Sensitivity:
    """Switches on one quantizer at a time, and compares the model's outputs with those that it gives in float.

    Each quantizer takes about half a run of the model on all the data, so pass a few dozen samples.

    Args:
        model: A trained or calibrated model. It is left as it was.
        batches: As for `calibrate`.
        progress: Whether to show a progress bar.

    Returns:
        An entry for each quantizer that the data reaches, under the name that `overrides` takes.
    """
    model = unwrap(model)
    distributed.require_whole(model)
    with trial(model):
        require_scales(model)
        groups = {path: [each] for path, each in model.named_modules() if isinstance(each, Quantizer)}
        small = in_small_batches(model, checked(model, Calls(model, batches)))
        with progress_bar(small, "Measuring sensitivity", "batch", progress) as bar:
            return measured(model, bar, groups)


def measured(model: nn.Module, batches: Batches, groups: Mapping[str, list[Quantizer]]) -> Sensitivity:
    found = isolated_errors(model, batches, groups)
    sqnrs = {name: decibels(found.signal, noise) for name, noise in found.groups.items()}
    return Sensitivity(sqnrs, decibels(found.signal, found.whole), tuple(already_rounded(model)))
