"""The networks of FINN's examples and papers, from the folder of `write_build`."""

import pytest
from finn_flow import build
from fpga_networks import NETWORKS, network

import core


@pytest.mark.parametrize("name", NETWORKS)
def test_every_matrix_layer_is_in_hardware_and_no_output_differs(name):
    model, x = network(name)
    assert core.check(model, "finn", x[:1], rehearse=False).problems == ()
    design, expected = build(core.export(model, "finn", x[:1], verify=False), x[:2]), model(x[:2])
    assert design.count("MVAU", "VVAU") == sum(hasattr(each, "weight_quant") for each in model.modules())
    assert set(design.software) <= {"Transpose", "Flatten", "Unsqueeze", "Cast", "DequantizeLinear", "DepthToSpace"}
    images = [y for y in (expected if isinstance(expected, tuple) else [expected]) if y.dim() == 4]
    assert design.count("Shuffle") == len(images)  # each holds a frame, so none may stand between the layers
    design.assert_gives(expected)
