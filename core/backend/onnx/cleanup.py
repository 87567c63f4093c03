"""Tidies the exporter's graph without changing its arithmetic.

The exporter's own optimizer is not used: it fuses a float convolution with its batch norm, which moves values, and it
merges equal initializers, which some consumers refuse.
"""

from collections.abc import Sequence

import onnx_ir as ir
import onnxscript.optimizer
from onnx_ir.passes import common

from core.backend.placeholders import PLACEHOLDER_MARK


def simplify(model: ir.Model, input_names: Sequence[str], output_names: Sequence[str], root: str) -> None:
    """Folds constants outside placeholders, removes what is unused, and names the inputs, outputs and initializers."""
    graph = model.graph
    common.InlinePass()(model)
    verdicts = {node: False for node in graph.all_nodes() if PLACEHOLDER_MARK in node.metadata_props}
    onnxscript.optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=verdicts.get)
    common.IdentityEliminationPass()(model)
    for removal in (common.RemoveUnusedNodesPass, common.RemoveUnusedFunctionsPass, common.RemoveUnusedOpsetsPass):
        removal()(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.OutputFixPass()(model)
    for value in list(graph.initializers.values()):
        assert value.name is not None
        if value.name.removeprefix(root) not in graph.initializers:
            value.name = value.name.removeprefix(root)
    for value, name in zip([*graph.inputs, *graph.outputs], [*input_names, *output_names], strict=False):
        value.name = name
    common.NameFixPass()(model)


def strip(model: ir.Model) -> None:
    """Removes the exporter's notes, whose stack traces hold the user's paths."""
    common.ClearMetadataAndDocStringPass()(model)
    model.metadata_props.clear()
    for graph in model.graphs():
        for value in (*graph.inputs, *graph.initializers.values(), *[out for node in graph for out in node.outputs]):
            value.metadata_props.clear()
            value.doc_string = None
    for domain in sorted(model.opset_imports):  # qonnx takes the first import for the standard one
        model.opset_imports[domain] = model.opset_imports.pop(domain)
    model.producer_name, model.producer_version = "core-quant", None
