"""A model's arithmetic is kept as it is written, whatever a driver would like to regroup or fold."""

import numpy as np
import pytest

from tests.support.graphs import graph, normal
from ulpine.engine import Engine
from ulpine.errors import BackendError
from ulpine.graph.evaluate import declared_step, evaluate

SPECIAL = np.float32([1, -3, 0.3, 2.5, 1e9, -1e30, 3e38, 0.1, 0, -0.0, np.inf, -np.inf, np.nan, 7, -1, 0.5])
CONSTANTS = {"one": 1, "eps": 1e-8, "magic": 12582912, "zero": 0, "huge": 1e30, "small": 1e-30, "inf": np.inf}
# Each turns `x` into `y`.
CHAINS = {
    "an epsilon": "a = Sub(one, x)  b = Add(a, eps)  y = Log(b)",
    "rounding by addition": "a = Add(x, magic)  y = Sub(a, magic)",
    "a root squared": "a = Sqrt(x)  y = Mul(a, a)",
    "two equal roots": "a = Sqrt(x)  b = Sqrt(x)  y = Sub(a, b)",
    "less itself": "y = Sub(x, x)",
    "over itself": "a = Identity(x)  y = Div(x, a)",
    "plus its negative": "a = Neg(x)  y = Add(x, a)",
    "times zero": "y = Mul(x, zero)",
    "times a mask": "a = Less(x, one)  b = Cast<to=1>(a)  y = Mul(x, b)",
    "a zero's sign": "a = Add(x, zero)  y = Reciprocal(a)",
    "an overflow on the way": "a = Mul(x, huge)  y = Mul(a, small)",
    "constants that overflow": "a = Mul(x, huge)  y = Mul(a, huge)",
    "an infinity": "a = Add(x, inf)  y = Sub(a, inf)",
    "two reciprocals": "a = Mul(x, x)  b = Reciprocal(a)  y = Mul(a, b)",
    "a product that is rounded": "a = Mul(x, x)  b = Abs(x)  c = Mul(b, b)  y = Sub(a, c)",
    "a sum of one square": "a = ReduceSumSquare<noop_with_empty_axes=1>(x)  b = Mul(x, x)  y = Sub(a, b)",
    "a common factor": "a = Mul(x, huge)  b = Neg(huge)  c = Mul(x, b)  y = Add(a, c)",
}
# Each puts a chain into another kind of kernel, and leaves its values as they are.
PLACES = {
    "map": "x = Identity(given)  {}  out = Identity(y)",
    "after a product": "x = MatMul(given, first)  {}  out = Identity(y)",
    "before a reduction": "x = Expand(given, wide)  {}  out = ReduceSum(y, last)",
    "after a reduction": "p = Expand(given, wide)  x = ReduceMax(p, last)  {}  out = Identity(y)",
}


def weights():
    floats = {name: np.float32(value) for name, value in CONSTANTS.items()}
    return floats | {"first": np.ones((1, 12), np.float32), "wide": np.int64([16, 4]), "last": np.int64([1])}


def assert_as_written(g, feed):
    with np.errstate(all="ignore"):
        expected = evaluate(g, feed, declared_step)
    for name, got in Engine(g).run(feed).items():
        np.testing.assert_allclose(got, expected[name], rtol=1e-6, atol=1e-37, err_msg=name)


@pytest.mark.parametrize(
    ("chain", "place"),
    [(chain, place) for place in PLACES for chain in list(CHAINS)[: None if place == "map" else 5]],
)
def test_a_chain_is_computed_as_written(chain, place):
    g = graph(f"g (float[16,1] given) => (float out) {{ {PLACES[place].format(CHAINS[chain])} }}", **weights())
    assert_as_written(g, {"given": SPECIAL.reshape(16, 1)})


def test_a_mask_absorbs_the_scores_inside_fused_attention():
    text = """g (float[1,8,16] q, float[1,16,12] k, float[1,12,16] v) => (float y) {
        s = MatMul(q, k)  m = Sub(s, huge)  p = Softmax(m)  y = MatMul(p, v) }"""
    feed = {"q": normal(1, 8, 16), "k": normal(1, 16, 12), "v": normal(1, 12, 16)}
    got = Engine(graph(text, huge=np.float32(1e30))).run(feed)["y"]
    np.testing.assert_allclose(got[0], np.tile(feed["v"][0].mean(0), (8, 1)), atol=1e-6)


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs_of_exactly_rounded_operators(seed):
    rng = np.random.default_rng(seed)
    nodes, ends = [], []
    for chain in range(6):
        names = ["x", "w"]
        for step in range(5):
            operands = rng.permutation([names[-1], rng.choice(names + list(CONSTANTS)[:5] if step else names)])
            names.append(f"t{chain}_{step}")
            nodes.append(f"{names[-1]} = {rng.choice(['Add', 'Sub', 'Mul'])}({', '.join(operands)})")
        ends.append(f"float {names[-1]}")
    g = graph(f"g (float[16,1] x, float[16] w) => ({', '.join(ends)}) {{ {'  '.join(nodes)} }}", **weights())
    assert_as_written(g, {"x": SPECIAL.reshape(16, 1), "w": SPECIAL})


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint8"])
@pytest.mark.parametrize("op", ["Div", "Mod"])
def test_an_integer_divided_by_zero_is_an_error(op, dtype):
    five, zero = np.array([5, 5], dtype), np.array([2, 0], dtype)
    engine = Engine(graph(f"g ({dtype}[2] a, {dtype}[2] b) => ({dtype} y) {{ y = {op}(a, b) }}"))
    by_literal = Engine(graph(f"g ({dtype}[2] a) => ({dtype} y) {{ y = {op}(a, b) }}", b=zero[1]))
    folded = Engine(graph(f"g () => ({dtype} y) {{ y = {op}(a, b) }}", a=five, b=zero))
    for attempt in (engine, by_literal, folded):
        with pytest.raises(BackendError, match="node y: an integer is divided by zero"):
            attempt.run({"a": five, "b": zero})
    assert engine.run({"a": five, "b": five})["y"].tolist() == [int(op == "Div")] * 2


def test_zero_to_a_negative_whole_power_is_an_error():
    engine = Engine(graph("g (int32[2] a, int32[2] b) => (int32 y) { y = Pow(a, b) }"))
    assert engine.run({"a": np.int32([0, -1]), "b": np.int32([0, -3])})["y"].tolist() == [1, -1]
    with pytest.raises(BackendError, match="node y: an integer is divided by zero"):
        engine.run({"a": np.int32([0, 2]), "b": np.int32([-1, 1])})
