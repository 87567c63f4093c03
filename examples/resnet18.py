"""Quantizes a pretrained ResNet-18 without training it, and exports it for ONNX Runtime. Needs timm."""

import argparse
from pathlib import Path

import timm
import torch
from PIL import Image

import core

BATCH = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, required=True, help="a folder of JPEG photographs; every fourth calibrates"
    )
    parser.add_argument("--weight-bits", type=int, default=8)
    parser.add_argument("--output", default="resnet18.onnx", help="where to write the file")
    options = parser.parse_args()
    paths = sorted(path for path in options.data.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if len(paths) < 2:
        parser.error(f"{options.data} must hold at least two JPEG files, and better 500")

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = torch.stack([prepare(Image.open(path).convert("RGB")) for path in paths])
    is_held_out = torch.arange(len(images)) % 4 != 0

    quantized = core.quantize(model, "standard", example=images[:1], weight_bits=options.weight_bits)
    core.ptq.optimize(quantized, images[~is_held_out].split(BATCH))
    artifact = core.export(quantized, "standard", path=options.output)
    print(artifact.verification)

    with torch.no_grad():
        same = [artifact.run(x).argmax(1) == model(x).argmax(1) for x in images[is_held_out].split(BATCH)]
    print(f"The file picks the float model's class on {torch.cat(same).float().mean():.1%} of the other images.")
    print(f"Wrote {options.output}, of {Path(options.output).stat().st_size / 1e6:.1f} MB.")


if __name__ == "__main__":
    main()
