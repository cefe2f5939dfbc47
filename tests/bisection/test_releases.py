"""Real releases of ONNX Runtime. The first run installs them from the package index."""

import pytest

import ulpine
from tests.backends.support import RELU, X, program
from tests.support.graphs import graph, model
from ulpine.bisection.trial import CRASH, gather
from ulpine.graph.samples import Sample
from ulpine.judge.options import Options
from ulpine.targets.onnx.course import Course


def course_of(network):
    return Course(network, [Sample("", {"x": X})], None, Options())


def test_a_release_that_is_too_old_or_does_not_exist_is_an_obstacle():
    recent = course_of(graph("g (float[3] x) => (float[3] y) { y = Relu(x) }", opset=24))
    assert gather("onnxruntime@1.19.2", recent, None).obstacle.startswith("it cannot load or run the model: ")
    assert "cannot be installed" in gather("onnxruntime@1.19.99", recent, None).obstacle


def test_a_hang_is_a_fault_to_trace(tmp_path):
    sleeper = program(tmp_path, "import time; time.sleep(600)")
    assert [finding.kind for finding in gather(sleeper, course_of(RELU), 0.5).findings] == [CRASH]


@pytest.mark.parametrize(
    ("on", "good", "bad", "words"),
    [
        ("onnxruntime@1.20.1", "1.19.2", "1.20.1", "leave out @1.20.1"),
        ("onnxruntime", "1.20", "1.20.0", "name two releases"),
        ("onnxruntime", "latest", "1.20.0", "'latest' is not a version"),
        ("onnxruntime", 1.19, 1.20, "give one as text"),
        ("numpy", "1.0", "2.0", "no releases to choose from"),
        ("onnxruntime,optimise=off", "1.19.2", "1.20.1", "no option 'optimise'"),
    ],
)
def test_bad_usage_is_refused_before_any_install(on, good, bad, words):
    with pytest.raises(ulpine.UsageError, match=words):
        ulpine.bisect(model("g (float[3] x) => (float[3] y) { y = Relu(x) }"), on, good=good, bad=bad)
