"""Files with `dynamic_axes`, at sizes that neither calibration nor export has seen.

python benchmarks/other_sizes.py
"""

import itertools

import torch
import transformers
from torch import Tensor, nn

import core
from printing import table

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
TEXT = (
    "A quantized network keeps its weights and activations as small integers. The file is a quarter of the size, and "
    "it runs several times as fast on an ordinary processor. Rounding costs a little accuracy, which training can win "
    "back. "
)


class UNet(nn.Module):
    """Three levels, with random weights."""

    def __init__(self, widths: tuple[int, ...] = (3, 16, 32, 64)) -> None:
        super().__init__()
        self.down = nn.ModuleList(nn.Conv2d(a, b, 3, padding=1) for a, b in itertools.pairwise(widths))
        self.up = nn.ModuleList(nn.Conv2d(a + b, b, 3, padding=1) for a, b in itertools.pairwise(widths[:0:-1]))
        self.head = nn.Conv2d(widths[1], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for layer in self.down:
            x = layer(nn.functional.max_pool2d(x, 2) if skips else x).relu()
            skips.append(x)
        for layer, skip in zip(self.up, skips[-2::-1], strict=True):
            x = layer(torch.cat([nn.functional.interpolate(x, scale_factor=2), skip], 1)).relu()
        return self.head(x)


def rows(name: str, model: nn.Module, batches: list[dict[str, Tensor]], axes: dict[int, str]) -> list[list[str]]:
    """The first batch is the example, and calibrates."""
    example, *others = batches
    quantized = core.quantize(model.eval(), "standard", example)
    core.calibrate(quantized, [example], progress=False)
    artifact = core.export(quantized, "standard", example, dynamic_axes=dict.fromkeys(example, axes))
    return [
        [name, "x".join(map(str, next(iter(batch.values())).shape))]
        + [f"{core.compare(side, artifact, [batch]).sqnr:.1f}" for side in (quantized, model)]
        for batch in others
    ]


def main() -> None:
    torch.manual_seed(0)
    images = [{"x": torch.randn(2, 3, *size)} for size in ((64, 64), (20, 300), (256, 192))]
    found = rows("U-Net", UNet(), images, {2: "height", 3: "width"})
    tokenizer, encoder = (
        transformers.AutoTokenizer.from_pretrained(ENCODER),
        transformers.AutoModel.from_pretrained(ENCODER),
    )
    options = {"padding": True, "truncation": True, "return_tensors": "pt"}
    texts = [dict(tokenizer([TEXT * 9, TEXT[:70]], max_length=length, **options)) for length in (32, 7, 100, 300)]
    found += rows("all-MiniLM-L6-v2", encoder, texts, {1: "length"})
    print(table(["Model", "Input", "SQNR against the quantized model (dB)", "Against the float model"], found))


if __name__ == "__main__":
    main()
