"""NaN and overflow, unstable results, expected outputs, and what cannot be judged."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from tests.support import backends
from tests.support.backends import Stepped, editing, faulty, named, narrow_step
from tests.support.graphs import graph, normal
from tests.support.judging import OPENVINO, around, blamed, convnet, judge
from ulpine.graph.evaluate import declared_step, evaluate, typed
from ulpine.numerics.formats import BFLOAT16, FLOAT16


def test_the_node_that_makes_nan_is_named_with_its_inputs(real):
    (finding,) = judge(around("l = Log(a)\n b = Neg(l)"), real("onnxruntime")).findings
    assert (finding.verdict, finding.nodes) == ("model-fault", ["l"])
    assert "Input a: 16×16" in finding.evidence[1]
    assert "at that place" in finding.evidence[1]


def test_nan_that_ends_in_an_integer_is_still_the_models_fault(real):
    for last in ("ArgMax(l)", "Cast<to=6>(l)"):
        model = graph(f"g (float[8,8] x) => (y) {{ l = Log(x)\n y = {last} }}")
        assert blamed(judge(model, real("numpy"), {"x": normal(8, 8)}), "model-fault") == [["l"]]


def test_an_underflow_is_named_beside_the_infinity_that_it_causes(real):
    model = graph("g (float[8] x) => (float[8] y) { u = Mul(x, k)\n q = Mul(u, u)\n y = Log(q) }", k=np.float32(1e-30))
    assert blamed(judge(model, real("numpy")), "model-fault") == [["y", "q"]]


def test_an_infinity_from_the_backends_weak_formula_is_not_the_models(real):
    model = around("s = Sub(a, k)\n g = Sigmoid(s)\n l = Log(g)\n b = Neg(l)", k=25.0)
    assert judge(model, real("numpy")).verdict == "sound"
    assert [(f.verdict, f.nodes) for f in judge(model, real("onnxruntime")).findings] == [("wrong", ["g"])]


def test_a_random_output_does_not_excuse_the_others(real):
    model = graph("g (float[8,8] x) => (float[8,8] y, float[8,8] r) { y = Tanh(x)\n r = RandomUniformLike(x) }")
    assert judge(model, real("onnxruntime"), None, {"y": np.zeros((8, 8), np.float32)}).verdict == "model-fault"


def test_an_overflow_is_found_behind_a_finite_output(real):
    model = around("u = Mul(a, k)\n q = Mul(u, u)\n r = Sqrt(q)\n b = Div(u, r)", k=1e20)
    result = judge(model, real("numpy"))
    assert result.outputs[0].finite == 80
    assert blamed(result, "model-fault") == [["q"]]
    assert "overflows float32" in result.findings[0].cause


def test_an_overflow_that_does_no_harm_is_no_fault(real):
    model = around("u = Mul(a, k)\n p = Exp(u)\n s = Add(p, k)\n b = Div(k, s)", k=200.0)
    assert judge(model, real("numpy")).verdict == "sound"


def test_an_overflow_in_the_exposed_copy_alone_is_no_fault(real):
    """ONNX Runtime computes these float16 nodes in float32, and rounds only what it hands out."""
    text = "g (float16[64] x) => (float16[64] y) { u = Mul(x, k)\n q = Mul(u, u)\n r = Sqrt(q)\n y = Div(u, r) }"
    assert judge(graph(text, k=np.float16(1000)), real("onnxruntime")).verdict == "sound"


def test_an_overflow_of_the_backends_own_format_cannot_be_allowed():
    model = around("u = Mul(a, k)\n q = Mul(u, u)\n b = Div(q, k)", k=1000.0)
    result = judge(model, Stepped(lambda call, _: narrow_step(FLOAT16)(call)), allow=frozenset({"float16"}))
    assert [finding.nodes for finding in result.findings if finding.kind == "overflow"] == [["q"]]
    assert (result.verdict, result.exit_code) == ("imprecise", 1)


@pytest.mark.parametrize("masking", ["s = Add(a, mask)", "l = Log(keep)\n s = Add(a, l)"])
def test_a_deliberate_mask_is_no_fault(real, masking):
    keep = np.tril(np.ones((16, 16), np.float32))
    model = around(f"{masking}\n b = Softmax(s)", keep=keep, mask=np.where(keep, 0, -np.inf).astype(np.float32))
    assert judge(model, real("onnxruntime")).verdict == "sound"


def test_masked_logits_are_no_fault(real):
    model = graph("g (float[4] x) => (float[4] y) { y = Add(x, mask) }", mask=np.float32([0, -np.inf, 0, 0]))
    assert judge(model, real("onnxruntime")).verdict == "sound"


def every_third_run(fault):
    class Flaky(Stepped):
        def run(self, g, feed, repeat=1):
            runs = [(broken if next(turns) % 3 == 2 else healthy).run(g, feed).outputs[0] for _ in range(repeat)]
            return backends.Run(runs)

    turns, broken, healthy = count(), faulty(named("c2"), fault), Stepped(lambda call, _: declared_step(call))
    return Flaky(None)


def test_a_result_that_changes_between_runs_is_wrong_at_the_first_node_that_varies():
    (finding,) = judge(convnet(), every_third_run(backends.shifted_row)).findings
    assert (finding.verdict, finding.kind, finding.nodes) == ("wrong", "unstable", ["c2"])


def test_a_result_that_varies_within_rounding_is_sound():
    result = judge(convnet(), every_third_run(editing(lambda y: np.nextafter(y, np.float32(np.inf)))))
    assert result.verdict == "sound"
    assert result.stability == "3 runs vary within rounding, first at c2 (Conv)"


@pytest.mark.parametrize("middle", ["b = Dropout(a, half, yes)", "n = RandomNormalLike(a)\n b = Add(a, n)"])
def test_random_nodes_are_judged_and_pinned(real, middle):
    result = judge(around(middle, half=0.5, yes=np.True_), real("onnxruntime"))
    assert (result.verdict, result.judged) == ("sound", len(result.nodes))
    assert "pinned" in result.stability


def test_a_choice_that_onnx_leaves_open_may_change_between_runs():
    def racing(call, _):
        order = slice(None, None, -1 if next(turns) % 2 and call.node.op == "ScatterND" else 1)
        return declared_step(replace(call, values=[call.values[0], *(x[order] for x in call.values[1:])]))

    turns = count()
    model = graph("g (float[4,3] x, float[2,3] u) => (float[4,3] y) { y = ScatterND(x, i, u) }", i=np.int64([[1], [1]]))
    assert judge(model, Stepped(racing)).verdict == "sound"


def test_expected_outputs_are_held_to_rounding(real):
    model, feed = convnet(), {"x": normal(1, 3, 14, 14)}
    right = evaluate(model, feed, declared_step)
    assert judge(model, real(OPENVINO), feed, right).verdict == "sound"
    result = judge(model, real(OPENVINO), feed, {"y": right["y"] * np.float32(1.01)})
    assert (result.verdict, result.exit_code) == ("model-fault", 1)


def test_a_wrong_backend_is_not_blamed_on_right_expected_outputs():
    model, feed = convnet(), {"x": normal(1, 3, 14, 14)}
    result = judge(model, faulty(named("y"), backends.scaled), feed, evaluate(model, feed, declared_step))
    assert [finding.verdict for finding in result.findings] == ["wrong"]


def test_a_crash_is_undecided_in_the_backends_words():
    result = judge(convnet(), faulty(named("c2"), backends.crash))
    assert (result.verdict, result.exit_code, result.judged) == ("undecided", 3, 0)
    assert "planted crash" in result.findings[0].cause


def test_an_unknown_operator_is_counted_and_the_rest_is_still_judged():
    def knowing(call):
        return [typed(call.values[0] * 2)] if call.node.op == "Mystery" else declared_step(call)

    model = around("b = com.microsoft.Mystery(a)")
    result = judge(model, Stepped(lambda call, _: knowing(call)))
    assert (result.verdict, result.judged, blamed(result, "undecided")) == ("undecided", 4, [["b"]])
    assert blamed(judge(model, faulty(named("y"), backends.scaled, knowing))) == [["y"]]


def in_bf16(compute, operands):
    return compute([BFLOAT16.round(x) for x in operands])


LOOP = """b = Loop(trips, yes, a) <body = step (int64 i, bool go, float[] v) => (bool on, float[] next) {
    on = Identity(go)
    [dense] p = MatMul(v, w)
    next = Tanh(p)
}>"""


def test_a_loop_is_judged_with_its_body(real):
    model = around(LOOP, trips=np.int64(5), yes=np.True_, w=normal(16, 16) / 4)
    result = judge(model, real("onnxruntime"))
    assert (result.verdict, result.judged) == ("sound", 5)
    assert blamed(judge(model, backends.Sabotaged(real("onnxruntime"), "m", backends.scaled))) == [["m"]]
    assert blamed(judge(model, faulty(named("b"), backends.scaled))) == [["b"]]
    assert blamed(judge(model, faulty(named("dense"), backends.scaled))) == [["b", "dense"]]
    assert [f.kind for f in judge(model, faulty(named("dense"), in_bf16)).findings] == ["bf16"]


def test_the_nodes_of_a_taken_branch_are_judged_one_by_one(real):
    model = graph(
        """g (bool cached, float[8,16] x) => (float[8,16] y) {
            y = If(cached) <
                then_branch = t () => (float[8,16] n) { n = Neg(x) },
                else_branch = e () => (float[8,16] h) { [dense] p = MatMul(x, w)\n h = Tanh(p) }
            >
        }""",
        w=normal(16, 16),
    )
    feed = {"cached": np.array(False), "x": normal(8, 16)}
    assert [node.status for node in judge(model, real("onnxruntime"), feed).nodes] == ["sound"] * 3
    assert blamed(judge(model, faulty(named("dense"), backends.one_element), feed)) == [["dense"]]


def test_a_large_model_is_exposed_in_stages(real, monkeypatch):
    monkeypatch.setattr("ulpine.targets.onnx.stages.STAGE_BYTES", 30_000)
    result = judge(convnet(), real("onnxruntime"))
    assert (result.verdict, result.judged, result.backend_runs > 4) == ("sound", 10, True)
    assert blamed(judge(convnet(), faulty(named("r2"), backends.one_element))) == [["r2"]]


def test_sizes_that_depend_on_data_are_staged_once_they_are_seen(real, monkeypatch):
    monkeypatch.setattr("ulpine.targets.onnx.stages.STAGE_BYTES", 100_000)
    monkeypatch.setattr("ulpine.targets.onnx.stages.MOST_GUESSES", 2)
    chain = " ".join(f"t{index + 1} = Neg(t{index})" for index in range(20))
    text = f"""g (float[100] x) => (float[?,?] t20) {{
        length = ReduceSum(x) count = Cast<to=7>(length) shape = Concat<axis=0>(count, count) t0 = Expand(one, shape)
        {chain}
    }}"""
    held = []

    class Weighing(backends.Sabotaged):
        def run(self, piece, feed, repeat=1):
            run = self.inner.run(piece, feed, repeat)
            held.append(sum(value.nbytes for value in run.outputs[0].values()))
            return run

    feed = {"x": np.ones(100, np.float32)}
    result = judge(graph(text, one=np.ones(1, np.float32)), Weighing(real("onnxruntime"), "", None), feed)
    assert (result.verdict, result.judged) == ("sound", 24)
    assert max(held) == 3 * 40_000


def test_a_stage_keeps_its_weights_quantised(real, monkeypatch):
    """Given float weights between quantisers, ONNX Runtime would quantise them anew."""
    monkeypatch.setattr("ulpine.targets.onnx.stages.STAGE_BYTES", 20_000)
    text = """g (uint8[1,24,9,9] x) => (uint8[1,24,7,7] y) {
        w = DequantizeLinear<axis=0>(codes, scales)
        a = DequantizeLinear(x, s, z)
        c = Conv(a, w)
        y = QuantizeLinear(c, s, z)
    }"""
    codes = np.random.default_rng(0).integers(-60, 60, (24, 24, 3, 3), np.int8)
    model = graph(text, codes=codes, scales=abs(normal(24)) / 500, s=np.float32(0.05), z=np.uint8(128))
    assert judge(model, real("onnxruntime")).verdict == "sound"


@pytest.mark.filterwarnings("error")
def test_a_complex_tensor_is_judged_by_both_its_parts():
    model = graph("g (complex64[2] x) => (complex64[2] y) { [i] y = Identity(x) }")
    conjugating = faulty(named("i"), lambda compute, operands: compute(operands).conj())
    result = judge(model, conjugating, {"x": np.array([3 + 4j, 1], np.complex64)})
    assert (blamed(result), result.outputs[0].max_abs, result.outputs[0].high) == ([["i"]], 8, 5)


def test_sequences_are_judged(real):
    model = around("parts = SplitToSequence<axis=1>(a)\n b = ConcatFromSequence<axis=1>(parts)")
    for spec in ("numpy", "onnxruntime"):
        result = judge(model, real(spec))
        assert (result.verdict, result.judged) == ("sound", 6)
