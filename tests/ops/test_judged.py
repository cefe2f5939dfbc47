"""Faults that only a record's ties, routes or maps can show, through the whole judge."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.backends import Stepped, faulty, named
from tests.support.graphs import graph, normal
from tests.support.judging import blamed, judge
from ulpine.graph.evaluate import declared_step
from ulpine.graph.proto import from_proto, to_proto


def importing(model, domain):
    return from_proto(to_proto(replace(model, opsets={**model.opsets, domain: 1})))


def assert_found(model, feed, fault):
    assert judge(model, Stepped(lambda call, _: declared_step(call)), feed).verdict == "sound"
    assert blamed(judge(model, faulty(named("bad"), fault), feed)) == [["bad"]]


def test_a_quantiser_that_breaks_exact_ties_upwards_is_wrong():
    model = graph(
        """g (float[40] x) => (float[40] y) <float s = {0.25}, int8 z = {0}> {
            [bad] q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z)
        }"""
    )
    assert_found(model, {"x": np.arange(-20, 20, dtype=np.float32) / 8}, lambda run, v: run([v[0] + 1e-3, *v[1:]]))


@pytest.mark.parametrize(
    "change",
    [lambda row: {**row, 3: row[3] * 1.001}, lambda row: {3: row[7], 7: row[3]}, lambda row: {0: row[3], 1: row[7]}],
)
def test_the_values_and_the_keys_of_maps_are_judged(change):
    model = graph(
        """g (float[4,2] x) => (seq(map(int64, float)) y) {
            p = Softmax(x)  [bad] y = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 7]>(p)
        }"""
    )
    assert_found(importing(model, "ai.onnx.ml"), {"x": normal(4, 2)}, lambda run, v: list(map(change, run(v))))


def test_a_tie_of_the_router_hides_no_fault_of_a_mixture():
    model = graph(
        """g (float[6,8] x, float[6,3] r) => (float[6,8] y) {
            [bad] m = com.microsoft.MoE<k = 2, activation_type = "silu">(x, r, up, "", down)  y = Tanh(m)
        }""",
        up=normal(3, 16, 8) / 4,
        down=normal(3, 8, 16, seed=1) / 4,
    )
    feed = {"x": normal(6, 8), "r": np.tile(np.float32([1, 0, 0]), (6, 1))}
    assert_found(importing(model, "com.microsoft"), feed, lambda run, v: run(v) * 1.001)
