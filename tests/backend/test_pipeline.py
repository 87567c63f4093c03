"""`check`, `export` and `verify`, apart from any real target."""

import copy
import io
import json
import os
import random
import resource

import numpy as np
import pytest
import torch
from models import Lambda, calibrated, fixed
from torch import nn
from toy_target import ToyManager, mlp

import core
from core import Grid
from core.nn import QuantIdentity, QuantLinear, QuantReLU, QuantTanh
from core.quant import IntBias, Quantizer

X = torch.linspace(-3, 3, 24).view(4, 6)


@pytest.fixture
def model():
    return calibrated(mlp(), X)


def test_a_target_that_is_not_onnx(model, tmp_path):
    artifact = core.export(model, ToyManager, X, tmp_path / "net.json")
    assert len(json.loads((tmp_path / "net.json").read_text())) == 3  # the ReLU was absorbed
    assert (artifact.verification.exact, artifact.verification.executor) == (True, "numpy")
    assert torch.equal(artifact.run(X), model(X))
    assert torch.equal(artifact.run(input=X.numpy()), model(X))
    assert core.export(model, ToyManager, verify=False).verification is None


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_jit_trace_computes_and_survives_saving(model):
    file = io.BytesIO()
    torch.jit.save(ToyManager.jit_trace(model, X), file)
    file.seek(0)
    x = torch.randn(9, 6)
    assert torch.equal(torch.jit.load(file)(x), model(x))


def test_check_needs_no_training_and_finds_every_problem():
    model = mlp()
    assert core.check(model, ToyManager, X).problems == ()
    model.extend([QuantTanh(return_quant_tensor=True), QuantLinear(3, 101, bias_quant=IntBias()), nn.Softmax(1)])
    report = core.check(model, ToyManager, X)
    assert not report.ok
    assert [(problem.layer, problem.severity) for problem in report.problems] == [(n, "error") for n in "456"]
    assert all(word in str(report) for word in ("3 errors", "Remedy", "QuantTanh", "Split it."))
    with pytest.raises(core.UnsupportedError, match=r"(?s)^4: .*QuantTanh.*Also 5: .*Also 6: .*Softmax"):
        core.export(calibrated(model, X), ToyManager)


class Doubled(QuantLinear):
    def forward(self, x):
        return 2 * super().forward(x)


class PerBatch(Quantizer):
    def grid(self, x, input_grid=None):
        return Grid(scale=x.abs().mean(), bits=8)


def diverged():
    layer = QuantLinear(8, 3, bias_quant=IntBias())
    layer.weight.data[0, 0] = torch.nan
    return layer


@pytest.mark.parametrize(
    ("build", "layer", "message"),
    [
        (lambda: Doubled(8, 3), "3", "changes what QuantLinear computes"),
        (lambda: QuantIdentity(PerBatch()), "3", "changes with the input"),
        (diverged, "3", "NaN"),
        (lambda: nn.Sequential(nn.GELU(), QuantLinear(8, 3, bias_quant=IntBias())), "3.1.bias_quant", "input scale"),
        (lambda: Lambda(lambda m, x: x if x.sum() > 0 else -x), "3", "into Python"),
        (lambda: QuantLinear(9, 3), "3", "fails on the example"),
        (lambda: QuantLinear(8, 3).double(), "3.weight", "float32"),
    ],
)
def test_check_reports_faults_of_the_model(build, layer, message):
    model = mlp()
    model[3] = build()
    problem = core.check(model, ToyManager, X).problems[0]
    assert (problem.layer, problem.severity) == (layer, "error")
    assert message in problem.message
    assert problem.remedy


def test_a_clipped_bias_is_a_warning():
    model = mlp()
    model[3].weight_quant, model[3].bias_quant = fixed(2**-10), IntBias(4)
    report = core.check(model, ToyManager, X)
    assert report.ok
    assert [(problem.layer, "clipped" in problem.message) for problem in report.problems] == [("3", True)]


