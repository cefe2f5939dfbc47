"""A detector matches its PyTorch reference data on CPU backends, and not on one GPU.

Its porter writes two programs, one for single layers and one for deep stacks. They report huge differences between
healthy backends, cannot say whether anything is broken, and abort at a shader that does not compile.
"""

import numpy as np
import onnx
import pytest
import torch

import ulpine
from benchmarks import planting
from tests.stories.models import INT64_MAX, classifier, detector
from tests.stories.support import OPENVINO, Gpu, alarms, ask, blamed, unwrapped
from tests.support.backends import Stepped, editing, faulty, named
from tests.support.graphs import normal
from ulpine.errors import BackendError, NoReferenceError

LAYERS = (
    *("Linear", "Conv1d", "Conv2d", "ConvTranspose2d", "MaxPool2d", "AvgPool2d"),
    *("bilinear interpolation", "nearest interpolation", "ReLU", "Sigmoid", "Tanh", "GELU", "SiLU"),
)
DEPTHS = {"20-layer CNN": 20, "10 residual blocks": 10, "30-layer MLP": 30, "12 attention layers": 12}


@pytest.fixture
def files():
    """The model, and one PyTorch file with an image and what PyTorch made of it."""
    onnx.save(detector(), "detector.onnx")
    tensors = {"images": normal(1, 3, 16, 16)}
    tensors |= ulpine.Session("detector.onnx", on="torch").run(tensors)
    torch.save({name: torch.tensor(value) for name, value in tensors.items()}, "reference.pt")


def test_healthy_backends_agree_with_the_reference_data(files):
    answer = ask(f"check detector.onnx --on {OPENVINO} --on wgpu --inputs reference.pt --expected reference.pt")
    assert answer.code == 0
    for result in answer.json["results"]:
        assert (result["verdict"], result["coverage"]["judged"]) == ("sound", 17)
        assert result["outputs"][0]["expected_max_abs"] < 1e-4


def test_the_layer_that_one_gpu_gets_wrong_is_named_and_the_data_are_not_blamed(files):
    with planting.attributes(lambda attrs: attrs | {"pads": [2, 2, 0, 0]})("MaxPool"):
        report = ulpine.check("detector.onnx", Gpu(), inputs="reference.pt", expected="reference.pt", out="out")
    assert blamed(report) == [("wrong", ["pool"])]
    assert [node.op_type for node in onnx.load(f"{report.findings[0].repro}/model.onnx").graph.node] == ["MaxPool"]


class Refusing(Stepped):
    """Fails, as a runtime would, where a fault has left a later node with operands that do not fit."""

    def run(self, graph, feed, repeat=1):
        try:
            return super().run(graph, feed, repeat)
        except NoReferenceError as error:
            raise BackendError(str(error)) from error


def repeated_flat(compute, operands):
    """Repeats the operand of lower rank from end to end, instead of broadcasting it."""
    wide, narrow = sorted(operands, key=np.ndim, reverse=True)
    return compute([wide, np.resize(narrow, wide.shape)])


def along_the_first_axis(compute, operands):
    return compute([*operands[:3], np.int64([0])])


def to_minus_one(compute, operands):
    data, starts, ends, axes = operands
    return compute([data, starts, np.where(ends == INT64_MAX, -1, ends), axes])


@editing
def channels_last(y):
    return np.moveaxis(y, 1, -1).reshape(y.shape)


@pytest.mark.parametrize(
    ("node", "fault", "words"),
    [
        ("boxes", repeated_flat, "broadcast"),
        ("sides", along_the_first_axis, "wrong shape"),
        ("classes", to_minus_one, "wrong shape"),
        ("silu", channels_last, "channels last"),
    ],
)
def test_each_fault_that_was_met_on_the_way_is_named(node, fault, words):
    report = ulpine.check(detector(), Refusing(faulty(named(node), fault).step))
    assert blamed(report) == [("wrong", [node])]
    assert words in report.findings[0].cause


def test_one_command_replaces_both_programs_and_explains_the_huge_difference():
    answer = ask("doctor --on onnxruntime --only layers,deep")
    assert (answer.code, answer.json["verdict"]) == (0, "sound")
    results = {result["case"]: result for result in answer.json["results"]}
    assert set(LAYERS) <= {case.partition(":")[0] for case in results}
    assert "Conv2d: uniform weights sound" in answer.text

    assert {case: len(results[case]["growth"]["layers"]) for case in DEPTHS} == DEPTHS
    for figure in ("first, last", "total growth", "largest step", "average step"):
        assert answer.text.count(figure) == len(DEPTHS)
    assert results["10 residual blocks"]["growth"]["last"] > 1e8
    assert "It grows because the model's own values grow" in answer.text
    assert answer.text.count("there is no fault") == len(DEPTHS)


def test_a_shader_that_does_not_compile_costs_only_its_own_cases():
    with planting.wgsl("fn main", "fn main main")("Tanh"):
        checkup = ulpine.doctor(Gpu(), only="layers")
    assert alarms(checkup) == {"Tanh": "failed"}
    assert "compile" in unwrapped(checkup.text(details=True))


def test_a_shader_that_does_not_compile_in_the_model_is_traced_to_its_node():
    with planting.wgsl("fn main", "fn main main")("MaxPool"):
        report = ulpine.check(classifier(), Gpu())
    assert blamed(report) == [("undecided", ["max_pool"])]
