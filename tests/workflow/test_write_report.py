import math
import re
from html.parser import HTMLParser

import pytest
import torch
from models import Lambda, calibrated, cnn, fixed, images, snapshot
from torch import nn

import core
from core.nn import QuantIdentity, QuantLinear, QuantReLU
from core.quant import Binary, Int


class Page(HTMLParser):
    def __init__(self, model, batches, path):
        super().__init__()
        self.data = core.write_report(model, batches, path)
        self.tags, self.sections, self.bars = set(), [""], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *dict(attributes)}
        self.sections += [""] * (tag == "section")
        if tag == "path":
            self.bars.append({int(a): int(b) for a, b in re.findall(r"M(\d+) 100v-(\d+)", dict(attributes)["d"])})

    def handle_data(self, data):
        self.sections[-1] += f"{data}|"


def test_the_figures_are_those_of_all_batches_and_the_worst_layer_is_first(tmp_path):
    model, hostile = nn.Sequential(QuantIdentity(fixed(0.25))), "<script>&amp;</script>"
    model.add_module(hostile, QuantReLU(fixed(1.0, 2)))
    batches = [torch.tensor([[0.25, 1.0, 1.0]]), (torch.tensor([[5.0, -1.0, 1.0]]), "label"), torch.empty(0, 3)]
    before = snapshot(model)
    page = Page(model, batches, tmp_path / "page.html")
    assert snapshot(model) == before
    error = ((0.25**2 + 2**2) / (0.25**2 + 3 + 5**2)) ** 0.5
    assert page.sections[1].startswith(f"{hostile}|At the output {error:.2%} (8.4 dB)|Own error {error:.2%}")
    assert f"differs from float by |{error:.2%} (8.4 dB)|, on 2 samples" in page.sections[0]
    assert dict(page.data) == {hostile: pytest.approx(-20 * math.log10(error)), "0": math.inf}
    assert "uint2, step 1|16.67% clipped" in page.sections[1]
    assert page.sections[2].startswith("0|At the output 0.00%")
    assert page.bars[0] == {0: 79, 1: 100, 3: 50}  # the logarithms of 1 + 2, 3 and 1 values
    assert not page.tags & {"script", "link", "img", "src"}


def test_the_order_is_that_of_the_harm_at_the_output(tmp_path):
    coarse, fine = QuantLinear(8, 4, weight_quant=Int(2)), QuantLinear(8, 4, weight_quant=Int(6))
    model = Lambda(lambda m, x: 1e-4 * m.coarse(x) + m.fine(x), coarse=coarse, fine=fine)
    page = Page(model, torch.randn(100, 8).split(20), tmp_path / "page.html")
    assert [text.partition("|")[0] for text in page.sections[1:]] == list(page.data) == ["fine", "coarse"]
    assert re.search(r"on 32 samples.*\|coarse\|.*\|0.0%\|fine\|.*\|100.0%", page.sections[0], re.S)


def test_weights_and_costs(tmp_path):
    x = images()
    page = Page(calibrated(cnn(), x), [{"input": x}], tmp_path / "page.html")
    (conv,) = [text for text in page.sections if text.startswith("conv|")]
    assert f"QuantConv2d, {72 * 4 + 4 * 32} bits, {64 * 18 * 32:,} bit operations" in conv
    assert re.search(r"weight_quant\| int4.*\|-7\|7\|bias_quant\| int32", conv)


def test_a_model_that_cannot_be_traced_gets_a_page_without_costs(tmp_path):
    layer = QuantLinear(4, 2, weight_quant=Binary(), input_quant=Int(4, per_channel=True))
    model, x = Lambda(lambda m, x: m.fc(x) if x.sum() < 1e9 else x, fc=layer), torch.randn(8, 4)
    page = Page(calibrated(model, x), x, tmp_path / "page.html")
    assert "Costs are missing" in page.sections[0]
    assert set(page.bars[1]) == {0, 1}


def test_bad_calls_write_nothing(tmp_path):
    x = images()
    for model, batches, words in [
        (cnn(), [x], "neither trained nor calibrated"),
        (calibrated(cnn(), x), [], "no data"),
        (calibrated(cnn(), x), [x, x * torch.nan], "batch 1 holds NaN"),
        (calibrated(cnn(), x), [x[:, :1]], "fails on batch 0"),
        (nn.ReLU(), [x], "nothing in it is quantized"),
    ]:
        with pytest.raises(core.CoreError, match=words):
            core.write_report(model, batches, tmp_path / "page.html")
    assert not list(tmp_path.iterdir())
