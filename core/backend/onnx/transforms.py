"""Transforms that several ONNX targets need."""

import onnx


def move_domain_attributes_into_domain(model: onnx.ModelProto) -> onnx.ModelProto:
    """Moves each node that has a string attribute `domain` into that domain, and imports the domain. In place."""
    imported = {opset.domain for opset in model.opset_import}
    graphs = [model.graph]
    while graphs:
        for node in graphs.pop().node:
            for attribute in list(node.attribute):
                graphs += [attribute.g] if attribute.HasField("g") else attribute.graphs
                if attribute.name == "domain" and attribute.type == onnx.AttributeProto.STRING:
                    node.domain = attribute.s.decode()
                    node.attribute.remove(attribute)
                    if node.domain not in imported:
                        imported.add(node.domain)
                        model.opset_import.append(onnx.helper.make_opsetid(node.domain, 1))
    return model
