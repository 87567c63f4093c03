"""What a file must hold exactly, and what a target must refuse."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hard_networks import (
    DPUS,
    KEEP_NORMS,
    TARGETS,
    assert_export_refused,
    assert_exports,
    assert_refused,
    assert_right,
    conv,
    each_target,
    network,
    outputs_of,
    quantized,
)
from models import apply, calibrated, fixed, images
from qonnx_runtime import nodes
from runtime import initializers
from torch import nn

import core
from core.nn import QuantConv2d, QuantIdentity, QuantReLU
from core.quant import Binary, Int, Ternary

ROUND = {
    "half_even": np.rint,
    "half_up": lambda x: np.floor(x + 0.5),
    "half_away": lambda x: np.sign(x) * np.floor(np.abs(x) + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
    "to_zero": np.trunc,
}
WRITTEN = {"hls4ml": ("half_even", "half_up", "floor"), "dpuv1": ("half_up",), "dpuv2": ("half_up",)}


@each_target
@pytest.mark.parametrize("rounding", ROUND)
def test_each_rounding_is_written_exactly_on_ties_or_refused(rounding, target):
    """Half of the inputs are ties, and so are a quarter or a half of each channel's sums."""
    layer = QuantConv2d(1, 3, 1, bias=False, weight_quant=fixed(0.25))
    gains = np.array([0.5, -0.25, 1.25]).reshape(1, 3, 1, 1)
    layer.weight.data = torch.tensor(gains).float().view(3, 1, 1, 1)
    spec = fixed(0.125, rounding=rounding)
    x = (torch.randperm(576) - 288).view(4, 1, 12, 12) / 16  # each half step, to beyond both ends of the range
    model = calibrated(nn.Sequential(QuantIdentity(spec), layer, QuantIdentity(spec)), x)
    codes = ROUND[rounding](x.double().numpy() * 8).clip(-128, 127)
    expected = torch.tensor(ROUND[rounding](codes * gains).clip(-128, 127) / 8).float()
    assert torch.equal(model(x), expected)
    if rounding in WRITTEN.get(target, ROUND):
        assert_exports(model, target, x, exact=True)
    else:
        assert_export_refused(model, target, "0", "round")


class Doubled(QuantReLU):
    def forward(self, x):
        return 2 * super().forward(x)


@each_target
def test_a_quantized_layer_with_a_forward_of_its_own_is_refused(target):
    model = nn.Sequential(quantized(nn.Sequential(conv()), target, images()), Doubled())
    assert_export_refused(calibrated(model, images()), target, "1", "changes what QuantReLU computes")


@each_target
@pytest.mark.parametrize(
    ("layer", "name", "cause"),
    [
        (lambda: nn.GroupNorm(2, 4), "1", "GroupNorm|statistics from each"),
        (lambda: apply(lambda x: x.cumsum(1)), "1.cumsum", "cumsum"),
    ],
    ids=["layer", "function"],
)
def test_what_a_target_has_no_form_for_is_refused_and_never_dropped(layer, name, cause, target):
    model = nn.Sequential(conv(), layer(), nn.ReLU(), conv(4, 3, 1)).eval()
    if target in ("standard", "qonnx"):
        assert_right(model, target)
    else:
        assert_refused(model, target, name, cause)


@pytest.mark.parametrize("target", ["standard", "qonnx"])
def test_an_operator_that_onnx_lacks_is_refused(target):
    model = nn.Sequential(conv(), apply(lambda x: x.cummax(1).values)).eval()
    assert_export_refused(quantized(model, target, images()), target, "1.cummax", "cummax")


@each_target
def test_full_range_codes_do_not_saturate(target):
    """Two such products pass 16 bits, where x86 kernels without VNNI saturate. tests/consumers emulates one."""
    rounding = {"rounding": "half_up"} if target in DPUS else {}
    layer = QuantConv2d(8, 3, 1, bias=False, weight_quant=fixed(1.0))
    layer.weight.data = torch.randint(-127, 128, layer.weight.shape).float()
    layer.weight.data[0], layer.weight.data[1] = 127, -127
    entry = QuantIdentity(fixed(1.0, signed=target in DPUS, **rounding))
    model = nn.Sequential(entry, layer, QuantIdentity(fixed(2048.0, **rounding))).eval()
    x = torch.cat([torch.full((1, 8, 2, 2), 255.0), torch.randint(-128, 256, (7, 8, 2, 2)).float()])
    file = assert_exports(model, target, x, exact=True)
    assert model(x)[0, 0, 0, 0] == 2048 * (63 if target in DPUS else 127)
    if target == "standard":
        assert [array.dtype for array in initializers(file).values() if array.size == 24] == [np.uint8]


