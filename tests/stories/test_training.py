"""Training on an integrated GPU loses its accuracy near step 90, and saves a model of filler values.

The maintainer has no such GPU, and asks for the operator tests: of their seven failures, two are harmless. Another user
cannot tell whether the GPU is used at all.
"""

import numpy as np
import pytest
from safetensors.numpy import save_file

import ulpine
from tests.stories.support import ask
from tests.support.backends import Stepped
from tests.training.support import BIAS_SUM, IMAGES, LABELS, Failing, batches, linear, step_as_rate
from ulpine.graph.evaluate import declared_step
from ulpine.training import SGD, Alarm, Trainer

TILE = 16
WORKGROUP = 256


def training_on(backend):
    return Trainer(linear(), "cross-entropy", SGD(step_as_rate), on=backend, checkpoint="run.safetensors")


def test_training_stops_at_the_step_that_went_wrong_and_keeps_a_model_that_works():
    with training_on(Failing(lambda step: step >= 90, factor=1e4)) as trainer, pytest.raises(Alarm) as caught:
        trainer.fit(batches(), 200, save_every=40)
    alarm = caught.value
    assert (alarm.blame, alarm.step, alarm.kept) == ("backend", 90, 80)
    assert "the bias gradient of node scores" in str(alarm)
    assert [place.label for place in alarm.findings[0].places] == [BIAS_SUM]
    assert alarm.repro in str(alarm)

    assert ask("inspect run.safetensors").code == 0
    with training_on("onnxruntime") as elsewhere:
        assert elsewhere.step == 80
        assert np.mean(elsewhere.predict(IMAGES)["scores"].argmax(1) == LABELS) > 0.9


def test_a_model_that_was_saved_full_of_filler_is_told_from_its_file():
    ruined = np.random.default_rng(0).standard_normal((10, 64), np.float32)
    ruined[2:] = 0.0123
    save_file({"linear.weight": ruined, "linear.bias": ruined[0, :10].copy()}, "ruined.safetensors")
    answer = ask("inspect ruined.safetensors")
    assert answer.code == 1
    assert [(p["tensor"], p["kind"]) for p in answer.json["weights"]["problems"]] == [("linear.weight", "filler")]


def integrated_gpu(call, graph):
    """Has the story's three faults, and its harmless quirk: a Div that is one step short of 1."""
    results = declared_step(call)
    (y, dtype), op = results[0], call.node.op
    if op not in ("MatMul", "ReduceSum", "RandomNormal", "Div") or dtype != np.float32:
        return results
    y = np.array(y)
    if op == "MatMul" and y.ndim == 2 and y.shape[1] > TILE:
        y[:, y.shape[1] // TILE * TILE :] = 0
    elif op == "ReduceSum" and call.values[0].size > WORKGROUP * max(y.size, 1):
        y *= 0.75
    elif op == "RandomNormal":
        y -= 1.1
    elif op == "Div":
        y = np.nextafter(y, np.float32(0))
    return [(np.asarray(y), dtype)]


def test_the_operator_tests_show_the_real_faults_and_not_the_harmless_ones():
    checkup = ulpine.doctor(Stepped(integrated_gpu), only="MatMul,ReduceSum,RandomNormal,Div")
    assert checkup.exit_code == 1
    accused = {place.op for finding in checkup.findings for place in finding.places}
    assert accused == {"MatMul", "ReduceSum", "RandomNormal"}
    assert "sound" in {outcome.status for outcome in checkup.outcomes if outcome.group == "Div"}
    for words in ("the partial last tile of 16", "a constant factor of 0.75", ", not 10 ±"):
        assert words in checkup.paste()


def test_the_user_is_told_which_device_runs_and_that_it_is_no_gpu():
    with training_on("wgpu") as trainer:
        identity = trainer.identity
    answer = ask("doctor --on wgpu --only devices")
    assert identity.device in answer.text
    assert ("runs on a software renderer" in answer.text) == identity.software
