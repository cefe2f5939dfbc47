import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper

import ulpine
from tests.support.graphs import model, normal
from tests.training.support import IMAGES, LABELS, assert_same_weights, batches, convnet, healthy, linear, trainer
from ulpine import UsageError
from ulpine.backends import wire
from ulpine.graph.evaluate import evaluate
from ulpine.graph.load import load_model
from ulpine.graph.model import Port
from ulpine.training import SGD, AdamW, Batches, Trainer, packing
from ulpine.training.guard import Sentry
from ulpine.training.step import make_step


@pytest.mark.parametrize("optimiser", [SGD(0.1, 0.8, 0.05), AdamW(0.05, (0.8, 0.9), 1e-3, 0.1)])
def test_steps_follow_the_textbook(optimiser):
    subject = trainer("onnxruntime", optimiser=optimiser, guard=None)
    weights = {name: array.astype(np.float64) for name, array in subject.weights.items()}
    first, second = dict.fromkeys(weights, 0), dict.fromkeys(weights, 0)
    losses = subject.fit(batches(), 6)
    for step in range(1, 7):
        images, labels = batches()(step)
        x = images.reshape(8, 16)
        chances = np.exp(x @ weights["weight"] + weights["bias"])
        chances /= chances.sum(1, keepdims=True)
        assert losses[step - 1] == pytest.approx(-np.log(chances[range(8), labels]).mean(), rel=1e-5)
        pull = (chances - np.eye(3)[labels]) / 8
        for name, g in {"weight": x.T @ pull, "bias": pull.sum(0)}.items():
            if isinstance(optimiser, SGD):
                first[name] = 0.8 * first[name] + g + 0.05 * weights[name]
                weights[name] -= 0.1 * first[name]
            else:
                first[name], second[name] = 0.8 * first[name] + 0.2 * g, 0.9 * second[name] + 0.1 * g * g
                move = first[name] / (1 - 0.8**step) / (np.sqrt(second[name] / (1 - 0.9**step)) + 1e-3)
                weights[name] -= 0.05 * (move + 0.1 * weights[name])
    for name, array in subject.weights.items():
        np.testing.assert_allclose(array, weights[name], atol=1e-5)


def test_a_guarded_run_learns_and_exports_what_it_predicts(tmp_path):
    with trainer("onnxruntime", convnet) as subject:
        subject.fit(batches(), 150)
        subject.export(tmp_path / "model.onnx")
    scores = ulpine.Session(tmp_path / "model.onnx", "onnxruntime").run({"image": IMAGES})["scores"]
    np.testing.assert_allclose(scores, subject.predict(IMAGES)["scores"], atol=1e-5)
    assert np.mean(scores.argmax(1) == LABELS) > 0.9
    assert subject.audits == 2


def test_a_state_of_many_packs_is_trained_and_audited_alike(monkeypatch):
    whole = trainer("onnxruntime", convnet, guard=None)
    monkeypatch.setattr(packing, "_LONGEST", 40)
    monkeypatch.setattr(wire, "_INLINE_BYTES", 0)  # as for a large model, the audit's arrays travel in a file
    with trainer("onnxruntime", convnet) as parted:
        monkeypatch.setattr(Sentry, "audit_here", None)  # which would hide a failure of the auditor
        np.testing.assert_allclose(parted.fit(batches(), 5), whole.fit(batches(), 5), rtol=1e-5)
    assert len(parted._step.parameters) > len(whole._step.parameters)
    assert parted.audits == 2


@pytest.mark.parametrize("form", ["message", "bytes", "file"])
def test_the_export_keeps_the_metadata(tmp_path, form):
    source = linear()
    source.doc_string, source.model_version, source.producer_name = "Tells digits.", 7, "a tool"
    onnx.helper.set_model_props(source, {"names": "zero, one, two"})
    onnx.save(source, tmp_path / "source.onnx")
    given = {"message": source, "bytes": source.SerializeToString(), "file": tmp_path / "source.onnx"}[form]
    Trainer(given, on="numpy", guard=None).export(tmp_path / "trained.onnx")
    assert onnx.load(tmp_path / "trained.onnx") == source


@pytest.mark.parametrize("on", ["wgpu", "openvino:cpu,precision=f32"])
def test_backends_train_alike(on):
    """With the same dropout masks, and on wgpu with more steps than one round holds."""
    losses = [trainer(spec, convnet, SGD(), guard=None).fit(batches(), 150) for spec in (on, "onnxruntime")]
    np.testing.assert_allclose(*losses, rtol=2e-3)


def test_batches_may_change_their_size_on_wgpu():
    data = [(IMAGES[:size], LABELS[:size]) for size in (8, 8, 3, 8, 3, 3, 8)]
    losses = [trainer(spec, optimiser=SGD(), guard=None).fit(data) for spec in ("wgpu", "onnxruntime")]
    np.testing.assert_allclose(*losses, rtol=1e-5)


