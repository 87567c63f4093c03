"""Float networks for the DPU targets, and a reading of their files that shares nothing with the plugin."""

import random

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from float_networks import Block, settled
from models import Lambda
from torch import nn

import core


class Join(nn.Module):
    def __init__(self, left, right, adds):
        super().__init__()
        self.left, self.right, self.adds = left, right, adds

    def forward(self, x):
        a, b = self.left(x), self.right(x)
        return a + b if self.adds else torch.cat([a, b], 1)


def random_network(seed, target):
    """A model that the target can run, and inputs for it. Its layers' gains are octaves apart."""
    rng, channels = random.Random(seed), 3
    torch.manual_seed(seed)
    x = torch.randn(24, channels, *[rng.choice([9, 12, 14])] * 2) * 4.0 ** rng.randint(-2, 3)

    def conv(outputs, keeps_size):
        kernel, is_depthwise = (
            rng.choice([1, 3, 3, 5]),
            target == "dpuv2" and outputs == channels and rng.random() < 0.4,
        )
        stride = 1 if keeps_size else rng.choice([1, 2])
        dilation = rng.choice([1, 2]) if stride == 1 else 1
        groups = channels if is_depthwise else 1
        layer = nn.Conv2d(
            channels, outputs, kernel, stride, kernel // 2 * dilation, dilation, groups, rng.random() < 0.7
        )
        layer.weight.data *= 2.0 ** rng.uniform(-3, 4)
        activation = rng.choice([nn.Identity(), nn.ReLU(), nn.ReLU() if is_depthwise else nn.LeakyReLU(0.1)])
        return nn.Sequential(layer, nn.BatchNorm2d(outputs) if rng.random() < 0.3 else nn.Identity(), activation)

    model = nn.Sequential(conv(4, False))
    channels = 4
    for kind in rng.sample(["conv", "add", "add", "cat", "cat", "max", "avg"], 5):
        if kind == "conv":
            model.append(conv(5, False))
        elif kind in ("add", "cat"):
            other = rng.choice([nn.Identity(), conv(channels, True), nn.MaxPool2d(3, 1, 1)])
            model.append(Join(conv(channels, True), other, kind == "add"))
            model.append(nn.ReLU() if kind == "add" and rng.random() < 0.6 else nn.Identity())
        else:
            kernel = rng.choice([2, 3, 5])
            model.append((nn.MaxPool2d if kind == "max" else nn.AvgPool2d)(kernel, rng.choice([1, 2]), kernel // 2))
        channels, size = model.eval()(x[:1]).shape[1:3]
    if rng.random() < 0.7:
        pools = [nn.AdaptiveAvgPool2d(1)] * (size <= 8)
        model.extend([*pools, nn.Flatten(), nn.Linear(channels * (1 if pools else size**2), 6, rng.random() < 0.5)])
    return settled(model), x


def classifier():
    """For `images`. Every layer but the last runs on either DPU."""

    def forward(m, x):
        x = m.block(F.max_pool2d(F.relu(m.stem(x)), 3, 1, 1))
        x = torch.cat([m.left(x).relu(), m.right(x).relu()], 1)
        return m.fc(F.dropout(F.avg_pool2d(x, 3, 1, 1).mean((2, 3)), 0.1, m.training))

    layers = {"left": nn.Conv2d(4, 3, 1), "right": nn.Conv2d(4, 3, 3, padding=1), "fc": nn.Linear(6, 5, bias=False)}
    return settled(Lambda(forward, stem=nn.Conv2d(2, 4, 3, padding=1), block=Block(4, 4), **layers))


def every_layer():
    """For 3 channels of 12x12. It has each kind of layer that the DPU computes in the Q/DQ form."""

    def forward(m, x):
        x = F.leaky_relu(m.norm(m.stem(x)), 0.1)
        x = F.relu(x + F.relu6(m.depthwise(F.relu6(m.widen(x)))))
        x = F.max_pool2d(x, 3, 2, 1)
        x = torch.cat([m.left(x), m.right(x).relu()], 1)
        places = m.boxes(F.avg_pool2d(x, 2)).permute(0, 2, 3, 1).reshape(len(x), -1, 2)
        x = F.adaptive_avg_pool2d(F.avg_pool2d(x, 3, 1, 1), 1).flatten(1)
        return m.last(m.hidden(x).relu()), places

    layers = {"stem": nn.Conv2d(3, 4, 3, padding=1), "norm": nn.BatchNorm2d(4), "widen": nn.Conv2d(4, 4, 1)}
    layers |= {"depthwise": nn.Conv2d(4, 4, 3, padding=1, groups=4), "left": nn.Conv2d(4, 3, 1, bias=False)}
    layers |= {"right": nn.Conv2d(4, 5, (3, 1), padding=(2, 0), dilation=2), "boxes": nn.Conv2d(8, 4, 2, 2, 1)}
    model = Lambda(forward, hidden=nn.Linear(8, 12), last=nn.Linear(12, 5), **layers)
    model.widen.weight.data *= 12  # so that both ReLU6s clip
    model.depthwise.weight.data *= 3
    return settled(model)


def ready(model, x, target="dpuv2", **options):
    result = core.quantize(model, target, x[:1], **options)
    core.calibrate(result, [x], progress=False)
    return result.eval()


def attributes(node):
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}


def positions(node, kind):
    return attributes(node).get(f"vai_quant_{kind}", [])[1::2]


def assert_legal(file):
    """The dialect, the forms that PyXIR reads right, and the positions that the DPU takes."""
    onnx.checker.check_model(file, full_check=True)
    assert "pyxir" in {opset.domain for opset in file.opset_import}
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in file.graph.initializer}
    made_at = {}
    for node in file.graph.node:
        given, op = attributes(node), node.op_type
        assert all(node.input)
        if node.domain != "pyxir":
            assert not any(name.startswith("vai_quant") for name in given)
            made_at[node.output[0]] = made_at.get(node.input[0]) if op == "Flatten" else None
            continue
        inputs, (output,) = positions(node, "in"), positions(node, "out")
        kinds = ["in", "out", *["weights", "biases"][: len(node.input) - len(inputs)]]
        assert given["vai_quant"] == [f"vai_quant_{kind}".encode() for kind in kinds]
        assert all(set(given[f"vai_quant_{kind}"][::2]) == {8} for kind in kinds)
        assert all(made_at.get(name) in (None, at) for name, at in zip(node.input, inputs, strict=False))
        assert not {"pads", "auto_pad"} <= set(given)
        made_at[node.output[0]] = output
        if op in ("Conv", "Gemm"):
            assert "kernel_shape" in given if op == "Conv" else given["transB"] == 1
            accumulator = inputs[0] + positions(node, "weights")[0]
            assert all(0 <= accumulator - at <= 16 for at in (output, *positions(node, "biases")))
            for name, kind in zip(node.input[1:], kinds[2:], strict=True):
                codes = np.ldexp(constants[name], positions(node, kind)[0])
                assert codes.dtype == np.float32
                assert np.array_equal(codes, codes.round().clip(-128, 127))
        elif op == "Add":
            assert max(inputs) - min(inputs) <= 2
            assert abs(min(inputs) - output) <= 15
        elif op in ("Concat", "MaxPool", "Pad", "Relu", "LeakyRelu"):
            assert set(inputs) == {output}
        if op in ("MaxPool", "AveragePool"):
            assert len(set(given.get("pads", [0]))) == 1
            assert op == "MaxPool" or "auto_pad" not in given
        assert op != "Pad" or (len(given["pads"]) == 8 and any(given["pads"]) and len(node.input) == 1)


def exported(model, x, target="dpuv2"):
    """A legal file that gives exactly the model's outputs."""
    artifact = core.export(model, target, x[:1])
    assert artifact.verification.exact
    assert_legal(artifact.model)
    torch.testing.assert_close(artifact.run(x), model(x), rtol=0, atol=0)
    return artifact


def operators(artifact):
    return [node.op_type for node in artifact.model.graph.node]
