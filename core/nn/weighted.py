"""What layers with weights share: quantized weights and biases, and the accumulator's grid."""

from abc import abstractmethod
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from core.errors import ConfigError
from core.kernels import wide_dtype
from core.kernels.precision import exact_products, rounds_products
from core.nn.kernel import as_the_kernel
from core.nn.layer import Quant, QuantLayer, Value
from core.quant import Int, Quantizer
from core.quant.accumulators import accumulator_bits_of, least_scales
from core.quant.format import Role
from core.quant.quantizers import BiasQuantizer, RuleQuantizer
from core.tensor import Grid, QuantTensor, algebra
from core.tensor.quant_tensor import exact, grid_of

INT8 = Int(8)


class WeightLayout(NamedTuple):
    """The channels of a layer's input and output, its groups, and the dimension of both that holds the channels."""

    inputs: int
    outputs: int
    groups: int
    axis: int


class WeightedLayer(QuantLayer):
    """The base of layers that sum products of their input with a weight. They take part in GPTQ and bias correction.

    A subclass lists it ahead of a module that makes `weight` and `bias`, and writes `apply_weight`. The other methods'
    defaults suit a weight of the shape (outputs, inputs per group, *kernel), which is what "by output" means here.

    Args:
        weight_quant: Quantizes the weight.
        bias_quant: Quantizes the bias.
        args, kwargs: As for `QuantLayer`.
    """

    weight: Tensor
    bias: Tensor | None
    weight_quant: Quantizer | None
    bias_quant: Quantizer | None
    # The grid of the last input: a hint, with which `quant_weight()` gives the weights that forward used.
    _input_grid: Grid | None = None

    def __init__(self, *args: Any, weight_quant: Quant = INT8, bias_quant: Quant = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._set_quantizer("weight_quant", weight_quant)
        self._set_quantizer("bias_quant", bias_quant)

    @abstractmethod
    def apply_weight(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The float layer's arithmetic on plain tensors. `weight` is by output."""

    def weight_by_output(self, weight: Tensor) -> Tensor:
        """Rearranges a tensor in the shape of `weight`, so that each output has a row. The quantizer sees that form."""
        return weight

    def weight_as_stored(self, by_output: Tensor) -> Tensor:
        """Undoes `weight_by_output`."""
        return by_output

    @property
    def weight_layout(self) -> WeightLayout:
        """The sizes that follow from the weight and `groups`. If the channels lie elsewhere, `_replace` its `axis`."""
        shape, groups = self.weight_by_output(self.weight).shape, getattr(self, "groups", 1)
        return WeightLayout(shape[1] * groups, shape[0], groups, 1 - len(shape))

    def input_rows(self, x: Tensor) -> Tensor:
        """The vectors of `x` that meet the weight, as (rows, inputs). GPTQ takes its Hessian from them."""
        return x.movedim(self.weight_layout.axis, -1).reshape(-1, self.weight_layout.inputs)

    def quant_constants(self, input_grid: Grid | None = None) -> dict[str, Value]:
        weight = self._weight(input_grid)
        bias = self._bias(self._products_grid(input_grid, grid_of(weight)))
        return {"weight": self._stored(weight)} | ({} if bias is None else {"bias": bias})

    def count_products(self, input_shape: torch.Size, output_shape: torch.Size) -> int:
        return output_shape.numel() * self.weight_by_output(self.weight).shape[1:].numel()

    def compute(self, x: Value) -> Value:
        return self._accumulate(x)

    def _accumulate(self, x: Value, *options: Any) -> Value:
        """`options` go to `apply_weight`."""
        input_grid = grid_of(x)
        limit = accumulator_bits_of(self.weight_quant)
        if limit is not None:
            self._require_integers(input_grid)
        if self._follows_input and input_grid is not None:
            self.__dict__["_input_grid"] = attrs.evolve(input_grid, scale=input_grid.scale.detach())
        weight = self._weight(input_grid)
        needs_grid = self.bias_quant is not None or self.output_quant is not None or self.return_quant_tensor
        products = self._products_grid(input_grid, grid_of(weight)) if needs_grid else None
        bias = self._bias(products)

        def real() -> Tensor:
            with exact_products(x.device.type):
                return self.apply_weight(exact(x), _wide(weight), None if bias is None else _wide(bias), *options)

        y = real() if options else as_the_kernel(self, lambda kernel: kernel.products(self, x, weight, bias), real, x)
        grid = products
        if products is not None and bias is not None:
            grid = algebra.add(products, bias.grid) if isinstance(bias, QuantTensor) else None
        if grid is not None and limit is not None and limit < grid.bits:
            grid = attrs.evolve(grid, bits=limit)
        if grid is not None and not grid.per_tensor:
            trailing = y.dim() - 1 - self.weight_layout.axis % y.dim()
            grid = attrs.evolve(grid, scale=grid.scale.reshape(-1, *[1] * trailing))
        return y if grid is None else QuantTensor(y, grid)

    @property
    def _follows_input(self) -> bool:
        """Whether the weight's scale can depend on the input's grid."""
        return isinstance(self.bias_quant, BiasQuantizer) or accumulator_bits_of(self.weight_quant) is not None

    def _require_integers(self, input_grid: Grid | None) -> None:
        if input_grid is None or not input_grid.is_integer:
            found = "lies on no grid" if input_grid is None else f"is {input_grid.name}"
            remedy = "Give it an `input_quant` such as `Int(8)`, or set `return_quant_tensor=True` on the layer before."
            raise ConfigError(
                f"`accumulator_bits` needs the range of integer inputs, but its input {found}.", remedy, self
            )
        if not input_grid.per_tensor and (input_grid.dynamic is None or input_grid.block is not None):
            cause = "`accumulator_bits` needs one scale for all the inputs of a sum."
            raise ConfigError(cause, "Quantize its input without `per_channel` and `group_size`.", self)
        if self.bias is not None and self.bias_quant is not None and not isinstance(self.bias_quant, BiasQuantizer):
            cause = "`accumulator_bits` cannot count a bias that has a scale of its own."
            raise ConfigError(cause, "Use `bias_quant=IntBias()`, or None to add the bias afterwards.", self)

    def _compute_values(self, x: Tensor) -> Tensor | None:
        quantizer: Any = self._modules.get("weight_quant")  # far quicker than the attributes
        weight, bias = self._parameters.get("weight"), self._parameters.get("bias")
        is_computed = weight is None or "bias" not in self._parameters
        if quantizer is None or is_computed or type(self).compute is not WeightedLayer.compute:
            return None
        if bias is not None and (self.bias_quant is not None or bias.dtype != torch.float32):
            return None
        assert weight is not None
        is_rounded = torch.is_autocast_enabled("cpu") or rounds_products("cpu")
        weight = None if is_rounded else quantizer._values(self.weight_by_output(weight))
        return None if weight is None else self.apply_weight(x, weight, bias)

    def quant_weight(self, input_grid: Grid | None = None) -> QuantTensor:
        """The quantized weight, in the shape of `weight`.

        Its scale can depend on the input's, through an `IntBias` or `accumulator_bits`. Without `input_grid`, that of
        the layer's `input_quant` is taken, or else that of its last input. Before any input, the scale is not widened.
        """
        weight = self._weight(input_grid or self._usual_input_grid())
        if not isinstance(weight, QuantTensor):
            raise ConfigError("its weight is not quantized.", "Set `weight_quant`, or read `.weight`.", self)
        return self._stored(weight)  # type: ignore[return-value]

    def _stored(self, weight: Value) -> Value:
        """`weight_as_stored`, which takes a QuantTensor's scales along."""
        if not isinstance(weight, QuantTensor) or type(self).weight_as_stored is WeightedLayer.weight_as_stored:
            return weight if isinstance(weight, QuantTensor) else self.weight
        (grid,) = algebra.rearranged(weight.grid, weight.shape, lambda index: [self.weight_as_stored(index)])
        grid = weight.grid if weight.scale.dim() == 0 else grid
        return QuantTensor(self.weight_as_stored(exact(weight)), grid, weight._dtype)

    def quant_bias(self, input_grid: Grid | None = None) -> QuantTensor:
        """The quantized bias. `input_grid` is as for `quant_weight`."""
        input_grid = input_grid or self._usual_input_grid()
        if input_grid is None and isinstance(self.bias_quant, BiasQuantizer):
            raise ConfigError("its input's scale is not known.", "Run the model once, or pass `input_grid`.", self)
        bias = self._bias(self._products_grid(input_grid, grid_of(self._weight(input_grid))))
        if not isinstance(bias, QuantTensor):
            raise ConfigError("it has no quantized bias.", "Set `bias=True` and `bias_quant`, or read `.bias`.", self)
        return bias

    def _usual_input_grid(self) -> Grid | None:
        if self._follows_input and self.input_quant is not None and self.input_quant.calibrated:
            nothing = self.weight.new_empty(0, self.weight_layout.inputs, *[0] * (-1 - self.weight_layout.axis))
            return grid_of(self.input_quant(nothing))  # an empty batch changes no statistics
        return self._input_grid

    def _weight(self, input_grid: Grid | None) -> Value:
        """The weight that a call on this input grid computes with, with a row for each output."""
        bias, min_scale = self.bias, None
        if bias is not None and isinstance(self.bias_quant, BiasQuantizer):
            if self.weight_quant is None:
                cause = "IntBias needs the weight's scale, but the weight is not quantized."
                raise ConfigError(cause, "Set `weight_quant`, or use `bias_quant=None`.", self)
            if input_grid is not None and input_grid.per_tensor:
                min_scale = self.bias_quant.min_weight_scale(_wide(bias), input_grid.scale)
        if self.weight_quant is None:
            return self.weight_by_output(self.weight)
        by_output, quantizer = self.weight_by_output(self.weight), self.weight_quant
        if accumulator_bits_of(quantizer) is not None and input_grid is not None and input_grid.is_integer:
            assert isinstance(quantizer, RuleQuantizer)
            steps = None if min_scale is None else _wide(bias) / input_grid.scale.reshape(())  # type: ignore[arg-type]
            least = least_scales(_wide(by_output).flatten(1), steps, quantizer.current_form, input_grid)
            min_scale = least if min_scale is None else torch.maximum(min_scale, least)
        weight: QuantTensor = quantizer(by_output, input_grid, min_scale=min_scale)
        return weight

    def _bias(self, products: Grid | None) -> Value | None:
        return self.bias if self.bias is None or self.bias_quant is None else self.bias_quant(self.bias, products)

    def _products_grid(self, input_grid: Grid | None, weight_grid: Grid | None) -> Grid | None:
        """The grid of the sums of products, with one scale or a vector of them: one for each output channel."""
        if input_grid is None or weight_grid is None or not input_grid.per_tensor:
            return None
        scale, outputs = weight_grid.scale, self.weight_layout.outputs
        if weight_grid.block is not None:
            return None
        if not (weight_grid.per_tensor or scale.shape == (outputs, *[1] * (max(self.weight.dim(), 2) - 1))):
            return None
        low, high = algebra.product_span(input_grid, weight_grid)
        fan_in = int(self.weight.numel() // max(outputs, 1))  # sizes are tensors under `torch.jit.trace`
        scale = input_grid.scale.reshape(()) * scale.reshape(() if weight_grid.per_tensor else -1)
        return algebra.covering(scale, low * fan_in, high * fan_in, input_grid, weight_grid)

    def _result_dtype(self, input_dtype: torch.dtype) -> torch.dtype:
        return torch.promote_types(input_dtype, self.weight.dtype)

    def _role(self, slot: str) -> Role:
        role = super()._role(slot)
        inputs, outputs, _, axis = self.weight_layout
        if slot not in QuantLayer.quantizer_slots:  # a subclass's own
            return role
        channels = inputs if slot == "input_quant" else outputs
        if slot == "weight_quant":
            role = attrs.evolve(role, shape=tuple(self.weight_by_output(self.weight).shape), is_summed=True)
        return attrs.evolve(role, channels=channels, axis=axis if role.kind == "activation" else 0, features=axis)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._input_grid = None


def _wide(x: Value) -> Tensor:
    tensor: Tensor = exact(x)
    return tensor.to(wide_dtype(tensor.dtype))
