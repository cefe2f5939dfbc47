"""Control flow, random numbers, nodes on the host, and the `onnx.backend` interface."""

import numpy as np
import pytest
from onnx import helper

from tests.engine.conformance import node_graph, run_on_gpu
from tests.engine.support import checked_run
from tests.support.graphs import graph, model, normal
from ulpine.engine import Engine, onnx_backend
from ulpine.engine.ir import build
from ulpine.engine.ir.scalar import Literal
from ulpine.engine.ir.types import UINT32
from ulpine.engine.lowering.randomness import threefry
from ulpine.engine.lowering.rule import RULES
from ulpine.errors import BackendError, UsageError

BRANCHES = """y = If(c) <
    then_branch = a () => (r) { two = Constant<value_float=2.0>() r = Mul(x, two) },
    else_branch = b () => (r) { r = Neg(x) }>"""


def test_a_branch_follows_its_condition_from_run_to_run():
    engine, x = Engine(graph(f"g (bool c, float[3] x) => (y) {{ {BRANCHES} }}")), normal(3)
    for condition in (True, False, True):
        np.testing.assert_array_equal(engine.run({"c": np.array(condition), "x": x})["y"], 2 * x if condition else -x)
        assert engine.on_host == ()


def test_a_condition_that_the_gpu_computes_ends_a_plan():
    text = f"g (float[3] x) => (y) {{ s = ReduceSum<keepdims=0>(x) c = Greater(s, zero) {BRANCHES} }}"
    assert len(checked_run(graph(text, zero=np.float32(0))).plans()) == 2


def loop(body):
    return graph(
        f"g (float[3] x) => (y, all) {{ y, all = Loop(n, go, x) <body = b (i, on, s) => (more, t, u) {{ {body} }}> }}",
        n=4,
        go=True,
        limit=np.float32(3),
    )


def test_a_counted_loop_is_written_out():
    checked_run(loop("more = Identity(on) f = Cast<to=1>(i) t = Add(s, f) u = Mul(t, x)"))


def test_a_loop_that_its_data_ends_runs_on_the_host():
    engine = Engine(loop("t = Add(s, s) u = ReduceMax<keepdims=0>(t) more = Less(u, limit)"))
    assert engine.run({"x": np.ones(3, np.float32)})["all"].tolist() == [2, 4]
    assert engine.on_host == ("y",)


def test_float64_runs_on_the_host_and_is_reported():
    engine = Engine(graph("g (float[1] x) => (y) { n = Neg(x) d = Cast<to=11>(n) y = Add(d, small) }", small=1e-12))
    assert engine.run({"x": np.ones(1, np.float32)})["y"] == -1 + 1e-12
    assert engine.on_host == ("d", "y")


def draws(text, runs=2):
    engine = Engine(node_graph(text))
    return [engine.run({})["y"].tolist() for _ in range(runs)]


def test_a_seed_fixes_the_sequence_of_runs():
    first, second = draws("y = RandomUniform<shape=[8], seed=1.0>()")
    assert first != second
    assert draws("y = RandomUniform<shape=[8], seed=1.0>()") == [first, second]
    assert draws("y = RandomUniform<shape=[8], seed=2.0>()", 1) != [first]


def test_without_a_seed_engines_and_nodes_draw_apart():
    assert draws("y = RandomUniform<shape=[8]>()") != draws("y = RandomUniform<shape=[8]>()")
    (difference,) = draws("a = RandomUniform<shape=[8]>() b = RandomUniform<shape=[8]>()\ny = Sub(a, b)", 1)
    assert all(difference)


def test_each_step_of_a_loop_draws_anew():
    body = loop("more = Identity(on) t = Identity(s) u = RandomNormalLike<seed=1.0>(s)")
    assert len(np.unique(run_on_gpu(body, {"x": normal(3)})["all"])) == 12


def test_threefry_gives_its_published_answer(monkeypatch):
    words = [Literal("u32", word) for word in (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344)]
    monkeypatch.setitem(RULES, ("", "Answer"), lambda op: build.compute([1], UINT32, lambda _: threefry(*words)))
    feed = {"x": normal(1)}
    assert run_on_gpu(node_graph("y = Answer(x)", **feed), feed)["y"] == 0xC4923A9C


SUM_AND_DIFFERENCE = model("g (float[2] a, float[2] b) => (float[2] s, float[2] d) { s = Add(a, b) d = Sub(a, b) }")
A, B = np.float32([5, 7]), np.float32([1, 2])


@pytest.mark.parametrize("inputs", [[A, B], {"b": B, "a": A}])
def test_the_standard_backend_runs_a_model(inputs):
    outputs = onnx_backend.prepare(SUM_AND_DIFFERENCE, "WGPU").run(inputs)
    assert (outputs[0].tolist(), outputs["d"].tolist()) == ([6, 9], [4, 5])
    assert onnx_backend.run_model(SUM_AND_DIFFERENCE, inputs).s.tolist() == [6, 9]


def test_the_standard_backend_runs_a_node():
    node = helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert onnx_backend.run_node(node, [A, np.float32(6)])[0].tolist() == [5, 6]


def test_the_standard_backend_refuses_what_it_lacks():
    assert [onnx_backend.supports_device(name) for name in ("CPU", "WGPU:0", "WGPU:99", "CUDA")] == [1, 1, 0, 0]
    with pytest.raises(UsageError, match="no device 'CUDA'"):
        onnx_backend.prepare(SUM_AND_DIFFERENCE, "CUDA")
    with pytest.raises(UsageError, match="1 values were given"):
        onnx_backend.run_model(SUM_AND_DIFFERENCE, [A])


@pytest.mark.parametrize(
    "step",
    [
        "x{1} = Neg(x{0})",
        "x{1} = Transpose(x{0})",
        "p{0} = Pad(x{0}, pads)\n x{1} = Slice(p{0}, start, end)",
    ],
    ids=["maps", "transpositions", "pads and slices"],
)
def test_a_long_chain_does_not_nest_without_end(step):
    body = "\n".join(step.format(number, number + 1) for number in range(500))
    weights = {"pads": np.int64([1, 0, 0, 0]), "start": np.int64([1]), "end": np.int64([5])}
    checked_run(graph(f"g (float[4,4] x0) => (float x500) {{ {body} }}", **weights), launch="unchecked")


@pytest.mark.parametrize("op", ["Atanh", "Exp", "Sigmoid"])
def test_a_real_function_of_integers_is_refused_by_name(op):
    with pytest.raises(BackendError, match=f"node y: {op} .* takes floats, not int8"):
        Engine(graph(f"g (int8[4] x) => (int8 y) {{ y = {op}(x) }}")).run({"x": np.ones(4, np.int8)})
