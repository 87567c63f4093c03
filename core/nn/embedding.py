"""The quantized embedding."""

import copy
from typing import Any, ClassVar

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from core._options import strict_options
from core.errors import ConfigError
from core.nn.layer import Quant, QuantLayer, Value
from core.nn.weighted import INT8
from core.quant import Quantizer
from core.quant.format import Role
from core.quant.quantizers import FollowingQuantizer
from core.tensor import Grid, QuantTensor
from core.tensor.quant_tensor import exact


@strict_options
class QuantEmbedding(QuantLayer, nn.Embedding):
    """`nn.Embedding` with a quantized table. `per_channel` gives each row a scale, and groups run along a row."""

    quantizer_slots: ClassVar[tuple[str, ...]] = ("weight_quant", "output_quant")
    weight_quant: Quantizer | None

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        weight_quant: Quant = INT8,
        output_quant: Quant = None,
        return_quant_tensor: bool = False,
    ) -> None:
        table = num_embeddings, embedding_dim, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        options: dict[str, Any] = {"output_quant": output_quant, "return_quant_tensor": return_quant_tensor}
        super().__init__(*table, _weight, _freeze, device, dtype, **options)
        self._set_quantizer("weight_quant", weight_quant)

    def forward(self, input: Tensor) -> Value:  # type: ignore[override]
        if not isinstance(input, Tensor) or input.dtype not in (torch.int32, torch.int64):
            given = input.dtype if isinstance(input, Tensor) else f"a {type(input).__name__}"
            raise ConfigError(f"the input is {given}.", "Pass indices in int64 or int32, such as `x.long()`.", self)
        return self._leave(self.compute(input), self.weight.dtype)

    def compute(self, x: Any) -> Value:
        if self.max_norm is not None:  # in place, as in torch
            torch.embedding_renorm_(self.weight.detach(), x.contiguous(), self.max_norm, self.norm_type)
        options: dict[str, Any] = {"padding_idx": self.padding_idx, "scale_grad_by_freq": self.scale_grad_by_freq}
        if self.weight_quant is None:
            return F.embedding(x, self.weight, sparse=self.sparse, **options)
        if (by_row := self._row_quantizer()) is not None and x.numel():
            rows = F.embedding(x, self.weight, sparse=self.sparse, **options)
            found = by_row(rows.view(-1, self.embedding_dim))
            y, places = exact(found).view(rows.shape), torch.arange(x.numel(), device=x.device).view(x.shape)
            return QuantTensor(y, _of_rows(found.grid, places)) if self.return_quant_tensor else y
        table = self.weight_quant(self.weight.detach() if self.sparse else self.weight)
        y = F.embedding(x, exact(table), **options)
        if self.sparse:  # a quantizer takes no sparse gradient, so that goes round it
            rows = F.embedding(x, self.weight, sparse=True, **options)
            y = y + (rows - rows.detach())
        return QuantTensor(y, _of_rows(table.grid, x)) if self.return_quant_tensor else y

    def _row_quantizer(self) -> Quantizer | None:
        """One for any rows of the table, where each group's scale follows its own values. A table can be large."""
        own = self.weight_quant
        if type(own) is not FollowingQuantizer or own.form.scale_type is None or own.form.blocks is None:
            return None
        if own._is_watched or torch.compiler.is_compiling():
            return None
        result = copy.copy(own)
        result.form = attrs.evolve(own.form, channels=None)
        return result

    def quant_weight(self) -> QuantTensor:
        """The quantized table."""
        if self.weight_quant is None:
            raise ConfigError("its weight is not quantized.", "Set `weight_quant`, or read `.weight`.", self)
        table: QuantTensor = self.weight_quant(self.weight)
        return table

    def quant_constants(self, input_grid: Grid | None = None) -> dict[str, Value]:
        return {"weight": self.weight if self.weight_quant is None else self.quant_weight()}

    def _role(self, slot: str) -> Role:
        role = super()._role(slot)
        return role if role.kind == "weight" else attrs.evolve(role, channels=self.embedding_dim, axis=-1)


def _of_rows(grid: Grid, indices: Tensor) -> Grid:
    if grid.scale.dim() < 2 or grid.per_tensor:
        return grid
    zero_point = None if grid.zero_point is None else grid.zero_point[indices]
    block = grid.block and (*[1] * indices.dim(), grid.block[-1])
    return attrs.evolve(grid, scale=grid.scale[indices], zero_point=zero_point, block=block)
