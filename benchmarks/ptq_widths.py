"""`allocate_bits` beside uniform widths on ResNet-18, and beside widening the smallest layers on EfficientNet-Lite0."""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

import attrs
import timm
import torch
from torch import Tensor, nn

import core
from core.quant import Int
from data import BATCH, Data, load_for_ptq
from measures import logits_of, score
from printing import cpu, table
from ptq import MODEL

DEPTHWISE = "efficientnet_lite0.ra_in1k"
EXTRA_MB = (0.1, 0.3, 0.6)
Candidates = Iterator[tuple[str, nn.Module]]


def resnet(model: nn.Module, images: Tensor) -> Candidates:
    uniform, allocated = (core.quantize(model, "standard", images[:1], weight_bits=4) for _ in range(2))
    budget = core.summary(uniform).size_bits
    yield "Uniform 4 bits", uniform
    core.ptq.allocate_bits(allocated, images.split(BATCH), choices=range(2, 9), max_size_bits=budget, progress=False)
    yield "Allocated, 2 to 8 bits", allocated


def depthwise(model: nn.Module, images: Tensor) -> Candidates:
    def built(**options: object) -> nn.Module:
        return core.quantize(model, "standard", images[:1], **options)

    narrow, wide = core.summary(built(weight_bits=4)), built(weight_bits=8)
    eight_bits = core.targets()["standard"].recipe.weight_spec(8)
    sizes = {x.name: x.size_bits for x in narrow.layers}
    steps = sorted((x.size_bits - sizes[x.name], x.name) for x in core.summary(wide).layers if x.products)
    for megabytes in EXTRA_MB:
        room, overrides = megabytes * 8e6, dict[str, Int]()
        for cost, name in steps:
            if (room := room - cost) >= 0:
                overrides[f"{name}.weight_quant"] = attrs.evolve(
                    eight_bits, pair_limit=wide.get_submodule(name).weight_quant.form.pair_limit
                )
        yield f"{megabytes} MB more, smallest first", built(weight_bits=4, overrides=overrides)
        allocated, budget = built(weight_bits=4), narrow.size_bits + megabytes * 8e6
        core.ptq.allocate_bits(allocated, images.split(BATCH), choices=[4, 8], max_size_bits=budget, progress=False)
        yield f"{megabytes} MB more, allocated", allocated


def rows_for(name: str, data: Data) -> Iterator[list[str]]:
    model, images = timm.create_model(name, pretrained=True).eval(), data.calibration[::3]
    reference, start = logits_of(model, data.images), time.process_time()
    for label, quantized in (resnet if name == MODEL else depthwise)(model, images):
        row = [name, label, f"{core.summary(quantized).size_bits / 8e6:.2f}", f"{time.process_time() - start:.0f} s"]
        for method in (core.calibrate, core.ptq.optimize):
            method(quantized, images.split(BATCH), progress=False)
            found = score(logits_of(quantized.eval(), data.images), reference, data.labels)
            row.append(f"{found.sqnr:.1f} dB, {found.agreement:.0%}")
        print(*row, flush=True)
        yield row
        start = time.process_time()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, metavar="FOLDER", help="224x224 NNN.jpg, of class NNN")
    parser.add_argument("--only", nargs="+", choices=[MODEL, DEPTHWISE], default=[MODEL, DEPTHWISE])
    args = parser.parse_args()
    torch.set_num_threads(1)
    rows = [row for name in args.only for row in rows_for(name, load_for_ptq(args.data))]
    print(f"\n{cpu()}\n\n{table(['Model', 'Widths', 'MB', 'Time to choose', 'calibrate', 'optimize'], rows)}")


if __name__ == "__main__":
    main()
