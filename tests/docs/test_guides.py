"""The code of each guide to extending Ulpine does what the guide says. The runtime's is in tests/backends."""

from importlib import import_module
from unittest import mock

import numpy as np
import onnx
import pytest

import ulpine
from tests.docs.pages import blocks
from tests.support.backends import faulty, named, scaled
from tests.support.graphs import model, normal
from ulpine.checkup.trial import try_case
from ulpine.engine.lowering import rules
from ulpine.graph.cases import case_graphs
from ulpine.judge.options import Options
from ulpine.ops import records
from ulpine.ops.gradients.rule import RULES as GRADIENT_RULES

GUIDES = {block.heading: block for block in blocks() if block.extends_ulpine}
X = normal(3, 5)


def follow(heading, beside=None):
    """Runs the guide's code as if it stood in the module `beside`, and gives the names that it leaves."""
    names = dict(vars(import_module(beside))) if beside else {"__name__": "guide"}
    exec(GUIDES[heading].text, names)
    return names


def test_no_guide_is_left_out():
    assert set(GUIDES) == {"Adding an operator", "Adding a lowering rule", "Adding a rule", "Adding a suite"}


def test_a_new_operator_is_judged():
    network = model("g (float[3,5] a, float[3,5] b) => (float[3,5] y) { y = com.example.SquaredDifference(a, b) }")
    network.opset_import.append(onnx.helper.make_opsetid("com.example", 1))
    with mock.patch.dict(records()):
        follow("Adding an operator")
        assert list(case_graphs(records()["com.example", "SquaredDifference"], 0))
        assert ulpine.check(network, faulty(named(), scaled)).verdict == "sound"
        assert ulpine.check(network, faulty(named("y"), scaled)).verdict == "wrong"


def test_a_new_lowering_rule_runs_on_the_engine():
    network = model("g (float[3,5] x) => (float[3,5] y) { y = LeakyRelu<alpha=0.5>(x) }")
    with mock.patch.dict(rules()):
        del rules()["", "LeakyRelu"]
        follow("Adding a lowering rule", beside="ulpine.engine.lowering.activations")
        assert ("", "LeakyRelu") in rules()
        np.testing.assert_array_equal(ulpine.Session(network).run({"x": X})["y"], np.where(X < 0, X / 2, X))


def test_a_new_gradient_rule_gives_the_slope():
    network = model("g (float[3,5] a, float[3,5] b) => (float[3,5] y) { y = Div(a, b) }")
    records()  # imports the rules too
    with mock.patch.dict(GRADIENT_RULES, {"Div": {}}):
        follow("Adding a rule", beside="ulpine.ops.gradients.arithmetic")
        backward = ulpine.Session(ulpine.gradient(network, "b"), on="numpy")
    slope = backward.run({"a": X, "b": X + 9, "grad_y": np.ones_like(X)})["grad_b"]
    assert slope == pytest.approx(-X / (X + 9) ** 2, rel=1e-5)


def test_a_new_suite_yields_a_case_that_can_be_tried():
    (case,) = follow("Adding a suite", beside="ulpine.checkup.suites.layers")["cases"](0)
    assert try_case("new", case, faulty(named(), scaled), Options()).status == "sound"