@pytest.mark.parametrize("on", ["wgpu", "onnxruntime"])
def test_a_resumed_run_is_the_unbroken_one(on, tmp_path):
    def start(name):
        return trainer(on, convnet, SGD(), checkpoint=tmp_path / name, guard=None, seed=3)

    whole = start("whole")
    losses = whole.fit(batches(), 20)
    start("parts").fit(batches(), 7)
    resumed = start("parts")
    assert resumed.step == 7
    assert resumed.fit(batches(), 20) == losses[7:]
    assert_same_weights(resumed.weights, whole.weights)


KILLED = """
import os, sys
from tests.training.support import batches, trainer

def die(descriptor):
    os.ftruncate(descriptor, 100)
    os._exit(9)

subject = trainer("numpy", checkpoint=sys.argv[1], guard=None)
os.fsync = die
subject.fit(batches(), 8)
"""


def test_dying_in_the_middle_of_a_save_loses_nothing(tmp_path, request):
    path = tmp_path / "run.safetensors"
    trainer("numpy", checkpoint=path, guard=None).fit(batches(), 4)
    before = path.read_bytes()
    assert (
        subprocess.run([sys.executable, "-c", KILLED, path], cwd=request.config.rootpath, check=False).returncode == 9
    )
    assert path.read_bytes() == before
    assert trainer("numpy", checkpoint=path, guard=None).step == 4


def halved():
    network = linear()
    network.graph.node[-1].attribute.append(helper.make_attribute("alpha", 0.5))
    return network


def test_a_mask_of_infinities_is_no_parameter():
    text = "g (float[n,2] x) => (float[n,2] y) { m = Mul(x, w) s = Add(m, mask) y = Softmax(s) }"
    network = model(text, w=np.ones(2, "f"), mask=np.float32([0, -np.inf]))
    assert list(Trainer(network, "mse", on="numpy", guard=None).weights) == ["w"]
    with pytest.raises(UsageError, match="infinity in 'mask'"):
        Trainer(network, "mse", on="numpy", guard=None, parameters=["mask"])


def test_a_checkpoint_that_does_not_fit_is_refused_and_left_alone(tmp_path):
    path = tmp_path / "run.safetensors"
    trainer(healthy(), checkpoint=path, guard=None).fit(batches(), 2)
    whole = path.read_bytes()
    for options, content, words in [
        ({"optimiser": SGD()}, whole, "another model or optimiser"),
        ({"network": convnet}, whole, "another model or optimiser"),
        ({"network": halved}, whole, "nodes or frozen weights differ"),
        ({"seed": 1}, whole, "seed 0, not 1"),
        ({}, whole[:-9], "cannot be read"),
        ({}, whole[:-1] + bytes([whole[-1] ^ 1]), "checksum"),
        ({}, whole.replace(b'"ulpine"', b'"others"'), "not a checkpoint of Ulpine's"),
    ]:
        path.write_bytes(content)
        with pytest.raises(UsageError, match=words):
            trainer(healthy(), checkpoint=path, **options)
        assert path.read_bytes() == content


def labelled():
    return model(
        """g (float[n,1,4,4] image) => (float[n,3] scores, string[n] name) {
            flat = Flatten(image)
            scores = MatMul(flat, weight)
            best = ArgMax<axis=1, keepdims=0>(scores)
            name = Gather(names, best)
        }""",
        weight=normal(16, 3),
        names=np.array(["cat", "dog", "emu"], object),
    )


@pytest.mark.parametrize("options", [{"network": labelled}, {"seed": np.int64(3)}], ids=["strings", "NumPy seed"])
def test_a_checkpoint_is_written_and_taken_up_again(tmp_path, options):
    first = trainer("numpy", checkpoint=tmp_path / "run.safetensors", guard=None, **options)
    first.fit(batches(), 2)
    assert trainer("numpy", checkpoint=tmp_path / "run.safetensors", guard=None, **options).step == 2


def test_batch_norm_keeps_running_statistics():
    text = """g (float[n,3,2] x) => (float[n,3,2] y, float[3] new_mean) {
        variance = Identity(scale)
        y, new_mean, new_variance = BatchNormalization<training_mode=1, momentum=0.75>(x, scale, zero, zero, variance)
    }"""
    x = normal(5, 3, 2) + 2
    subject = Trainer(model(text, scale=np.ones(3, "f"), zero=np.zeros(3, "f")), "mse", on="numpy", guard=None)
    subject.fit([(x, x)])
    np.testing.assert_allclose(subject.weights["y/running_mean"], 0.25 * x.mean((0, 2)), rtol=1e-5)
    np.testing.assert_allclose(subject.weights["variance"], 0.75 + 0.25 * x.var((0, 2)), rtol=1e-5)


