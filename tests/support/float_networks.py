"""Float models, written as users write them."""

import torch
import torch.nn.functional as F
from torch import nn


def settled(model):
    """In eval mode, with batch norms whose statistics and gains are far from their defaults."""
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.running_mean is not None:
            layer.running_mean.normal_(0, 0.2)
            layer.running_var.uniform_(0.3, 1.5)
            if layer.affine:
                layer.weight.data.uniform_(0.5, 1.5)[0] *= -1
                layer.bias.data.normal_(0, 0.2)
    return model.eval()


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += self.skip(x)
        return self.relu(y)


class Residual(nn.Module):
    """For `images`: residual sums, a concatenation, functional calls, ReLU6 and dropout, in 9 layers with weights."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(2, 4, 3, padding=1)
        self.blocks = nn.Sequential(Block(4, 4), Block(4, 6))
        self.left, self.right = nn.Conv2d(6, 3, 1), nn.Conv2d(6, 6, 1, groups=6)
        self.fc = nn.Linear(9, 5)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.stem(x)), 2, 1)
        x = self.blocks(x)
        x = torch.cat([self.left(x).relu(), F.relu6(self.right(x))], dim=1)
        x = F.avg_pool2d(x, 4).view(x.size(0), -1)
        return self.fc(F.dropout(x, 0.1, self.training))


def smooth_images(count, channels=2, size=6):
    """Neighbours are alike, and so are the channels, as in photographs."""
    coarse = F.interpolate(torch.randn(count, 1, 3, 3), size, mode="bilinear")
    return coarse + 0.5 + 0.15 * torch.randn(count, channels, size, size)


class InvertedResidual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        wide = 3 * channels
        layers = nn.Conv2d(channels, wide, 1), nn.ReLU6(), nn.Conv2d(wide, wide, 3, padding=1, groups=wide), nn.ReLU6()
        self.body = nn.Sequential(*layers, nn.Conv2d(wide, channels, 1))

    def forward(self, x):
        return x + self.body(x)


class Mobile(nn.Module):
    """Of MobileNetV2's kind, for 3 channels of any size. Each sum feeds both a convolution and the next sum."""

    def __init__(self):
        super().__init__()
        self.stem, self.blocks = nn.Conv2d(3, 8, 3), nn.Sequential(*[InvertedResidual(8) for _ in range(3)])
        self.head = nn.Sequential(nn.Linear(8, 9), nn.ReLU(), nn.Linear(9, 4))

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)).mean((2, 3)))


class UNet(nn.Module):
    """For 3 channels. Its sides must be even, unless it `fits` the upsampled image to the other."""

    def __init__(self, fits=False):
        super().__init__()
        self.down, self.middle = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)
        self.up, self.fits = nn.Conv2d(8, 2, 3, padding=1), fits

    def forward(self, x):
        skip = self.down(x).relu()
        x = self.middle(F.max_pool2d(skip, 2, ceil_mode=self.fits)).relu()
        x = F.interpolate(x, skip.shape[2:]) if self.fits else F.interpolate(x, scale_factor=2)
        return self.up(torch.cat([x, skip], 1))


class Clips(nn.Module):
    """Layers that the first release left in float, wholly or in part. Its checkpoints load into this: keep it as is."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.words = nn.Conv3d(1, 4, 2), nn.BatchNorm3d(4), nn.Embedding(3, 4)
        self.up = nn.ConvTranspose3d(4, 4, 1)
        self.own, self.cross = nn.MultiheadAttention(4, 2), nn.MultiheadAttention(4, 2, kdim=2, vdim=2)
        self.rnn, self.head = nn.GRU(4, 4), nn.Linear(4, 3)

    def forward(self, x):
        y = self.up(self.norm(self.conv(x)).relu()).flatten(2).permute(2, 0, 1)
        y = y + self.words((y[..., 0] > 0).long())
        y = self.own(y, y, y)[0]
        return self.head(self.rnn(self.cross(y, y[..., :2], y[..., 2:])[0])[0][-1])
