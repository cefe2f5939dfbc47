"""One faulty node is named, and its cause is told."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support import backends
from tests.support.backends import Stepped, dropping, editing, faulty, named
from tests.support.graphs import graph, normal
from tests.support.judging import OPENVINO, around, blamed, convnet, judge
from ulpine.graph.evaluate import declared_step


@pytest.mark.parametrize("spec", ["numpy", "onnxruntime", OPENVINO])
def test_a_healthy_backend_is_sound_with_every_node_judged(real, spec):
    result = judge(convnet(), real(spec))
    assert (result.verdict, result.judged, result.findings) == ("sound", 10, ())
    assert result.stability == "3 runs are bit-identical"
    assert result.outputs[0].max_rel < 1e-5
    assert result.outputs[0].top5_agreement == 1


def setting(where, value):
    def edit(y):
        y[where] = value if np.isscalar(value) else value(y[where])

    return editing(edit)


def border(y):
    y[..., [0, -1], :] += 0.1
    y[..., 1:-1, [0, -1]] -= 0.2


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (dropping(5, axis=1), "input channel 5 of 24 is ignored"),
        (backends.one_element, "only one element is wrong, at [0, 8, 0, 0]"),
        (backends.shifted_row, "shifted by one column; wrong only in row 7"),
        (backends.scaled, "constant factor of 1.001"),
        (editing(lambda y: y + 0.25), "constant offset of 0.25"),
        (editing(lambda y: y.swapaxes(2, 3)), "transposed"),
        (editing(lambda y: np.moveaxis(y, 1, -1).reshape(y.shape)), "stored with the channels last"),
        (editing(border), "only at the border"),
        (setting(np.s_[-1, -1, -1, -1], 7.0), "only the last element"),
        (setting(np.s_[..., -1, :], np.square), "the last row"),
        (setting(np.s_[..., 12:], 0.0), "never written; wrong only in the last 2 columns (the partial last tile of 4)"),
        (setting(np.s_[:, 3], np.nan), "NaN where the exact result is"),
        (lambda compute, operands: compute([*operands[:2], 0 * operands[2]]), "the bias is ignored"),
    ],
)
def test_the_faulty_node_alone_is_named_with_its_cause(fault, words):
    result = judge(convnet(), faulty(named("c2"), fault))
    assert [(finding.verdict, finding.nodes) for finding in result.findings] == [("wrong", ["c2"])]
    assert words in result.findings[0].cause


def test_an_error_without_a_pattern_is_given_none():
    result = judge(convnet(), faulty(named("c2"), editing(lambda y: y + 0.01 * normal(*y.shape, seed=9))))
    assert "no pattern" in result.findings[0].cause


def test_a_wrong_shape_is_a_fault():
    result = judge(convnet(), faulty(named("c3"), editing(lambda y: y[..., 1:])))
    assert blamed(result) == [["c3"]]
    assert "wrong shape: 1×16×14×13 where it should be 1×16×14×14" in result.findings[0].cause


def test_padding_counted_in_an_average_is_told():
    def step(call, _):
        return declared_step(replace(call, node=replace(call.node, attrs={**call.node.attrs, "count_include_pad": 1})))

    model = graph("g (float[1,2,6,6] x) => (float[] y) { y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x) }")
    assert judge(model, Stepped(step)).findings[0].cause == "the padding is counted in the average"


def test_integers_passed_through_float_are_told():
    model = graph("g (int64[64] x) => (int64[64] y) { y = Mul(x, x) }")
    backend = faulty(named("y"), editing(lambda y: y.astype(np.float32)))
    result = judge(model, backend, {"x": np.arange(5001, 5129, 2)})
    assert "pass through float32" in result.findings[0].cause


def test_saturating_pairs_of_products_are_told():
    def saturating(_, operands):
        products = operands[0].astype(np.int32)[:, :, None] * operands[1]
        return np.clip(products[:, ::2] + products[:, 1::2], -32768, 32767).sum(1, dtype=np.int32)

    weights = np.random.default_rng(0).integers(-128, 128, (64, 8), np.int8)
    model = graph("g (uint8[4,64] x) => (int32[4,8] y) { y = MatMulInteger(x, w) }", w=weights)
    feed = {"x": np.random.default_rng(1).integers(0, 256, (4, 64), np.uint8)}
    assert "saturates" in judge(model, faulty(named("y"), saturating), feed).findings[0].cause


def test_independent_faults_are_listed_and_repeats_are_folded():
    twice = faulty(named("c1", "c3"), backends.scaled)
    both = Stepped(
        lambda call, g: (faulty(named("t"), backends.one_element) if call.node.op == "Tanh" else twice).step(call, g)
    )
    assert blamed(judge(convnet(), both)) == [["c1", "c3"], ["t"]]


def test_thorough_reaches_a_channel_that_the_inputs_leave_at_zero():
    shift = np.zeros(16, np.float32)
    shift[3] = -5
    model = around("s = Add(a, shift)\n r = Relu(s)\n b = MatMul(r, w)", shift=shift, w=normal(16, 16))
    backend = faulty(named("b"), dropping(3, axis=-1))
    assert judge(model, backend).verdict == "sound"
    (finding,) = judge(model, backend, thorough=True).findings
    assert (finding.nodes, finding.cause) == (["b"], "input channel 3 of 16 is ignored")


@pytest.mark.parametrize("spec", ["onnxruntime", OPENVINO])
def test_thorough_raises_no_alarm_on_a_healthy_backend(real, spec):
    assert judge(convnet(), real(spec), thorough=True).verdict == "sound"


def test_the_values_of_a_node_are_shown_on_request(real):
    result = judge(convnet(), real("numpy"), show=("t",))
    assert [(view.role, view.name) for view in result.views] == [("input", "c3"), ("output", "t"), ("exact", "t")]
    assert all(0 < node.accumulated_error < 1e-5 for node in result.nodes)


def test_an_operand_that_is_repeated_instead_of_broadcast_is_told():
    repeated = faulty(named("b"), lambda compute, operands: compute([operands[0], np.resize(operands[1], (16, 16))]))
    (finding,) = judge(around("b = Add(a, column)", column=normal(16, 1)), repeated).findings
    assert finding.cause == "input 1 is repeated from end to end, where it should be broadcast"


def test_scores_with_nan_have_no_top_five_and_equal_values_are_shown_once(real):
    model = graph("g (float[1,12] x) => (float[1,12] logits) { logits = Log(x) }")
    result = judge(model, real("numpy"), {"x": -np.ones((1, 12), np.float32)}, show=("logits",))
    assert result.outputs[0].top5 is None
    assert [view.values for view in result.views] == ["all -1.0", "all nan", "all nan"]
