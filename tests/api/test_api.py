import subprocess
import sys

import numpy as np
import psutil
import pytest

import ulpine
from tests.support.backends import Stepped, faulty, named, narrow_step, scaled
from tests.support.graphs import model, normal
from ulpine.api.targets import replacing
from ulpine.numerics.formats import BFLOAT16

W = normal(16, 8)
MODEL = model("g (float[n,16] x) => (float[n,8] y) { a = MatMul(x, w)  b = Tanh(a)  y = Neg(b) }", w=W)
X = normal(4, 16, seed=1) / 4
Y = -np.tanh(X.astype(np.float64) @ W)


def test_the_public_names():
    names = [
        "Backend",
        "BackendError",
        "Bisection",
        "Checkup",
        "Finding",
        "Inspection",
        "Report",
        "Result",
        "Session",
        "UlpineError",
        "UsageError",
        "assert_sound",
        "audit",
        "bisect",
        "check",
        "compare",
        "doctor",
        "export_web",
        "expose",
        "gradient",
        "inspect",
        "register_reference",
        "sweep",
    ]
    assert ulpine.__all__ == names
    assert [getattr(ulpine, name).__name__.removeprefix("ulpine.") for name in names] == names
    assert not hasattr(ulpine, "chek")


def test_nothing_heavy_is_imported_before_the_workers_start():
    script = "import sys, ulpine.cli, ulpine.api.checking, ulpine.api.running; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"numpy", "onnx", "rich", "scipy", "wgpu", "huggingface_hub"}.isdisjoint(loaded)


def test_specs_and_objects_stand_side_by_side_and_nothing_is_left_behind(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = psutil.Process().children()
    report = ulpine.check(MODEL, on=["onnxruntime", faulty(named("b"), scaled)], inputs={"x": X})
    assert [result.verdict for result in report.results] == ["sound", "wrong"]
    assert (report.verdict, report.exit_code) == ("wrong", 1)
    assert [finding.nodes for finding in report.findings] == [["b"]]
    assert report.results[1].inputs == ("x float32[4, 16]: given",)
    assert str(report).startswith("wrong")
    assert psutil.Process().children() == before
    assert not list(tmp_path.iterdir())


def test_workers_are_closed_when_the_model_is_bad():
    before = psutil.Process().children()
    with pytest.raises(ulpine.UsageError) as kept_alive:
        ulpine.check(b"not a model", on="numpy")
    assert "not an ONNX model" in str(kept_alive.value)
    assert psutil.Process().children() == before


def test_a_bad_model_late_in_the_list_is_noticed_before_any_work():
    backend = Stepped(lambda call, graph: pytest.fail("a model ran"))
    with pytest.raises(ulpine.UsageError, match="no file"):
        ulpine.check([MODEL, "absent.onnx"], on=backend)


@pytest.mark.parametrize(("allow", "code"), [((), 1), ("tf32", 1), ("fp16, BFloat16", 0), (["tf32", "bf16"], 0)])
def test_allowing_changes_the_exit_code_but_not_the_verdict(allow, code):
    step = narrow_step(BFLOAT16)
    report = ulpine.check(MODEL, on=Stepped(lambda call, graph: step(call)), inputs=X, allow=allow)
    assert (report.verdict, report.exit_code) == ("imprecise", code)


@pytest.mark.parametrize(
    "arguments", [{"seed": -1}, {"repeat": 0}, {"timeout": 0}, {"allow": "wrong"}, {"progress": True}]
)
def test_bad_arguments(arguments):
    with pytest.raises(ulpine.UsageError):
        ulpine.check(MODEL, on="numpy", **arguments)


@pytest.mark.parametrize("on", ["numpy", "onnxruntime", "wgpu"])
def test_a_session_runs_and_validates(on):
    session = ulpine.Session(MODEL, on=on)
    for feed in ({"x": X}, {"x": X.astype(np.float64)}, {"x": np.asfortranarray(X)}, [X]):
        np.testing.assert_allclose(session.run(feed)["y"], Y, atol=2e-5)
    for feed, words in [({}, "lacks 'x'"), ({"z": X}, "no input 'z'"), ({"x": X.T}, "has shape")]:
        with pytest.raises(ulpine.UsageError, match=words):
            session.run(feed)


@pytest.mark.parametrize(
    ("failure", "raised"), [(OSError(28, "Disk full"), ulpine.UsageError), (SystemExit, SystemExit)]
)
def test_a_failed_write_leaves_the_old_file_and_nothing_else(failure, raised, tmp_path):
    target = tmp_path / "report.json"
    target.write_text("old")
    with pytest.raises(raised), replacing(target) as file:
        file.write(b"half")
        raise failure
    assert list(tmp_path.iterdir()) == [target]
    assert target.read_text() == "old"
