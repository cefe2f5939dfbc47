"""Kinds of false pass and false alarm, each on a small model."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import ulpine
from tests.judge.test_groups import LAYER_NORM, deep
from tests.judge.test_int8 import INT8, packed
from tests.judge.test_outcomes import LOOP
from tests.judge.test_precision import STEPS, fourier_step
from tests.support import backends
from tests.support.backends import Stepped, WholeOnly, editing, faulty, fused, named, narrow_step
from tests.support.graphs import graph, model, normal
from tests.support.judging import around, blamed, convnet, judge
from ulpine.backends.protocol import Feed
from ulpine.graph.evaluate import declared_step, evaluate
from ulpine.numerics.formats import BFLOAT16, FLOAT16, TF32
from ulpine.ops import compute

HEALTHY = Stepped(lambda call, _: declared_step(call))


def kinds(result):
    return [(finding.verdict, finding.kind) for finding in result.findings]


@pytest.mark.parametrize("last", ["y = Neg(l)", "y = ReduceMean(l)"])
def test_an_infinite_loss_from_a_regrouped_epsilon_is_wrong(last):
    text = f"g (float[4] x) => (y) {{ p = Sigmoid(x)\n d = Sub(one, p)\n e = Add(d, eps)\n l = Log(e)\n {last} }}"
    model = graph(text, one=np.float32(1), eps=np.float32(1e-8))
    regrouping = faulty(fused("d", "e"), lambda _, operands: operands[0])
    result = judge(model, regrouping, {"x": np.float32([30, 1, 0, -2])})
    assert result.verdict == "wrong"
    assert {"d", "e"} <= set(*blamed(result))


def test_a_dead_attention_row_hides_no_real_faulty_fusion(real):
    mask = np.where(np.tri(16), 0, np.finfo(np.float32).min).astype(np.float32)
    mask[0] = mask.min()
    middle = "s = Add(a, mask)\n p = Softmax(s)\n h = MatMul(p, a)\n" + LAYER_NORM.replace("(a", "(h")
    model = around(middle, mask=mask, power=4.0, eps=1e-5, gain=normal(16), bias=normal(16, seed=1))
    (nodes,) = blamed(judge(model, real("onnxruntime")))
    assert {"q", "sd"} <= set(nodes)


def test_expected_nan_is_compared_behind_a_conversion_to_float16(real):
    text = "g (float16[4,8] x, int64[4,8] mask) => (y) { m = Cast<to=10>(mask)\n y = Mul(x, m) }"
    result = judge(graph(text), real("onnxruntime"), None, {"y": np.full((4, 8), np.nan, np.float16)})
    assert kinds(result) == [("model-fault", "expected")]


def test_noisy_expected_outputs_of_a_quantised_model_do_not_pass(real):
    lines = [
        f"q{i}, s{i}, z{i} = DynamicQuantizeLinear(x{i})\n d{i} = DequantizeLinear(q{i}, s{i}, z{i})\n"
        f"x{i + 1} = MatMul(d{i}, w)"
        for i in range(8)
    ]
    model = graph(f"g (float[40,64] x0) => (x8) {{ {' '.join(lines)} }}", w=np.linalg.qr(normal(64, 64))[0])
    feed = {"x0": normal(40, 64, seed=1)}
    right = evaluate(model, feed, declared_step)["x8"]
    assert judge(model, real("onnxruntime"), feed, {"x8": right}).verdict == "sound"
    assert judge(model, real("onnxruntime"), feed, {"x8": right + 0.3 * normal(40, 64, seed=2)}).exit_code != 0


def test_a_mean_that_was_exported_as_an_overwrite_is_the_models_fault():
    model = graph(
        "g (float[2,3] u) => (y) { y = ScatterND(x, i, u) }", x=np.zeros((2, 3), np.float32), i=np.int64([[1], [1]])
    )
    feed = {"u": normal(2, 3)}
    expected = np.stack([np.zeros(3, np.float32), feed["u"].mean(0)])
    assert kinds(judge(model, HEALTHY, feed, {"y": expected})) == [("model-fault", "expected")]


@pytest.mark.parametrize("wide_outputs", [False, True])
def test_expected_outputs_from_a_bf16_device_blame_no_side(wide_outputs):
    model, feed = deep(3), {"x0": normal(20, 24)}
    expected = evaluate(model, feed, narrow_step(BFLOAT16, products_only=wide_outputs))
    allowed = judge(model, HEALTHY, feed, expected, allow=frozenset({"bf16"}))
    assert (kinds(allowed), allowed.exit_code) == ([("imprecise", "bf16")], 0)
    assert judge(model, HEALTHY, feed, expected).verdict == ("undecided" if wide_outputs else "imprecise")


def test_bf16_that_only_an_inner_tensor_has_is_imprecise():
    model = graph("g (float[4,64] x) => (float[4] y) { r = Relu(x)\n y = MatMul(r, v) }", v=normal(64))
    backend = faulty(fused("r", "y"), lambda compute, operands: compute([BFLOAT16.round(operands[0]), operands[1]]))
    assert kinds(judge(model, backend)) == [("imprecise", "bf16")]


def test_a_float32_model_on_a_device_that_stores_and_sums_in_float16_is_imprecise():
    def step(call, _):
        if call.node.op != "Conv":
            return STEPS["float16"](call)
        x, w, total = FLOAT16.round(call.values[0]), FLOAT16.round(call.values[1]), 0
        for channel in range(x.shape[1]):
            part = replace(call, values=[x[:, channel, None], w[:, channel, None]], dtypes=call.dtypes[:2])
            total = FLOAT16.round(total + compute(part)[0].value)
        return [(total, call.dtypes[0])]

    text = "g (float[1,32,9,9] x) => (y) { c = Conv(x, w)\n r = Relu(c)\n y = Conv(r, w) }"
    result = judge(graph(text, w=normal(32, 32, 3, 3) / 17), Stepped(step))
    assert set(kinds(result)) == {("imprecise", "float16"), ("imprecise", "float16-accumulation")}


@pytest.mark.parametrize(("factor", "verdicts"), [(1, [("imprecise", "tf32")]), (1.01, [("wrong", "node")])])
def test_tf32_inside_an_lstm_is_named_as_such(factor, verdicts):
    def step(call, _):
        x, w, r = call.values[0], TF32.round(call.values[1][0]), TF32.round(call.values[2][0])
        h = c = np.zeros((x.shape[1], 32), np.float32)
        steps = []
        for row in x:
            i, o, f, g = np.split(TF32.round(row) @ w.T + TF32.round(h) @ r.T, 4, -1)
            c = c / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
            steps.append(h := np.tanh(c) / (1 + np.exp(-o)))
        return [(np.stack(steps)[:, None] * np.float32(factor), call.dtypes[0])]

    text = "g (float[12,2,8] x) => (float[12,1,2,32] y) { y = LSTM<hidden_size=32>(x, w, r) }"
    assert (
        kinds(judge(graph(text, w=normal(1, 128, 8) / 4, r=normal(1, 128, 32, seed=1) / 8), Stepped(step))) == verdicts
    )


def test_a_runner_that_refuses_subgraphs_has_its_one_bad_node_named():
    model = convnet()
    assert blamed(judge(model, WholeOnly(faulty(named("c2"), backends.scaled), model))) == [["c2"]]
    assert judge(model, WholeOnly(HEALTHY, model)).verdict == "sound"


def test_a_transform_kernel_that_cannot_be_probed_is_undecided():
    model = graph("g (float[1,4,16,16] x) => (y) { c = Conv(x, w)\n y = Neg(c) }", w=normal(6, 4, 3, 3))
    feed = {"x": normal(1, 4, 16, 16, seed=3)}
    feed["x"][..., 5, 5] *= 1e4
    (finding,) = judge(model, WholeOnly(Stepped(lambda call, _: fourier_step(call)), model), feed).findings
    assert (finding.verdict, finding.nodes) == ("undecided", ["c"])


@pytest.mark.parametrize("offset", [13.6, 31])
def test_a_tiny_probability_is_read_on_the_scale_of_one(real, offset):
    model = graph(
        "g (float[1,8] x) => (y) { s = Sub(x, k)\n p = Sigmoid(s)\n y = ReduceMean(p) }", k=np.float32(offset)
    )
    assert judge(model, real("onnxruntime"), {"x": normal(1, 8) / 10}).verdict == "sound"


def test_a_small_fault_of_a_node_hides_no_large_one_of_its_fusion():
    model = around("p = MatMul(a, w)\n b = Add(p, bias)", w=normal(16, 16), bias=normal(16, seed=1))
    small, large = faulty(named("p"), backends.scaled), faulty(fused("p", "b"), lambda _, operands: operands[0])
    result = judge(model, Stepped(lambda call, g: (small if call.node.label == "p" else large).step(call, g)))
    assert blamed(result) == [["p"], ["p", "b"]]
    assert "the bias is dropped" in result.findings[1].cause


def test_a_faulty_fusion_of_5_percent_is_found_beside_8_bit_activations():
    backend = faulty(fused("m", "t"), editing(lambda y: y * np.float32(1.05)), lambda call: INT8.step(call, None))
    assert blamed(judge(packed(), backend)) == [["m", "t"]]


def test_unwritten_memory_is_given_no_factor():
    model = graph("g (float[4,8] x) => (y) { y = Tanh(x) }")
    garbage = editing(lambda y: np.random.default_rng(0).integers(1, 99, y.shape, np.int32).view(np.float32))
    assert "never written" in judge(model, faulty(named("y"), garbage)).findings[0].cause


class Stale(Stepped):
    def run(self, g, feed, repeat=1):
        earlier = getattr(feed, "earlier", ())
        return replace(super().run(g, earlier[0] if earlier else feed, repeat), earlier=len(earlier))


def test_a_backend_that_keeps_its_first_input_is_wrong_at_the_node_that_reads_it(tmp_path):
    backend = Stale(HEALTHY.step)
    backend.spec = "onnxruntime"  # on which the repro runs, and passes
    feed = Feed({"x": normal(1, 3, 14, 14)}, [{"x": normal(1, 3, 14, 14, seed=1)}])
    (finding,) = judge(convnet(), backend, feed, out=tmp_path).findings
    assert (finding.verdict, finding.kind, finding.nodes) == ("wrong", "state", ["c1"])
    shown = subprocess.run(
        [sys.executable, Path(finding.repro, "repro.py")], capture_output=True, text=True, check=False
    )
    assert (shown.returncode, "earlier inputs: []" in shown.stdout) == (0, True), shown.stderr


def test_a_module_is_held_to_float32_however_small_the_exports_fault():
    class Net(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.gelu(x, approximate="none" if torch.onnx.is_in_onnx_export() else "tanh")

    assert ulpine.check(Net().eval(), "numpy", inputs=torch.linspace(-3, 3, 64)).verdict == "model-fault"


def test_an_integer_softmax_may_hold_its_multiplier_as_a_whole_number(real):
    """ONNX Runtime's multiplies by 254 where the scale is the float32 nearest to 1 / 255."""
    text = "g (uint8[300,9] x) => (y) { a = DequantizeLinear(x, s, z)\n p = Softmax(a)\n q = QuantizeLinear(p, t, z)\n"
    model = graph(text + "y = DequantizeLinear(q, t, z) }", s=np.float32(0.02), t=np.float32(1 / 255), z=np.uint8(0))
    result = judge(model, real("onnxruntime"))
    assert (result.verdict, result.outputs[0].max_abs > 1e-3) == ("sound", True)


