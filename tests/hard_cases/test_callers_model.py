"""The verbs leave the caller's model, example, random state and files as they were."""

import contextlib
import errno
import os
import random

import numpy as np
import onnx
import pytest
import torch
from hard_networks import assert_same, each_target, outputs_of, quantized, small_cnn
from models import apply, images, snapshot
from torch import nn

import core


def draw_random_numbers(*_):
    torch.rand(1)


def in_use(model):
    """In the middle of training: with gradients, hooks, a frozen parameter, and modes that differ."""
    model.train()(images()).sum().backward()
    model.conv.eval()
    model.conv.bias.requires_grad_(False)
    model.head.register_forward_hook(draw_random_numbers)
    model.head.register_forward_pre_hook(draw_random_numbers)
    model.head.weight.register_hook(lambda gradient: gradient)
    return model


@contextlib.contextmanager
def unchanged(model, example):
    def everything():
        hooks = [
            {name: dict(value) for name, value in vars(module).items() if name.endswith("_hooks")}
            for module in model.modules()
        ]
        parameters = [
            (id(p), p.data_ptr(), p.requires_grad, p.grad is None or p.grad.tolist(), dict(p._backward_hooks or {}))
            for p in model.parameters()
        ]
        buffers = {name: (id(buffer), buffer.tolist()) for name, buffer in model.named_buffers()}
        generators = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
        return snapshot(model), hooks, parameters, buffers, generators, example.tolist(), torch.is_grad_enabled()

    before = everything()
    yield
    assert everything() == before


@each_target
def test_verbs_that_succeed_change_nothing(target):
    model, x = in_use(small_cnn()), images(2)
    with unchanged(model, x):
        result = core.quantize(model, target, x)
    assert not {p.data_ptr() for p in model.parameters()} & {p.data_ptr() for p in result.parameters()}
    with unchanged(result, x):  # the scales that `check` makes up must not stay
        assert core.check(result, target, x).ok
    with unchanged(in_use(result), x):
        core.export(result, target, x)


FAULTS = {
    "fails_on_the_example": lambda: nn.Linear(9, 9),
    "branches_on_values": lambda: apply(lambda x: x if x.sum() > 0 else -x),
    "cannot_be_expressed": lambda: apply(lambda x: x.cummax(1).values),
}


@each_target
@pytest.mark.parametrize("fault", FAULTS)
def test_verbs_that_fail_change_nothing_and_keep_the_old_file(fault, target, tmp_path):
    x, path = images(2), tmp_path / "net.onnx"
    path.write_bytes(b"old")
    if fault != "cannot_be_expressed" or target not in ("standard", "qonnx"):  # these two learn it from the exporter
        model = nn.Sequential(in_use(small_cnn()), FAULTS[fault]())
        with unchanged(model, x), pytest.raises(core.CoreError):
            core.quantize(model, target, x)
    model = nn.Sequential(in_use(quantized(small_cnn(), target, images())), FAULTS[fault]())
    with unchanged(model, x):
        assert not core.check(model, target, x).ok
        with pytest.raises(core.CoreError) as caught:
            core.export(model, target, x, path)
    assert caught.value.layer.startswith("1")
    assert caught.value.remedy
    assert (path.read_bytes(), os.listdir(tmp_path)) == (b"old", ["net.onnx"])


@each_target
def test_a_missing_folder_raises_and_is_not_made(target, tmp_path):
    with pytest.raises(core.CoreError, match=r"missing' does not exist.*\nRemedy: Create"):
        core.export(quantized(small_cnn(), target, images()), target, path=tmp_path / "missing" / "net.onnx")
    assert os.listdir(tmp_path) == []


@each_target
def test_a_full_disk_leaves_the_old_file_whole(target, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    model, x, path = quantized(small_cnn(), target, images()), images(), tmp_path / "net.onnx"
    path.write_bytes(b"old")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with unchanged(model, x), pytest.raises(core.CoreError, match=r"net\.onnx' cannot be written.*\nRemedy: "):
            core.export(model, target, path=path, verify=False)
    assert (path.read_bytes(), os.listdir(tmp_path)) == (b"old", ["net.onnx"])
    core.export(model, target, path=path, verify=False)
    assert os.listdir(tmp_path) == ["net.onnx"]
    assert_same(outputs_of(onnx.load(path), target, x), model(x), exact=False)
