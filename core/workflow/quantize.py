"""Quantizes a float model for a target."""

from collections.abc import Mapping
from typing import Any

import attrs
from torch import fx, nn

from core._options import require, strict_keywords
from core.backend import BaseManager, WeightsManager
from core.backend.pipeline import Pipeline
from core.backend.report import Report, raise_errors
from core.errors import ConfigError, PluginError, TraceError, UnsupportedError, grouped_warnings, some_of, warn
from core.graph.inputs import Inputs, unwrap
from core.graph.isolation import isolated, release_memory
from core.graph.recording.loops import LOOP_FUNCTIONS
from core.graph.revisions import note_revision
from core.graph.rewrites.adaptation import activate_early, replace_layers
from core.graph.rewrites.all_functions import convert_all_functions
from core.graph.rewrites.attention import with_open_attention
from core.graph.rewrites.editor import Editor
from core.graph.rewrites.folding import convert_batch_norms, fold_batch_norms
from core.graph.rewrites.functional import convert_functions
from core.graph.rewrites.weights import convert_embeddings, convert_weighted
from core.graph.sites.examples import remember_inputs
from core.graph.trainable.capture import checked_program, skeleton_copy
from core.graph.trainable.codegen import assemble
from core.graph.trainable.program import Program
from core.nn import HadamardClassifier, QuantEmbedding, QuantLayer, QuantScaleBias
from core.nn.layer import Quant
from core.ptq.widths import ORIGIN
from core.quant import Int, LearnedBits, Quantizer, Recipe
from core.quant.quantizers import BiasQuantizer
from core.workflow.filling import Filling, twins_taken, weighted_layers
from core.workflow.float_share import warn_of_float_share
from core.workflow.formats import Formats
from core.workflow.integer_biases import without_accumulator_grid
from core.workflow.origin import Origin
from core.workflow.overrides import assign, chosen_slots
from core.workflow.quantize_weights import quantize_weights
from core.workflow.targets import manager_for

_HOW_TO_APPLY = (
    "Here, make a change of layers in the float model, with torch's own, and a change of formats through `overrides`. "
    "With `check=False` you get the model, and printing it shows the names."
)