@pytest.mark.parametrize(("label", "verdict"), [(0, "sound"), (1, "sound"), (3, "wrong"), (999, "wrong")])
def test_a_near_tie_leaves_open_only_the_tied_indices(label, verdict):
    model = graph("g (float[1,4] x) => (y) { t = Tanh(x)\n y = ArgMax<axis=1>(t) }")
    backend = faulty(fused("t", "y"), editing(lambda y: np.full_like(y, label)))
    assert judge(model, backend, {"x": np.float32([[20, 21, 0, -3]])}).verdict == verdict


def test_an_open_choice_excuses_no_value_that_no_choice_gives():
    text = "g (float[2,8] u) => (y) { s = ScatterND(x, i, u)\n y = MatMul(s, w) }"
    model = graph(text, x=normal(4, 8), i=np.int64([[1], [1]]), w=normal(8, 8))
    assert (
        judge(model, faulty(fused("s", "y"), editing(lambda y: y + 1e6 * (np.arange(4) == 1)[:, None]))).verdict
        == "wrong"
    )


def test_a_chaotic_loop_of_zeros_is_not_taken_for_a_format():
    loop = LOOP.replace("next = Tanh(p)", "[curve] next = Tanh(p)")
    model = around(loop, width=8, trips=np.int64(40), yes=np.True_, w=normal(8, 8))
    inside = faulty(lambda node, g: node.label == "curve" and node not in g.nodes, editing(np.zeros_like))
    assert judge(model, inside, allow=frozenset({"bf16", "float16", "tf32"})).exit_code != 0


