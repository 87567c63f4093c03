"""Every installed target, with the tutorial's among them."""

import pytest

import core

TAKEN = {"acme": 4, "dpuv1": 3, "dpuv2": 3, "finn": 9, "hls4ml": 10, "qonnx": 11, "standard": 11}


@pytest.mark.parametrize("target", TAKEN)
def test_it_conforms(target):
    outcomes = core.testing.check_target(target)
    assert list(outcomes.values()).count(None) >= TAKEN[target], outcomes
