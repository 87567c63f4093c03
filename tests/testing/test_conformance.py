"""The suite itself, on a target that writes JSON and on faulty versions of it."""

import itertools
import json

import pytest
import torch
from models import calibrated
from toy_target import Dense, Input, ToyManager, mlp

import core
from core import UnsupportedError
from core.backend import BaseHandler, Recipe
from core.nn import QuantIdentity, QuantLinear, QuantReLU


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

    def review(self, handlers):
        for handler in handlers:
            if len(handler.last_site.users) > 1:
                handler.error("it has several readers.", "Use a Sequential.")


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
        return f"{next(self.stamps)} {model}"

    def deserialize(self, content):
        return content.decode().partition(" ")[2]


class Lossy(Stamped):
    def serialize(self, model):
        return f" {json.dumps(json.loads(model)[:-1])}"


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
        (Unsaved, "- MLP: PluginError: target 'toy': its `serialize` failed: ZeroDivisionError"),
        (Lossy, "- MLP: its handlers take the network"),
        (
            type("Lenient", (Careful,), {"keeps": lambda *_: True}),
            "ends in a torch layer: PluginError: target 'toy': its `write`",
        ),
        (
            type("Chain", (Careful,), {"review": ToyManager.review}),
            "- MLP with two heads: its handlers take the network",
        ),
        (type("Terse", (Careful,), {"handlers": (Curt, CarefulDense)}), "without a layer, a message or a remedy"),
        (type("Broken", (Careful,), {"handlers": (CarefulInput, Crashing)}), "Crashing failed: KeyError"),
        (type("Blank", (Careful,), {"serialize": lambda self, model: b""}), "Override `deserialize`"),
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


class Plain(BaseHandler):
    """It has no `forward` of its own."""

    handled_layer = [QuantIdentity, QuantLinear]  # noqa: RUF012

    def prepare_for_export(self, site):
        if site.next is not None and isinstance(site.next.layer, QuantReLU):
            self.absorb(site.next)


def test_a_handler_computes_as_the_model_does_by_default():
    x = torch.randn(8, 6)
    model = calibrated(mlp(), x)
    script = type("Scripted", (ToyManager,), {"handlers": (Plain,)}).jit_trace(model, x[:2])
    assert torch.equal(script(x), model(x))


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"handlers": Plain}, "its `handlers` is <class"),
        ({"recipe": Recipe}, "its `recipe` is <class"),
        ({"write": lambda self, lowered: {}}, "a dict cannot be saved"),
        ({"serialize": lambda self, model: [model]}, "its `serialize` gave a list"),
    ],
)
def test_a_vendors_slip_is_named(members, words):
    manager, x = type("Slip", (ToyManager,), members), torch.randn(8, 6)
    verb = core.quantize if "recipe" in members else core.check
    with pytest.raises(core.PluginError, match=words):
        verb(mlp(), manager, x)
