"""Chooses the operators for each site, and says what cannot be written."""

import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from core import Grid, QuantTensor, UnsupportedError
from core import nn as qnn
from core.backend import BaseHandler, QuantProduct, QuantResample, Site, torch_functions
from core_plugin_tflite import operations
from core_plugin_tflite.formats import Int8, Operand
from core_plugin_tflite.operations import AVERAGE_POOLS, MAX_POOLS, is_call
from core_plugin_tflite.runtimes import Runtime
from core_plugin_tflite.writing import clamps, elementwise, layout, padding, shapes, spatial, weighted
from core_plugin_tflite.writing.builder import Builder, checked, next_grid
from core_plugin_tflite.writing.graph import Tensor
from core_plugin_tflite.writing.layout import Value

Writer = Callable[..., Value | None]

_BY_CLASS: dict[tuple[type, ...], Writer] = {
    (qnn.QuantLinear,): weighted.linear,
    (qnn.QuantConv1d, qnn.QuantConv2d): weighted.convolution,
    (qnn.QuantConvTranspose1d, qnn.QuantConvTranspose2d): weighted.transposed_convolution,
    (qnn.QuantScaleBias,): weighted.scale_bias,
    (qnn.QuantEltwiseAdd,): elementwise.add,
    (QuantProduct,): elementwise.multiply,
    (qnn.QuantCat,): shapes.cat,
    (nn.Identity,): elementwise.identity,
    (nn.ReLU, nn.Hardtanh): elementwise.clamp,
    (nn.LeakyReLU,): elementwise.leaky_relu,
    (nn.PReLU,): elementwise.prelu,
    (nn.Hardswish,): elementwise.hardswish,
    (nn.Hardsigmoid,): elementwise.hardsigmoid,
    (nn.Sigmoid, nn.Tanh): elementwise.table,
    (nn.Softmax,): elementwise.softmax,
    (*AVERAGE_POOLS, *MAX_POOLS): spatial.pool,
    padding.PAD_LAYERS: padding.pad,
}
_BY_FUNCTION: dict[Any, Writer] = {
    function: writer
    for names, writer in (("pad", padding.pad), ("cat concat concatenate", shapes.cat))
    for function in torch_functions(names)
}
_ROUNDING_NOTHING = (shapes.rearrange, shapes.cat, padding.pad, spatial.resize_to_nearest)
_SUPPORTED = "Do this step outside the model, or use a layer that docs/targets/tflite.md lists."
ROUNDING_REMEDY = "Call `core.targets()[target].constrain(model, example)`, and give each result one quantizer."


class Handler(BaseHandler):
    """`build` writes all sites together, since an operator's grid and order depend on its neighbours."""

    handled_layer = (
        *(qnn.QuantLinear, qnn.QuantConv1d, qnn.QuantConv2d, qnn.QuantConvTranspose1d, qnn.QuantConvTranspose2d),
        *(qnn.QuantScaleBias, qnn.QuantEltwiseAdd, QuantProduct, qnn.QuantCat, qnn.QuantDropout, qnn.QuantUpsample),
        *(qnn.QuantIdentity, qnn.QuantReLU, qnn.QuantHardTanh, qnn.QuantSigmoid, qnn.QuantTanh, qnn.QuantActivation),
        *(qnn.QuantMaxPool1d, qnn.QuantMaxPool2d, qnn.QuantAvgPool2d, qnn.QuantAdaptiveAvgPool2d, QuantResample),
    )

    def prepare_for_export(self, site: Site) -> None:
        return


def build(handlers: Sequence[BaseHandler], runtime: Runtime) -> Builder:
    """It reports through the handlers."""
    builder, sites = Builder(runtime), [handler.site for handler in handlers]
    for handler in handlers:
        builder.site = site = handler.site
        try:
            if site not in builder.values and not _is_constant(site):
                _write(builder, site, sites)
        except UnsupportedError as error:
            handler.error(error.cause, error.remedy)
        while builder.cautions:
            handler.warn(*builder.cautions.pop())
    return builder


def _is_constant(site: Site) -> bool:
    return site.function is not operator.getitem and all(x is not None for x in site.constants)


