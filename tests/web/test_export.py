"""`ulpine export-web`, as far as it needs no browser."""

import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import ulpine
from tests.support.graphs import model, normal
from ulpine.cli import app
from ulpine.web import STATIC


def dense(seed=0):
    return model("g (float[n,16] x) => (float[n,8] y) { a = MatMul(x, w)  y = Tanh(a) }", w=normal(16, 8, seed=seed))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def document(folder, name):
    return json.loads((folder / name).read_bytes())


def test_the_player_is_small():
    assert (STATIC / "player.js").stat().st_size < 20_000


def test_the_command_exports_the_shape_asked_for_and_hides_where_the_model_lay(tmp_path):
    (tmp_path / "secret").mkdir()
    onnx.save(dense(), tmp_path / "secret" / "m.onnx")
    line = ["export-web", str(tmp_path / "secret" / "m.onnx"), str(tmp_path / "new" / "site"), "--shape", "n=3"]
    result = CliRunner().invoke(app, line)
    assert result.exit_code == 0, result.output
    assert "x float32[3, 16]" in result.output
    manifest = document(tmp_path / "new" / "site", "model.json")
    assert (manifest["format"], manifest["name"], manifest["outputs"][0]["shape"]) == (1, "m.onnx", [3, 8])
    assert not any(b"secret" in data for data in contents(tmp_path / "new" / "site").values())


def test_both_kinds_of_kernels_share_one_copy_of_the_weights(tmp_path):
    weights = normal(64, 32, 3, 3)
    export = ulpine.export_web(model("g (float[1,32,8,8] x) => (float y) { y = Conv(x, w) }", w=weights), tmp_path)
    assert [plan["software"] for plan in document(tmp_path, "model.json")["plans"]] == [False, True]
    assert sum(size for name, size in export.sizes.items() if name.startswith("weights")) < 1.1 * weights.nbytes


def test_a_second_export_replaces_the_first_and_nothing_else(tmp_path):
    (tmp_path / "weights-mine.bin").write_text("mine")
    first = ulpine.export_web(dense(0), tmp_path)
    second = ulpine.export_web(dense(1), tmp_path)
    assert first.sizes.keys() != second.sizes.keys()
    assert contents(tmp_path).keys() == {*second.sizes, "weights-mine.bin", ".ulpine-files.json"}


@pytest.mark.parametrize("exported_before", [False, True])
def test_a_users_file_is_never_overwritten(tmp_path, exported_before):
    if exported_before:
        ulpine.export_web(dense(0), tmp_path)
    (tmp_path / "index.html").write_text("my page")
    before = contents(tmp_path)
    with pytest.raises(ulpine.UsageError, match=r"index\.html"):
        ulpine.export_web(dense(1), tmp_path)
    assert contents(tmp_path) == before


def test_a_second_export_repairs_damaged_data(tmp_path):
    ulpine.export_web(dense(), tmp_path)
    whole = contents(tmp_path)
    for path in (*tmp_path.glob("*.bin"), tmp_path / "model.json", tmp_path / "check.json"):
        path.write_bytes(b"damaged")
    ulpine.export_web(dense(), tmp_path)
    assert contents(tmp_path) == whole


def test_a_file_in_place_of_the_folder_is_refused(tmp_path):
    (tmp_path / "site").write_text("mine")
    with pytest.raises(ulpine.UsageError, match="cannot be written"):
        ulpine.export_web(dense(), tmp_path / "site")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("g (float[4] x) => (int64 y) { y = NonZero(x) }", r"Node y \(NonZero\) has no kernel"),
        ("g (float[4] x) => (float y) { y = RandomNormalLike(x) }", "draws random numbers"),
        ("g (float[4] x) => (float y) { n = ArgMax(x)  y = ConstantOfShape(n) }", "only once the model runs"),
        ("g (double[4] x) => (double y) { y = Neg(x) }", "float64"),
        ("g (float[0,4] x) => (float y) { y = Neg(x) }", "is empty"),
    ],
)
def test_what_a_page_cannot_run_is_refused_with_its_cause(tmp_path, text, words):
    with pytest.raises(ulpine.UsageError, match=words):
        ulpine.export_web(model(text), tmp_path / "site")
    assert not (tmp_path / "site").exists()


def test_an_input_that_steers_the_graph_is_fixed_and_the_user_is_told(tmp_path):
    steered = model("g (float[6] x, int64[2] shape) => (float y) { r = Reshape(x, shape)  y = Neg(r) }")
    export = ulpine.export_web(steered, tmp_path, inputs={"shape": np.array([2, 3])})
    assert "'shape' steers the graph, so it is fixed at [2, 3]" in export.notes[0]
    assert [port["name"] for port in document(tmp_path, "model.json")["inputs"]] == ["x"]


@pytest.mark.parametrize(
    ("nodes", "doubts"),
    [
        ("y = Tanh(x)", (False, False)),
        ("t = Tanh(x)  y = Round(t)", (False, True)),
        ("b = Mul(x, big)  y = Mul(b, big)", (True, True)),
        ("b = Add(x, big)  y = Sub(b, big)", (True, False)),
    ],
)
def test_the_page_is_told_when_its_bounds_cannot_decide(tmp_path, nodes, doubts):
    ulpine.export_web(model(f"g (float[64] x) => (float y) {{ {nodes} }}", big=np.float32(1e30)), tmp_path)
    check = document(tmp_path, "check.json")
    assert (bool(check["ifWithin"]), bool(check["ifBeyond"])) == doubts
