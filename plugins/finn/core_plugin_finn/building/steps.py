"""Custom steps for FINN's builder. A build script gets a copy of those that its network needs."""

from typing import Any

from core_plugin_finn.building.script import is_finn_plus


def step_transposed_convolutions(model: Any, cfg: Any) -> Any:
    """Makes each a convolution over an image with zeros between its pixels and around them.

    FINN's own InferPixelPaddingDeconv has no `output_padding`, no depthwise form, and one padding for all sides.
    """
    from onnx import helper
    from qonnx.transformation.general import SortGraph

    for node in model.get_nodes_by_op_type("ConvTranspose"):
        given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        _, channels, *size = model.get_tensor_shape(node.input[0])
        kernel, strides, dilations = given["kernel_shape"], given["strides"], given["dilations"]
        spaced = [(size[dim] - 1) * strides[dim] + 1 for dim in (0, 1)]
        pads = [dilations[dim] * (kernel[dim] - 1) - given["pads"][dim] for dim in (0, 1)]
        pads += [pads[dim] + given["output_padding"][dim] for dim in (0, 1)]
        layer = {"domain": "finn.custom_op.fpgadataflow", "backend": "fpgadataflow", "NumChannels": channels}
        layer |= {"inputDataType": model.get_tensor_datatype(node.input[0]).name, "SIMD": channels}
        padded = [spaced[dim] + pads[dim] + pads[dim + 2] for dim in (0, 1)]
        chain: list[tuple[str, Any, Any]] = [
            ("Transpose", {"perm": [0, 2, 3, 1]}, [1, *size, channels]),
            ("FMPadding_Pixel", {**layer, "ImgDim": size, "Stride": strides}, [1, *spaced, channels]),
            ("FMPadding", {**layer, "ImgDim": spaced, "Padding": pads}, [1, *padded, channels]),
            ("Transpose", {"perm": [0, 3, 1, 2]}, [1, channels, *padded]),
        ]
        for index, (op_type, attributes, shape) in enumerate(chain):
            if op_type == "Transpose" or shape != chain[index - 1][2]:
                result = f"{node.output[0]}_{index}"
                model.graph.node.append(helper.make_node(op_type, node.input[:1], [result], **attributes))
                model.set_tensor_shape(result, shape)
                model.set_tensor_datatype(result, model.get_tensor_datatype(node.input[0]))
                node.input[0] = result
        weight = model.get_initializer(node.input[1])[:, :, ::-1, ::-1]
        model.set_initializer(node.input[1], weight.swapaxes(0, 1) if given["group"] == 1 else weight)
        window = {"kernel_shape": kernel, "dilations": dilations, "strides": [1, 1], "pads": [0] * 4}
        node.CopyFrom(helper.make_node("Conv", node.input, node.output, group=given["group"], **window))
    return model.transform(SortGraph())


def step_upsampling(model: Any, cfg: Any) -> Any:
    """FINN's own step converts only the old Upsample node, and no Resize."""
    from qonnx.core.data_layout import NHWC

    if is_finn_plus():
        from finn.transformation.fpgadataflow.convert_to_hw.upsample import InferUpsample
    else:
        from finn.transformation.fpgadataflow.convert_to_hw_layers import InferUpsample

    for node in model.get_nodes_by_op_type("Resize"):
        model.set_tensor_layout(node.input[0], NHWC)
    return model.transform(InferUpsample())


def step_padding_for_amd(model: Any, cfg: Any) -> Any:
    """AMD's release builds the padding of a convolution, but no Pad."""
    from onnx import helper

    for node in [] if is_finn_plus() else model.get_nodes_by_op_type("Pad"):
        _, *size, channels = model.get_tensor_shape(node.input[0])
        layer = {"domain": "finn.custom_op.fpgadataflow", "backend": "fpgadataflow", "NumChannels": channels}
        layer |= {"inputDataType": model.get_tensor_datatype(node.input[0]).name, "SIMD": channels}
        layer |= {"ImgDim": size, "Padding": model.get_initializer(node.input[1]).tolist()}
        node.CopyFrom(helper.make_node("FMPadding", node.input[:1], node.output, **layer))
    return model


def step_layers_for_amd(model: Any, cfg: Any) -> Any:
    """Converts the layers that AMD's release has, but leaves out of its own step. finn-plus needs none of this."""
    if is_finn_plus():
        return model
    from finn.transformation.fpgadataflow import convert_to_hw_layers as to_hw
    from finn.transformation.streamline.absorb import AbsorbConsecutiveTransposes
    from qonnx.core.data_layout import NHWC
    from qonnx.transformation.infer_data_layouts import InferDataLayouts

    model = model.transform(to_hw.InferPool()).transform(to_hw.InferVectorVectorActivation())
    model = model.transform(AbsorbConsecutiveTransposes())
    for flatten in model.get_nodes_by_op_type("Reshape"):  # it has no Reshape, so labels are taken from one pixel
        turn, chain = model.find_producer(flatten.input[0]), [model.find_consumer(flatten.output[0])]
        while chain[-1] is not None and chain[-1].op_type in ("Mul", "Add"):
            chain.append(model.find_consumer(chain[-1].output[0]))
        is_pixel = model.get_tensor_shape(flatten.input[0])[2:] == [1, 1]
        if is_pixel and turn and turn.op_type == "Transpose" and chain[-1] and chain[-1].op_type == "TopK":
            chain[0].input[0] = turn.input[0]
            model.graph.node.remove(flatten)
            if not model.find_consumers(turn.output[0]):
                model.graph.node.remove(turn)
            for name in (name for node in chain for name in node.output):
                element = model.get_tensor_valueinfo(name).type.tensor_type.elem_type
                model.set_tensor_shape(name, [1, 1, *model.get_tensor_shape(name)], element)
                model.set_tensor_layout(name, NHWC)
    model = model.transform(InferDataLayouts())
    model = model.transform(to_hw.InferChannelwiseLinearLayer())
    model = model.transform(to_hw.InferAddStreamsLayer()).transform(to_hw.InferConcatLayer())
    return model.transform(to_hw.InferDuplicateStreamsLayer())


def step_convert_without_host(model: Any, cfg: Any) -> Any:
    """FINN's own conversion, with all from a Cast on hidden from it. It would build some of that in float layers."""
    from finn.builder.build_dataflow_steps import step_convert_to_hw

    graph, host, made = model.graph, [], set[str]()
    for node in list(graph.node):
        if node.op_type == "Cast" or made.intersection(node.input):
            host.append(node)
            made.update(node.output)
            graph.node.remove(node)
    outputs, read = list(graph.output), {name for node in host for name in node.input}
    values = [value for value in graph.value_info if value.name in made]
    constants = {each.name: model.get_initializer(each.name) for each in graph.initializer if each.name in read}
    handed = [value for value in graph.value_info if value.name in read - made and model.find_producer(value.name)]
    for value in (*values, *handed):
        graph.value_info.remove(value)
    del graph.output[:]
    graph.output.extend([*handed, *(value for value in outputs if value.name not in made)])
    model = step_convert_to_hw(model, cfg)
    graph = model.graph
    for name, array in constants.items():
        model.set_initializer(name, array)
    graph.value_info.extend([*graph.output[: len(handed)], *values])
    del graph.output[:]
    graph.output.extend(outputs)
    graph.node.extend(host)
    return model
