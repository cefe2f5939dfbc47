"""The plugin, as someone else's pytest meets it."""

import os
import subprocess
import sys

import onnx
import pytest

import ulpine
from tests.support.backends import crash, faulty, named, scaled
from tests.support.graphs import model

MODEL = model("g (float[4,4] x) => (float[4,4] y) { a = Exp(x)  y = Neg(a) }")
THEIR_TESTS = """
import sys
import pytest
import ulpine

LOADED = {name for name in sys.modules if name.partition(".")[0] in ("ulpine", "numpy", "onnx", "jinja2")}

def test_start_is_light():
    assert LOADED == {"ulpine", "ulpine.version", "ulpine.pytest_plugin", "ulpine.testing"}

def test_each(assert_sound, ulpine_backend):
    assert [result.backend for result in assert_sound("m.onnx").results] == [ulpine_backend.spec]

def test_floors(assert_sound):
    assert [floor.least for floor in assert_sound("m.onnx").results[0].floors] == [90]
    with pytest.raises(AssertionError, match="snr of at least 400 dB: NOT met"):
        assert_sound("m.onnx", require={"snr": 400})

def test_all_at_once():
    assert [result.backend for result in ulpine.assert_sound("m.onnx").results] == ["numpy", "onnxruntime"]

def test_failing(assert_sound):
    import numpy
    assert_sound("m.onnx", inputs={"x": numpy.full((4, 4), 100, "float32")})
"""


def test_the_option_chooses_the_backends_and_a_failure_shows_the_report(tmp_path):
    onnx.save(MODEL, tmp_path / "m.onnx")
    (tmp_path / "test_theirs.py").write_text(THEIR_TESTS)
    (tmp_path / "pytest.ini").write_text("[pytest]\nulpine_on = overruled\nulpine_require = snr=90\n")
    line = "-m pytest -rA -p ulpine --ulpine-on numpy --ulpine-on onnxruntime --ulpine-out=~/repros"
    alone = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # -p then finds this plugin by its entry point
    alone |= dict.fromkeys(("HOME", "USERPROFILE"), str(tmp_path))
    printed = subprocess.run(
        [sys.executable, *line.split()], cwd=tmp_path, env=alone, capture_output=True, text=True
    ).stdout
    assert "2 failed, 6 passed" in printed, printed
    assert "PASSED test_theirs.py::test_each[onnxruntime]" in printed
    assert "AssertionError: model-fault: m.onnx on numpy" in printed
    assert "testing.py" not in printed
    assert len(list((tmp_path / "repros").iterdir())) == 2


@pytest.mark.parametrize(("fault", "verdict"), [(scaled, "wrong at a"), (crash, "undecided")])
def test_only_a_clean_exit_passes(fault, verdict):
    with pytest.raises(AssertionError, match=verdict):
        ulpine.assert_sound(MODEL, faulty(named("a"), fault))
