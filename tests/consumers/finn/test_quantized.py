"""A float model through `core.quantize`, and its file through FINN's front end."""

from finn_flow import build
from float_networks import Residual, settled, smooth_images

import core


def test_every_layer_is_built_and_no_output_differs():
    x = smooth_images(32)
    model = core.quantize(settled(Residual()), "finn", x[:1], weight_bits=4, act_bits=4)
    core.ptq.optimize(model, [x], progress=False)
    design = build(core.export(model, "finn"), x[:4])
    assert design.count("MVAU", "VVAU") == 9
    design.assert_gives(model(x[:4]))
