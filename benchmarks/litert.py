"""`.tflite` files in LiteRT's default interpreter, beside ai-edge-quantizer's, and whether each equals its model."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
from ai_edge_litert.interpreter import Interpreter
from torch import Tensor, nn

import core
from data import BATCH, Data, load_for_ptq
from measures import logits_of, score
from printing import cpu, table
from ptq import MODEL

ROUNDS = 100


class File:
    def __init__(self, content: bytes) -> None:
        self.size, self.interpreter, self.seconds = len(content), Interpreter(model_content=content), []
        self.interpreter.allocate_tensors()

    def logits(self, images: Tensor) -> Tensor:
        (given,), (found,), rows = self.interpreter.get_input_details(), self.interpreter.get_output_details(), []
        for image in images.movedim(1, -1).numpy():
            codes = np.rint(image[None] / np.float32(given["quantization"][0])) + given["quantization"][1]
            self.interpreter.set_tensor(given["index"], codes.clip(-128, 127).astype(np.int8))
            self.interpreter.invoke()
            rows.append(torch.tensor(self.interpreter.get_tensor(found["index"])).float())
        return (torch.cat(rows) - found["quantization"][1]) * found["quantization"][0]

    def time(self) -> None:
        start = time.process_time()
        self.interpreter.invoke()
        self.seconds.append(time.process_time() - start)


def beside_the_peer(data: Data, python: str) -> str:
    model, images = timm.create_model(MODEL, pretrained=True).eval(), data.calibration[::3]
    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, "images.npy"), Path(folder, "peer.tflite")
        np.save(paths[0], images.movedim(1, -1).contiguous().numpy())
        subprocess.run([python, Path(__file__).with_name("with_ai_edge.py"), MODEL, *paths], check=True)
        files = {"ai-edge-quantizer, int8": (peer := File(paths[1].read_bytes()))}
    for bits in (8, 4):
        quantized = core.quantize(model, "tflite", images[:1], weight_bits=bits)
        core.ptq.optimize(quantized, images.split(BATCH), progress=False)
        files[f"core-quant, int{bits} weights"] = File(core.export(quantized, "tflite").model)
    reference = logits_of(model, data.images)
    scores = {name: score(file.logits(data.images), reference, data.labels) for name, file in files.items()}
    for file in [*files.values()] * ROUNDS:
        file.time()
    rows = []
    for name, file in files.items():
        ratio = statistics.median(a / b for a, b in zip(file.seconds, peer.seconds, strict=True))
        accuracy = f"{scores[name].sqnr:.1f} dB", f"{scores[name].agreement:.1%}"
        rows.append([name, *accuracy, f"{file.size / 1e6:.2f}", f"{ratio:.2f}"])
    return table(["File", "SQNR", "Agreement", "MB", "Latency against the peer's"], rows)


def mobilenet_v3(images: Tensor) -> nn.Module:
    """With random weights, and batch norms that have seen the images."""
    model = torchvision.models.mobilenet_v3_small(norm_layer=lambda channels: nn.BatchNorm2d(channels, momentum=None))
    logits_of(model.train(), images)
    return model


def exactness(data: Data) -> str:
    images, new, rows = data.calibration[:BATCH], data.images[:8], []
    models = {name: timm.create_model(name, pretrained=True) for name in (MODEL, "mobilenetv2_100.ra_in1k")}
    for name, model in (models | {"mobilenet_v3_small": mobilenet_v3(images)}).items():
        quantized = core.quantize(model.eval(), "tflite", images[:1])
        core.calibrate(quantized, [images], progress=False)
        rows.append([name])
        for target in ("tflite", "tflite_micro"):
            core.targets()[target].constrain(quantized, images[:1])
            artifact = core.export(quantized, target, verify=False)
            rows[-1].append(str(int((artifact.run(new) != logits_of(quantized, new)).sum())))
        with tempfile.TemporaryDirectory() as folder:
            artifact.save(path := Path(folder, "model.tflite"))
            command = sys.executable, "-m", "ethosu.vela", path, "--output-dir", folder
            said = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        rows[-1].append(said.partition("CPU operators = ")[2].split()[0])
    return table(["Model", "Logits that differ in LiteRT", "In Micro", "Operators that Vela leaves on the CPU"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, metavar="FOLDER", help="224x224 NNN.jpg, of class NNN")
    parser.add_argument("--peer-python", required=True, help="one that has litert-torch and timm")
    args = parser.parse_args()
    torch.set_num_threads(1)
    data = load_for_ptq(args.data)
    print(f"{cpu()}\n\n{exactness(data)}\n", flush=True)
    print(beside_the_peer(data, args.peer_python))


if __name__ == "__main__":
    main()
