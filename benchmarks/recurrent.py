"""A GRU and an LSTM that read MNIST row by row: trained in float, quantized to 8 bits, and measured on their files."""

import argparse
import logging
import tempfile
import warnings
from pathlib import Path

import torch
from onnxruntime import InferenceSession
from onnxruntime.quantization import quantize_dynamic
from torch import Tensor, nn

import core
import mnist_training as mnist
from onnx_files import latencies, session_options
from printing import cpu, table

HIDDEN = 128


class Reader(nn.Module):
    def __init__(self, kind: type[nn.RNNBase]) -> None:
        super().__init__()
        self.rnn, self.head = kind(28, HIDDEN, batch_first=True), nn.Linear(HIDDEN, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.rnn(x)[0][:, -1])


def write_files(model: nn.Module, images: Tensor, folder: Path) -> dict[str, Path]:
    names = "Float", "quantize_dynamic", "core-quant", "core-quant, dynamic"
    paths = {name: folder / f"{index}.onnx" for index, name in enumerate(names)}
    with warnings.catch_warnings(action="ignore"):  # the older exporter writes ONNX's own GRU and LSTM at any batch
        torch.onnx.export(
            model, (images[:1],), paths["Float"], input_names=["x"], dynamic_axes={"x": [0, 1]}, dynamo=False
        )
    quantize_dynamic(paths["Float"], paths["quantize_dynamic"], per_channel=True)
    for name in names[2:]:
        quantized = core.quantize(model, "standard", images[:1], recurrent=True, dynamic="dynamic" in name)
        core.calibrate(quantized, [images], progress=False)
        core.export(quantized, "standard", images[:2], path=paths[name], dynamic_axes={"x": {1: "rows"}})
    return paths


def accuracy(path: Path, data: mnist.Digits) -> float:
    session = InferenceSession(path, session_options())
    return mnist.accuracy(lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder with mnist.npz")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    data, rows = mnist.load(args.data), []
    for kind in (nn.GRU, nn.LSTM):
        torch.manual_seed(0)
        model = mnist.train(Reader(kind), data, args.epochs, seed=0)
        with tempfile.TemporaryDirectory() as folder:
            paths = write_files(model, data.images[:500], Path(folder))
            timed = [latencies(paths, data.images[:count]) for count in (1, 64)]
            for name, path in paths.items():
                share = path.stat().st_size / paths["Float"].stat().st_size
                figures = f"{accuracy(path, data):.2f}%", f"{share:.1%}", *(f"{each[name] * 1e3:.2f}" for each in timed)
                rows.append([f"{kind.__name__}, {name}", *figures])
    print(f"{cpu()}.\n\n{table(['File', 'Accuracy', 'Size over float', 'Batch 1 (ms)', 'Batch 64 (ms)'], rows)}")


if __name__ == "__main__":
    main()
