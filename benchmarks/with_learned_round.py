"""Brevitas's learned rounding, through the trainer and the helpers of its example for ImageNet classifiers.

The `layerwise` backend quantizes each layer's weights and input, and nothing else. Mixed precision is turned off, since
float16 is slow on a CPU.
"""

import contextlib
import io
from argparse import Namespace
from functools import partial

import torch
from brevitas.graph.quantize import preprocess_for_quantize
from brevitas_examples.common.learned_round import learned_round_trainer
from brevitas_examples.imagenet_classification.ptq import learned_round_utils as example
from brevitas_examples.imagenet_classification.ptq import ptq_common
from torch import Tensor, nn

from data import BATCH

# The kind of parameter, the loss, and the learning rate times the number of iterations.
METHODS = {"identity": ("mse", 2.0), "hard_sigmoid": ("regularised_mse", 20.0)}


def quantize(model: nn.Module, images: Tensor, act_bits: int, iterations: int, method: str = "identity") -> nn.Module:
    batches, (loss, rate) = [(batch, None) for batch in images.split(BATCH)], METHODS[method]
    settings = Namespace(
        learned_round=method,
        learned_round_loss=loss,
        learned_round_iters=iterations,
        learned_round_lr=rate / iterations,
        learned_round_lr_scheduler="LinearLR",
        learned_round_batch_size=8,
    )
    config = example.parse_args_to_dataclass(settings)
    config.training_args.use_amp = False
    with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):  # progress bars
        model = ptq_common.quantize_model(
            preprocess_for_quantize(model, merge_bn=True, equalize_iters=0),
            backend="layerwise",
            layerwise_first_last_bit_width=4,
            quant_format="int",
            scale_factor_type="float_scale",
            weight_bit_width=4,
            weight_quant_granularity="per_channel",
            weight_param_method="mse",
            act_bit_width=act_bits,
            act_quant_type="sym",
            act_quant_percentile=99.999 if act_bits > 4 else 99.9,
            bias_bit_width=32,
        ).eval()
        for layer in (model.conv1, model.fc):  # the option above also sets their inputs' width
            layer.input_quant.quant_injector = layer.input_quant.quant_injector.let(bit_width=act_bits)
            layer.input_quant.init_tensor_quant()
        with torch.no_grad():
            model.eval()(images[:1])  # sets the weight scales
        ptq_common.calibrate(batches, model)
        # These spread a model over GPUs, and the second fails with this release of accelerate.
        learned_round_trainer.offload_model = learned_round_trainer.remove_hooks = lambda model: model
        example.LearnedRoundTrainer(config=config).train(
            model=model,
            model_forward=example.vision_forward,
            block_forward=example.vision_block_forward,
            data_loader=batches,
            cache=example.CacheVision(),
            get_blocks_fn=partial(example.get_blocks, block_check_fn=example.is_layer),
            keep_gpu=True,
        )
        ptq_common.apply_bias_correction(batches, model)
    return model.eval()
