"""The suite itself, on a target that writes JSON and on faulty versions of it."""

import itertools
import json

import pytest
import torch
from toy_target import Dense, Input, ToyManager

import core
from core import UnsupportedError


def require_plain(grid):
    if grid is None or (grid.kind, grid.rounding) != ("int", "half_even") or grid.zero_point is not None:
        raise UnsupportedError("it has another format.", "Use `Int` with its defaults.")


class CarefulInput(Input):
    def prepare_for_export(self, site):
        require_plain(site.output_grid)
        if site.input_names[0] not in ("input", None):
            self.error("the file has one input.", "Use a Sequential.")
        super().prepare_for_export(site)


class CarefulDense(Dense):
    def prepare_for_export(self, site):
        super().prepare_for_export(site)
        for absorbed in self.absorbed:
            require_plain(absorbed.output_grid)


class Careful(ToyManager):
    handlers = (CarefulInput, CarefulDense)


def test_a_careful_target_passes():
    state = torch.get_rng_state()
    outcomes = core.testing.check_target(Careful)
    assert torch.equal(torch.get_rng_state(), state)
    assert outcomes["MLP"] is None
    assert outcomes["MLP that rounds down"] == "1: it has another format."
    assert "no handler for QuantConv2d" in outcomes["CNN"]


class Stamped(Careful):
    stamps = itertools.count()

    def serialize(self, model):
        return f"{model} {next(self.stamps)}".encode()


class Biased(Careful):
    def write(self, lowered):
        return json.dumps([step | {"high": 5} for step in json.loads(super().write(lowered))])


class Curt(CarefulInput):
    def prepare_for_export(self, site):
        super().prepare_for_export(site)
        self.warn("it is slow.", "")


class Crashing(CarefulDense):
    def prepare_for_export(self, site):
        raise KeyError("weight")


class Unsaved(Careful):
    def serialize(self, model):
        return 1 / 0


@pytest.mark.parametrize(
    ("manager", "words"),
    [
        (ToyManager, "MLP with zero points: its handlers take the network, and the export then fails"),
        (Biased, "- MLP: its handlers take the network"),
        (Stamped, "- MLP: two exports of one model give different files"),
        (Unsaved, "- MLP: ZeroDivisionError"),
        (type("Terse", (Careful,), {"handlers": (Curt, CarefulDense)}), "without a layer, a message or a remedy"),
        (type("Broken", (Careful,), {"handlers": (CarefulInput, Crashing)}), "Crashing failed: KeyError"),
        (type("Blank", (Careful,), {"serialize": lambda self, model: b""}), "- MLP: its saved file is empty"),
        (type("Idle", (Careful,), {"handlers": ()}), "It refuses every network"),
    ],
)
def test_a_faulty_target_fails(manager, words):
    with pytest.raises(core.PluginError, match=r"^target 'toy': it does not conform") as raised:
        core.testing.check_target(manager)
    assert words in raised.value.cause


def test_a_target_that_touches_the_callers_model_fails():
    class Meddling(Careful):
        @classmethod
        def export(cls, model, *args, **options):
            return super().export(model.eval(), *args, **options)

    with pytest.raises(core.PluginError, match="MLP: the caller's model or the random state has changed"):
        core.testing.check_target(Meddling)
