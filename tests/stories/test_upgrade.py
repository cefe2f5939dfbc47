"""An upgrade of a GPU library breaks hundreds of tests, average pooling among them.

Writes past a buffer's end now land on valid memory. The maintainer searches the library's history by hand for the first
bad release. Afterwards the gradients of deformable convolution are still wrong, with fusion and without.
"""

import numpy as np
import onnx

import ulpine
from benchmarks import planting
from tests.doctor.test_driver import SWIFTSHADER
from tests.stories.models import classifier
from tests.stories.support import Gpu, alarms, ask, blamed, unwrapped
from tests.support.backends import faulty, scaled
from tests.support.graphs import model, normal


def test_the_doctor_says_what_a_driver_does_with_a_write_past_the_end(monkeypatch):
    monkeypatch.setenv("VK_ICD_FILENAMES", SWIFTSHADER)
    answer = ask("doctor --only driver")
    assert "a write past the end lands on the last element" in answer.text
    assert answer.code == 0  # WGSL allows it


def test_a_pool_that_leaned_on_the_old_behaviour_is_named():
    pooling = model("g (float[1,3,9,9] x) => (float[1,3,7,7] pool) { pool = AveragePool<kernel_shape=[3,3]>(x) }")
    with planting.dispatches(planting.unguarded)("AveragePool"):
        report = ulpine.check(pooling, Gpu())
    assert blamed(report) == [("wrong", ["pool"])]
    assert "only the last" in report.findings[0].cause


def test_kernels_with_their_own_guards_are_right_on_such_a_driver(monkeypatch):
    monkeypatch.setenv("VK_ICD_FILENAMES", SWIFTSHADER)
    onnx.save(classifier(), "model.onnx")
    answer = ask("check model.onnx --on wgpu,launch=unchecked")
    assert (answer.code, "SwiftShader" in answer.text) == (0, True)


def test_one_command_finds_the_first_bad_release():
    """ONNX Runtime 1.20.0 really broke pooling: it folds a Pad into the pool, whose own padding never wins."""
    text = """g (float[1,2,5,5] x) => (float[1,3,6,6] y) {
        conv = Conv(x, filters)  padded = Pad(conv, pads)  pool = MaxPool<kernel_shape=[2,2]>(padded)  y = Tanh(pool)
    }"""
    onnx.save(model(text, 17, filters=normal(3, 2, 1, 1), pads=np.int64([0, 0, 1, 1, 0, 0, 1, 1])), "model.onnx")
    answer = ask("bisect model.onnx --on onnxruntime --good 1.19.2 --bad 1.20.1")
    assert (answer.code, answer.json["last_good"], answer.json["first_bad"]) == (0, "1.19.2", "1.20.0")
    assert answer.json["format"] == 1
    assert answer.text.startswith("broke in 1.20.0")
    assert [finding["nodes"] for finding in answer.json["findings"]] == [["padded", "pool"]]


def test_the_wrong_gradients_are_named_in_every_variant_with_and_without_fusion():
    wrong = ("deform/grad_input/ScatterElements", "deform/grad_offset/ReduceSum")
    checkup = ulpine.doctor(faulty(lambda node, graph: node.label in wrong, scaled), only="gradients")
    variants = ("basic", "batched", "other kernel size", "other padding", "groups, stride and dilation")
    assert alarms(checkup) == {
        f"DeformConv: {variant}, fusion {fusion}": "wrong" for variant in variants for fusion in ("on", "off")
    }
    text = unwrapped(checkup.text(details=True))
    assert "the input gradient of node deform" in text
    assert "the offset gradient of node deform" in text
    assert "weight gradient" not in text
