"""Compares post-training quantization of a ResNet-18 with ONNX Runtime's and Brevitas's, and prints Markdown."""

import argparse
import copy
import tempfile
from collections.abc import Iterable
from pathlib import Path

import timm
import torch
from torch import Tensor, nn

import measures
import onnx_files
import report
from data import Data, load
from report import BREVITAS, FLOAT, ONNX_RUNTIME, OURS, OURS_DPU, Contender, Result

MODEL = "resnet18.a1_in1k"
CONTENDERS = {
    "core-w8a8": Contender(OURS, 8),
    "onnxruntime-w8a8": Contender(ONNX_RUNTIME, 8),
    "brevitas-w8a8": Contender(BREVITAS, 8),
    "core-w4a8": Contender(OURS, 4),
    "brevitas-w4a8": Contender(BREVITAS, 4),
    "core-dpuv2": Contender(OURS_DPU, 8),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, metavar="FOLDER", help="224x224 NNN.jpg, of class NNN")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), help="default: all")
    parser.add_argument("--threads", type=int, default=1, help="for torch and ONNX Runtime alike (default: 1)")
    args = parser.parse_args()
    if args.threads < 1:
        parser.error("--threads must be at least 1")
    torch.set_num_threads(args.threads)  # the ONNX Runtime sessions follow it
    try:
        data = load(args.data)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(report.setting(MODEL, data, args.threads), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        compare([contender for key, contender in CONTENDERS.items() if key in args.only], data, Path(folder))


def compare(contenders: Iterable[Contender], data: Data, folder: Path) -> None:
    model = timm.create_model(MODEL, pretrained=True).eval()
    reference = measures.logits_of(model, data.images)
    files = {FLOAT: onnx_files.export_float(model, data.calibration[:1], folder / "float.onnx")}
    results = {}
    for index, contender in enumerate(contenders):
        torch.manual_seed(0)
        path = folder / f"{index}.onnx"
        quantized = quantize(contender, copy.deepcopy(model), files[FLOAT], data.calibration.clone(), path)
        if isinstance(quantized.model, Path):
            files[str(contender)] = quantized.model
            logits = onnx_files.logits_of(quantized.model, data.images)
        else:
            logits = measures.logits_of(quantized.model, data.images)
        results[contender] = Result(measures.score(logits, reference, data.labels), quantized.seconds)
        print(report.line(contender, results[contender], quantized.note), flush=True)
    float_accuracy = measures.score(reference, reference, data.labels).accuracy
    print(f"\n{report.quality_table(float_accuracy, results)}", flush=True)
    if len(files) > 1:
        print(f"\n{report.file_table(onnx_files.profile(files, data.images[:1]))}")


def quantize(
    contender: Contender, model: nn.Module, float_file: Path, images: Tensor, path: Path
) -> measures.Quantized:
    """Imports a tool when its turn comes, so that `--only` works without the others installed."""
    if contender.tool == ONNX_RUNTIME:
        import with_onnxruntime

        return with_onnxruntime.quantize(float_file, images, path)
    if contender.tool == BREVITAS:
        import with_brevitas

        return with_brevitas.quantize(model, images, contender.weight_bits)
    import with_core

    if contender.tool == OURS_DPU:
        return with_core.quantize_for_dpu(model, images)
    return with_core.quantize(model, images, contender.weight_bits, path)


if __name__ == "__main__":
    main()
