"""Averaged weights, labels in `forward`, Hugging Face's Trainer and Lightning."""

import copy

import lightning
import pytest
import torch
import torch.nn.functional as F
import transformers
from runtime import run_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import core


def mlp():
    return nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4))


def lerp(mean, now):
    return mean.lerp(now, 0.001) if mean.is_floating_point() else now


@pytest.mark.parametrize("target", ["standard", "finn"])
@pytest.mark.parametrize("is_calibrated", [False, True])
def test_an_average_that_began_before_any_scale(target, is_calibrated):
    model, x = mlp().eval(), torch.randn(64, 16)
    wanted, quantized = model(x).detach(), core.quantize(model, target, x[:1]).train()
    average, optimizer = copy.deepcopy(quantized).eval(), torch.optim.SGD(quantized.parameters(), 1e-4)
    if is_calibrated:
        core.calibrate(quantized, [x], progress=False)
    for _ in range(50):
        optimizer.zero_grad()
        F.mse_loss(quantized(x), wanted).backward()
        optimizer.step()
        for mean, now in zip(average.state_dict().values(), quantized.state_dict().values(), strict=True):
            mean.copy_(lerp(mean, now))
    reloaded = core.quantize(model, target, x[:1]).eval()
    core.load_checkpoint(reloaded, average.state_dict())
    for y in (average(x), reloaded(x), core.export(average, target).run(x), reloaded.train()(x)):
        assert (y - wanted).norm() < 0.03 * wanted.norm()


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x, labels=None):
        logits = self.body(x)
        return {"logits": logits} if labels is None else {"loss": F.cross_entropy(logits, labels), "logits": logits}


def test_labels_are_optional(tmp_path):
    x, labels = torch.randn(8, 16), torch.arange(8) % 4
    model = core.quantize(Classifier(), "standard", {"x": x, "labels": labels})
    model.train()(x, labels)["loss"].backward()
    torch.save(model.eval(), tmp_path / "model.pt")
    for each in (model, torch.load(tmp_path / "model.pt", weights_only=False)):
        (logits,) = each(x).values()
        assert torch.equal(each(x, labels)["loss"], F.cross_entropy(logits, labels))
        torch.testing.assert_close(run_file(core.export(each, "standard").model, x)[0], logits)


@pytest.mark.parametrize("traced", [True, False], ids=["quantize", "quantize_layers"])
@pytest.mark.long
def test_hugging_faces_trainer(traced, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    bert = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=8, **sizes))
    words = torch.randint(8, (64, 6))
    mask = (torch.arange(6) < torch.randint(2, 7, (64, 1))).long()
    batch = {"input_ids": words, "attention_mask": mask, "labels": words[:, 0] % 2}
    rows = [{key: x[row] for key, x in batch.items()} for row in range(64)]

    def build():
        if traced:
            return core.quantize(bert, "standard", {key: x[:2] for key, x in batch.items()})
        return core.quantize_layers(bert, weight_quant=core.quant.Int(8), input_quant=core.quant.Int(8))

    def trained(model, **options):
        settings = {"max_steps": 40, "save_steps": 20, "learning_rate": 0.01, "use_cpu": True, "disable_tqdm": True}
        trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **settings), None, rows, rows)
        trainer.train(**options)
        return trainer

    trainer = trained(model := build())
    assert trainer.evaluate()["eval_loss"] < 0.3
    inputs = {"input_ids": words, "attention_mask": mask}
    logits = model.eval()(**inputs).logits
    assert torch.equal(torch.from_numpy(trainer.predict(rows).predictions).argmax(1), logits.argmax(1))
    core.load_checkpoint(reloaded := build(), tmp_path / "checkpoint-40")
    trained(resumed := build(), resume_from_checkpoint=str(tmp_path / "checkpoint-20"))
    for each in (reloaded, resumed):
        assert torch.equal(each.eval()(**inputs).logits, logits)
    file = core.export(model, "standard", {key: x[:1] for key, x in inputs.items()}).model
    torch.testing.assert_close(run_file(file, words, mask)[0], logits, rtol=0, atol=0.05)


class Task(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net, self.loss = net, nn.CrossEntropyLoss(torch.ones(4))

    def training_step(self, batch):
        return self.loss(self.net(batch[0]), batch[1])

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_lightning(precision, tmp_path):
    x, model = torch.randn(128, 16), mlp()
    loader = DataLoader(TensorDataset(x, x[:, :4].argmax(1)), 32)
    task = Task(core.quantize(model, "standard", x[:1], weight_bits=4))
    core.calibrate(task.net, loader, progress=False)
    options = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu", "precision": precision}
    trainer = lightning.Trainer(max_epochs=12, default_root_dir=tmp_path, **options)
    trainer.fit(task, loader, loader)
    reloaded = core.quantize(model, "standard", x[:1], weight_bits=4)
    core.load_checkpoint(reloaded, trainer.checkpoint_callback.best_model_path)
    (logits,) = run_file(core.export(reloaded, "standard").model, x)
    torch.testing.assert_close(logits, task.net.eval()(x), rtol=0, atol=0.05)
    assert (logits.argmax(1) == x[:, :4].argmax(1)).float().mean() > 0.9


class Pooling(nn.Module):
    def __init__(self, result):
        super().__init__()
        self.fc, self.result = nn.Linear(4, 3), result

    def forward(self, x, mask=None, y=None):
        logits = (self.fc(x) if mask is None else self.fc(x) * mask[..., None]).sum(1)
        return logits if y is None else self.result(F.cross_entropy(logits, y), logits)


@pytest.mark.parametrize("result", [None, lambda loss, logits: (loss, logits), lambda loss, logits: loss])
def test_an_optional_mask_stays_an_input_of_the_file(result):
    inputs = torch.randn(8, 5, 4), (torch.rand(8, 5) > 0.5).float()
    batch = (*inputs, torch.arange(8) % 3) if result else inputs
    core.calibrate(model := core.quantize(Pooling(result).eval(), "standard", batch), [batch], progress=False)
    torch.testing.assert_close(run_file(core.export(model, "standard").model, *inputs)[0], model(*inputs))
