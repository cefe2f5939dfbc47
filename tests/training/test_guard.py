"""A sum goes wrong at step 90. And the other ways in which a run is ruined, or only seems to be."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.training.support import (
    BIAS_SUM,
    IMAGES,
    LABELS,
    Failing,
    assert_same_weights,
    batches,
    convnet,
    healthy,
    step_as_rate,
    trainer,
)
from ulpine.engine.ir import build
from ulpine.engine.lowering import rules
from ulpine.training import SGD, Alarm, Guard

TIMED = SGD(step_as_rate)


def alarm_of(subject, data, steps=None, **options):
    with subject, pytest.raises(Alarm) as caught:
        subject.fit(data, steps, **options)
    assert subject.step == caught.value.kept < caught.value.step
    return caught.value


def test_a_sum_that_is_a_fifth_off_from_step_90(tmp_path):
    kept, wanted = tmp_path / "kept.safetensors", tmp_path / "healthy.safetensors"
    faulty = trainer(Failing(lambda step: step >= 90), optimiser=TIMED, checkpoint=kept, out=tmp_path / "out")
    alarm = alarm_of(faulty, batches(), 200, save_every=40)
    assert (alarm.blame, alarm.step, alarm.nodes, alarm.kept) == ("backend", 90, ["scores"], 80)
    assert "the bias gradient of node scores" in str(alarm)
    assert alarm.findings[0].places[0].label == BIAS_SUM
    assert {"model.onnx", "inputs.npz", "repro.py"} <= {path.name for path in Path(alarm.repro).iterdir()}
    trainer(healthy(), optimiser=TIMED, checkpoint=wanted, guard=None).fit(batches(), 80)
    assert_same_weights(load_file(kept), load_file(wanted))


def test_a_device_that_goes_bad_for_good_is_dated_all_the_same():
    seen = set()
    backend = Failing(lambda step: seen.add(step) or 12 in seen)
    alarm = alarm_of(trainer(backend, optimiser=TIMED), batches(), 20)
    assert (alarm.blame, alarm.step, alarm.nodes) == ("backend", 12, ["scores"])


def test_a_fault_that_has_passed_is_not_taken_for_a_high_rate():
    backend = Failing(lambda step: step == 6, "scores/grad_weight/Gemm", 1e4)
    alarm = alarm_of(trainer(backend, optimiser=TIMED), iter(map(batches(), range(1, 30))))
    assert (alarm.blame, alarm.step, alarm.nodes) == ("backend", 6, ["scores"])


def test_a_fault_that_does_not_repeat_is_the_backends(tmp_path):
    chances = [7]
    backend = Failing(lambda step: step in chances and bool(chances.pop()), factor=np.nan)
    alarm = alarm_of(trainer(backend, optimiser=TIMED, out=tmp_path), batches(), 20)
    assert (alarm.blame, alarm.step, alarm.nodes) == ("backend", 7, ["scores"])
    assert "comes and goes" in alarm.cause
    assert (Path(alarm.repro) / "inputs.npz").exists()


def test_a_fault_in_the_first_step_leaves_no_checkpoint(tmp_path):
    path = tmp_path / "run.safetensors"
    alarm = alarm_of(trainer(Failing(lambda step: True), optimiser=TIMED, checkpoint=path), batches(), 50)
    assert (alarm.step, alarm.kept) == (1, 0)
    assert not path.exists()


def test_a_fault_of_this_process_alone_is_found_on_wgpu(monkeypatch):
    """The auditor's process has a healthy engine, and learns of the fault only from the results that training got."""
    right = rules()["", "ReduceSum"]

    def wrong(op):
        return build.pointwise(lambda total: total * 1.2, right(op)) if op.node.label == BIAS_SUM else right(op)

    monkeypatch.setitem(rules(), ("", "ReduceSum"), wrong)
    alarm = alarm_of(trainer("wgpu", optimiser=SGD()), batches(), 1)
    assert (alarm.blame, alarm.step, alarm.nodes) == ("backend", 1, ["scores"])


@pytest.mark.parametrize("rate", [300.0, 1e38])
@pytest.mark.parametrize("last", [10, 20])
def test_a_rate_that_is_too_high_is_the_trainings_fault(rate, last, tmp_path):
    optimiser = SGD(lambda step: 0.01 if step < 10 else rate)
    subject = trainer(healthy(), convnet, optimiser, checkpoint=tmp_path / "run.safetensors", out=tmp_path)
    alarm = alarm_of(subject, batches(), last, save_every=5)
    assert (alarm.blame, alarm.step, alarm.kept) == ("training", 10, 5)
    assert "learning rate" in alarm.cause
    assert alarm.nodes
    assert (Path(alarm.repro) / "model.onnx").exists()


def regression(rate, outlier=0):
    """A trainer, whose rate is given as a share of the highest stable one, and its data."""
    x = np.column_stack([IMAGES.reshape(96, 16), np.ones(96)])
    stable = 2 / np.linalg.eigvalsh(2 * x.T @ x / 96 / 3)[-1]
    subject = trainer(healthy(), optimiser=SGD(lambda step: rate(step) * stable, momentum=0), loss="mse")
    return subject, lambda step: (IMAGES, np.eye(3)[LABELS] + 300 * (step == outlier))


def test_a_gradual_ruin_is_not_saved():
    subject, data = regression(lambda step: 0.3 if step <= 20 else 1.05)
    first = subject.fit(data, 20)[0]
    assert alarm_of(subject, data, 250, save_every=20).blame == "training"
    assert np.mean((subject.predict(IMAGES)["scores"] - np.eye(3)[LABELS]) ** 2) < first


def test_an_outlier_does_not_put_the_guard_to_sleep():
    subject, data = regression(lambda step: {15: 0, 25: 300}.get(step, 0.3), outlier=15)
    alarm = alarm_of(subject, data, 25)
    assert (alarm.blame, alarm.step) == ("training", 25)


def test_nan_in_a_batch_is_the_datas_fault():
    data = [(IMAGES[:8] * (np.nan if step == 4 else 1), LABELS[:8]) for step in range(1, 9)]
    alarm = alarm_of(trainer(healthy()), data)
    assert (alarm.blame, alarm.step) == ("data", 4)


@pytest.mark.parametrize("last", [30, 35])
def test_one_hard_batch_is_no_alarm(last):
    def data(step):
        images, labels = batches()(step)
        return (images * 5, (labels + 1) % 3) if step == 30 else (images, labels)

    losses = trainer(healthy()).fit(data, last)
    assert losses[29] > 10 * losses[28]


def test_data_that_changes_is_no_alarm():
    def data(step):
        images, labels = batches()(step)
        return images, (labels + (step >= 30)) % 3

    losses = trainer(healthy()).fit(data, 40)
    assert min(losses[29:34]) > 4 * losses[28]


def test_samples_are_audited():
    subject = trainer(healthy(), guard=Guard(audit_every=4))
    subject.fit(batches(), 10)
    assert subject.audits == 4  # steps 1, 4, 8 and 10


def test_even_without_the_guard_nan_is_not_saved(tmp_path):
    path = tmp_path / "run.safetensors"
    subject = trainer(healthy(), optimiser=SGD(lambda step: 0.01 if step < 3 else 3e38), guard=None, checkpoint=path)
    assert alarm_of(subject, batches(), 10, save_every=2).kept == 2
    assert all(np.isfinite(array).all() for array in load_file(path).values())
