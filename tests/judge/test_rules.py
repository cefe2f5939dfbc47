"""The judge's seven rules, each as a property of seeded random cases, and what its code may know."""

import ast
import re
from dataclasses import FrozenInstanceError, replace
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

import ulpine.judge
from tests.judge.test_random_graphs import random_graph
from tests.support.backends import Stepped, WholeOnly, editing, faulty, fused, named, narrow_step
from tests.support.graphs import graph, normal
from tests.support.judging import around, blamed, judge
from ulpine.explain.words import TEMPLATES
from ulpine.graph.cut import Subgraph
from ulpine.graph.evaluate import call_of, declared_step, evaluate, typed
from ulpine.graph.inputs import make_feed
from ulpine.judge.bounds.montecarlo import MonteCarlo
from ulpine.judge.bounds.node import compare_node
from ulpine.judge.comparison import Comparison
from ulpine.judge.faults import Topic
from ulpine.judge.options import Options
from ulpine.judge.precision.arithmetic import Precision, PrecisionMap
from ulpine.judge.record import record
from ulpine.numerics.formats import BFLOAT16, FLOAT16, TF32
from ulpine.ops import records
from ulpine.report.summary import Report
from ulpine.targets.onnx.target import BackendTarget

SEEDS = range(8)
HEALTHY = Stepped(lambda call, _: declared_step(call))


def times(factor):
    return editing(lambda y: y * np.float32(factor))


def feed_of(model, seed):
    return make_feed(model, None, None, seed)[0]


def fusable(model, rng):
    """Two computing nodes, of which the second alone reads the first."""
    readers = {node: model.consumers.get(node.outputs[0], []) for node in model.nodes}
    pairs = [(a.label, b[0].label) for a, b in readers.items() if len(b) == 1 and "Greater" not in (a.op, b[0].op)]
    return pairs[rng.integers(len(pairs))]


@pytest.mark.parametrize("seed", SEEDS)
def test_1_a_test_that_cannot_be_made_is_no_pass(seed):
    rng, model = np.random.default_rng(seed), random_graph(seed)
    hidden = faulty(fused(*fusable(model, rng)), times(1.2), narrow_step(BFLOAT16))
    assert judge(model, WholeOnly(hidden, model), allow=frozenset({"bf16"})).exit_code != 0

    drawn = around("n = RandomNormalLike(a)\n b = Add(a, n)")
    result = judge(drawn, HEALTHY, None, {"y": normal(16, 5, seed=seed)})
    assert (result.verdict, "could not be compared" in result.findings[0].cause) == ("undecided", True)


@pytest.mark.parametrize("seed", SEEDS)
def test_2_no_bound_admits_nan_or_infinity_for_a_finite_value(seed):
    rng = np.random.default_rng(seed)
    dtype = np.dtype(rng.choice(["float16", "float32"]))
    exact = rng.standard_normal(40)
    got = exact.astype(dtype)
    got[rng.integers(40)] = rng.choice([np.nan, np.inf, -np.inf])
    assert not Comparison("y", got, exact, dtype, lambda: rng.choice([np.inf, 1e300, 1e5])).passes


@pytest.mark.parametrize("seed", SEEDS)
def test_2_ill_conditioned_elements_leave_their_neighbours_bounds_alone(seed):
    """Some rows are masked throughout, so that float32 keeps nothing of their scores."""
    rng = np.random.default_rng(seed)
    mask = np.where(np.tri(16), 0, -1e9).astype(np.float32)
    mask[: rng.integers(1, 6)] = rng.choice([-1e9, np.finfo(np.float32).min])
    model = around("s = Add(a, mask)\n p = Softmax(s)\n v = MatMul(p, a)\n b = Tanh(v)", mask=mask)
    assert judge(model, HEALTHY, seed=seed).verdict == "sound"
    assert blamed(judge(model, faulty(fused("s", "p", "v", "b"), times(1.001)), seed=seed)) == [["s", "p", "v", "b"]]


def test_2_a_bound_as_wide_as_the_signal_passes_no_expected_output():
    model = around("u = Add(a, k)\n b = Sub(u, k)", k=3e7)
    assert judge(model, HEALTHY, None, {"y": normal(16, 5)}).verdict == "undecided"


@pytest.mark.parametrize("seed", SEEDS)
def test_3_a_format_of_one_node_excuses_no_other(seed):
    rng = np.random.default_rng(seed)
    format = [BFLOAT16, FLOAT16, TF32][seed % 3]
    op = rng.choice(["Softmax", "Tanh", "Sigmoid", "Exp", "LogSoftmax"])
    operand = "m" if seed % 2 else "x"
    model = graph(f"g (float[9,32] x) => (m, y) {{ m = MatMul(x, w)\n y = {op}({operand}) }}", w=normal(32, 32) / 6)
    backend = faulty(named("y"), times(1 + format.u / 2), narrow_step(format, products_only=True))
    result = judge(model, backend, seed=seed, allow=frozenset({"bf16", "float16", "tf32"}))
    assert (blamed(result), blamed(result, "imprecise"), result.exit_code) == ([["y"]], [["m"]], 1)


def test_3_the_trace_and_the_precision_cannot_be_changed():
    model = random_graph(0)
    trace = record(BackendTarget(HEALTHY, False, model, model, feed_of(model, 0), 1), Options.progress).trace
    with pytest.raises(TypeError):
        trace.values["t1"] = trace.values["t0"]
    with pytest.raises(FrozenInstanceError):
        PrecisionMap(Precision()).declared.storage = BFLOAT16


