"""One plan for many sizes. The padding is filled with NaN and wild integers, and must reach no result."""

import os
import random
from unittest import mock

import numpy as np
import pytest

from tests.engine.conformance import misses
from tests.engine.support import assert_close
from tests.support.graphs import graph, normal
from ulpine.engine import Engine
from ulpine.engine.gpu import player
from ulpine.engine.lowering import rules
from ulpine.engine.padding.capacities import Opening
from ulpine.engine.padding.rule import RULES
from ulpine.engine.padding.sizes import Tape
from ulpine.engine.plan import fill
from ulpine.errors import BackendError
from ulpine.graph.cases import case_graphs
from ulpine.ops import records

SEED = int(os.environ.get("ULPINE_TEST_SEED", 0))


@pytest.fixture(autouse=True)
def poison(monkeypatch):
    def poisoning(sink, value, stored, subject, capacity=None):
        if capacity:
            sink.view(f"u{stored.itemsize}")[:] = 2 ** (8 * stored.itemsize - 1) - 1
        fill(sink, value, stored, subject, capacity)

    monkeypatch.setattr(player, "fill", poisoning)


def exact_plans(engine):
    return len(engine._stretches.get(0, ()))


def run_opened(g, feed, sizes):
    """The outputs of a plan in which every axis of these sizes is open; None if the graph cannot be padded so."""
    engine = Engine(g, launch="validate")
    engine._open_axes.opening({name: tuple(n + (n in sizes) for n in x.shape) for name, x in feed.items()})
    engine._following = mock.Mock(side_effect=NotImplementedError)  # which makes the plans of single shapes
    try:
        return engine.run(feed)
    except NotImplementedError:
        return None


def padded_cases(key, seed):
    """Cases of the operator's record with their outputs, each with some of its sizes open."""
    rng = random.Random(f"{seed} {key}")
    cases = list(case_graphs(records()[key], seed))
    for g, feed in rng.sample(cases, len(cases)):
        if not all(isinstance(x, np.ndarray) for x in feed.values()):
            continue
        sizes = sorted({n for x in feed.values() for n in x.shape if n > 1})
        for chosen in (sizes, *([size] for size in rng.sample(sizes, len(sizes)))):
            if (outputs := run_opened(g, feed, chosen)) is not None:
                yield g, feed, outputs


# One operator of each lowering rule that can be padded, and every reduction. These two read only a list of sizes.
PADDED = {rule: key for key, rule in rules().items() if rule in RULES and key[1] not in ("ConstantOfShape", "Range")}
KEYS = sorted({*PADDED.values(), *(key for key in rules() if key[1].startswith("Reduce"))})


@pytest.mark.parametrize("key", KEYS, ids="-".join)
def test_a_padded_case_of_the_record_is_within_its_strict_allowance(key, monkeypatch):
    monkeypatch.setattr(Opening, "capacity", lambda _, size: size + 3)
    g, feed, outputs = next(case for seed in range(SEED, SEED + 20) for case in padded_cases(key, seed))
    assert list(misses(g, feed, outputs)) == []