@pytest.mark.parametrize("example", [X, None])
def test_export_before_calibration(example):
    with pytest.raises(core.NotCalibratedError, match=r"^0\.act_quant"):
        core.export(mlp(), ToyManager, example)


class TestExample:
    class Recording(ToyManager):
        def keeps(self, site):
            return True

        def write(self, lowered):
            return str([tuple(x.shape) for x in lowered.example])

    def shape(self, model):
        return core.export(model, self.Recording, verify=False).model

    def test_the_order_of_the_sources(self):
        model = mlp()
        model(torch.randn(5, 2, 6))
        assert self.shape(model) == "[(5, 2, 6)]"
        model.example_input_array = torch.randn(1, 7)  # does not fit
        assert self.shape(model) == "[(5, 2, 6)]"
        model.example_input_array = torch.randn(1, 6)
        assert self.shape(model) == "[(1, 6)]"
        assert self.shape(copy.deepcopy(calibrated(model, X))) == "[(4, 6)]"

    def test_the_first_layer_is_the_first_to_run(self):
        layers = mlp()
        model = Lambda(lambda m, x: m.late(m.early(x)), late=layers[1:], early=layers[0])
        model(X)
        assert self.shape(model) == "[(4, 6)]"

    def test_a_guess_warns_with_its_shape(self):
        model = nn.Sequential(nn.Flatten(), *mlp())
        model(X.view(4, 2, 3))
        with pytest.warns(UserWarning, match=r"\(4, 6\).*\n.*example=") as caught:
            self.shape(model)
        assert caught[0].filename == __file__

    def test_it_is_asked_for_when_nothing_fits(self):
        model = nn.Sequential(nn.Linear(2, 6), *mlp())
        with pytest.raises(core.ConfigError, match="example="):
            core.check(model, ToyManager)
        model(torch.randn(3, 2))
        with pytest.raises(core.ConfigError, match="example="):
            core.export(model, ToyManager)

    @pytest.mark.parametrize("example", [X[:0], (X, X), {"pixels": X}, (4, 6), "net.onnx", 3])
    def test_bad_ones(self, model, example):
        with pytest.raises(core.ConfigError):
            core.export(model, ToyManager, example)


def draw_random_numbers(*_):
    torch.rand(1), random.random(), np.random.rand()


def snapshot(model):
    return (
        {key: value.tolist() for key, value in model.state_dict().items()},
        [(m.training, sorted(vars(m)), [*m._forward_hooks], [*m._forward_pre_hooks]) for m in model.modules()],
        [(getattr(m, "return_quant_tensor", None), getattr(m, "_input_shape", None)) for m in model.modules()],
        [(id(p), p.requires_grad, p.grad) for p in model.parameters()],
        (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist(), torch.is_grad_enabled()),
    )


@pytest.mark.parametrize("target", [ToyManager, "standard"])
@pytest.mark.parametrize("tail", [nn.Identity(), nn.Linear(9, 9)], ids=["runs", "fails"])
def test_the_callers_model_is_unchanged(target, tail):
    model = nn.Sequential(nn.BatchNorm1d(6), *mlp(), nn.Dropout(), nn.ReLU(inplace=True))
    model(X)
    model.append(tail)
    model[2].eval()
    model[3].register_forward_hook(draw_random_numbers)
    model.kept = model[2].weight * 2  # has a history, which deepcopy refuses
    before, example = snapshot(model), X[:3].clone()
    ok = core.check(model, target, example).ok
    assert ok == (target == "standard" and isinstance(tail, nn.Identity))
    if ok:
        core.verify(model, core.export(model, target, example), [example])
    else:
        with pytest.raises(core.CoreError):
            core.export(model, target, example)
    assert snapshot(model) == before
    assert torch.equal(example, X[:3])


