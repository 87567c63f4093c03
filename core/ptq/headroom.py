"""The scale rules that `optimize` tries."""

from typing import Any

from torch import Tensor

from core.quant import MSE, MinMax
from core.quant.format import Format
from core.quant.quantizers import TrackingQuantizer
from core.quant.scale_rules import Fit, ScaleRule

_MOST = 1.5
_TAIL = 0.5  # values for each sample; a tenth of all at most
_SHARE_OF_TAIL = 0.45  # of its length, in logarithms
_MIN_BITS = 8


class Headroom(ScaleRule):
    """The least squared error, with room for larger values than a few hundred samples hold.

    Clipping one of those harms a network more than coarser steps do, if there are enough steps. The room follows the
    length of the tail, so that a tensor with a bound, such as a ReLU6's, gets none. The tail holds fewer values than
    there are samples. So an outlier that all samples share, as a transformer's first token, does not look like one.
    """

    def __init__(self, samples: int) -> None:
        self._tail = max(round(_TAIL * samples), 2)

    @staticmethod
    def serves(quantizer: Any) -> bool:
        """Whether it is an activation's, with a float scale of enough bits, and its spec asks for no other rule."""
        if not isinstance(quantizer, TrackingQuantizer) or not quantizer.is_activation:
            return False
        return (
            quantizer.seeks_least_error and quantizer.current_form.bits >= _MIN_BITS and not quantizer.form.power_of_two
        )

    def fit(self, rows: Tensor, form: Format, counts: Tensor | None = None) -> Fit:
        scale, zero_point = MSE().fit(rows, form, counts)
        rows = rows if counts is None else rows * (counts > 0)  # a summary holds its tails whole
        size = max(min(self._tail, rows.shape[1] // 10), 1)
        low, high = rows.topk(size, largest=False).values, rows.topk(size).values
        largest, nearly = (form.fit(low[:, at], high[:, at])[0] for at in (0, -1))
        return scale * ((largest / nearly).nan_to_num(1.0) ** _SHARE_OF_TAIL).clamp(1, _MOST), zero_point


class WholeRange(Headroom):
    """No clipping at all. A transformer relies on its largest values more than their squared error shows."""

    def __init__(self, samples: int) -> None:
        return

    def fit(self, rows: Tensor, form: Format, counts: Tensor | None = None) -> Fit:
        return MinMax().fit(rows, form, counts)
