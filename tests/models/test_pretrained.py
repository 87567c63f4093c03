"""Pretrained models from Hugging Face. Their accuracy on photographs is measured in benchmarks/."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import timm
import torch
import transformers
from dpu_networks import exported, ready
from models import sqnr, varying
from PIL import Image
from runtime import optimized_operators, run_file
from sklearn.datasets import load_sample_images

import core

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
OPINIONS = ["a delight", "a mess", "dull and far too long", "warm, clever and funny", "not worth the ticket", "superb"]
SUBJECTS = ["The film is", "From start to end, this adaptation is", "Her performance is", "Honestly, the plot is"]


def test_the_resnet18_example_writes_a_small_file_of_integer_kernels(tmp_path):
    for number, image in enumerate(load_sample_images().images):
        for start in range(0, 400, 50):
            Image.fromarray(image[start // 2 :, start:][:224, :224]).save(tmp_path / f"{number}{start:03}.jpg")
    script = Path(__file__).parents[2] / "examples/resnet18.py"
    assert "Verified" in subprocess.check_output([sys.executable, script, "--data", "."], cwd=tmp_path, text=True)
    operators = optimized_operators(onnx.load(tmp_path / "resnet18.onnx"))
    assert (operators["QLinearConv"], operators["Conv"], operators["FusedConv"]) == (20, 0, 0)
    weights = sum(x.nbytes for x in timm.create_model("resnet18").parameters())
    assert (tmp_path / "resnet18.onnx").stat().st_size < 0.27 * weights


def test_resnet18_is_bit_exact_in_the_dpus_simulator():
    photos = torch.tensor(np.stack(load_sample_images().images)).permute(0, 3, 1, 2) / 64 - 2
    x = torch.cat([photos[:, :, start // 2 :, start:][:, :, :224, :224] for start in range(0, 400, 100)])
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    result = ready(model, x)
    assert [problem.layer for problem in exported(result, x).report.problems] == ["fc"]
    assert sqnr(varying(result(x)), varying(model(x))) > 5


def test_distilbert_is_verified_at_8_bits():
    tokenize = transformers.AutoTokenizer.from_pretrained(SST2)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(SST2).eval()
    options = {"padding": "max_length", "max_length": 20, "return_tensors": "pt", "return_token_type_ids": False}
    *batches, unseen = (tokenize([f"{subject} {opinion}." for opinion in OPINIONS], **options) for subject in SUBJECTS)
    result = core.quantize(model, "standard", batches[0])
    core.ptq.optimize(result, batches, progress=False)
    artifact = core.export(result, "standard", batches[0])
    assert artifact.verification.samples > len(OPINIONS)
    assert core.verify(result, artifact, [unseen]).samples == len(OPINIONS)
    assert optimized_operators(artifact.model)["QGemm"] == 38
    (logits,) = run_file(artifact.model, unseen["input_ids"], unseen["attention_mask"])
    assert logits.argmax(1).tolist() == [1, 0, 0, 1, 0, 1]
    torch.testing.assert_close(logits, model(**unseen).logits, atol=0.5, rtol=0)
