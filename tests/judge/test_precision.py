"""Fewer bits are proved, and faults are still caught inside them."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support import backends
from tests.support.allowances import call_in, single
from tests.support.backends import Stepped, dropping, faulty, named, narrow_step
from tests.support.graphs import graph, normal
from tests.support.judging import OPENVINO, around, blamed, convnet, judge
from ulpine.graph.cases import case_graphs
from ulpine.graph.evaluate import declared_step
from ulpine.judge.bounds.node import node_bound, operand_errors
from ulpine.judge.precision.arithmetic import Precision
from ulpine.numerics.formats import BFLOAT16, FLOAT16, TF32
from ulpine.ops import compute, records

STEPS = {
    "bf16": narrow_step(BFLOAT16),
    "float16": narrow_step(FLOAT16),
    "tf32": narrow_step(TF32, "away", products_only=True),
}


@pytest.mark.parametrize("format", STEPS)
def test_the_format_is_named_and_no_node_is_wrong(format):
    result = judge(convnet(), Stepped(lambda call, _: STEPS[format](call)))
    assert [(finding.verdict, finding.kind) for finding in result.findings] == [("imprecise", format)]
    assert format in result.findings[0].cause
    assert result.exit_code == 1


def test_a_mask_that_saturates_in_bf16_is_no_fault():
    mask = np.where(np.tri(16), 0, np.finfo(np.float32).min).astype(np.float32)
    model = around("s = Add(a, mask)\n b = Softmax(s)", mask=mask)

    def step(call, _):
        if call.node.op == "Add":
            return declared_step(replace(call, values=[call.values[0], np.maximum(call.values[1], -BFLOAT16.largest)]))
        return narrow_step(BFLOAT16, products_only=True)(call)

    assert [finding.kind for finding in judge(model, Stepped(step)).findings] == ["bf16"]


def test_a_format_is_proved_on_a_result_of_two_values():
    model = graph("g (float[1,64] x) => (float[1,2] y) { y = MatMul(x, w) }", w=normal(64, 2))
    assert [f.kind for f in judge(model, Stepped(lambda call, _: STEPS["bf16"](call))).findings] == ["bf16"]
    assert blamed(judge(model, faulty(named("y"), backends.scaled))) == [["y"]]


def test_a_format_that_only_the_untouched_model_uses_is_named():
    shy = Stepped(lambda call, g: STEPS["bf16"](call) if len(g.outputs) == 1 else declared_step(call))
    assert {(f.verdict, f.kind) for f in judge(convnet(), shy).findings} == {("imprecise", "bf16")}


def test_an_allowed_format_exits_0_and_another_does_not():
    backend = Stepped(lambda call, _: STEPS["bf16"](call))
    assert judge(convnet(), backend, allow=frozenset({"bf16"})).exit_code == 0
    assert judge(convnet(), backend, allow=frozenset({"tf32"})).exit_code == 1


@pytest.mark.parametrize("format", STEPS)
def test_a_dropped_channel_is_caught_inside_the_format(format):
    result = judge(convnet(), faulty(named("c2"), dropping(5, axis=1), STEPS[format]))
    assert blamed(result) == [["c2"]]
    assert result.findings[0].cause == "input channel 5 of 24 is ignored"


@pytest.mark.parametrize("label", ["s", "r2", "t", "p"])
def test_a_small_factor_is_not_taken_for_a_format(label):
    result = judge(convnet(), faulty(named(label), backends.scaled))
    assert [(finding.verdict, finding.nodes) for finding in result.findings] == [("wrong", [label])]


@pytest.mark.parametrize("spec", ["onnxruntime", OPENVINO])
def test_a_float16_model_is_sound_and_still_judged_sharply(real, spec):
    assert judge(convnet(np.float16), real(spec)).findings == ()
    assert blamed(judge(convnet(np.float16), backends.Sabotaged(real(spec), "c2", dropping(5, axis=1)))) == [["c2"]]


def summing_in(dtype):
    """MatMul with each partial sum rounded to `dtype`, first term first."""

    def step(call):
        if call.node.op != "MatMul":
            return declared_step(call)
        total = np.zeros((len(call[0]), call[1].shape[1]), dtype)
        for column, row in zip(call[0].T, call[1], strict=True):
            total = (total + np.outer(column, row)).astype(dtype)
        return [(total, call.dtypes[0])]

    return step


def test_a_float16_accumulator_is_named_and_hides_no_fault():
    model = graph("g (float16[8,512] x) => (float16[8,16] y) { y = MatMul(x, w) }", w=normal(512, 16, dtype=np.float16))
    (finding,) = judge(model, Stepped(lambda call, _: summing_in(np.float16)(call))).findings
    assert (finding.verdict, finding.kind) == ("imprecise", "float16-accumulation")
    assert blamed(judge(model, faulty(named("y"), dropping(7, axis=1), summing_in(np.float16)))) == [["y"]]


def test_a_float16_node_without_a_sum_is_not_excused_by_an_accumulator():
    def truncating(_, operands):
        return np.trunc(operands[0] / operands[1])

    model = graph(
        "g (float16[200] x) => (int8[200] y) { y = QuantizeLinear(x, s, z) }", s=np.float16(0.05), z=np.int8(0)
    )
    assert blamed(judge(model, faulty(named("y"), truncating))) == [["y"]]


def test_a_float16_sum_that_overflows_is_wrong():
    def overflowing(_, operands):
        x = operands[0]
        with np.errstate(over="ignore"):
            return x / np.sqrt(np.cumsum(x * x, -1)[:, -1:] / x.shape[-1])

    model = graph(
        "g (float16[3,4096] x) => (float16[] y) { y = RMSNormalization(x, g) }", 23, g=np.ones(4096, np.float16)
    )
    assert blamed(judge(model, faulty(named("y"), overflowing), {"x": 300 * normal(3, 4096, dtype=np.float16)})) == [
        ["y"]
    ]


def test_roundings_that_add_up_in_step_are_no_fault():
    model = graph("g (float[2,8000] x) => (float[2,4] y) { y = MatMul(x, w) }", w=np.full((8000, 4), 0.1, np.float32))
    result = judge(model, Stepped(lambda call, _: summing_in(np.float32)(call)), {"x": np.ones((2, 8000), np.float32)})
    assert result.verdict == "sound"
    assert "in step" in result.nodes[0].note


def fourier_step(call):
    """A 3×3 Conv without padding, through float32 transforms."""
    if call.node.op != "Conv":
        return declared_step(call)
    x, w = (np.fft.rfft2(v.astype(np.float32), call[0].shape[2:]) for v in (call[0], call[1][..., ::-1, ::-1]))
    return [(np.fft.irfft2(np.einsum("nchw,mchw->nmhw", x, w))[..., 2:, 2:].astype(np.float32), call.dtypes[0])]


def test_a_transform_kernel_is_excused_but_its_faults_are_not():
    model = graph("g (float[1,4,16,16] x) => (float[] y) { y = Conv(x, w) }", w=normal(6, 4, 3, 3))
    feed = {"x": normal(1, 4, 16, 16, seed=3)}
    feed["x"][..., 5, 5] *= 1e4
    result = judge(model, Stepped(lambda call, _: fourier_step(call)), feed)
    assert result.verdict == "sound"
    assert "Winograd or FFT" in result.nodes[0].note
    assert blamed(judge(model, faulty(named("y"), backends.scaled, fourier_step), feed)) == [["y"]]


def test_float64_computed_in_float32_is_imprecise(real):
    model = graph("g (double[8,32] x) => (double[8,8] y) { y = MatMul(x, w) }", w=normal(32, 8, dtype=np.float64))
    assert judge(model, real("onnxruntime")).verdict == "sound"
    assert [finding.kind for finding in judge(model, real(OPENVINO)).findings] == ["float32"]


def test_a_sigmoids_tail_counts_only_where_the_outputs_show_it(real):
    harmless = around("s = Sub(a, k)\n g = Sigmoid(s)\n b = Add(g, a)", k=13.0)
    assert judge(harmless, real("onnxruntime")).verdict == "sound"
    logged = around("s = Sub(a, k)\n g = Sigmoid(s)\n l = Log(g)\n b = Add(l, k)", k=13.0)
    (finding,) = judge(logged, real("onnxruntime")).findings
    assert (finding.verdict, finding.kind, finding.nodes) == ("imprecise", "weak-formula", ["g"])


def test_a_variance_by_cancellation_is_a_weak_formula():
    def cancelling(_, operands):
        x = operands[0]
        mean = x.mean(-1, keepdims=True)
        return (x - mean) / np.sqrt((x * x).mean(-1, keepdims=True) - mean * mean + np.float32(1e-5))

    model = around("s = Add(a, k)\n b = LayerNormalization(s, gain)", k=300.0, gain=np.ones(16, np.float32))
    (finding,) = judge(model, faulty(named("b"), cancelling)).findings
    assert (finding.kind, finding.nodes) == ("weak-formula", ["b"])


def test_a_model_that_magnifies_rounding_is_sound_and_says_where(real):
    result = judge(around("s = Add(a, k)\n b = Sub(s, k)", k=3e4), real("numpy"))
    assert result.verdict == "sound"
    assert "magnifies rounding" in result.notes[0]
    assert "at b (Sub)" in result.notes[0]


def test_subnormal_operands_may_be_read_as_zero():
    def flushing(call, _):
        return declared_step(replace(call, values=[np.where(abs(v) < 1.2e-38, 0, v) for v in call.values]))

    model = graph("g (float[3] x) => (float[3] y) { y = Mul(x, k) }", k=np.float32(1e30))
    assert judge(model, Stepped(flushing), {"x": np.float32([1e-40, 1, 2])}).verdict == "sound"


def test_bf16_takes_nothing_from_the_spacing_of_float16s_subnormals():
    call = call_in(*single("Mul", np.float16(normal(64) / 2**20), np.float16(0.3)))
    (result,) = compute(call)
    plain, narrow = Precision(), Precision(storage=BFLOAT16)
    assert np.all(node_bound(call, result, narrow) >= node_bound(call, result, plain))
    assert np.all(operand_errors(call, narrow, ())[0] >= operand_errors(call, plain, ())[0])


def test_a_float16_result_overflows_at_its_own_end_under_bf16_too():
    def step(call):
        with np.errstate(over="ignore"):
            product = BFLOAT16.round(BFLOAT16.round(call.values[0]) @ BFLOAT16.round(call.values[1]))
            return [(product.astype(np.float16), call.dtypes[0])]

    text = "g (float16[16,16] x) => (float16[16,16] y) { m = MatMul(x, w)\n y = MatMul(m, w) }"
    model = graph(text, w=80 * normal(16, 16, dtype=np.float16))
    assert {finding.kind for finding in judge(model, Stepped(lambda call, _: step(call))).findings} == {
        "bf16",
        "overflow",
    }


def test_a_result_on_both_grids_is_taken_for_bf16():
    """Float16's grid holds that of bf16, and a long recurrence's allowance has room for either."""
    text = "g (float[40,2,8] x) => (float[40,1,2,32] y) { y = LSTM<hidden_size=32>(x, w, r) }"
    model = graph(text, w=normal(1, 128, 8) / 8, r=normal(1, 128, 32, seed=1) / 8)
    assert [
        finding.kind for finding in judge(model, Stepped(lambda call, _: narrow_step(BFLOAT16)(call))).findings
    ] == ["bf16"]


def compound(factor):
    """A Gemm that rounds its product to bf16 before it scales it, so that no rounding of the operands explains it."""

    def step(call):
        return [(BFLOAT16.round(call[0] @ call[1]) * np.float32(0.3 * factor), call.dtypes[0])]

    model = graph("g (float[9,32] x) => (float[9,16] y) { y = Gemm<alpha=0.3>(x, w) }", w=normal(32, 16))
    return model, Stepped(lambda call, _: step(call))


def test_a_format_inside_a_compound_node_is_proved_by_its_own_noise():
    (finding,) = judge(*compound(1)).findings
    assert (finding.verdict, finding.kind) == ("imprecise", "bf16")
    assert "drawn anew" in finding.evidence[0]


def test_a_steady_error_on_top_of_that_noise_is_wrong():
    assert blamed(judge(*compound(1.01))) == [["y"]]


@pytest.mark.parametrize("node", ["Softmax(x)", "LayerNormalization(x, s)", "ReduceMean<axes=[1]>(x)"])
def test_a_node_that_is_spared_the_format_is_not_excused_by_it(node):
    model = graph(f"g (float[8,64] x) => (float[] y) {{ y = {node} }}", 17, s=normal(64))
    assert blamed(judge(model, faulty(named("y"), backends.scaled, narrow_step(BFLOAT16, products_only=True)))) == [
        ["y"]
    ]


@pytest.mark.parametrize(("factor", "verdict"), [(1, "imprecise"), (0.7, "wrong")])
def test_a_quantised_lstm_in_bf16_is_not_accused_unless_it_is_further_off(factor, verdict):
    def step(call, _):
        return [(BFLOAT16.round(factor * value), dtype) for value, dtype in declared_step(call)]

    model, feed = next(case_graphs(records()["com.microsoft", "DynamicQuantizeLSTM"], 0))
    assert judge(model, Stepped(step), feed).verdict == verdict
