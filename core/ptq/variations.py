"""Makes more images from a few hundred.

A network's last layers see few patches of each image, and fit those too closely. The float model is the teacher, so a
variation needs no label and need not look real. Of the crops, shifts and flips that were tried, splices helped most.
"""

import random

import torch
from torch import Tensor

from core.graph.inputs import Inputs

_IMAGE_RANK = 4
_ENOUGH_SAMPLES, _MOST_VARIATIONS = 2048, 3


def variations_for(inputs: Inputs, samples: int) -> int:
    """How many to make of each batch, if there are so many samples in all."""
    is_image = (
        len(inputs.tensors) == 1 and inputs.tensors[0].is_floating_point() and inputs.tensors[0].dim() == _IMAGE_RANK
    )
    return max(min(_ENOUGH_SAMPLES // samples - 1, _MOST_VARIATIONS), 0) if is_image else 0


def varied(inputs: Inputs, seed: int) -> Inputs:
    """Each image is half of one and half of another, both rolled at random and perhaps mirrored."""
    rng, (images,) = random.Random(seed), inputs.tensors
    *_, height, width = images.shape

    def moved(image: Tensor) -> Tensor:
        image = image.roll((rng.randrange(height), rng.randrange(width)), (-2, -1))
        return image.flip(-1) if rng.random() < 0.5 else image

    result = torch.stack([moved(image) for image in images])
    for image, other in zip(result, rng.sample(range(len(images)), len(images)), strict=True):
        image[..., width // 2 :] = moved(images[other])[..., width // 2 :]
    return inputs.replace([result])
