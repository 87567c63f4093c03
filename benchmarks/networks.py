"""The networks that are timed. Those for training are built from any library's layers."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

BITS = 4


@dataclass(frozen=True)
class Layers:
    """`conv` and `linear` take the arguments of torch's layers. `relu` includes the quantizer."""

    conv: Callable[..., nn.Module]
    linear: Callable[..., nn.Module]
    relu: Callable[[], nn.Module]

    def conv_block(self, inputs: int, outputs: int, kernel: int, **options: int) -> list[nn.Module]:
        return [self.conv(inputs, outputs, kernel, bias=False, **options), nn.BatchNorm2d(outputs), self.relu()]

    def linear_block(self, inputs: int, outputs: int) -> list[nn.Module]:
        return [self.linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), self.relu()]


def mlp(layers: Layers) -> nn.Module:
    hidden = [layer for inputs in (784, 64, 64) for layer in layers.linear_block(inputs, 64)]
    return nn.Sequential(*hidden, layers.linear(64, 10))


def cnv(layers: Layers) -> nn.Module:
    model, inputs = nn.Sequential(), 3
    for outputs in (64, 64, None, 128, 128, None, 256, 256):
        model.extend([nn.MaxPool2d(2)] if outputs is None else layers.conv_block(inputs, outputs, 3))
        inputs = outputs or inputs
    return model.extend([nn.Flatten(), *layers.linear_block(256, 512), layers.linear(512, 10)])


def depthwise(layers: Layers) -> nn.Module:
    model, inputs = nn.Sequential(*layers.conv_block(3, 32, 3, stride=2, padding=1)), 32
    for outputs, stride in zip((64, 128, 128, 256, 256, 512), (1, 2, 1, 2, 1, 2), strict=True):
        model.extend(layers.conv_block(inputs, inputs, 3, stride=stride, padding=1, groups=inputs))
        model.extend(layers.conv_block(inputs, outputs, 1))
        inputs = outputs
    return model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), layers.linear(512, 10)])


def activation(layers: Layers) -> nn.Module:
    return layers.relu()


# By name: the builder, and the shape of a batch.
NETWORKS = {
    "MLP": (mlp, (100, 784)),
    "CNV": (cnv, (16, 3, 32, 32)),
    "Depthwise": (depthwise, (16, 3, 64, 64)),
    "One activation": (activation, (4_000_000,)),
}


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        shrinking = (nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))
        self.downsample = nn.Sequential(*shrinking) if stride > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += x if self.downsample is None else self.downsample(x)
        return self.relu(y)


def resnet18() -> nn.Module:
    """In float, as He et al. (2015) give it for ImageNet."""
    model = nn.Sequential(nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    for inputs, outputs in ((64, 64), (64, 128), (128, 256), (256, 512)):
        model.extend([BasicBlock(inputs, outputs), BasicBlock(outputs, outputs)])
    return model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)])


def tiny_cnn() -> nn.Module:
    """In float, for 1x8x8 images."""
    features = nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(128, 10))
