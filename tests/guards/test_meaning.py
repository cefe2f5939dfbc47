import pytest

import ulpine
from tests.support.graphs import graph, model
from tests.support.node_tests import node_tests
from ulpine.graph.forecast import forecast
from ulpine.graph.inputs import make_feed
from ulpine.graph.meaning import require_meaning

BRANCH = "b () => (float r) { r = ReduceMax<keepdims=-1>(x) }"


@pytest.mark.parametrize(
    ("kind", "body", "opset", "words"),
    [
        ("float", "y = ReduceMean<keepdims=3>(x)", 18, "keepdims=3"),
        ("float", "y = Trilu<upper=2>(x)", 18, "upper=2"),
        ("float", f"c = Constant<value=bool{{1}}>() y = If<then_branch={BRANCH}, else_branch={BRANCH}>(c)", 18, "=-1"),
        ("float", "y = ReduceMean<axes=[1]>(x)", 18, "attribute axes, which it does not take in opset 18"),
        ("float", "y = Shape<start=1>(x)", 13, "attribute start"),
        ("int32", "y = Sqrt(x)", 18, "not defined for int32"),
        ("float", "t = Cast<to=24>(x) u = Log(t) y = Cast<to=1>(u)", 24, "not defined for float8_e8m0fnu"),
    ],
)
def test_a_node_without_a_meaning_is_refused_and_no_runtime_accused(kind, body, opset, words):
    with pytest.raises(ulpine.UsageError, match=words):
        ulpine.check(model(f"g ({kind}[4,4] x) => ({kind} y) {{ {body} }}", opset), "numpy")


def test_an_export_of_one_is_bad_usage(tmp_path):
    with pytest.raises(ulpine.UsageError, match="not defined for int64"):
        ulpine.export_web(model("g (int64[1,2,3,3] x) => (int64 y) { y = GlobalLpPool(x) }"), tmp_path)


@pytest.mark.parametrize(
    ("kind", "body", "opset"),
    [
        ("bfloat16", "y = Sin(x)", 13),
        ("uint8", "y = Relu(x)", 13),
        ("float", "y = Relu<consumed_inputs=[1]>(x)", 13),
        ("float", "y = Gemm<transA=2>(x, x)", 13),
        ("float", "s = Constant<value=int32[1]{16}>() y = Reshape(x, s)", 13),
        ("float", 's = Constant<value=float[2]{2, 2}>() y = Resize(x, "", s)', 11),
        ("float", "y = Gemm(x, x)", 9),
    ],
)
def test_a_breach_whose_meaning_is_plain_passes(kind, body, opset):
    assert list(make_feed(graph(f"g ({kind}[4,4] x) => ({kind} y) {{ {body} }}", opset))[0]) == ["x"]


def test_all_of_onnxs_node_tests_have_a_meaning():
    assert len(node_tests()) > 1500
    for test in node_tests().values():
        require_meaning(test.graph, forecast(test.graph, test.feed))


@pytest.mark.parametrize("condition", ["SequenceConstruct(b)", "Optional<type=bool>()"])
def test_an_if_on_what_is_no_tensor_is_undecided(condition, real):
    branch = "b () => (float[2] r) { r = Neg(x) }"
    body = f"c = {condition}  y = If<then_branch={branch}, else_branch={branch}>(c)"
    proto = model(f"g (float[2] x, bool b) => (float[2] y) {{ {body} }}")
    assert ulpine.check(proto, real("numpy")).verdict == "undecided"
