"""Plugins as vendors install them: distributions found through their entry points."""

import pytest
import torch
from models import Lambda, calibrated, fixed
from runtime import operators
from torch import nn
from toy_target import mlp

import core
from core.nn import QuantIdentity

X = torch.randn(4, 6)
TOY = """
from core.backend import hookimpl
from toy_target import ToyManager

@hookimpl
def core_managers():
    return [ToyManager]
"""
NEGATION = """
import torch
from core.backend import hookimpl
from core.backend.onnx import ONNXBaseHandler
from core.nn import QuantLayer

class Negate(QuantLayer):
    def compute(self, x):
        return -x

class NegateHandler(ONNXBaseHandler):
    handled_layer = Negate, torch.abs

    def prepare_for_export(self, site):
        self.negates = site.layer is not None
        self.warn(f"{site.output_grid and site.output_grid.bits} bits.", "None needed.")

    def symbolic_execution(self, x):
        return -x if self.negates else torch.maximum(x, -x)

def sign(model):
    model.doc_string = "signed"

@hookimpl
def core_handlers(target):
    return [NegateHandler] if target == "standard" else []

@hookimpl
def core_transforms(target):
    return [sign] if target == "standard" else []
"""


def test_a_target_is_found_through_its_entry_point(install):
    assert "toy" not in core.targets()
    install("acme-toy", TOY)
    assert core.targets()["toy"].__name__ == "ToyManager"
    assert core.export(calibrated(mlp(), X), target="toy").verification.exact


def test_an_unknown_target_names_the_installed_ones_and_how_to_get_more():
    with pytest.raises(core.PluginError, match=r"installed targets are: .*standard.*\n.*'standard'\?.*pip install"):
        core.export(mlp(), "standart")


def test_a_plugin_adds_a_layer_a_handler_and_a_transform_to_anothers_target(install):
    install("acme-negation", NEGATION)
    from acme_negation import Negate

    model = nn.Sequential(Negate(input_quant=fixed(0.5, 4)), Lambda(lambda m, x: torch.abs(x)))
    artifact = core.export(model, "standard", X)
    assert (artifact.model.doc_string, operators(artifact.model)["Neg"]) == ("signed", 2)
    assert [problem.message for problem in artifact.report.problems] == ["5 bits.", "None bits."]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import missing_runtime", "missing_runtime"),
        (TOY.replace("core_managers", "core_manager"), "core_manager"),
        (TOY.replace("core_managers()", "core_managers(target)"), "hooks are not valid"),
        (TOY.replace("[ToyManager]", "ToyManager"), "must return a list"),
        (TOY.replace("[ToyManager]", "[int]"), "not a manager"),
    ],
)
def test_a_broken_plugin_stops_only_its_own_target(install, source, message):
    install("acme-broken", source, entry="toy")
    with pytest.raises(core.PluginError, match=rf"(?s)^acme-broken: .*{message}"):
        core.check(mlp(), "toy", X)
    with pytest.warns(UserWarning, match="acme-broken"):
        assert "standard" in core.targets()


def test_a_plugin_that_needs_a_newer_core_says_so_before_it_is_imported(install):
    install("acme-next", "from core import what_is_to_come", entry="toy", requires="Core_Quant >=99")
    with pytest.raises(core.PluginError, match=r"^acme-next: it needs core-quant>=99, and \d.* is installed"):
        core.check(mlp(), "toy", X)
    with pytest.warns(UserWarning, match="acme-next"):
        assert "standard" in core.targets()


def test_a_repeated_target_name_names_both_distributions(install):
    install("acme-one", TOY)
    install("acme-two", TOY.replace("[ToyManager]", "[type('Other', (ToyManager,), {})]"))
    with pytest.raises(core.PluginError, match="acme-one and acme-two"):
        core.check(mlp(), "toy", X)


RIVAL = """
from core.backend import hookimpl
from core.nn import QuantIdentity
from toy_target import Input

class Special(QuantIdentity):
    pass

class Rival(Input):
    handled_layer = HANDLED

    def prepare_for_export(self, site):
        super().prepare_for_export(site)
        self.warn("handled by the rival.", "None needed.")

@hookimpl
def core_handlers():
    return [Rival]
"""


def test_the_handler_for_the_nearest_class_wins(install):
    install("acme-toy", TOY)
    install("acme-rival", RIVAL.replace("HANDLED", "Special"))
    from acme_rival import Special

    model = nn.Sequential(QuantIdentity(), type("MoreSpecial", (Special,), {})())
    assert [problem.layer for problem in core.check(model, "toy", X).problems] == ["1"]


def test_a_tie_names_both_distributions(install):
    install("acme-toy", TOY)
    install("acme-rival", RIVAL.replace("HANDLED", "QuantIdentity"))
    with pytest.raises(core.PluginError, match="Input from acme-toy and Rival from acme-rival"):
        core.check(mlp(), "toy", X)


@pytest.mark.parametrize(
    "source",
    [
        "import missing_runtime",
        RIVAL.replace("HANDLED", "()"),
        RIVAL.replace("HANDLED", "Special").replace("[Rival]", "1 / 0"),
    ],
)
def test_a_broken_add_on_is_a_warning_for_other_targets(install, source):
    install("acme-toy", TOY)
    install("acme-broken", source)
    assert [(p.layer, p.severity) for p in core.check(mlp(), "toy", X).problems] == [("acme-broken", "warning")]


def test_a_handler_that_gives_way_loses_a_tie(install):
    install("acme-toy", TOY)
    install("acme-rival", RIVAL.replace("HANDLED", "gives_way_for = (QuantIdentity,)"))
    assert core.check(nn.Sequential(QuantIdentity()), "toy", X).problems == ()