GAINS = [1.0, -1.0, 0.0, 0.0, 1e-6, -1e-7, 1e-30, -0.05]


@each_target
def test_batch_norm_gains_that_are_negative_zero_or_near_zero(target):
    layers = {"conv": conv(2, len(GAINS)), "norm": nn.BatchNorm2d(len(GAINS)), "head": conv(len(GAINS), 3, 1)}
    model = network(lambda m, x: m.head(m.norm(m.conv(x)).relu()), **layers)
    model.norm.weight.data = torch.tensor(GAINS)
    model.norm.bias.data = torch.tensor([0.1, 0.1, 0.5, -0.5, 0.5, 0.25, 0.75, 0.3])
    result, file = assert_right(model, target)
    assert isinstance(result.norm, nn.BatchNorm2d) == (target in KEEP_NORMS)
    assert all(np.isfinite(array).all() for array in initializers(file).values())
    if target != "finn":
        return
    stored, (first, _) = initializers(file), nodes(file, "Conv")
    (node,) = (node for node in nodes(file, "MultiThreshold") if node.input[0] == first.output[0])
    weights, thresholds = stored[first.input[1]], stored[node.input[1]]
    highest, lowest = (np.where(weights > 0, a, b) * weights for a, b in ((127, -128), (-128, 127)))
    assert np.array_equal(thresholds, np.sort(thresholds.round()))
    assert (thresholds.min(1) >= lowest.sum((1, 2, 3))).all()
    assert (thresholds.max(1) <= highest.sum((1, 2, 3)) + 1).all()
    signs = torch.tensor(np.sign(weights)).repeat(1, 1, 2, 2)
    ends = 100 * torch.cat([signs, -signs])  # each channel's largest and smallest sum
    assert torch.equal(outputs_of(file, target, ends)[0], result(ends))


def signs_into_a_convolution(spec, padding):
    layer = QuantConv2d(2, 3, 3, padding=padding, bias=False, weight_quant=Binary(power_of_two=True))
    return calibrated(nn.Sequential(QuantIdentity(spec), layer, QuantIdentity(Int(8, power_of_two=True))), images())


@each_target
def test_binary_activations_into_a_padded_convolution(target):
    """The padding's zero is neither of the two values."""
    model = signs_into_a_convolution(Binary(), padding=1)
    if target == "finn":
        assert_export_refused(model, target, "1", "(?i)binary.*pad|pad.*binary")
    elif target in DPUS:
        assert_export_refused(model, target, "0", "1 bit")
    else:
        assert_exports(model, target, images(), exact=True)


@pytest.mark.parametrize(("spec", "padding"), [(Ternary(), 1), (Binary(), 0)], ids=["ternary", "no_padding"])
def test_finns_remedies_for_padded_binary_activations_work(spec, padding):
    assert_exports(signs_into_a_convolution(spec, padding), "finn", images())


SCRIPT = """
import sys, torch, core
from hard_networks import TARGETS, network, quantized, small_cnn
from models import images
for target in TARGETS:
    torch.manual_seed(0)
    net = small_cnn()
    model = network(lambda m, x: m.head(m.body(x).view(x.shape[0], -1)), body=net[:3], head=net.head)
    result = quantized(model, target, images())
    core.export(result, target, path=f"{sys.argv[1]}/{target}.onnx", verify=False)
"""


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The same exports from this process, and from a new one with another hash seed, folder and script."""
    here, there = (tmp_path_factory.mktemp("private") for _ in range(2))
    (there / "mine.py").write_text(SCRIPT)
    path = os.pathsep.join([str(Path(sys.modules["models"].__file__).parent), *sys.path])
    environment = os.environ | {"PYTHONPATH": path, "PYTHONHASHSEED": "1"}
    subprocess.run([sys.executable, there / "mine.py", there], cwd=there, env=environment, check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["", here])
        exec(SCRIPT, {})
    return here, there


@pytest.mark.parametrize("target", TARGETS)
def test_two_exports_are_the_same_bytes_and_hold_no_path(folders, target):
    first, second = ((folder / f"{target}.onnx").read_bytes() for folder in folders)
    assert first == second
    assert b"Conv" in first
    places = [*folders, Path(__file__).parents[1], Path(core.__file__).parent, sys.prefix]
    assert [part for part in (*map(os.fsencode, places), b"private", b".py", b"site-packages") if part in first] == []
