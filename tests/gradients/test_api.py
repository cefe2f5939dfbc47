"""`ulpine.gradient`, `check` with gradients, and the doctor's suite."""

import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import ulpine
from tests.support.backends import faulty, fused, scaled
from tests.support.graphs import model, normal
from tests.support.judging import OPENVINO
from ulpine.cli import app
from ulpine.graph.evaluate import evaluate
from ulpine.graph.load import load_model
from ulpine.graph.origins import origin_of


def convnet():
    return model(
        """g (float[n,2,h,w] x) => (float[n,4] y, int64[n,1] best) {
            c = Conv<pads=[1,1,1,1], strides=[2,2]>(x, filters, bias)
            t = Tanh(c)
            m = MaxPool<kernel_shape=[2,2]>(t)
            p = ReduceMean<axes=[2,3], keepdims=0>(m)
            y = Mul(p, gain)
            best = ArgMax<axis=1>(y)
        }""",
        13,
        filters=normal(4, 2, 3, 3) / 4,
        bias=normal(4),
        gain=normal(1, 4),
    )


def deformed():
    return model(
        "g (float[1,2,4,4] x, float[1,8,3,3] at) => (float[1,3,3,3] y) { [deform] y = DeformConv(x, w, at) }",
        w=normal(3, 2, 2, 2),
    )


def test_the_interface():
    backward = ulpine.gradient(convnet(), ["x", "filters", "t"])
    onnx.checker.check_model(backward, full_check=True)
    assert [port.name for port in backward.graph.input] == ["x", "grad_y"]
    assert [port.name for port in backward.graph.output] == ["grad_x", "grad_filters", "grad_t"]
    assert {node.domain for node in backward.graph.node} == {""}
    origins = {(origin.name, *origin.operands) for origin in map(origin_of, load_model(backward).nodes)}
    assert origins >= {("c",), ("c", "weight"), ("t", "input"), ("y", "left")}
    kept = ulpine.gradient(convnet(), "x", keep_outputs=True)
    assert [port.name for port in kept.graph.output] == ["y", "best", "grad_x"]


@pytest.mark.parametrize("on", ["onnxruntime", OPENVINO])
def test_one_graph_serves_every_shape(on):
    backward = ulpine.gradient(convnet(), ["x", "filters", "bias", "gain"])
    session = ulpine.Session(backward, on)
    for shape in ((1, 2, 7, 6), (3, 2, 4, 9)):
        feed = {"x": normal(*shape), "grad_y": normal(shape[0], 4)}
        got = session.run(feed)
        for name, exact in evaluate(load_model(backward), feed).items():
            np.testing.assert_allclose(got[name], exact, atol=1e-5, err_msg=name)


def test_what_nothing_depends_on_has_a_zero_gradient():
    backward = ulpine.gradient(model("g (float[2] a, float[n] b) => (float[2] y) { y = Neg(a) }"), ["b", "a"])
    got = ulpine.Session(backward, "onnxruntime").run({"a": normal(2), "b": normal(3), "grad_y": np.ones(2, "f")})
    assert {name: value.tolist() for name, value in got.items()} == {"grad_b": [0, 0, 0], "grad_a": [-1, -1]}


def test_a_gradient_has_a_gradient():
    first = ulpine.gradient(model("g (double[3] x) => (double[3] y) { y = Sin(x) }"), "x")
    first.graph.output[0].name = first.graph.node[-1].output[0] = "slope"
    x, ones = np.arange(3.0), np.ones(3)
    got = evaluate(load_model(ulpine.gradient(first, "x")), {"x": x, "grad_y": ones, "grad_slope": ones})
    np.testing.assert_allclose(got["grad_x"], -np.sin(x))


@pytest.mark.parametrize(
    ("body", "wrt", "words"),
    [
        ("d = Det(x) y = Mul(x, d)", "x", "Node 'd' cannot be differentiated: there is no gradient rule for Det;"),
        ("f = com.microsoft.FastGelu(x) y = Neg(f)", "x", "no gradient rule for com.microsoft.FastGelu;"),
        ("y = Pad(x, pads, fill)", "fill", "no gradient rule for Pad by its operand 'fill'"),
        ("y = ReduceMean(x, k)", "x", "ReduceMean whose operand 'k' is not a constant"),
        ("y = Neg(x)", "z", "no tensor 'z'"),
        ("y = Neg(x)", "k", "only floats"),
        ("y = Neg(x)", "y", "two tensors"),
        ("grad_x = Neg(x) y = Neg(grad_x)", "x", "two tensors"),
        ("y = Neg(x)", [], "nothing to differentiate by"),
    ],
)
def test_refusals(body, wrt, words):
    text = f"g (float[2,2] x, int64[1] k) => (float[?,?] y) {{ {body} }}"
    with pytest.raises(ulpine.UsageError, match=words):
        ulpine.gradient(model(text, pads=[0] * 4, fill=np.float32(1)), wrt)


def test_an_operator_without_a_rule_may_lie_off_the_path():
    text = "g (float[2,2] x, float[2,2] m) => (float[2,2] y) { d = Det(m) y = Mul(x, d) }"
    assert ulpine.gradient(model(text), "x").graph.output[0].name == "grad_x"


def test_a_finding_names_the_gradient_and_the_users_node():
    backend = faulty(lambda node, graph: node.label == "deform/grad_offset/ReduceSum", scaled)
    assert ulpine.check(deformed(), backend).verdict == "sound"
    (finding,) = ulpine.check(deformed(), backend, gradients=True).findings
    assert (finding.verdict, finding.nodes) == ("wrong", ["deform"])
    assert finding.cause.startswith("the offset gradient of node deform: ")


def test_a_fusion_that_the_backward_pass_forbids_is_still_judged():
    def chosen(node, graph):
        return fused("t", "m")(node, graph) and len(graph.consumers["t"]) == 1

    report = ulpine.check(convnet(), faulty(chosen, scaled), shapes={"x": (2, 2, 7, 6)}, gradients=True)
    assert [finding.nodes for finding in report.findings] == [["t", "m"]]


def test_a_forward_fault_is_reported_once():
    backend = faulty(lambda node, graph: node.label == "t", scaled)
    report = ulpine.check(convnet(), backend, shapes={"x": (2, 2, 7, 6)}, gradients=True)
    assert [finding.nodes for finding in report.findings] == [["t"]]
    assert [node.place.index for node in report.results[0].nodes] == list(range(len(report.results[0].nodes)))


def test_the_command(tmp_path):
    onnx.save(convnet(), tmp_path / "m.onnx")
    arguments = ["check", str(tmp_path / "m.onnx"), "--gradients", "--on", "onnxruntime", "--shape", "x=2x2x7x6"]
    ran = CliRunner().invoke(app, [*arguments, "--json", "-", "--out", str(tmp_path)])
    (result,) = json.loads(ran.stdout)["results"]
    assert (ran.exit_code, result["verdict"]) == (0, "sound")
    assert {"y", "grad_x", "grad_filters", "grad_bias", "grad_gain"} <= {entry["name"] for entry in result["outputs"]}


def test_a_malformed_node_is_named():
    malformed = model("g (float[4,2,2] x) => (float[1,4,4] y) { y = DepthToSpace<blocksize=2>(x) }")
    with pytest.raises(ulpine.UsageError, match="Node 'y' cannot be differentiated, since its attributes"):
        ulpine.gradient(malformed, "x")
