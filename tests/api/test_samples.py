"""Several samples in one check, and inputs that replace an initialiser."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import ulpine
from tests.api.test_trials import Tampered, doubling
from tests.support.graphs import model, normal
from ulpine.cli import app
from ulpine.targets.onnx.merging import merged

MODEL = model("g (float[n,4] x) => (float[n,4] y) { a = Relu(x)  y = Neg(a) }")
ROWS = {"a": 2, "b": 3, "c": 5}


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "m.onnx")
    for folder in ("in", "out"):
        (tmp_path / folder).mkdir()
    for name, rows in ROWS.items():
        np.savez(f"in/{name}.npz", x=normal(rows, 4))
        np.save(f"out/{name}.npy", -np.maximum(normal(rows, 4), 0))
    return tmp_path


def run(*words):
    done = CliRunner().invoke(app, ["check", "m.onnx", "--on", "numpy", "--json", "-", *words])
    return done.exit_code, ulpine.Report.from_json(done.stdout).results[0] if done.stdout else done.stderr


def test_a_fault_on_any_sample_is_found_once_with_one_repro(real, files):
    backend = Tampered(real("onnxruntime"), doubling("y", lambda y: y.size != 8))
    report = ulpine.check(MODEL, backend, samples="in", out="repros")
    (result,), (finding,) = report.results, report.findings
    assert (finding.nodes, finding.sample, finding.evidence[-1]) == (["y"], "b.npz", "The same on c.npz.")
    assert result.tried == ("a.npz", "b.npz", "c.npz")
    assert result.outputs[0].shape == (3, 4)
    assert len(list((files / "repros").iterdir())) == 1
    for text in (str(report), report.to_markdown(), report.to_html()):
        assert "Shows on" in text
        assert "a.npz; b.npz; c.npz" in text


@pytest.mark.parametrize("mode", [(), ("--jobs", "1")])
def test_expected_outputs_pair_by_name(files, mode):
    np.save("out/a.npy", normal(2, 4))
    code, result = run(*mode, "--inputs", "in/a.npz", "--inputs", "in/b.npz", "--expected", "out/b.npy")
    assert (code, result.tried) == (0, ("a.npz (no expected outputs)", "b.npz"))
    code, result = run(*mode, "--inputs", "in", "--expected", "out")
    assert (code, [(finding.kind, finding.sample) for finding in result.findings]) == (1, [("expected", "a.npz")])


def test_expected_outputs_without_a_sample_are_refused(files):
    code, message = run("--inputs", "in/a.npz", "--inputs", "in/b.npz", "--expected", "out")
    assert code == 2
    assert "c.npy" in message


@pytest.mark.parametrize("name", ["a.npz", "c.npz"])
def test_an_unreadable_sample_is_named_and_is_no_pass(files, name):
    (files / "in" / name).write_text("rubbish")
    code, result = run("--inputs", "in")
    assert (code, [finding.sample for finding in result.findings], len(result.tried)) == (3, [name], 2)
    assert run("--inputs", f"in/{name}")[0] == 2


def test_a_test_data_set_is_one_sample(files):
    for index, rows in enumerate((2, 3)):
        (folder := files / "case" / f"test_data_set_{index}").mkdir(parents=True)
        onnx.save_tensor(onnx.numpy_helper.from_array(normal(rows, 4)), folder / "input_0.pb")
        onnx.save_tensor(onnx.numpy_helper.from_array(-np.maximum(normal(rows, 4), 0)), folder / "output_0.pb")
    code, result = run("--inputs", str(folder), "--expected", str(folder))
    assert (code, result.tried) == (0, ())
    code, result = run("--inputs", "case", "--expected", "case")
    assert (code, result.tried) == (0, ("test_data_set_0", "test_data_set_1"))


def test_samples_in_memory_pair_by_position():
    samples = [{"x": normal(2, 4)}, normal(3, 4)]
    report = ulpine.check(MODEL, "numpy", samples=samples, expected=[-np.maximum(normal(2, 4), 0), normal(3, 4)])
    assert [finding.sample for finding in report.findings] == ["sample 1"]
    for arguments in (
        {"samples": []},
        {"samples": samples, "inputs": samples[0]},
        {"samples": samples, "expected": {}},
    ):
        with pytest.raises(ulpine.UsageError):
            ulpine.check(MODEL, "numpy", **arguments)


def test_run_takes_one_sample(files):
    assert CliRunner().invoke(app, ["run", "m.onnx", "--inputs", "in/a.npz", "--inputs", "in/b.npz"]).exit_code == 2


@pytest.mark.parametrize(
    ("share", "words"),
    [(0.02, "a fault of 2% or"), (0.01234, "1.3% or"), (3.01e-6, "3.1e-6 of a value"), (2, "hidden")],
)
def test_the_largest_sensitivity_is_shown_in_every_form(share, words):
    (result,) = ulpine.check(MODEL, "numpy", inputs=normal(2, 4)).results
    report = ulpine.Report((merged(replace(result, sensitivity=share), replace(result, sensitivity=1e-7)),))
    assert all(words in text for text in (str(report), report.to_markdown(), report.to_html()))


def test_an_input_may_replace_its_initialiser(real, tmp_path):
    path, x = tmp_path / "m.onnx", normal(4)
    onnx.save(model("g (float[4] x, float[4] w) => (float[4] y) { y = Mul(x, w) }", w=np.ones(4, np.float32)), path)
    np.savez(tmp_path / "own.npz", x=x, w=np.full(4, 3, np.float32))
    report = ulpine.check(path, real("onnxruntime"), samples=[{"x": x}, tmp_path / "own.npz"], expected=[x, 3 * x])
    assert (report.verdict, report.results[0].tried) == ("sound", ("sample 0", "own.npz"))