def test_dropout_masks_are_fair_unrelated_and_repeatable():
    text = "g (float[50,200] x) => (float[50,200] y) { m = Mul(x, w) y = Dropout(m, ratio) }"
    step = make_step(load_model(model(text, w=np.ones(1, "f"), ratio=np.float32(0.3))), "y", SGD(), None, 0, "numpy")
    graph = replace(step.graph, outputs=(Port("y"),))

    def mask(number):
        y = evaluate(graph, step.feed(number, {"x": np.ones((50, 200), "f")}) | step.first_state())["y"].ravel()
        np.testing.assert_allclose(y[y != 0], 1 / 0.7, rtol=1e-6)
        return y != 0

    masks = np.array([mask(number) for number in range(1, 11)])
    np.testing.assert_array_equal(masks[0], mask(1))
    np.testing.assert_allclose(masks.mean(1), 0.7, atol=0.03)
    for other in (np.roll(masks, 1, 0), *(np.roll(masks, lag, 1) for lag in (1, 64, 128, 200))):
        assert abs(np.corrcoef(masks.ravel(), other.ravel())[0, 1]) < 0.02


@pytest.mark.parametrize("loss", ["mse", "binary-cross-entropy"])
def test_other_losses(loss):
    subject, targets = trainer("numpy", guard=None, loss=loss, parameters=["bias"]), np.eye(3)[LABELS]
    y, weight = subject.predict(IMAGES)["scores"], subject.weights.get("weight")
    errors = (y - targets) ** 2 if loss == "mse" else np.logaddexp(0, y) - y * targets
    first, second = subject.fit([{"image": IMAGES, "target": targets}] * 2)
    assert second < first == pytest.approx(errors.mean(), rel=1e-5)
    assert weight is None  # it is frozen


@pytest.mark.parametrize(
    ("batch", "words"),
    [
        ((IMAGES,), "an array for each of 'image', 'target'"),
        ({"image": IMAGES, "label": LABELS}, "an array for each of"),
        ((IMAGES[:, 0], LABELS), r"shape \[96, 4, 4\] for 'image'"),
        ((IMAGES, LABELS + 1), "label outside 0 to 2"),
        ((IMAGES, LABELS / 2), "float64 for 'target'"),
        ((IMAGES[:0], LABELS[:0]), "shape"),
    ],
)
def test_bad_batches(batch, words):
    with pytest.raises(UsageError, match=words):
        trainer("numpy", guard=None).fit([batch])


def test_a_state_under_audit_is_saved_when_progress_raises(tmp_path):
    def stop(step, loss):
        if step == 3:
            raise TimeoutError

    path = tmp_path / "run.safetensors"
    with trainer("numpy", checkpoint=path) as subject, pytest.raises(TimeoutError):
        subject.fit(batches(), 9, save_every=3, progress=stop)
    assert trainer("numpy", checkpoint=path, guard=None).step == 3


def test_the_steps_before_a_bad_batch_are_kept():
    subject = trainer(healthy())
    with pytest.raises(UsageError, match="batch of step 4"):
        subject.fit([*map(batches(), (1, 2, 3)), (IMAGES, LABELS + 1), batches()(5)])
    assert subject.step == 3


@pytest.mark.parametrize(
    ("act", "words"),
    [
        (lambda: trainer("numpy", guard=None, loss="hinge"), "not a loss"),
        (lambda: trainer("numpy", guard=None, parameters=["wieght"]), "no weight called 'wieght'"),
        (lambda: trainer("numpy", guard=None).fit(batches()), "how many `steps`"),
        (lambda: trainer("numpy", guard=None, parameters="wieght"), "called 'wieght'; choose from 'weight', 'bias'"),
        (lambda: trainer("numpy", guard=None).fit(batches(), 2.5), "whole number"),
        (lambda: trainer("numpy", guard=None).fit((IMAGES, LABELS)), "pass Batches"),
        (lambda: trainer("numpy", optimiser="adam"), "not an optimiser"),
        (lambda: trainer("numpy", guard=True), "not a guard"),
        (lambda: AdamW(-1), "learning rate"),
        (lambda: Batches(IMAGES, LABELS[1:], size=4), "rows"),
    ],
)
def test_bad_usage(act, words):
    with pytest.raises(UsageError, match=words):
        act()


def test_neither_checkpoint_nor_export_replaces_the_model(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(linear().SerializeToString())
    with pytest.raises(UsageError, match="files to read"):
        Trainer(path, on="numpy", guard=None, checkpoint=path)
    with pytest.raises(UsageError, match="files to read"):
        Trainer(path, on="numpy", guard=None).export(path)
