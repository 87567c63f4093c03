"""Converts a timm model with litert-torch, and quantizes that file with ai-edge-quantizer's recipe for static int8.

It runs in an environment of its own, since litert-torch pins an older LiteRT: `with_ai_edge.py MODEL IMAGES.npy FILE`.
"""

import sys
from pathlib import Path

import litert_torch
import numpy as np
import timm
import torch
from ai_edge_quantizer import quantizer, recipe


def main(name: str, images_path: str, output: str) -> None:
    images, in_float = np.load(images_path), str(Path(output).with_suffix(".float.tflite"))
    model = litert_torch.to_channel_last_io(timm.create_model(name, pretrained=True).eval(), args=[0]).eval()
    litert_torch.convert(model, (torch.from_numpy(images[:1]),)).export(in_float)
    tool = quantizer.Quantizer(in_float, recipe.static_wi8_ai8())
    ranges = tool.calibrate({"serving_default": [{"args_0": image[None]} for image in images]})
    Path(output).write_bytes(tool.quantize(ranges).quantized_model)


if __name__ == "__main__":
    main(*sys.argv[1:])
