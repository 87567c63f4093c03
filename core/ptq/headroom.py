"""The scale rule with which `optimize` calibrates by default."""

from torch import Tensor

from core.quant import MSE, MinMax, Percentile
from core.quant.format import Format
from core.quant.scale_rules import Fit, ScaleRule

_MOST = 1.5
_TAIL = 256  # values; a tenth of all at most
_SHARE_OF_TAIL = 1 / 3  # of its length, in logarithms
_MIN_BITS = 8


class Headroom(ScaleRule):
    """The least squared error, with room for larger values than a few hundred samples hold.

    Clipping one of those harms a network more than coarser steps do, if there are enough steps. The room follows the
    length of the tail, so that a tensor with a bound, such as a ReLU6's, gets none.
    """

    def fit(self, rows: Tensor, form: Format, counts: Tensor | None = None) -> Fit:
        scale, zero_point = MSE().fit(rows, form, counts)
        if form.bits < _MIN_BITS or form.power_of_two:
            return scale, zero_point
        seen = rows.shape[1] if counts is None else float(counts[0].sum())
        below_tail = Percentile(100 * (1 - min(_TAIL / seen, 0.1)))
        largest, nearly = (rule.fit(rows, form, counts)[0] for rule in (MinMax(), below_tail))
        return scale * ((largest / nearly).nan_to_num(1.0) ** _SHARE_OF_TAIL).clamp(1, _MOST), zero_point