def test_the_callers_modes_and_wrappers_do_not_matter(model):
    expected = core.export(model, ToyManager).model
    with torch.inference_mode(), torch.autocast("cpu"):
        assert core.export(nn.DataParallel(model), ToyManager, X.clone()).model == expected


class TestSaving:
    def test_a_missing_folder(self, model, tmp_path):
        with pytest.raises(core.CoreError, match="does not exist"):
            core.export(model, ToyManager, path=tmp_path / "missing" / "net")
        with pytest.raises(OSError, match="is a folder"):
            core.export(model, ToyManager).save(tmp_path)
        assert os.listdir(tmp_path) == []

    def test_a_failed_export_leaves_the_old_file(self, model, tmp_path):
        (path := tmp_path / "net").write_text("old")
        with pytest.raises(core.UnsupportedError):
            core.export(model.append(nn.Tanh()), ToyManager, path=path)
        assert (path.read_text(), os.listdir(tmp_path)) == ("old", ["net"])

    def test_a_full_disk_leaves_the_old_file(self, model, tmp_path):
        (path := tmp_path / "net").write_text("old")
        artifact, limits = core.export(model, ToyManager), resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            with pytest.raises(core.CoreError, match="cannot be written"):
                artifact.save(path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert (path.read_text(), os.listdir(tmp_path)) == ("old", ["net"])

    def test_replacing_keeps_links_and_permissions(self, model, tmp_path):
        (real := tmp_path / "real").touch(0o640)
        (link := tmp_path / "link").symlink_to(real)
        artifact = core.export(model, ToyManager, path=link)
        assert (link.is_symlink(), real.read_text(), real.stat().st_mode & 0o777) == (True, artifact.model, 0o640)


class TestVerify:
    @pytest.mark.parametrize("dynamic_batch", [True, False])
    def test_more_data(self, model, dynamic_batch):
        artifact = core.export(model, ToyManager, X, dynamic_batch=dynamic_batch)
        result = core.verify(model, artifact, [(torch.randn(12, 6), None), torch.randn(0, 6), torch.randn(4, 6)])
        assert (result.exact, result.samples, list(result.layers)) == (True, 16, ["0", "2", "3"])

    def test_a_model_that_has_moved_on_is_caught(self, model):
        artifact = core.export(model, ToyManager)
        model[3].weight.data.neg_()
        with pytest.raises(core.VerificationError, match=r"^3: "):
            core.verify(model, artifact, [X])

    def test_a_file_that_differs_from_its_handlers_is_caught(self, model):
        class Corrupting(ToyManager):
            model_transforms = (lambda text: text.replace('"high": 15', '"high": 3'),)

        with pytest.raises(core.VerificationError, match="numpy"):
            core.export(model, Corrupting)

    @pytest.mark.parametrize("batches", [[], [torch.randn(2, 7)], [X.double()]])
    def test_bad_data(self, model, batches):
        with pytest.raises(core.ConfigError):
            core.verify(model, core.export(model, ToyManager), batches)


def test_bad_calls(model):
    with pytest.raises(core.ConfigError, match="no option `form`"):
        core.export(model, ToyManager, form="qdq")
    with pytest.raises(core.ConfigError, match=r"nn\.Module"):
        core.export(model.state_dict(), ToyManager)
    with pytest.raises(core.ConfigError, match="Pass the tensors input"):
        core.export(model, ToyManager).run(X, X)


def test_a_handler_cannot_absorb_a_value_that_is_needed_elsewhere():
    class Greedy(ToyManager.handlers[0]):
        def prepare_for_export(self, site):
            self.absorb(site.users[0])

    class Manager(ToyManager):
        handlers = (*ToyManager.handlers, Greedy)

    model = Lambda(lambda m, x: (y := m.a(x), m.b(y)), a=QuantIdentity(), b=QuantReLU())
    with pytest.raises(core.PluginError, match="cannot absorb"):
        core.check(model, Manager, X)
