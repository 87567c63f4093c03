"""Our 8-bit files beside those of ONNX Runtime's `quantize_static`: exactness, latency and size.

python benchmarks/deployment.py --data FOLDER
"""

import argparse
import tempfile
from pathlib import Path

import timm
import torch
from torch import Tensor, nn

import core
import onnx_files
import with_onnxruntime
from data import BATCH, load
from printing import cpu, table

# By name: timm's, and whether it gets trained weights. Speed and exactness need none.
MODELS = {
    "ResNet-18": ("resnet18.a1_in1k", True),
    "ResNet-50": ("resnet50.a1_in1k", True),
    "MobileNetV2": ("mobilenetv2_100", False),
    "MobileNetV3": ("mobilenetv3_large_100", False),
    "EfficientNet-B0": ("efficientnet_b0", False),
}
BATCHES = {1: 200, 16: 20}  # and the rounds for each


def built(name: str, images: Tensor) -> nn.Module:
    """Random weights get batch norms that suit them."""
    torch.manual_seed(0)
    known_as, is_trained = MODELS[name]
    model = timm.create_model(known_as, pretrained=is_trained, **({} if is_trained else {"bn_momentum": 1.0}))
    if not is_trained:
        model.train()(images)
    return model.eval()


def measured(name: str, calibration: Tensor, images: Tensor, folder: Path) -> list[str]:
    model = built(name, calibration[:BATCH])
    files = {side: folder / f"{side}.onnx" for side in ("float", "ours", "theirs")}
    onnx_files.export_float(model, calibration[:2], files["float"])
    with_onnxruntime.quantize_for_speed(files["float"], calibration, files["theirs"])
    quantized = core.quantize(model, "standard", calibration[:1])
    core.calibrate(quantized, calibration.split(BATCH), progress=False)
    core.export(quantized, "standard", path=files["ours"])
    wanted = torch.cat([quantized(batch) for batch in images.split(BATCH)])
    differing = int((onnx_files.logits_of(files["ours"], images) != wanted).sum())
    cells = [name, f"{differing} of {wanted.numel():,}"]
    for size, rounds in BATCHES.items():
        seconds = onnx_files.latencies(files, images[:size], rounds)
        cells += [f"{1e3 * seconds['ours']:.1f}", *(f"{seconds['ours'] / seconds[x]:.2f}" for x in ("theirs", "float"))]
    return [*cells, f"{files['ours'].stat().st_size / files['theirs'].stat().st_size:.3f}"]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder of 224x224 photographs named NNN.jpg")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    options = parser.parse_args()
    torch.set_num_threads(1)
    data = load(options.data)
    timings = [f"Batch {size}: {what}" for size in BATCHES for what in ("ms", "over theirs", "over float")]
    with tempfile.TemporaryDirectory() as folder:
        rows = [measured(name, data.calibration[:50], data.images[:100], Path(folder)) for name in options.only]
    print(table(["Model", "Logits that differ", *timings, "Size over theirs"], rows))
    print(f"\n{cpu()}")


if __name__ == "__main__":
    main()
