"""FINN's estimates for the same networks through the `finn` target and through Brevitas's QONNX export.

    python benchmarks/fpga_resources.py [NETWORK ...]

It needs tox's `finn` environment. Both files go through the script of `write_build`, with one board and frame rate.
"""

import argparse
import inspect
import sys
import tempfile
import warnings
from pathlib import Path

import brevitas.nn as bnn
import torch
from brevitas import quant
from brevitas.export import export_qonnx
from core_plugin_finn import write_build

import core
from printing import table

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from finn_flow import build_folder
from fpga_networks import NETWORKS, network
from models import Lambda

PLAIN = ("cnv", "tfc", "keywords")  # FINN's standard steps build Brevitas's files of these


class BrevitasKit:
    """Power-of-two scales for whole tensors, as in `CoreKit`."""

    def __init__(self, weight_bits, act_bits):
        self.weights = {"weight_quant": quant.Int8WeightPerTensorFixedPoint, "weight_bit_width": weight_bits}
        if weight_bits == 1:
            self.weights = {"weight_quant": quant.SignedBinaryWeightPerTensorConst}
        self.weights["bias"], self.bits = False, act_bits

    def entry(self, bits=8):
        if bits == 1:
            return bnn.QuantIdentity(quant.SignedBinaryActPerTensorConst)
        return bnn.QuantIdentity(quant.Int8ActPerTensorFixedPoint, bit_width=bits)

    def act(self, **options):
        if self.bits == 1:
            return self.entry(1)
        return bnn.QuantReLU(quant.Uint8ActPerTensorFixedPoint, bit_width=self.bits, **options)

    def conv(self, *sizes, **options):
        return bnn.QuantConv2d(*sizes, **self.weights, **options)

    def conv1d(self, *sizes, **options):
        return bnn.QuantConv1d(*sizes, **self.weights, **options)

    def deconv(self, *sizes, **options):
        return bnn.QuantConvTranspose2d(*sizes, **self.weights, **options)

    def linear(self, *sizes):
        return bnn.QuantLinear(*sizes, **self.weights)

    def add(self):
        return bnn.QuantEltwiseAdd(quant.Int8ActPerTensorFixedPoint, None, input_bit_width=self.bits)

    def cat(self):
        shared = bnn.QuantIdentity(quant.Uint8ActPerTensorFixedPoint, bit_width=self.bits)  # its QuantCat raises
        return Lambda(lambda m, parts: torch.cat([m.shared(part) for part in parts], 1), shared=shared)

    def act_and_average(self, size):
        pool = bnn.TruncAvgPool2d(size, bit_width=self.bits, float_to_int_impl_type="floor", return_quant_tensor=False)
        return [self.act(return_quant_tensor=True), pool]


