import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import ulpine
from tests.support.graphs import model, normal
from ulpine.cli import app

W = normal(16, 8)
X = normal(4, 16, seed=1) / 4
Y = -np.tanh(X.astype(np.float64) @ W)
ABORTING = "command:" + shlex.join([sys.executable, "-c", "import os; os.abort()", "{model}", "{inputs}", "{outputs}"])
# A runner whose Tanh is one per cent off.
SKEWED = """
import sys, numpy, onnx.reference, onnx.reference.op_run
class Tanh(onnx.reference.op_run.OpRun):
    def _run(self, x): return (numpy.tanh(x) * numpy.float32(1.01),)
runner = onnx.reference.ReferenceEvaluator(sys.argv[1], new_ops=[Tanh])
numpy.savez(sys.argv[3], **dict(zip(runner.output_names, runner.run(None, dict(numpy.load(sys.argv[2]))))))
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model("g (float[n,16] x) => (float[n,8] y) { a = MatMul(x, w)  b = Tanh(a)  y = Neg(b) }", w=W), "m.onnx")
    np.savez("x.npz", x=X)


def cli(line, *more):
    return CliRunner().invoke(app, [*line.split(), *more])


def process(*arguments, **options):
    return subprocess.run([sys.executable, "-m", "ulpine", *arguments], stderr=subprocess.PIPE, **options)


def results():
    return json.loads(Path("r.json").read_text())["results"]


def test_version():
    assert cli("--version").stdout == f"ulpine {ulpine.__version__}\n"


def test_two_models_on_two_runtimes():
    Path("mon modèle.onnx").write_bytes(Path("m.onnx").read_bytes())
    run = cli(
        "check --on OnnxRuntime --on openvino:cpu,precision=f32 --shape x=3,16 --json r.json m.onnx", "mon modèle.onnx"
    )
    assert (run.exit_code, run.stderr) == (0, "")
    assert run.stdout.startswith("sound")
    assert "x float32[3, 16]: made" in run.stdout
    assert [(r["model"], r["verdict"], r["coverage"]["judged"]) for r in results()] == [
        (name, "sound", 3) for name in ("m.onnx", "mon modèle.onnx") for _ in range(2)
    ]
    assert not Path("ulpine-out").exists()


def test_a_fault_is_named_and_leaves_a_repro():
    Path("skewed.py").write_text(SKEWED)
    command = shlex.join([sys.executable, str(Path("skewed.py").absolute()), "{model}", "{inputs}", "{outputs}"])
    run = cli("check m.onnx --inputs x.npz --repeat 1 --json r.json --on", f"command:{command}")
    (finding,) = results()[0]["findings"]
    assert (run.exit_code, finding["verdict"], finding["nodes"]) == (1, "wrong", ["b"])
    assert finding["repro"] in run.stdout
    assert Path(finding["repro"]).resolve().is_relative_to(Path("ulpine-out").resolve())
    assert Path(finding["repro"], "model.onnx").is_file()


@pytest.mark.parametrize(("expected", "verdict", "code"), [(Y, "sound", 0), (Y + 0.1, "model-fault", 1)])
def test_expected_outputs(expected, verdict, code):
    np.save("y.npy", expected)
    run = cli("check m.onnx --on numpy --inputs x.npz --expected y.npy --json -")
    assert (run.exit_code, json.loads(run.stdout)["verdict"]) == (code, verdict)


def test_the_views_of_nodes():
    lines = cli("check m.onnx --on numpy --inputs x.npz --nodes --show b").stdout.splitlines()
    assert "Node b on numpy" in lines
    assert [line.split()[-2:] for line in lines[-3:]] == [["MatMul", "a"], ["Tanh", "b"], ["Neg", "y"]]


def test_run_saves_outputs_that_check_accepts():
    run = cli("run m.onnx --inputs x.npz --outputs y.npz")
    assert (run.exit_code, run.stdout.splitlines()[0]) == (0, "ran: m.onnx on wgpu")
    np.testing.assert_allclose(np.load("y.npz")["y"], Y, atol=2e-5)
    assert cli("check m.onnx --on wgpu --inputs x.npz --expected y.npz").exit_code == 0


def test_run_profiles_the_engine():
    run = cli("run m.onnx --profile")
    assert run.exit_code == 0
    assert sum(map(float, re.findall(r"([\d.]+)%", run.stdout))) == pytest.approx(100, abs=1)


@pytest.mark.parametrize("command", ["check m.onnx", "run m.onnx --outputs y.npz"])
def test_a_crash_exits_3(command):
    run = cli(f"{command} --on", ABORTING)
    assert run.exit_code == 3
    assert "Traceback" not in run.output
    assert not Path("y.npz").exists()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("absent.onnx", "no file absent.onnx"),
        ("empty.onnx", "is empty"),
        ("cut.onnx", "truncated"),
        ("text.onnx", "not an ONNX model"),
        ("pointer.onnx", "git lfs pull"),
        ("m.onnx --inputs absent.npz", "no file absent.npz"),
        ("m.onnx --inputs name.npz", "no input 'image' (its inputs: 'x')"),
        ("m.onnx --inputs shape.npz", "[n, 16]"),
        ("m.onnx --inputs type.npz", "float32"),
        ("m.onnx --shape x=big", "not a shape"),
        ("m.onnx --on tensorrt", "onnxruntime"),
        ("m.onnx --on CUDA", "onnxruntime:cuda"),
        ("m.onnx --on onnxruntime,openvino", "an --on of its own"),
    ],
)
@pytest.mark.parametrize("command", ["check", "run"])
def test_bad_input_gets_one_sentence(command, line, words):
    Path("empty.onnx").touch()
    Path("cut.onnx").write_bytes(Path("m.onnx").read_bytes()[:300])
    Path("text.onnx").write_text("<html>Not found</html>")
    Path("pointer.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    np.savez("name.npz", image=X)
    np.savez("shape.npz", x=X.T)
    np.savez("type.npz", x=X.astype(str))
    assert_refused(cli(f"{command} --on numpy {line}"), words)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("check m.onnx --expected x.npz", "no output 'x'"),
        ("check m.onnx --allow everything", "bf16"),
        ("check m.onnx --show absent", "absent"),
        ("check m.onnx --json m.onnx", "one of the files to read"),
        ("check m.onnx --json x.npz", "is not a report"),
        ("check absent.onnx --json absent/r.json", "cannot be written"),
        ("check absent.onnx --out x.npz/below", "cannot be written"),
        ("run m.onnx --inputs x.npz --outputs ./x.npz", "one of the files to read"),
        ("run m.onnx --outputs y.txt", ".npz"),
        ("run m.onnx --profile", "wgpu"),
        ("run .", "is a folder"),
    ],
)
def test_bad_usage_changes_no_file(line, words):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert_refused(cli(f"{line} --on numpy"), words)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_runtime_that_is_not_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    assert_refused(cli("check m.onnx --on openvino"), "pip install")


def assert_refused(run, words):
    assert (run.exit_code, run.stdout) == (2, "")
    (sentence,) = run.stderr.splitlines()
    assert words in sentence
    assert "; " in sentence  # the cause, then the remedy


@pytest.mark.parametrize(("failure", "code"), [(ZeroDivisionError, 4), (MemoryError, 4), (KeyboardInterrupt, 130)])
def test_our_own_failure_is_no_verdict(failure, code, monkeypatch):
    def fail(*arguments):
        raise failure

    monkeypatch.setattr("ulpine.targets.onnx.examine.examine", fail)
    run = cli("check m.onnx --on numpy --json r.json")
    assert (run.exit_code, run.stdout) == (code, "")
    assert not Path("r.json").exists()


def test_a_console_that_lacks_a_character():
    Path("m.onnx").rename("模型.onnx")
    legacy = {**os.environ, "PYTHONIOENCODING": "cp1252"}
    run = process("check", "模型.onnx", "--on", "numpy", stdout=subprocess.PIPE, env=legacy)
    assert (run.returncode, run.stderr) == (0, b"")
    assert run.stdout.startswith(rb"sound: \u6a21\u578b.onnx on numpy")


def test_a_closed_pipe_changes_nothing():
    reader, writer = os.pipe()
    os.close(reader)
    run = process("check", "m.onnx", "--on", "numpy", "--json", "r.json", stdout=writer)
    os.close(writer)
    assert (run.returncode, run.stderr) == (0, b"")
    assert results()[0]["verdict"] == "sound"
