"""Real releases of ONNX Runtime, three in all. The first run installs them from the package index."""

import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import ulpine
from tests.backends.support import RELU, X, program
from tests.support.graphs import graph, model
from ulpine.bisection.trial import CRASH, gather
from ulpine.cli import app
from ulpine.diagnose.options import Options
from ulpine.graph.cut import Piece

# From 1.20.0 on, the zeros of the Pad are folded into the pool's own padding, which never wins.
POOLED = model(
    """g (float[1,2,5,5] x) => (float[1,2,6,6] y) {
        size = Abs(x)
        below = Neg(size)
        padded = Pad(below, pads)
        y = MaxPool<kernel_shape=[2,2]>(padded)
    }""",
    opset=17,
    pads=np.int64([0, 0, 1, 1, 0, 0, 1, 1]),
)


def test_the_release_that_broke_a_fusion_is_found(tmp_path):
    onnx.save(POOLED, tmp_path / "m.onnx")
    ends = ["--on", "onnxruntime", "--good", "1.19.2", "--bad", "1.20.1"]
    done = CliRunner().invoke(app, ["bisect", str(tmp_path / "m.onnx"), *ends, "--json", str(tmp_path / "b.json")])
    assert done.exit_code == 0, done.output
    assert done.stdout.startswith("broke in 1.20.0:")
    assert "checking 1.20.0" in done.stderr
    found = json.loads((tmp_path / "b.json").read_text())
    assert (found["format"], found["last_good"], found["first_bad"]) == (1, "1.19.2", "1.20.0")
    assert found["findings"][0]["nodes"] == ["padded", "y"]


def test_a_release_that_is_too_old_or_does_not_exist_is_an_obstacle():
    recent = Piece(graph("g (float[3] x) => (float[3] y) { y = Relu(x) }", opset=24), {"x": X})
    assert gather("onnxruntime@1.19.2", recent, Options(), None).obstacle.startswith(
        "it cannot load or run the model: "
    )
    assert "cannot be installed" in gather("onnxruntime@1.19.99", recent, Options(), None).obstacle


def test_a_hang_is_a_fault_to_trace(tmp_path):
    sleeper = program(tmp_path, "import time; time.sleep(600)")
    assert [finding.kind for finding in gather(sleeper, Piece(RELU, {"x": X}), Options(), 0.5).findings] == [CRASH]


@pytest.mark.parametrize(
    ("on", "good", "bad", "words"),
    [
        ("onnxruntime@1.20.1", "1.19.2", "1.20.1", "leave out @1.20.1"),
        ("onnxruntime", "1.20", "1.20.0", "name two releases"),
        ("onnxruntime", "latest", "1.20.0", "'latest' is not a version"),
        ("numpy", "1.0", "2.0", "no releases to choose from"),
        ("onnxruntime,optimise=off", "1.19.2", "1.20.1", "no option 'optimise'"),
    ],
)
def test_bad_usage_is_refused_before_any_install(on, good, bad, words):
    with pytest.raises(ulpine.UsageError, match=words):
        ulpine.bisect(POOLED, on, good=good, bad=bad)