def _write(builder: Builder, site: Site, sites: Sequence[Site]) -> None:
    if not site.input_shapes:  # a part of what was refused
        return
    writer, count = _writer_for(site), len(builder.operators)
    result = writer(builder, *_operands(builder, site, sites))
    if result is None:
        return
    if site.quantizes:
        result = builder.readable[site.key] = clamps.between(builder, result, builder.target())
    builder.values[site] = dataclasses.replace(result, is_private=result.is_private and site.next is not None)
    rounds = any(each.output.form != each.inputs[0].form for each in builder.operators[count:])
    rounds = rounds or not (site.selects or writer in _ROUNDING_NOTHING)
    if rounds and not isinstance(site.arithmetic, type(builder.runtime.arithmetic)):
        cause = f"the model does not round here as {builder.runtime.name} does, so some codes may differ by one."
        builder.cautions.append((cause, ROUNDING_REMEDY))
        builder.inexact.append(site.name)


def _writer_for(site: Site) -> Writer:
    operation = site.operation
    if is_call(operation, torch.add) or is_call(operation, torch.mul):
        return elementwise.with_number
    if operations.mean_dims(operation, site.input_shapes[0]) is not None:
        return spatial.mean
    if operations.is_linear_resize(operation):
        return spatial.resize_linearly
    if site.selects and site.is_a(nn.Upsample, *torch_functions("interpolate")):
        return spatial.resize_to_nearest
    by_class = (writer for classes, writer in _BY_CLASS.items() if isinstance(operation, classes))
    if writer := next(by_class, _BY_FUNCTION.get(site.function)):
        return writer
    is_pool = "pool" in str(getattr(operation, "__name__", type(operation).__name__)).lower()
    if (site.selects and not is_pool) or site.is_a(*shapes.LIKE_ANOTHER):
        return shapes.rearrange
    name = type(operation).__name__ if isinstance(operation, nn.Module) else site.name.rpartition(".")[2]
    if isinstance(operation, nn.modules.batchnorm._BatchNorm):
        raise UnsupportedError("a batch norm has no int8 operator.", "Use `QuantScaleBias.from_batch_norm`.")
    raise UnsupportedError(f"this target has no int8 operator for {name}.", _SUPPORTED)


def _operands(builder: Builder, site: Site, sites: Sequence[Site]) -> Iterator[Value]:
    """One that a refused site should have given is made up, so that the sites after it are checked too."""
    given = site.producers, site.input_names, site.constants, site.input_grids, site.input_shapes
    for producer, name, constant, grid, shape in zip(*given, strict=True):
        if constant is not None:
            if grid is None:
                raise UnsupportedError("one of its operands is a constant in float.", "Give that a QuantIdentity.")
            yield builder.constant(Operand.of(QuantTensor(constant, checked(grid))))
        elif name is not None:
            if name not in builder.inputs:
                builder.inputs[name] = _input(name, shape, [each for each in sites if name in each.input_names])
            yield builder.inputs[name]
        elif producer in builder.values:
            yield builder.values[producer]
        else:
            is_image = len(shape) == 4
            order = layout.channels_last(4) if is_image else range(len(shape))
            tensor = Tensor(
                "", tuple(shape[dim] for dim in order), Int8(1.0 if grid is None else grid.scale.max().item())
            )
            yield Value.of(tensor, shape, order, is_image)


def _input(name: str, shape: torch.Size, readers: Sequence[Site]) -> Value:
    grids: list[Grid | None] = [next_grid(each) if each.selects else None for each in readers]
    forms = {None if grid is None else Int8.of(checked(grid)) for grid in grids}
    if (form := forms.pop()) is None or forms:
        remedy = "Start the model with one QuantIdentity, or make it with `core.quantize` and `act_bits=8`."
        raise UnsupportedError(f"the input '{name}' does not go to one quantizer, but the file takes int8.", remedy)
    is_image = _is_image(readers, len(shape))
    order = layout.channels_last(len(shape)) if is_image else range(len(shape))
    result = Value.of(Tensor(name, tuple(shape[dim] for dim in order), form), shape, order, is_image)
    return dataclasses.replace(result, is_private=False)


def _is_image(readers: Sequence[Site], rank: int) -> bool:
    """Whether an input has channels in dimension 1, by what first reads it other than value by value."""
    while rank in (3, 4) and readers:
        site = readers[0]
        if site.is_a(*shapes.PERMUTATIONS, nn.Linear):
            return False
        if isinstance(site.operation, (nn.Conv1d, nn.ConvTranspose1d, qnn.QuantScaleBias, *AVERAGE_POOLS, *MAX_POOLS)):
            return True
        if site.output_shape is None or len(site.output_shape) != rank or isinstance(site.operation, nn.Conv2d):
            break
        readers = site.users
    return rank == 4
