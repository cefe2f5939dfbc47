"""A repro is small, shows the fault without Ulpine, and overwrites nothing."""

import json
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

from tests.support import backends
from tests.support.graphs import graph, model, normal
from tests.support.judging import OPENVINO, around, judge
from ulpine.graph.load import load_model

WITHOUT_ULPINE = (
    "import runpy, sys; sys.modules.update(ulpine=None, onnx=None); runpy.run_path(sys.argv[1], run_name='__main__')"
)


def run_script(folder):
    command = [sys.executable, "-c", WITHOUT_ULPINE, str(Path(folder, "repro.py"))]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def faulty_pair(rows=200, width=300):
    """ONNX Runtime fuses a Transpose into a MatMul by a vector, wrongly."""
    text = (
        f"g (float[{rows},{width}] x, float[{rows}] v) => (float[{width}] y) {{ t = Transpose(x)\n y = MatMul(t, v) }}"
    )
    return model(text, 17)


def test_the_script_shows_a_real_fault_in_a_shrunk_model(real, tmp_path):
    (finding,) = judge(load_model(faulty_pair()), real("onnxruntime"), out=tmp_path).findings
    folder = Path(finding.repro)
    assert sum(file.stat().st_size for file in folder.iterdir()) < 20_000
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    shown = run_script(folder)
    assert (shown.returncode, shown.stderr) == (1, "")
    assert "elements are wrong" in shown.stdout
    assert json.loads((folder / "repro.json").read_text())["format"] == 1
    assert "onnxruntime" in (folder / "report.md").read_text(encoding="utf-8")


def test_the_script_passes_where_the_fault_is_not(real, tmp_path):
    big = graph("g (float[1,64,28,28] x) => (float[] y) { y = Conv<pads=[1,1,1,1]>(x, w) }", w=normal(64, 64, 3, 3))
    backend = backends.Sabotaged(real("onnxruntime"), "y", backends.dropping(40, axis=1))
    (finding,) = judge(big, backend, out=tmp_path).findings
    assert sum(file.stat().st_size for file in Path(finding.repro).iterdir()) < 15_000
    assert run_script(finding.repro).returncode == 0  # the script runs the healthy runtime
    small, feed = load_model(Path(finding.repro, "model.onnx")), dict(np.load(Path(finding.repro, "inputs.npz")))
    assert judge(small, backend, feed).verdict == "wrong"


def test_the_script_of_a_model_fault_shows_the_nan(real, tmp_path):
    (finding,) = judge(around("b = Sqrt(a)"), real("onnxruntime"), out=tmp_path).findings
    shown = run_script(finding.repro)
    assert shown.returncode == 1
    assert "not finite" in shown.stdout


def test_names_steer_no_path_and_no_folder_is_overwritten(real, tmp_path):
    proto = faulty_pair(6, 9)
    proto.graph.node[0].name = '../../"""\nimport os #'
    out = tmp_path / "out"
    folders = [judge(load_model(proto), real("onnxruntime"), out=out).findings[0].repro for _ in range(2)]
    assert sorted(map(str, out.iterdir())) == sorted(folders)
    assert len(set(folders)) == 2
    assert list(tmp_path.iterdir()) == [out]
    assert run_script(folders[1]).stderr == ""


@pytest.mark.parametrize("spec", ["onnxruntime", OPENVINO])
def test_a_script_feeds_and_reads_types_that_numpy_lacks(real, spec, tmp_path):
    narrow = graph("g (bfloat16[6,5] x) => (bfloat16[5,6] y) { y = Transpose(x) }", 21)
    backend = backends.Sabotaged(real(spec), "y", backends.shifted_row)
    (finding,) = judge(narrow, backend, {"x": normal(6, 5).astype(ml_dtypes.bfloat16)}, out=tmp_path).findings
    shown = run_script(finding.repro)  # on the healthy runtime
    assert (shown.returncode, shown.stderr) == (0, "")
    assert "0 of 30 elements are wrong" in shown.stdout


def test_a_script_feeds_four_bit_codes(real, tmp_path):
    codes = graph("g (int4[6,5] x) => (float[6,5] y) { y = DequantizeLinear(x, s) }", 21, s=np.float32(0.3))
    feed = {"x": np.arange(30).reshape(6, 5).astype(ml_dtypes.int4)}
    backend = backends.Sabotaged(real("onnxruntime"), "y", backends.shifted_row)
    (finding,) = judge(codes, backend, feed, out=tmp_path).findings
    assert "0 of 30 elements are wrong" in run_script(finding.repro).stdout


def test_the_script_of_a_random_node_compares_distributions(real, tmp_path):
    """ONNX Runtime's Bernoulli draws 1 with the chance of 0. With uniform chances the share of ones is still right."""
    coins = graph("g (float[40,50] p) => (float[40,50] y) { y = Bernoulli(p) }", 15)
    feed = {"p": np.random.default_rng(0).random((40, 50), np.float32)}
    (finding,) = judge(coins, real("onnxruntime"), feed, out=tmp_path).findings
    assert "distribution" in finding.cause
    shown = run_script(finding.repro)
    assert (shown.returncode, shown.stderr) == (1, "")


def test_the_script_of_a_random_node_passes_another_right_draw(real, tmp_path):
    noise = graph("g (float[40,50] x) => (float[40,50] y) { y = RandomNormalLike(x) }")
    backend = backends.Sabotaged(real("onnxruntime"), "y", backends.editing(np.abs))
    (finding,) = judge(noise, backend, out=tmp_path).findings
    assert run_script(finding.repro).returncode == 0


class Widening(backends.Sabotaged):
    def run(self, g, feed, repeat=1):
        runs = self.inner.run(g, feed, repeat).outputs
        return backends.Run([{name: x.astype(np.float64) for name, x in outputs.items()} for outputs in runs])


def test_an_output_of_another_type_is_wrong_where_that_type_begins(real, tmp_path):
    (finding,) = judge(around("b = Neg(a)"), Widening(real("onnxruntime"), "", None), out=tmp_path).findings
    assert (finding.verdict, finding.kind, finding.nodes) == ("wrong", "type", ["m"])
    assert finding.cause == "the output y comes as float64 where the model declares float32"
    assert "type float32, expected float32" in run_script(finding.repro).stdout
