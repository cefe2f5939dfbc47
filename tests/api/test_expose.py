import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner

import ulpine
from tests.support.graphs import model, normal
from ulpine.cli import app
from ulpine.graph.load import load_model

W = normal(40, 40)
CHAIN = model(
    """g (float[n,40] x, float[40,40] w) => (float[n,40] y) {
        a = MatMul(x, w)  s = Shape(a)  t = Abs(s)  b = Reshape(a, t)  y = Relu(b) }""",
    w=W,
)


def outputs_of(path, **feed):
    session = onnxruntime.InferenceSession(path)
    return dict(zip([port.name for port in session.get_outputs()], session.run(None, feed), strict=True))


def test_every_tensor_is_a_typed_output_at_any_size(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(CHAIN, "my model.onnx")
    done = CliRunner().invoke(app, ["expose", "my model.onnx", "out.onnx"])
    assert done.exit_code == 0
    assert "ulpine check 'my model.onnx' --inputs FILE --on dump:TENSORS.npz" in done.stdout
    onnx.checker.check_model("out.onnx", full_check=True)
    for rows in (1, 5):
        tensors = outputs_of("out.onnx", x=normal(rows, 40), w=2 * W)
        assert list(tensors) == ["y", "a", "s", "t", "b"]
        np.testing.assert_allclose(tensors["b"], normal(rows, 40) @ (2 * W), atol=1e-4)


def test_the_tensors_of_local_functions_have_the_names_that_a_check_knows(tmp_path):
    source = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 21, "own": 1]>
        g (float[3] x) => (float[3] y) { a = own.F(x)  y = own.F(a) }
        <domain: "own", opset_import: ["": 21]> F (p) => (r) { q = Tanh(p)  r = Neg(q) }"""
    )
    exposure = ulpine.expose(source, tmp_path / "out.onnx")
    assert set(outputs_of(exposure.files[0], x=normal(3))) == set(load_model(source).producers) == set(exposure.outputs)
    assert len(exposure.outputs) == 4


@pytest.mark.parametrize("outer", [True, False])
@pytest.mark.parametrize("inner", [True, False])
def test_the_tensors_of_the_taken_branches_come_out_and_the_others_are_blank(tmp_path, real, outer, inner):
    source = model(
        """g (float[n] x, bool c, bool d) => (float[n] y) {
            y = If(c) <
              then_branch = t () => (float[] p) { both = Tanh(x)  top = ReduceMax<keepdims=0>(x)  p = Mul(both, top) },
              else_branch = e () => (float[] q) { both = Abs(x)  q = If(d) <
                    then_branch = u () => (float[] r) { r = Neg(both) },
                    else_branch = v () => (float[] s) { s = Exp(both) }> }> }"""
    )
    exposure, x = ulpine.expose(source, tmp_path / "out.onnx"), normal(3)
    right = {"both": np.tanh(x), "top": x.max(), "p": np.tanh(x) * x.max()}
    if not outer:
        last = -abs(x) if inner else np.exp(abs(x))
        right = {"both": abs(x), "q": last, "r" if inner else "s": last}
    feed = {"x": x, "c": np.array(outer), "d": np.array(inner)}
    tensors = outputs_of(exposure.files[0], **feed)
    assert (set(tensors), exposure.hidden) == ({"y", "both", "top", "p", "q", "r", "s"}, ())
    assert {name for name, value in tensors.items() if value.any()} == {"y", *right}
    assert real("openvino").run(load_model(exposure.files[0]), feed).outputs[0].keys() == tensors.keys()
    for name, value in right.items():
        np.testing.assert_allclose(tensors[name], value, rtol=1e-5)


def test_what_stays_inside_a_loop_is_named(tmp_path):
    text = """g (float[3] x, int64 n) => (float[3] y) {
        y = Loop(n, go, x) <body = b (int64 i, bool c, float[3] a) => (bool d, float[3] z) {
            d = Identity(c) z = Neg(a) }> }"""
    assert ulpine.expose(model(text, go=True), tmp_path / "out.onnx").hidden == ("d", "z")


def test_a_large_model_has_its_weights_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr("ulpine.graph.save._LARGEST_FILE", 1000)
    exposure = ulpine.expose(CHAIN, tmp_path / "out.onnx")
    assert exposure.files == (tmp_path / "out.onnx", tmp_path / "out.onnx.data") == tuple(sorted(tmp_path.iterdir()))
    np.testing.assert_allclose(outputs_of(exposure.files[0], x=normal(2, 40))["a"], normal(2, 40) @ W, atol=1e-4)


@pytest.mark.parametrize(
    ("target", "words"), [("m.onnx", "to read"), ("out.npz", "ending"), ("no/out.onnx", "no folder")]
)
def test_a_bad_target_is_refused(tmp_path, target, words):
    onnx.save(CHAIN, tmp_path / "m.onnx")
    with pytest.raises(ulpine.UsageError, match=words):
        ulpine.expose(tmp_path / "m.onnx", tmp_path / target)
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
