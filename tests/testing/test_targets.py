"""Every installed target, with the tutorial's among them."""

import pytest

import core

TAKEN = {"acme": 4, "dpuv1": 4, "dpuv2": 4, "finn": 14, "hls4ml": 15, "int8": 8, "qonnx": 18, "standard": 18}


@pytest.mark.parametrize("target", TAKEN)
def test_it_conforms(target):
    outcomes = core.testing.check_target(target)
    assert list(outcomes.values()).count(None) >= TAKEN[target], outcomes