CHAOTIC = {
    "Loop": "y = Loop<body = b (int64 i, bool go, float[4,8] h) => (bool on, float[4,8] next) "
    "{ on = Identity(go)\n p = MatMul(h, w)\n next = Sin(p) }>(trips, yes, x)",
    "Scan": "y = Scan<num_scan_inputs = 1, body = b (float[4,8] h, float[8] row) => (float[4,8] next) "
    "{ p = MatMul(h, w)\n q = Add(p, row)\n next = Sin(q) }>(x, rows)",
}


@pytest.mark.parametrize("op", CHAOTIC)
def test_a_chaotic_loop_is_judged_on_its_first_turns(op, real):
    weights = {"trips": np.int64(60), "yes": np.True_, "w": 2 * normal(8, 8), "rows": normal(60, 8, seed=1)}
    model = graph(f"g (float[4,8] x) => (float[4,8] y) {{ {CHAOTIC[op]} }}", **weights)
    healthy = judge(model, real("onnxruntime"))
    assert (healthy.verdict, healthy.sensitivity < 0.25) == ("sound", True)
    # Each node of its body is right, and any values between −1 and 1 are within the bound of the whole.
    assert blamed(judge(model, faulty(named("y"), editing(lambda y: y[::-1])))) == [["y"]]


