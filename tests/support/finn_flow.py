"""FINN's estimate-only flow, from its public transformations: its builder cannot be imported without Vivado."""

import collections
import contextlib
import importlib
import io
import os
import tempfile
import warnings

import attrs
import numpy as np

PART = "xc7z020clg400-1"
HARDWARE = "finn.custom_op.fpgadataflow"
_PACKAGES = {
    "q": "qonnx.transformation",
    "s": "finn.transformation.streamline",
    "d": "finn.transformation.fpgadataflow",
    "hw": "finn.transformation.fpgadataflow.convert_to_hw",
    "f": "finn.transformation",
    "a": "finn.analysis.fpgadataflow",
}
SHAPES, TYPES = "q.infer_shapes.InferShapes", "q.infer_datatypes.InferDataTypes"
LAYOUTS, NAMES = "q.infer_data_layouts.InferDataLayouts", "q.general.GiveUniqueNodeNames"
STREAMLINE, TRANSPOSES = "s.Streamline", "s.absorb.AbsorbConsecutiveTransposes"
FLATTEN, POOLS = "f.move_reshape.RemoveCNVtoFCFlatten", "s.reorder.MakeMaxPoolNHWC"
CONVERSIONS = [
    ("XnorPopcountMatMul", "hw.binary_matrix_vector_activation.InferBinaryMatrixVectorActivation"),
    ("MatMul", "hw.quantized_matrix_vector_activation.InferQuantizedMatrixVectorActivation"),
    ("MatMul", "hw.vector_vector_activation.InferVectorVectorActivation"),
    ("TopK", "hw.label_select.InferLabelSelectLayer"),
    ("MultiThreshold Quant", ("hw.requant.InferRequantLayer", {"bitwidth_threshold": 9})),
    ("MultiThreshold", "hw.thresholding.InferThresholdingLayer"),
    ("Pad", "hw.fm_padding.InferFMPadding"),
    ("MaxPool AveragePool MaxPoolNHWC QuantAvgPool2d", "hw.pool.InferPool"),
    ("ReduceMax ReduceSum ReduceMean", "hw.pool_from_reduce.InferPoolFromReduce"),
    ("Im2Col", "hw.conv_inp_gen.InferConvInpGen"),
    ("ConvolutionInputGenerator", FLATTEN),
    ("Concat", "hw.concat.InferConcatLayer"),
    ("Mul Div Sub Add", "hw.elementwise_binary_operation.InferElementwiseBinaryOperation"),
    ("Relu", "hw.relu_as_elementwise_max.InferReLUAsElementwiseMax"),
]


@attrs.define
class Design:
    """What came of a file.

    Attributes:
        outputs: For each stage that runs in Python, the outputs on all samples, joined along dimension 1.
        streamlined: The nodes after streamlining.
        software: The nodes that were not converted.
        layers: The specialised layers of the one partition.
        floats: Those of them with a float stream.
        resources: FINN's estimate.
    """

    outputs: dict = attrs.Factory(dict)
    streamlined: list = attrs.Factory(list)
    software: list = attrs.Factory(list)
    layers: list = attrs.Factory(list)
    floats: list = attrs.Factory(list)
    resources: collections.Counter = attrs.Factory(collections.Counter)

    def count(self, *prefixes):
        return sum(layer.startswith(prefixes) for layer in self.layers)


