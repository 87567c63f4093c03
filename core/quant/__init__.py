"""What to quantize to: the specs that layers take, the rules that set their scales, and the Quantizer contract."""

from core.quant.base import Quantizer
from core.quant.current import current_scales
from core.quant.float_specs import MX, NVFP4, Float
from core.quant.learned_bits import LearnedBits
from core.quant.recipe import Recipe
from core.quant.scale_rules import MSE, AbsMax, AbsMean, Fixed, Learned, MeanSigma, MinMax, Percentile
from core.quant.specs import Binary, Int, IntBias, Ternary, Trunc

__all__ = [
    "MSE",
    "MX",
    "NVFP4",
    "AbsMax",
    "AbsMean",
    "Binary",
    "Fixed",
    "Float",
    "Int",
    "IntBias",
    "Learned",
    "LearnedBits",
    "MeanSigma",
    "MinMax",
    "Percentile",
    "Quantizer",
    "Recipe",
    "Ternary",
    "Trunc",
    "current_scales",
]
