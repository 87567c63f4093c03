"""The images, split into those that calibrate and those that measure."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

SIZE = (224, 224)
MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
BATCH = 25


@dataclass(frozen=True)
class Data:
    calibration: Tensor
    images: Tensor
    labels: Tensor

    @staticmethod
    def pixels(images: Tensor) -> Tensor:
        """From 0 to 1."""
        return images * STD + MEAN


def load(folder: Path) -> Data:
    """Every fourth `NNN.jpg`, in sorted order, calibrates. The others measure, with NNN as their class."""
    return _split(folder, measuring=(1, 2, 3))


def load_for_ptq(folder: Path) -> Data:
    """The last of every four measures, and no setting of the held-out methods was chosen on those."""
    return _split(folder, measuring=(3,))


def _split(folder: Path, measuring: tuple[int, ...]) -> Data:
    paths = sorted(folder.glob("[0-9][0-9][0-9].jpg"))
    if len(paths) < 2:
        raise ValueError(f"{folder} must hold at least two images named NNN.jpg, where NNN is the ImageNet class")
    images = torch.stack([_read(path) for path in paths])
    labels = torch.tensor([int(path.stem) for path in paths])
    held_out = torch.isin(torch.arange(len(paths)) % 4, torch.tensor(measuring))
    return Data(images[~held_out], images[held_out], labels[held_out])


def _read(path: Path) -> Tensor:
    with Image.open(path) as image:
        if image.size != SIZE:
            raise ValueError(f"{path} is {image.width}x{image.height}, not {SIZE[0]}x{SIZE[1]}")
        pixels = torch.from_numpy(np.array(image.convert("RGB")))
    return (pixels.permute(2, 0, 1) / 255 - MEAN) / STD