def build(proto, inputs):
    """Raises unless FINN makes one partition of `proto`. `inputs` holds the samples of its first input."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # Without these, importing finn makes a folder in the user's home.
        os.environ.update(FINN_SETTINGS=f"{folder}/settings.yaml", FINN_BUILD_DIR=folder, NUM_DEFAULT_WORKERS="1")
        _load("finn.util.settings.initialize_dummy_settings")()
        _load("d.specialize_layers.SpecializeLayers")  # importing it registers the Reshape layer, as the builder does
        design, model = Design(), _load("qonnx.core.modelwrapper.ModelWrapper")(proto, make_deepcopy=True)
        for stage in (tidy, streamline, convert, minimize):
            model = stage(model)
            design.outputs[stage.__name__] = _run(model, np.asarray(inputs))
            if stage is streamline:
                design.streamlined = [node.op_type for node in model.graph.node]
        design.software = [node.op_type for node in model.graph.node if not node.domain.startswith(HARDWARE)]
        model = specialize(model, folder)
        for node in model.graph.node:
            design.layers.append(node.op_type)
            if any(model.get_tensor_datatype(name).name == "FLOAT32" for name in (node.input[0], node.output[0])):
                design.floats.append(node.op_type)
        for estimate in _load("a.res_estimation.res_estimation")(model, PART).values():
            design.resources.update({key: value for key, value in estimate.items() if "efficiency" not in key})
        return design


def tidy(model):
    if _has(model, "Quant BipolarQuant Trunc"):
        model = _load("qonnx.util.cleanup.cleanup_model")(model)
        model = _apply(model, "f.qonnx.convert_qonnx_to_finn.ConvertQONNXtoFINN")
    model = _apply(model, SHAPES, "q.fold_constants.FoldConstants", NAMES, "q.general.GiveReadableTensorNames", TYPES)
    return _apply(model, "q.general.RemoveStaticGraphInputs")


def streamline(model):
    model = _apply(model, "s.absorb.AbsorbScalarBiasIntoMultiThreshold", STREAMLINE)
    if _has(model, "Conv"):
        model = _apply(model, "q.lower_convs_to_matmul.LowerConvsToMatMul", POOLS)
        model = _apply(model, "s.absorb.AbsorbTransposeIntoMultiThreshold", POOLS, TRANSPOSES)
    model = _apply(model, "q.bipolar_to_xnor.ConvertBipolarMatMulToXnorPopcount", STREAMLINE)
    return _apply(model, "s.absorb.AbsorbScalarMulAddIntoTopK", LAYOUTS, "q.general.RemoveUnusedTensors")


def convert(model):
    for triggers, step in CONVERSIONS:
        model = _apply(model, step) if _has(model, triggers) else model
    model = _apply(model, "hw.duplicate_streams.InferDuplicateStreamsLayer")
    if _has(model, "Requant"):
        model = _apply(model, "d.absorb_into_requant.AbsorbElementwiseOpsIntoRequant")
    model = _apply(model, TRANSPOSES, FLATTEN, NAMES, LAYOUTS, TYPES, SHAPES, "hw.reshape.InferReshape")
    return _apply(model, "hw.shuffle.InferShuffle") if _has(model, "Transpose") else model


def minimize(model):
    weights = "d.minimize_weight_bit_width.MinimizeWeightBitWidth"
    model = _apply(model, weights, "d.minimize_accumulator_width.MinimizeAccumulatorWidth", TYPES)
    return _apply(model, "s.round_thresholds.RoundAndClipThresholds", TYPES, weights, TYPES)


def specialize(model, folder):
    """These layers run only in the vendor's tools."""
    is_supported, culprit = model.analysis(_load("a.unsupported_layers.unsupported_layers"))
    assert is_supported, f"{culprit.op_type} is in software, between hardware layers"
    parent = _apply(model, ("d.create_dataflow_partition.CreateDataflowPartition", {"partition_model_dir": folder}))
    (partition,) = parent.get_nodes_by_op_type("StreamingDataflowPartition")
    model = type(model)(_load("qonnx.custom_op.registry.getCustomOp")(partition).get_nodeattr("model"))
    model = _apply(model, ("d.specialize_layers.SpecializeLayers", {"fpgapart": PART}), NAMES, SHAPES, TYPES)
    return minimize(_apply(model, ("d.set_folding.SetFolding", {"target_cycles_per_frame": 10_000}), NAMES))


def _run(model, inputs):
    execute = _load("finn.core.onnx_exec.execute_onnx")
    name = model.get_first_global_in()
    runs = [execute(model, {name: x.reshape(model.get_tensor_shape(name))}) for x in inputs]
    return np.concatenate([np.concatenate([run[value.name] for value in model.graph.output], 1) for run in runs])


def _has(model, op_types):
    return any(node.op_type in op_types.split() for node in model.graph.node)


def _load(path):
    package, *middle, name = path.split(".")
    return getattr(importlib.import_module(".".join([_PACKAGES.get(package, package), *middle])), name)


def _apply(model, *steps):
    for step in steps:
        path, options = (step, {}) if isinstance(step, str) else step
        model = model.transform(_load(path)(**options))
    return model
