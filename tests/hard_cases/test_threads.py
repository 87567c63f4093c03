import copy
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
from torch import nn

import core

X = torch.linspace(-2, 2, 128).view(8, 16).sin()


def network():
    """With a layer that needs torch's exporter."""
    return nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Dropout(), nn.GELU(), nn.Linear(16, 4))


@pytest.fixture
def model():
    core.calibrate(quantized := core.quantize(network().eval(), "standard", X), [X], progress=False)
    return quantized


def test_exports_at_once_give_the_same_file(model):
    with ThreadPoolExecutor(3) as pool:
        files = list(pool.map(lambda each: core.export(each, "standard").model, [model, model, copy.deepcopy(model)]))
    assert files[0] == files[1] == files[2]


def every_verb(model, float_model):
    core.ptq.optimize(core.quantize(float_model, "standard", X), [X], progress=False)
    core.summary(model, X)
    core.export(model, "standard")


def test_verbs_leave_another_threads_training_and_random_stream_alone(model):
    def step(student):
        student.zero_grad()
        (loss := student(X + torch.randn_like(X)).square().mean()).backward()
        return loss.item(), student.get_submodule("0").weight.grad.norm().item()

    disturbed, alone, float_model, steps = copy.deepcopy(model).train(), copy.deepcopy(model).train(), network(), []
    step(copy.deepcopy(alone))  # numba loads, and changes the process's warning filters meanwhile
    torch.manual_seed(1)
    with ThreadPoolExecutor(1) as pool:
        work = pool.submit(every_verb, model, float_model)
        while not wait([work], 0.01).done:
            steps.append(step(disturbed))
    work.result()
    torch.manual_seed(1)
    assert len(steps) > 10
    torch.testing.assert_close(steps, [step(alone) for _ in steps], rtol=1e-5, atol=0)
