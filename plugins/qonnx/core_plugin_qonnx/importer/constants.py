"""Tensors that do not depend on the input. A quantized one keeps its format until a layer takes it."""

from collections.abc import Callable

import attrs
import numpy as np
import torch
from torch import Tensor, nn

from core_plugin_qonnx.importer.formats import Format


@attrs.frozen(eq=False)
class Constant:
    """`array` is the file's value.

    Attributes:
        latent: If it is quantized, the value before that, which training goes on from.
        format: If it is quantized, with scales and zero points in its own shape.
        parameters: Those made so far from the tensor of the file that this one derives from.
    """

    array: np.ndarray
    latent: Tensor | None = None
    format: Format | None = None
    parameters: list[tuple[object, nn.Parameter]] = attrs.Factory(list)

    @property
    def tensor(self) -> Tensor:
        return torch.tensor(self.array.copy())

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def rank(self) -> int:
        return self.array.ndim

    @property
    def fits_a_layer(self) -> bool:
        return self.format is None or self.format.is_grid

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Constant":
        """`move` rearranges elements. Each takes its scale along."""
        array = move(self.tensor).numpy()
        if self.latent is None or self.format is None:
            return attrs.evolve(self, array=array)
        return attrs.evolve(self, array=array, latent=move(self.latent), format=self.format.moved(move))

    def times(self, factor: Tensor | float) -> "Constant":
        """If it is quantized, `factor` must be positive, and goes into the scale."""
        array = (self.tensor * factor).numpy()
        if self.latent is None or self.format is None:
            return attrs.evolve(self, array=array)
        form = attrs.evolve(self.format, scale=self.format.scale * factor)
        return attrs.evolve(self, array=array, latent=self.latent * factor, format=form)

    def parameter(self, values: Tensor, owner: object = None) -> nn.Parameter:
        """A parameter with `values`. Uses of one tensor share it, if they have the same `owner`."""
        for its_owner, parameter in self.parameters:
            if its_owner is owner and torch.equal(parameter, values):
                return parameter
        self.parameters.append((owner, nn.Parameter(values.clone(memory_format=torch.contiguous_format))))
        return self.parameters[-1][1]
