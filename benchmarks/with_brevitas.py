"""Brevitas's graph flow for ImageNet classifiers, called through the functions of its own example.

The `fx` backend gives every layer the same weight width, the first and the last too, and quantizes residual sums.
GPTQ, bias correction and the percentile are those of Brevitas's table of best configurations for ResNet-18. The other
settings gave the highest SQNR in trials on a few images without GPTQ, where asymmetric activations lost over 4 dB.
"""

import contextlib
import io
import time

import torch
from brevitas.graph.quantize import preprocess_for_quantize
from brevitas_examples.imagenet_classification.ptq import ptq_common
from torch import Tensor, nn

from data import BATCH
from measures import Quantized

# By weight width. At 4 bits equalization lowered the SQNR, and scales that minimize the squared error raised it.
EQUALIZE_ITERATIONS = {8: 20, 4: 0}
WEIGHT_SCALES = {8: "stats", 4: "mse"}
WEIGHT_SYMMETRY = {8: "asym", 4: "sym"}


def quantize(model: nn.Module, images: Tensor, weight_bits: int) -> Quantized:
    batches = [(batch, None) for batch in images.split(BATCH)]
    with contextlib.redirect_stderr(io.StringIO()):  # progress bars
        start = time.process_time()
        model = preprocess_for_quantize(model, merge_bn=True, equalize_iters=EQUALIZE_ITERATIONS[weight_bits])
        model = ptq_common.quantize_model(
            model,
            backend="fx",
            quant_format="int",
            scale_factor_type="float_scale",
            weight_bit_width=weight_bits,
            weight_quant_granularity="per_channel",
            weight_param_method=WEIGHT_SCALES[weight_bits],
            weight_quant_type=WEIGHT_SYMMETRY[weight_bits],
            act_bit_width=8,
            act_quant_type="sym",
            act_quant_percentile=99.999,
            bias_bit_width=32,
        ).eval()
        with torch.no_grad():
            model(images[:1])  # sets the weight scales
        ptq_common.calibrate(batches, model)
        ptq_common.apply_gptq(batches, model, act_order=True)
        ptq_common.apply_bias_correction(batches, model)
        seconds = time.process_time() - start
    return Quantized(model.eval(), seconds, "Measured on its simulation in torch.")
