"""Each cell of the manual's table of layers, through the verbs themselves."""

import pytest
import torch
from hard_networks import assert_exports, each_target
from layers_by_target import FORMATS, LAYERS, probe, refusal

import core

INEXACT = [name for name in FORMATS if name.startswith("Dynamic")]  # their scales are no powers of two


@each_target
@pytest.mark.parametrize("name", [*LAYERS, *FORMATS])
def test_each_layer_is_exported_right_or_refused(name, target):
    model, x = probe(name)
    if refusal(model, target, x) is None:
        other = torch.randn_like(x) if x.is_floating_point() else x.flip(0)
        assert_exports(model, target, other, exact=name not in INEXACT)
    else:
        with pytest.raises(core.UnsupportedError, match=r"(?s)layer[\w.]*: .*Remedy"):
            core.export(model, target)