@strict_keywords
def quantize(
    model: nn.Module,
    target: str | type[BaseManager],
    example: Any = None,
    *,
    weight_bits: int | LearnedBits = 8,
    act_bits: int | LearnedBits | None = 8,
    group_size: int | None = None,
    dynamic: bool = False,
    embedding_bits: int | LearnedBits | None = None,
    recurrent: bool = False,
    accumulator_bits: int | None = None,
    overrides: Mapping[str, Quant] | None = None,
    fold_batch_norm: bool | None = None,
    quantize_batch_norm: bool = False,
    check: bool = True,
) -> Any:
    """A new, trainable model that `target` can run. Give it scales with `ptq.optimize`, `calibrate` or training.

    Args:
        model: A float model. It is left as it was.
        target: A name from `core.targets()`, or a manager class.
        example: A tensor, a tuple of arguments or a dict of keywords. The result, a `GraphModule`, takes these
            arguments. A target that needs no trace needs none, and the result keeps the model's class.
        weight_bits: The width of all weights. With `LearnedBits`, each layer learns its own.
        act_bits: That of all activations, the input included. None quantizes the weights alone, and needs no
            calibration. Where the target then rounds a layer's input unasked, the model does too.
        group_size: Gives the weights a scale for each group of this many inputs. A convolution with fewer input
            channels keeps its usual scales.
        dynamic: Whether the activations' scales are found at run time, as suits the target. It needs no calibration.
        embedding_bits: The width of the embeddings. None leaves them in float.
        recurrent: Whether to quantize `nn.RNN`, `nn.GRU` and `nn.LSTM` too.
        accumulator_bits: Keeps every sum of products with weights within this width, for any input.
        overrides: Specs, or None for float, under globs such as `"conv1.weight_quant"`.
        fold_batch_norm: Whether to fold. None leaves it to the target.
        quantize_batch_norm: Whether each batch norm that is not folded becomes a `QuantScaleBias`, whose gains get
            8 bits at least, unless they are learned, and one scale, unless the target has a power of two per channel.
        check: Whether to ask the target about each layer, and raise its errors. `core.check` also rehearses the export.

    Raises:
        TraceError: `forward` cannot be recorded.
        UnsupportedError: The target cannot run the model. The message lists every such layer.
    """
    manager, name = manager_for(target), type(unwrap(model)).__name__
    for option, flag in (("quantize_batch_norm", quantize_batch_norm), ("recurrent", recurrent)):
        require(isinstance(flag, bool), "quantize", option, flag, "a bool")
    if issubclass(manager, WeightsManager):
        unused = {"dynamic": dynamic, "recurrent": recurrent, "accumulator_bits": accumulator_bits}
        unused |= {"act_bits": act_bits not in (8, None), "quantize_batch_norm": quantize_batch_norm}
        for option in (option for option, value in unused.items() if value):
            raise ConfigError(f"target '{manager.name}' quantizes weights alone.", f"Leave out `{option}`.", name)
        _require_float(model)
        table = None if embedding_bits is None else Int(embedding_bits, group_size=group_size)
        weight = Int(weight_bits, group_size=group_size)
        return quantize_weights(unwrap(model), manager, weight, table, {} if overrides is None else overrides, check)
    if not isinstance(manager.recipe, Recipe | None):
        raise PluginError(f"its `recipe` is {manager.recipe!r}.", "Set it to a `Recipe(...)`.", manager.__name__)
    if manager.recipe is None:
        remedy = "Build the model from the layers of `core.nn`, or give the target's manager a `recipe`."
        raise UnsupportedError(f"target '{manager.name}' does not say how to quantize a float model.", remedy, name)
    recipe = attrs.evolve(manager.recipe, quantize_inputs_of=(*manager.recipe.quantize_inputs_of, HadamardClassifier))
    if fold_batch_norm is not None:
        recipe = attrs.evolve(recipe, fold_batch_norm=fold_batch_norm)
    widths: dict[str, Any] = {"weight_bits": weight_bits, "act_bits": act_bits, "embedding_bits": embedding_bits}
    formats = Formats(
        recipe=recipe, group_size=group_size, dynamic=dynamic, accumulator_bits=accumulator_bits, **widths
    )
    _require_float(model)
    if check:
        raise_errors(Report(manager.name, Pipeline(manager()).oversize(model)))
    with isolated():
        model = with_open_attention(model)
        editor = Editor(_program(model, example), skeleton_copy(model))
        norms = _convert(editor, recipe, quantize_batch_norm)
        if embedding_bits is not None:
            convert_embeddings(editor)
        release_memory()
        filling = Filling(editor, formats, twins_taken(manager, recurrent))
        overrides = {} if overrides is None else overrides
        result, layers = _with_quantizers(editor, filling, overrides, example)
        vars(result)[ORIGIN] = Origin(manager, attrs.asdict(formats, recurse=False), dict(overrides), *layers)
        remember_inputs(result, Inputs.of_example(result, example))
    if editor.program.eval_only:
        result.eval()
    own = {name for cls in manager.__mro__ if cls is not BaseManager for name in vars(cls)}
    check_binds = check and own.isdisjoint(("constrain", "constraints"))  # which saves a trace
    if not check_binds:
        with grouped_warnings() as held:
            manager.constrain(result, example)
            held.clear()  # a check says what keeps it from being traced
    if check:
        try:
            raise_errors(Pipeline(manager()).check(result, example, rehearse=False, binds=check_binds))
        except UnsupportedError as error:
            raise UnsupportedError(error.cause, f"{error.remedy}\n{_HOW_TO_APPLY}", error.layer) from None
    _warn_of(editor)
    warn_of_float_share(result, name, has_warned=bool(editor.left_in_float))
    with grouped_warnings():
        for path, module in result.named_modules():
            if isinstance(module, QuantScaleBias):
                module._warn_if_far_from(norms[module], path)
    return result


def _require_float(model: nn.Module) -> None:
    for path, module in unwrap(model).named_modules():
        if isinstance(module, QuantLayer | Quantizer) and not isinstance(module, HadamardClassifier):  # no float twin
            name = path or type(unwrap(model)).__name__
            raise ConfigError("it is already quantized.", "Pass the float model, and use `overrides`.", name)


def _program(model: nn.Module, example: Any) -> Program:
    """A model whose training code cannot be recorded can still be calibrated and deployed."""
    try:
        return checked_program(model, example, (False, True))
    except TraceError as error:
        program = checked_program(model, example, (False,))
        program.eval_only = f"`{error.layer}` cannot be recorded: {error.cause}"
        return program


