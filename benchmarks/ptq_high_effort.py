"""ResNet-18 with 4-bit weights in every layer: `effort="high"` beside Brevitas's learned rounding."""

import argparse
import time
from pathlib import Path

import timm
import torch
from torch import Tensor, nn
from torch.fx.experimental.optimization import fuse

import core
from core.quant import Int, Learned
from data import BATCH, load_for_ptq
from measures import logits_of, score
from printing import cpu, table
from ptq import MODEL

RUNS = ("standard-8", "brevitas-8", "inputs-4", "standard-4", "brevitas-4")


def ours(model: nn.Module, images: Tensor, kind: str, act_bits: int, seconds: float) -> nn.Module:
    """`standard` is the whole network in integers. `inputs` has quantizers only where Brevitas has them."""
    if kind == "standard":
        quantized = core.quantize(model, "standard", images[:1], weight_bits=4, act_bits=act_bits)
    else:
        quantized = core.quantize_layers(
            fuse(model),
            weight_quant=Int(4, per_channel=True, scale=Learned()),
            input_quant=Int(act_bits, signed=False, scale=Learned()),
            overrides={"conv1.input_quant": Int(act_bits, scale=Learned())},
        )
    steps = core.ptq.optimize(quantized, images.split(BATCH), effort="high", time_budget=seconds, progress=False)
    print(steps, flush=True)
    return quantized.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, metavar="FOLDER", help="224x224 NNN.jpg, of class NNN")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=RUNS, help="the tool and the activations' width")
    parser.add_argument("--iterations", type=int, default=400, help="Brevitas's, for each layer: to match our time")
    parser.add_argument("--seconds", type=float, default=1000, help="our time budget")
    parser.add_argument("--every", type=int, default=1, help="calibrates on one in so many of the 375 images")
    args = parser.parse_args()
    torch.set_num_threads(1)
    data, rows = load_for_ptq(args.data), []
    for run in args.only:
        torch.manual_seed(0)
        (kind, bits), model = run.split("-"), timm.create_model(MODEL, pretrained=True).eval()
        reference, start = logits_of(model, data.images), time.process_time()
        if kind == "brevitas":
            import with_learned_round

            quantized = with_learned_round.quantize(model, data.calibration[:: args.every], int(bits), args.iterations)
        else:
            quantized = ours(model, data.calibration[:: args.every], kind, int(bits), args.seconds)
        seconds, found = time.process_time() - start, score(logits_of(quantized, data.images), reference, data.labels)
        rows.append([f"W4A{bits}", kind, f"{found.agreement:.1%}", f"{found.sqnr:.1f} dB", f"{seconds:.0f} s"])
        print(*rows[-1], flush=True)
    print(f"\n{cpu()}\n\n{table(['Format', 'Tool', 'Agreement', 'SQNR', 'CPU time'], rows)}")


if __name__ == "__main__":
    main()