INTEGERS = {"zero": 0, "one": 1, "first": [0], "second": [1], "last": [-1], "end": [2**63 - 1], "two": [2]}
WEIGHTS = {name: np.array(value, np.int64) for name, value in INTEGERS.items()} | {"table": normal(40, 6)}
LENGTH = "s = Shape(x)  n = Gather(s, one)  ns = Unsqueeze(n, first)"
# Each turns `x`, of shape (batch, length, 6), into `y`.
GRAPHS = {
    "positions": f"{LENGTH}  r = Range(zero, n, one)  e = Gather(table, r)  y = Add(x, e)",
    "a table cut to length": f"{LENGTH}  e = Slice(table, first, ns)  y = Mul(x, e)",
    "the last token": "y = Gather<axis=1>(x, last)",
    "the last tokens": "m = Neg(two)  y = Slice(x, m, end, second)",
    "the second half": f"{LENGTH}  h = Div(ns, two)  y = Slice(x, h, end, second)",
    "a length as a number": f"{LENGTH}  f = Cast<to=1>(n)  y = Div(x, f)",
    "a mean over tokens": "y = ReduceMean(x, second)",
    "joined to itself": "a = Neg(x)  y = Concat<axis=1>(x, a, x)",
    "batch and length merged": "s = Shape(x)  a = Flatten<axis=2>(x)  b = Softmax<axis=0>(a)  y = Reshape(b, s)",
    "causal attention": f"""{LENGTH}  square = Concat<axis=0>(ns, ns)
        low = ConstantOfShape<value=float[1] {{-1e30}}>(square)  mask = Trilu(low, one)
        k = Transpose<perm=[0,2,1]>(x)  a = MatMul(x, k)  b = Add(a, mask)  p = Softmax(b)  y = MatMul(p, x)""",
    "part of a softmax": """k = Transpose<perm=[0,2,1]>(x)  a = MatMul(x, k)  p = Softmax(a)
        q = Slice(p, first, last, two)  v = Slice(x, first, last, second)  y = MatMul(q, v)""",
    "a branch on the length": f"""{LENGTH}  c = Constant<value_int=13>()  long = Greater(n, c)
        y = If(long) <then_branch = a () => (float p) {{ p = Softmax<axis=1>(x) }},
                      else_branch = b () => (float q) {{ q = ReduceMax(x, second) }}>""",
}


@pytest.mark.parametrize("nodes", GRAPHS.values(), ids=GRAPHS)
def test_a_few_plans_serve_every_length(nodes):
    g = graph(f"g (float[B,N,6] x) => (float y) {{ {nodes} }}", **WEIGHTS)
    engine = Engine(g)
    for length in (5, 16, 9, 15, 10, 14, 11, 13, 12, 16, 10):
        feed = {"x": normal(2, length, 6, seed=length)}
        assert_close(engine.run(feed), g, feed)
    assert exact_plans(engine) == 1
    assert len(engine.plans()) <= 4


def test_any_sizes_in_any_order():
    rng = random.Random(SEED)
    for name in rng.sample(sorted(GRAPHS), 3):
        g = graph(f"g (float[B,N,6] x) => (float y) {{ {GRAPHS[name]} }}", **WEIGHTS)
        engine = Engine(g)
        for _ in range(8):
            feed = {"x": normal(rng.choice([1, 3, 4]), rng.choice([1, 2, 3, 4, 33, 40]), 6)}
            assert_close(engine.run(feed), g, feed)


def test_what_is_an_error_for_its_true_sizes_is_one_under_padding():
    text = "g (float[N] x, float[M] w, int64[1] i) => (float y) { a = Add(x, w)  y = Gather(a, i) }"
    engine = Engine(graph(text))

    def run(n, m, index):
        return engine.run({"x": np.arange(n, dtype=np.float32), "w": np.zeros(m, np.float32), "i": np.int64([index])})

    assert [run(n, n, -1)["y"].item() for n in (3, 5, 6)] == [2, 4, 5]
    assert exact_plans(engine) == 1
    for index in (6, -7):
        with pytest.raises(BackendError, match="node y: an index is outside an axis of size 6"):
            run(6, 6, index)
    with pytest.raises(BackendError, match="node a: Add does not accept its operands"):
        run(6, 7, 0)
    assert run(7, 7, -1)["y"].item() == 6


def test_a_graph_that_cannot_be_padded_gets_a_plan_for_each_shape():
    g = graph("g (float[1,2,N] x) => (float y) { y = Conv<pads=[1,1]>(x, w) }", w=normal(3, 2, 3))
    engine = Engine(g)
    for length in (5, 6, 7):
        feed = {"x": normal(1, 2, length)}
        assert_close(engine.run(feed), g, feed)
    assert exact_plans(engine) == len(engine.plans()) == 3


def test_a_tape_holds_only_while_its_comparisons_do():
    tape = Tape([5, 3])
    n, m = tape.variables
    place = tape.send(max(n - m, 0) * 2)
    assert tape.replay([9, 4])[place] == 10
    assert tape.replay([3, 4]) is None
    assert tape.replay([2**31, 4]) is None
    with pytest.raises(TypeError):
        range(n)
