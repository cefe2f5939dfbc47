"""Someone writes a script that compares a CPU with a GPU on three vision transformers.

It prints ranges, differences, the correlation, top-5 lists, counts of NaN, and whether further runs agree. To find the
node that first makes a NaN, or to see a node's operands, they need a debug build.
"""

import itertools

import numpy as np
import onnx
import pytest

import ulpine
from tests.stories.models import ATTENTIONS, transformer
from tests.stories.support import ask, blamed, unwrapped
from tests.support.backends import editing, faulty, named

IMAGE = np.random.default_rng(0).random((1, 3, 16, 16), np.float32)


@pytest.mark.parametrize("name", ATTENTIONS)
def test_one_command_prints_all_that_the_script_did(name):
    onnx.save(transformer(name), "model.onnx")
    np.save("image.npy", IMAGE)
    answer = ask("check model.onnx --on onnxruntime --on wgpu --inputs image.npy --repeat 4")
    assert answer.code == 0

    logits = ulpine.Session("model.onnx", on="onnxruntime").run({"image": IMAGE})["logits"][0]
    top = np.argsort(-logits)[:5].tolist()
    for result in answer.json["results"]:
        (output,) = result["outputs"]
        assert (output["low"], output["high"]) == pytest.approx((logits.min(), logits.max()), abs=1e-5)
        assert (output["nan"], output["infinite"], output["finite"]) == (0, 0, 20)
        assert output["max_abs"] < 1e-5
        assert output["correlation"] == pytest.approx(1)
        assert output["top5"] == output["top5_exact"] == top
    assert "range NaN/inf/finite max abs max rel corr top-1 top-5" in answer.text
    assert "Top 5 " + " ".join(map(str, top)) in answer.text
    assert "4 runs are bit-identical" in answer.text


def test_a_fault_far_below_the_scripts_limit_is_found():
    report = ulpine.check(transformer("botnet"), faulty(named("bias"), editing(lambda y: np.roll(y, 1, -1) / 50 + y)))
    assert report.results[0].outputs[0].max_abs < 0.01
    assert blamed(report) == [("wrong", ["bias"])]


def test_both_top_five_lists_are_shown_when_they_differ():
    report = ulpine.check(transformer("cait"), faulty(named("gelu"), editing(np.negative)), inputs={"image": IMAGE})
    (output,) = report.results[0].outputs
    assert output.top5 != output.top5_exact
    for classes in (output.top5, output.top5_exact):
        assert " ".join(map(str, classes)) in unwrapped(str(report))


def test_a_node_that_changes_between_runs_is_named():
    runs = itertools.count()
    racing = editing(lambda y: y * np.float32(1 + next(runs) % 2 / 100))
    report = ulpine.check(transformer("cait"), faulty(named("talked"), racing), repeat=4)
    assert {tuple(nodes) for _, nodes in blamed(report)} == {("talked",)}
    assert "bit-identical" not in str(report)


def test_the_first_node_that_makes_a_nan_is_named_and_none_that_inherits_it():
    @editing
    def one_nan(y):
        y.flat[-1] = np.nan

    report = ulpine.check(transformer("cait"), faulty(named("attention"), one_nan), inputs={"image": IMAGE})
    assert blamed(report) == [("wrong", ["attention"])]
    assert "NaN" in report.findings[0].cause
    assert report.results[0].outputs[0].nan == 20


def test_a_nan_of_the_models_own_is_traced_and_that_nodes_operands_are_shown():
    onnx.save(transformer("xcit"), "model.onnx")
    np.save("black.npy", np.zeros_like(IMAGE))
    answer = ask("check model.onnx --on onnxruntime --inputs black.npy --show q_unit")
    assert "model-fault at q_unit (Div" in answer.text
    shown = answer.text.partition("Node q_unit on onnxruntime")[2]
    assert "q_length float32[1, 2, 1, 4]" in shown
    assert "128 NaN" in shown
