"""How far `ptq.optimize` is above `calibrate` on three transformers, with 8-bit weights and static activations."""

import argparse
import copy
import time
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn

import core
from data import load_for_ptq
from printing import cpu, table

MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "dinov2": "facebook/dinov2-small",
    "vit": "google/vit-base-patch16-224",
}
TUNING_TEXT = 300_000  # characters at the start of the text, on which settings were chosen
Batch = dict[str, Tensor]


class Embedder(nn.Module):
    """Each sentence's mean token."""

    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(MODELS["minilm"], add_pooling_layer=False)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        tokens = self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        return (tokens * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)


class Vision(nn.Module):
    """ViT's logits, or DINOv2's class token."""

    def __init__(self, key: str) -> None:
        super().__init__()
        kind = transformers.AutoModelForImageClassification if key == "vit" else transformers.AutoModel
        self.model, self.output = kind.from_pretrained(MODELS[key]), "logits" if key == "vit" else "pooler_output"

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)[self.output]


def task(key: str, folder: Path) -> tuple[nn.Module, list[Batch], list[Batch]]:
    """The model, the batches that calibrate and those that measure."""
    if key == "minilm":
        text = (folder / "wikitext.txt").read_text(encoding="utf-8")[TUNING_TEXT:]
        lines = [line for line in text.splitlines() if len(line) > 200]
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[key])
        options = {"padding": True, "truncation": True, "max_length": 128, "return_token_type_ids": False}
        parts = lines[: len(lines) // 2 : len(lines) // 128][:64], lines[-128:]
        cut = ([part[at : at + 16] for at in range(0, len(part), 16)] for part in parts)
        return Embedder(), *([dict(tokenizer(x, **options, return_tensors="pt")) for x in each] for each in cut)
    data = load_for_ptq(folder / "imagenet500")
    parts = data.calibration[::11][:32], data.images[::2]
    if key == "vit":  # it was trained on pixels from -1 to 1
        parts = [data.pixels(x) * 2 - 1 for x in parts]
    return Vision(key), *([{"images": x} for x in part.split(8)] for part in parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder with wikitext.txt and imagenet500")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    rows = []
    for key in args.only:
        model, batches, new = task(key, args.data)
        untouched = core.quantize(model.eval(), "standard", batches[0])
        wanted, sqnrs = torch.cat([model(**x) for x in new]), []
        for method in (core.calibrate, core.ptq.optimize):
            quantized, start = copy.deepcopy(untouched), time.process_time()
            result = method(quantized, batches, progress=False)
            seconds, found = time.process_time() - start, torch.cat([quantized(**x) for x in new])
            sqnrs.append(float(20 * (wanted.norm() / (found - wanted).norm()).log10()))
        rows.append([MODELS[key], *(f"{x:.1f} dB" for x in (*sqnrs, sqnrs[1] - sqnrs[0])), f"{seconds:.0f} s"])
        print(f"{' '.join(rows[-1])}\n{result}\n", flush=True)
    print(f"{cpu()}\n\n{table(['Model', 'calibrate', 'optimize', 'Gain', 'CPU time'], rows)}")


if __name__ == "__main__":
    main()
