import json

import ml_dtypes
import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import helper
from safetensors.numpy import save_file

import ulpine
from benchmarks import zoo
from tests.support.graphs import model, normal
from ulpine.cli import app


def command(*words):
    return CliRunner().invoke(app, ["inspect", *map(str, words)])


@pytest.fixture(scope="module")
def inspected():
    proto = model(
        """g (float[n,2,2] x, seq(float) s) => (float[n] y) {
            a = MatMul(x, w)  b = Mish(a)  c = Mish(b)  d = Det(c)  e = example.Mystery(d)  y = CastMap(e)
        }""",
        w=normal(2, 2),
    )
    proto.graph.node[-1].domain = "ai.onnx.ml"
    proto.opset_import.extend([helper.make_opsetid("example", 1), helper.make_opsetid("ai.onnx.ml", 1)])
    return ulpine.inspect(proto)


def test_a_model_is_described(inspected):
    assert inspected.healthy
    assert [str(port) for port in inspected.inputs] == ["x float32[n, 2, 2]", "s sequence"]
    assert (inspected.operators[0].name, inspected.operators[0].count) == ("Mish", 2)
    document = json.loads(inspected.to_json())
    assert document["outputs"] == [{"name": "y", "dtype": "float32", "shape": ["n"]}]
    assert document["weights"]["elements"] == {"float32": 4}


def test_each_backend_says_which_operators_it_lacks(inspected):
    lacking = {on: [use.name for use in inspected.operators if not use.supported[on]] for on in inspected.backends}
    assert lacking["onnxruntime"] == ["example.Mystery"]
    assert lacking["openvino"] == ["Det", "example.Mystery", "ai.onnx.ml.CastMap"]
    assert lacking["torch"] == ["example.Mystery", "ai.onnx.ml.CastMap"]
    assert "example.Mystery" in lacking["wgpu"]
    assert "MatMul" not in lacking["wgpu"]
    text = inspected.text(width=200)
    assert "onnxruntime lacks example.Mystery\n" in text
    assert "wgpu lacks example.Mystery, and runs Det, ai.onnx.ml.CastMap on the CPU\n" in text
    assert "cannot recompute example.Mystery" in text
    assert "recomputes ai.onnx.ml.CastMap by ONNX's own code" in text


@pytest.mark.parametrize("name", ["weights.safetensors", "checkpoint.bin"])
def test_a_ruined_checkpoint_exits_1_and_names_the_tensor(tmp_path, name):
    tensors = {
        "good": normal(8, 8).astype(ml_dtypes.bfloat16),
        "bad\x1b[2J": np.float16([1, np.nan]),
        "step": np.array(9),
    }
    save_file(tensors, tmp_path / name, metadata={"epoch": "3"})
    done = command(tmp_path / name, "--json", tmp_path / "i.json")
    assert done.exit_code == 1
    assert done.stdout.startswith("unhealthy:")
    assert r"bad\x1b[2J float16[2]: 1 of 2 is NaN" in done.stdout
    document = json.loads((tmp_path / "i.json").read_text())
    assert (document["format"], document["kind"], document["healthy"]) == (1, "safetensors", False)
    assert [(p["tensor"], p["kind"]) for p in document["weights"]["problems"]] == [("bad\x1b[2J", "nan")]


def test_a_type_that_cannot_be_read_is_said_to_be_so(tmp_path):
    header = json.dumps({"packed": {"dtype": "F4", "shape": [4], "data_offsets": [0, 2]}}).encode()
    (tmp_path / "w.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"ab")
    done = command(tmp_path / "w.safetensors")
    assert done.exit_code == 0
    assert "not examined, for their type: packed" in done.stdout


@pytest.mark.parametrize("name", ["w.safetensors", "m.onnx"])
def test_a_truncated_file_exits_2(tmp_path, name):
    save_file({"w": normal(64)}, tmp_path / "w.safetensors")
    onnx.save(model("g () => (float[64] y) { y = Neg(w) }", w=normal(64)), tmp_path / "m.onnx")
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-60])
    done = command(tmp_path / name)
    assert done.exit_code == 2
    assert "is truncated or damaged" in done.stderr


@pytest.mark.zoo
@pytest.mark.parametrize("name", zoo.ZOO)
def test_the_zoo_is_healthy_and_runs_everywhere(name):
    inspection = ulpine.inspect(zoo.path(name))
    assert inspection.weights.problems == ()
    assert all(all(use.supported.values()) for use in inspection.operators)
