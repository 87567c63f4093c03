"""Turns Annotate nodes into the graph's `finn_datatype` annotations."""

import onnx_ir as ir

from core_plugin_finn.thresholds import SIGN
from core_plugin_finn.transforms.graph import origin

IS_SIGN = "finn.is_sign"  # in a MultiThreshold node's `meta`
_ANNOTATIONS = "quant_parameter_tensor_names"  # where onnx-ir keeps a value's `quantization_annotation`


def datatype_of(value: ir.Value | None) -> str | None:
    return None if value is None else value.meta.get(_ANNOTATIONS, {}).get("finn_datatype")


def set_datatype(value: ir.Value | None, name: str) -> None:
    assert value is not None
    value.meta[_ANNOTATIONS] = {"finn_datatype": name}


class WriteAnnotations(ir.passes.InPlacePass):
    """Afterwards there is no Annotate node. The type of a reshaped input is given to the input itself."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph = model.graph
        nodes = [node for node in graph if node.op_type == "Annotate"]
        for node in nodes:
            source, result = node.inputs[0], node.outputs[0]
            assert source is not None
            datatype, producer = node.attributes["finn_datatype"].as_string(), source.producer()
            if datatype == SIGN:
                assert producer is not None
                producer.meta[IS_SIGN] = True
            else:
                set_datatype(origin(source), datatype)
            if producer is None and result.is_graph_output():  # an input cannot be an output too
                node.domain, node.op_type = "", "Identity"
                node.attributes.clear()
                continue
            name = result.name
            result.replace_all_uses_with(source, replace_graph_outputs=True)
            graph.remove(node, safe=True)
            if producer is not None:
                source.name = name
        return ir.passes.PassResult(model, modified=bool(nodes))
