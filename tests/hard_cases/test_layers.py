"""Each cell of the manual's table of layers, through the verbs themselves."""

import pytest
import torch
from hard_networks import assert_exports, each_target
from layers_by_target import LAYERS, probe, refusal

import core


@each_target
@pytest.mark.parametrize("name", LAYERS)
def test_each_layer_is_exported_right_or_refused(name, target):
    model, x = probe(name)
    if refusal(model, target, x) is None:
        assert_exports(model, target, torch.randn_like(x), exact=True)
    else:
        with pytest.raises(core.UnsupportedError, match=r"(?s)layer: .*Remedy"):
            core.export(model, target)