def test_a_float32_lstm_whose_inputs_alone_pass_through_tf32_is_not_called_float16():
    def step(call, _):
        return declared_step(replace(call, values=[*map(TF32.round, call.values[:2]), call.values[2]]))

    text = "g (float[12,2,8] x) => (float[12,1,2,32] y) { y = LSTM<hidden_size=32>(x, w, r) }"
    model = graph(text, w=normal(1, 128, 8) / 4, r=normal(1, 128, 32, seed=1) / 8)
    assert kinds(judge(model, Stepped(step))) == [("imprecise", "tf32")]


def test_a_mask_that_float16_holds_at_its_end_is_no_fault():
    mask = np.where(np.tri(16), 0, np.finfo(np.float32).min).astype(np.float32)
    result = judge(
        around("s = Add(a, mask)\n b = Softmax(s)", mask=mask), Stepped(lambda call, _: STEPS["float16"](call))
    )
    assert kinds(result) == [("imprecise", "float16")]


def test_a_trial_on_larger_values_does_not_grow_without_end():
    """The values steer a length, as the durations of a speech model do."""
    text = """g (float[64] x) => (y, z) {
        g = Greater(x, five)\n z = NonZero(g)
        m = ReduceMax<keepdims=0>(x)\n e = Exp(m)\n s = Mul(e, thousand)\n y = Range(zero, s, one)
    }"""
    constants = {name: np.float32(x) for name, x in {"five": 5, "thousand": 1000, "zero": 0, "one": 1}.items()}
    (result,) = ulpine.check(model(text, **constants), "numpy").results
    assert (result.verdict, result.tried) == ("sound", ())
    assert "computed nothing" in result.untried[0]


@pytest.mark.parametrize("rank", [1, 3, 6])
def test_a_score_that_a_fusion_loses_before_a_ranking_is_not_called_bf16(rank):
    def lose(y):
        y[0, np.argsort(-y[0])[rank]] = 0

    text = "g (float16[1,50,2] x) => (v, i) { s = Sigmoid(x)\n m = ReduceMax<keepdims=0>(s, last)\n v, i = TopK(m, k) }"
    model = graph(text, last=np.int64([-1]), k=np.int64([10]))
    hidden = faulty(lambda node, g: node.label == "m" and all(port.name != "m" for port in g.outputs), editing(lose))
    assert kinds(judge(model, hidden, allow=frozenset({"bf16"}))) == [("wrong", "group")]


@pytest.mark.parametrize("format", [BFLOAT16, FLOAT16], ids=lambda format: format.name)
@pytest.mark.parametrize(("factor", "verdict"), [(1, "imprecise"), (1.2, "model-fault")])
def test_expected_outputs_may_have_been_saved_in_16_bits(format, factor, verdict):
    model = around("b = Softmax(a)")
    feed = {port.name: normal(*port.shape) for port in model.inputs}
    saved = {name: format.round(x * np.float32(factor)) for name, x in HEALTHY.run(model, feed).outputs[0].items()}
    assert judge(model, HEALTHY, feed, saved, allow=frozenset({format.name})).verdict == verdict