def step_for_brevitas(model, cfg):
    """FINN's own transformations for what its standard steps leave of such a file, and three edits that it lacks."""
    import numpy as np
    from finn.transformation.fpgadataflow.convert_to_hw.upsample import InferUpsample
    from finn.transformation.fpgadataflow.infer_pixel_padding_deconv import InferPixelPaddingDeconv
    from finn.transformation.streamline import absorb, reorder
    from finn.transformation.streamline.streamline_plus import StreamlinePlus
    from onnx import helper
    from qonnx.transformation.change_3d_tensors_to_4d import Change3DTo4DTensors
    from qonnx.transformation.general import SortGraph
    from qonnx.transformation.infer_data_layouts import InferDataLayouts
    from qonnx.transformation.infer_datatypes import InferDataTypes
    from qonnx.transformation.infer_shapes import InferShapes
    from qonnx.transformation.lower_convs_to_matmul import LowerConvsToMatMul
    from qonnx.transformation.remove import RemoveIdentityOps

    kinds = {node.op_type for node in model.graph.node}
    steps = [Change3DTo4DTensors()] if len(model.get_tensor_shape(model.graph.input[0].name)) == 3 else []
    steps += [StreamlinePlus(), reorder.MoveMulPastDWConv(), reorder.MoveScalarMulPastConvTranspose()] * 3
    steps += [reorder.MoveFlattenPastAffine(), InferDataTypes(), InferPixelPaddingDeconv()]
    if "Resize" in kinds:
        steps += [LowerConvsToMatMul(), absorb.AbsorbTransposeIntoMultiThreshold(), InferDataLayouts()]
        steps += [reorder.MakeScaleResizeNHWC(), InferDataTypes(), InferDataLayouts(), InferUpsample()]
    for node in model.get_nodes_by_op_type("DepthToSpace"):  # the last one is the host's, in our file too
        node.op_type = "Identity"
        del node.attribute[:]
        model.graph.output[0].type.tensor_type.ClearField("shape")
    if "DepthToSpace" in kinds:
        for value in [each for each in model.graph.value_info if model.get_initializer(each.name) is None]:
            model.graph.value_info.remove(value)
    for step in [SortGraph(), InferShapes(), RemoveIdentityOps(), *steps]:
        model = model.transform(step)
    for node in [node for node in model.graph.node if node.op_type in ("Concat", "Pad")]:  # channels last
        for index, name in enumerate(node.input[: 1 if node.op_type == "Pad" else None]):
            node.input[index] = f"{node.name}_in{index}"
            model.graph.node.append(helper.make_node("Transpose", [name], [node.input[index]], perm=[0, 2, 3, 1]))
        model.graph.node.append(helper.make_node("Transpose", [f"{node.name}_out"], node.output, perm=[0, 3, 1, 2]))
        node.output[0] = f"{node.name}_out"
        if node.op_type == "Concat":
            node.attribute[0].i = 3
        else:
            model.set_initializer(node.input[1], model.get_initializer(node.input[1])[[2, 3, 6, 7]])
            node.input[2:] = [f"{node.name}_zero", f"{node.name}_axes"]
            model.set_initializer(node.input[2], np.zeros((), np.float32))
            model.set_initializer(node.input[3], np.array([1, 2]))
    return model.transform(SortGraph()).transform(InferShapes()).transform(InferDataTypes())


def ours(name, folder):
    model, x = network(name)
    write_build(core.export(model, "finn", x[:1]), folder, board="ZCU104", target_fps=10_000, inputs=x[:1])
    return build_folder(folder, x[:1])


def theirs(name, folder):
    """Its outputs are not compared, since FINN rounds the ties of such a file in its own way."""
    model, x = network(name, BrevitasKit)
    export_qonnx(model, x[:1], export_path=str(folder / "model.onnx"), dynamo=False, opset_version=18)
    script = (folder / "build.py").read_text().replace("stage.TIDY_UP_PYTHON, stage.STREAMLINED_PYTHON", "")
    script = script.replace("[step_verify_layers, ", "[")
    listed = "CUSTOM_STEPS = {'step_streamline': [step_for_brevitas, 'step_streamline']}"
    steps = f"{inspect.getsource(step_for_brevitas)}\n{listed}\n"
    (folder / "build.py").write_text(script.replace("if __name__", f"{'' if name in PLAIN else steps}if __name__"))
    return build_folder(folder, [])


def row(name):
    with tempfile.TemporaryDirectory() as folder:
        designs = ours(name, Path(folder)), theirs(name, Path(folder))
    if len({each.count("MVAU", "VVAU") for each in designs}) > 1:
        raise SystemExit(f"{name}: the two designs have different matrix layers")
    luts, brams = ([each.resources[kind] for each in designs] for kind in ("LUT", "BRAM_18K"))
    return [name, *(f"{x:,.0f}" for x in luts), f"{luts[0] / luts[1]:.2f}", *(f"{x:.0f}" for x in brams)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=list(NETWORKS))
    warnings.simplefilter("ignore")
    with torch.no_grad():
        rows = [row(name) for name in parser.parse_args().networks]
    print(table(["Network", "LUTs", "Brevitas", "Ratio", "BRAM18", "Brevitas"], rows))
