"""Data in each form gives the scale that one clean tensor gives, or an error with the real cause."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

import core
from core.nn import QuantLinear
from core.quant import Int, MinMax

X = torch.randn(70, 6, generator=torch.Generator().manual_seed(1))
X[-1, -1] = 9  # so that a form which loses the last sample gives another scale
Y = torch.arange(70) % 3


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = QuantLinear(6, 3, input_quant=Int(8, scale=MinMax()))

    def forward(self, x, attention_mask=None):
        return self.fc(x if attention_mask is None else x * attention_mask)


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class Endless(Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] if index < len(X) else X[0] * 100


def read_only(array):
    array.flags.writeable = False
    return array


FORMS = {
    "tensor": lambda: X,
    "pair": lambda: (X, Y),
    "pair in a list": lambda: [X, Y],
    "pair with names": lambda: (X, ["cat"] * 70),
    "tuple of batches": lambda: X.split(32),
    "generator": lambda: (x for x in X.split(32)),
    "dataset": lambda: TensorDataset(X, Y),
    "dataset that only its length ends": Endless,
    "pair with real targets": lambda: (X, X[:, :2]),
    "subset": lambda: Subset(TensorDataset(X), range(70)),
    "loader": lambda: DataLoader(TensorDataset(X, Y), 16),
    "stream of samples": lambda: Stream(X),
    "stream of batches": lambda: Stream(X.split(16)),
    "loader of a stream": lambda: DataLoader(Stream(X), 16),
    "samples": lambda: list(zip(X, Y.tolist(), strict=True)),
    "dict": lambda: {"x": X, "label": Y},
    "encoding": lambda: transformers.BatchEncoding({"x": X, "labels": Y}),
    "encodings": lambda: [transformers.BatchEncoding({"x": X.tolist()})],
    "array": X.numpy,
    "arrays": lambda: (X.numpy(), Y.numpy()),
    "float64": lambda: X.double().numpy(),
    "reversed": lambda: X.numpy()[::-1],
    "fortran": lambda: np.asfortranarray(X.numpy()),
    "big-endian": lambda: X.numpy().astype(">f4"),
    "read-only": lambda: read_only(X.numpy().copy()),
}


@pytest.fixture(scope="module")
def models():
    float_model = nn.Sequential(nn.Linear(6, 3))
    traced = core.quantize(float_model, "standard", X[:1], overrides={"0.input_quant": Int(8, scale=MinMax())})
    return Net(), traced


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_scale(form, models):
    for model, path in zip(models, ("fc", "0"), strict=True):
        if path == "0" and form.startswith(("dict", "encoding")):
            continue  # its parameter is not named `x`
        core.calibrate(model, [X / 9], progress=False)
        core.calibrate(model, FORMS[form](), progress=False)
        assert float(model.get_submodule(path).input_quant.eval()(X).scale) == pytest.approx(9 / 127)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("images/", "text or a path"),
        (["a sentence", "another"], "holds no tensor, but `str`"),
        (FORMS["loader"], "call it"),
        ([{"input": X}], "lacks `x`"),
        ([[{"x": X[0]}, {"x": X[1]}]], "list of dicts"),
        ([{"x": [[1.0] * 6, [1.0] * 5]}], "different lengths"),
        ([X[:, :5]], r"\(70, 5\)"),
        ([FORMS["loader"]()], "a whole DataLoader"),
        (iter(()), "used up"),
        ([X, X * torch.nan], "NaN"),
    ],
)
def test_other_data_is_refused_with_its_cause(data, words):
    with pytest.raises(core.CoreError, match=words):
        core.calibrate(Net(), data, progress=False)


@pytest.mark.parametrize("key", ["mask", "masks", "attn_mask", "Attention_Mask"])
def test_a_dropped_key_like_an_unfilled_argument_warns(key):
    with pytest.warns(UserWarning, match=f"'{key}'.*`attention_mask` gets no value") as said:
        core.calibrate(Net(), [{"x": X, key: X}] * 2, progress=False)
    assert len(said) == 1


def test_an_infinite_mask_calibrates():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    batch = {"src": torch.randn(4, 6, 8), "src_mask": nn.Transformer.generate_square_subsequent_mask(6)}
    core.ptq.optimize(model := core.quantize(layer, "standard", batch), batch, progress=False)
    assert (model(**batch) - layer(**batch)).abs().max() < 0.1