def test_a_fault_that_repeats_in_every_block_is_searched_for_once():
    def blocks(count):
        lines = (f"m{i} = MatMul(x{i}, w)\n t{i} = Tanh(m{i})\n x{i + 1} = Add(t{i}, x{i})" for i in range(count))
        return graph(f"g (float[4,8] x0) => (x{count}) {{ {' '.join(lines)} }}", w=normal(8, 8) / 8)

    def is_fused(node, g):
        return node.op == "Tanh" and node.inputs[0] in g.producers.keys() - {port.name for port in g.outputs}

    few, many = (judge(blocks(count), faulty(is_fused, backends.scaled)) for count in (4, 16))
    assert len(*blamed(many)) == 32
    assert many.backend_runs < few.backend_runs + 12


@pytest.mark.parametrize(("peak", "guilty"), [(200, []), (270, [["h"]])])
def test_a_cast_that_overflows_is_found_behind_the_division_that_hides_it(real, peak, guilty):
    text = "g (float[1,8] x) => (y) { p = Mul(x, x)\n h = Cast<to=10>(p)\n f = Cast<to=1>(h)\n m = ReduceMean(f)\n"
    model, x = graph(text + "s = Sqrt(m)\n y = Div(x, s) }"), np.float32([[1] * 7 + [peak]])
    assert blamed(judge(model, real("onnxruntime"), {"x": x}), "model-fault") == guilty


def test_a_mask_that_a_cast_makes_infinite_is_no_overflow():
    mask = np.where(np.tri(8), 0, np.finfo(np.float32).min).astype(np.float32)
    model = graph("g (float16[8,8] x, float[8,8] k) => (y) { h = Cast<to=10>(k)\n s = Add(x, h)\n y = Softmax(s) }")
    assert judge(model, HEALTHY, {"x": normal(8, 8).astype(np.float16), "k": mask}).verdict == "sound"


def test_a_sum_with_the_integer_of_an_infinity_is_left_open():
    """T5's position buckets take the logarithm of a distance of 0, and OpenVINO saturates the sum that follows."""
    text = "g (float[24] x) => (y) { l = Log(d)\n c = Cast<to=7>(l)\n s = Add(c, eight)\n p = Where(near, eight, s)\n"
    weights = {"d": np.arange(24, dtype=np.float32), "eight": np.int64(8), "near": np.arange(24) == 0}
    model = graph(text + "f = Cast<to=1>(p)\n y = Add(x, f) }", **weights)

    def step(call, graph):
        ((y, dtype),) = declared_step(call)
        is_lowest = call.node.label in ("c", "s") and len(graph.nodes) > 1
        return [(np.where(weights["near"], -(2**31), y) if is_lowest else y, dtype)]

    assert judge(model, Stepped(step)).verdict == "sound"


def test_a_difference_that_cancels_in_float32_is_not_called_float16():
    def step(call, _):
        return [(np.exp(call.values[0]) - np.float32(1), call.dtypes[0])]

    model = graph("g (float[64] x) => (y) { y = Tanh(x) }")
    result = judge(model, Stepped(step), {"x": normal(64) * np.float32(1e-6)})
    assert result.exit_code == 1
    assert ("imprecise", "float16") not in kinds(result)


@pytest.mark.parametrize(("spike", "verdict"), [(0, "sound"), (30, "undecided"), (1e4, "wrong")])
def test_a_chaotic_output_just_beyond_its_bound_convicts_no_one(spike, verdict):
    lines = " ".join(f"m{i} = MatMul(x{i}, w)\n x{i + 1} = Sin(m{i})" for i in range(30))
    model = graph(f"g (float[4,8] x0) => (x30) {{ {lines} }}", w=2 * normal(8, 8))

    def is_untouched(node, g):
        return node.label == "x30" and len(g.nodes) == 60 and len(g.outputs) == 1

    backend = faulty(is_untouched, editing(lambda y: y + np.float32(spike) * (np.arange(32) == 3).reshape(4, 8)))
    assert judge(model, backend).verdict == verdict