@pytest.mark.parametrize("seed", SEEDS)
def test_4_a_bound_does_not_depend_on_the_error(seed):
    model = random_graph(seed, [np.float32, np.float16][seed % 2])
    feed, node = feed_of(model, seed), model.nodes[0]
    right = evaluate(model, feed, declared_step)
    call = call_of(node, {name: typed(x) for name, x in {**model.weights, **feed}.items()})
    bounds = []
    for factor in (1.5, -3):
        whole = MonteCarlo(Subgraph(model, feed), PrecisionMap(Precision()))
        whole.reruns(16)
        (of_all,) = whole._compare({name: x * x.dtype.type(factor) for name, x in right.items()}, whole.reruns(16))
        ((y, _),) = declared_step(call)
        (of_one,) = compare_node(call, [y * y.dtype.type(factor)], Precision(), static=model.weights)
        bounds.append((of_all.bound, of_all.mean_bound, of_one.bound))
    assert all(np.array_equal(*pair) for pair in zip(*bounds, strict=True))


@pytest.mark.parametrize("seed", SEEDS)
def test_5_one_open_element_leaves_the_others_judged(seed):
    """A row that is −inf throughout has no Softmax. Any value passes there, and nowhere else."""
    rng = np.random.default_rng(seed)
    mask, dead = np.zeros((16, 16), np.float32), rng.integers(16)
    mask[dead] = -np.inf
    text = "g (float[16,16] x) => (y) { s = Add(x, mask)\n p = Softmax(s)\n k = IsNaN(p)\n y = Where(k, zero, p) }"
    model = graph(text, mask=mask, zero=np.float32(0))

    def with_row(row, value):
        def edit(y):
            y[row] = value

        return faulty(fused("s", "p"), editing(edit))

    assert judge(model, with_row(dead, rng.choice([0, 1 / 16])), seed=seed).verdict != "wrong"
    assert blamed(judge(model, with_row((dead + 1) % 16, 1 / 16), seed=seed)) == [["s", "p"]]


@pytest.mark.parametrize("seed", SEEDS)
def test_5_an_exact_tie_is_no_choice(seed):
    rng = np.random.default_rng(seed)
    scale = np.float32(2.0 ** rng.integers(-6, 3))
    model = graph("g (float[64] x) => (int8[64] y) { y = QuantizeLinear(x, s, z) }", s=scale, z=np.int8(0))
    feed = {"x": (rng.integers(-50, 50, 64) + np.float32(0.5)).astype(np.float32) * scale}
    assert judge(model, HEALTHY, feed).verdict == "sound"
    assert blamed(judge(model, faulty(named("y"), lambda _, x: np.floor(x[0] / x[1] + 0.5)), feed)) == [["y"]]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("step", [declared_step, narrow_step(BFLOAT16)], ids=["float32", "bf16"])
def test_6_a_fault_of_the_claimed_size_is_seen(seed, step):
    rng, model = np.random.default_rng(seed), random_graph(seed)
    pair, allow = fusable(model, rng), frozenset({"bf16"})
    claim = judge(model, Stepped(lambda call, _: step(call)), allow=allow).sensitivity
    assert claim < (1e-3 if step is declared_step else 0.5)
    for chosen in (fused(*pair), named(pair[1])):
        backend = faulty(chosen, times(1 + 2 * claim), step)
        outputs = [
            evaluate(model, feed_of(model, 0), lambda call, f=f: f(call, model))
            for f in (backend.step, lambda c, _: step(c))
        ]
        is_reached = any(not np.array_equal(outputs[0][name], x) for name, x in outputs[1].items())
        result = judge(model, backend, allow=allow)
        assert result.verdict == "wrong" or result.sensitivity > 2 * claim or not is_reached


@pytest.mark.parametrize("seed", SEEDS)
def test_6_a_node_that_computed_nothing_was_not_judged(seed):
    rows = seed % 2 * seed
    model = graph(f"g (float[{rows},4] x, float[3,4] u) => (y) {{ t = Tanh(x)\n y = Concat<axis=0>(t, u) }}")
    result = judge(model, HEALTHY, seed=seed)
    assert [node.status for node in result.nodes] == ["sound" if rows else "unjudged", "sound"]


@pytest.mark.parametrize("seed", SEEDS)
def test_7_the_first_lines_tell_of_a_changed_answer(seed):
    """Adding 2²⁴ leaves float32 no fractions, so right kernels pick the first of many equal scores."""
    model = graph("g (float[1,12] x) => (logits) { u = Add(x, k)\n logits = Sub(u, k) }", k=np.float32(2**24))
    x = np.random.default_rng(seed).uniform(0, 0.9, (1, 12)).astype(np.float32)
    result = judge(model, HEALTHY, {"x": x})
    head = " ".join(str(Report((result,))).splitlines()[:4])
    assert result.verdict == "sound"
    assert ("top-1 of logits differs" in head) == (x.argmax() != 0)
    assert judge(model, HEALTHY, {"x": np.float32(2) * np.arange(12, dtype=np.float32)[None]}).effect == ""
    assert "top-1" in Report((replace(result, effect="The top-1 differs."),)).to_markdown()


def test_the_judge_knows_no_operator_and_no_file_format():
    operators = {op for _, op in records()}
    for path in Path(ulpine.judge.__file__).parent.rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        texts = {node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant)}
        assert not operators & texts, path
        assert not re.search(r"^(import|from) onnx|\.proto\b|graph\.(save|load)", source, re.MULTILINE), path


def test_every_cause_has_its_words():
    assert set(TEMPLATES) == set(get_args(Topic))