def _convert(editor: Editor, recipe: Recipe, quantize_batch_norm: bool) -> dict[QuantScaleBias, Any]:
    """Gives the batch norm behind each QuantScaleBias."""
    convert_weighted(editor)
    convert_functions(editor, fixes_windows=recipe.replace is not None)
    if recipe.fold_batch_norm:
        fold_batch_norms(editor)
    norms = convert_batch_norms(editor) if quantize_batch_norm or recipe.quantize_all else {}
    if recipe.quantize_all:
        convert_all_functions(editor)
    if recipe.activate_early:
        activate_early(editor)
    if recipe.replace is not None:
        replace_layers(editor, recipe.replace)
    return norms


def _with_quantizers(editor: Editor, filling: Filling, overrides: Any, example: Any) -> tuple[fx.GraphModule, Any]:
    """With the `biases` and `inputs` of its `Origin`."""
    placement, later, layers = filling.placement, filling.later, weighted_layers(editor.root)
    if not layers and not any(isinstance(layer, QuantEmbedding) for layer in editor.root.modules()):
        found = "".join(f" There is no quantized layer for `{name}`." for name in editor.left_in_float[:1])
        remedy = "Pass a model with `Conv1d`, `Conv2d` or `Linear` layers that run in eval mode, outside TorchScript."
        remedy = _recurrent_remedy(editor) or remedy
        raise UnsupportedError(f"it has no layer to quantize.{found}", remedy, editor.program.name)
    result = assemble(editor.program, editor.root)
    chosen = chosen_slots(result, overrides, {*placement.added, *later})
    for slot, (name, quant) in chosen.items():
        assign(slot, name, quant, slot in placement.unsigned)
    filling.finish(chosen)
    editor.move_quantizers()
    retired = [(join, "input_quant") for join in placement.loose_joins() if (join, "input_quant") not in chosen]
    added = list(placement.added)
    for slot, replaced in placement.added.items():
        if chosen.keys().isdisjoint(replaced) and getattr(*slot) is not None:
            retired += replaced
        elif slot not in chosen:  # the caller has chosen a format for a quantizer that it would replace
            setattr(slot[0], slot[1], None)
    note_revision(result, [*added, *later], retired)
    ours = {x for x in layers if isinstance(x.bias_quant, BiasQuantizer) and (x, "bias_quant") not in chosen}
    lacking = without_accumulator_grid(result, Inputs.of_example(result, example)) if ours else ()
    for layer in ours.intersection(lacking):
        layer.bias_quant = None
    paths = {layer: path for path, layer in result.named_modules()}
    inputs = {paths[x]: tuple(filling.places[x]) for x in layers if x in paths and (x, "input_quant") not in chosen}
    return result, (sorted(paths[x] for x in ours if x in paths), inputs)


def _recurrent_remedy(editor: Editor) -> str:
    if any(node.target in LOOP_FUNCTIONS for node in editor.graph.nodes):
        return (
            "Hold each recurrent layer as a submodule of torch's own class, without pruning or `weight_norm`, and pass "
            "`recurrent=True`. `core.quantize_layers` also takes one that is pruned, or is the whole model."
        )
    has_any = any(type(layer) in (nn.RNN, nn.GRU, nn.LSTM) for layer in editor.root.modules())
    return "Pass `recurrent=True` for recurrent layers." if has_any else ""


def _float_remedy(editor: Editor) -> str:
    remedy = "give each a `Conv1d`, `Conv2d` or `Linear` that is a submodule of the model."
    first = _recurrent_remedy(editor)
    return f"{first} To quantize any others, {remedy}" if first else f"To quantize them, {remedy}"


def _warn_of(editor: Editor) -> None:
    name = editor.program.name
    if names := some_of(editor.left_in_float):
        warn(f"the weights of {names} stay in float, as no quantized layer can hold them.", _float_remedy(editor), name)
    if names := some_of(editor.frozen):
        cause = f"the weights of {names} are computed, as under pruning or `weight_norm`, and are now plain parameters."
        warn(cause, "To keep that constraint in further training, apply it to the result again.", name)
    if cause := editor.program.eval_only or "":
        remedy = "It can be calibrated and exported. To train it, switch that code off in the model's settings."
        warn(f"the result runs only in eval mode, since in training {cause}", remedy, name)
