"""Damaged input gives a result or a `UsageError`, never another exception. ULPINE_FUZZ=50 tries 50 times as much."""

import io
import json
import os
import random
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from onnx import numpy_helper
from safetensors.numpy import save

import ulpine
from tests.guards import fuzzing
from tests.guards.mutants import damaged, edited, mistyped
from tests.support.graphs import graph, model, normal
from tests.training.support import batches, healthy, trainer
from ulpine.backends.adapters import adapter_for
from ulpine.backends.frames import read_frames, write_frame
from ulpine.backends.spec import parse
from ulpine.errors import UsageError
from ulpine.graph import hub
from ulpine.graph.inputs import make_feed
from ulpine.graph.load import load_model

TESTS = Path(__file__).parents[1]
SCALE = int(os.environ.get("ULPINE_FUZZ", "1"))
X = normal(2, 3)
NEGATE = graph("g (float[n,m] x) => (y) { y = Neg(x) }")


def fuzz(attempt, count):
    """Some attempts must pass and some be refused, or the damage tests nothing."""
    outcomes = Counter()
    for seed in range(count * SCALE):
        try:
            attempt(random.Random(seed))
            outcomes["passed"] += 1
        except UsageError as error:
            assert "; " in str(error), seed  # the cause, then the remedy
            outcomes["refused"] += 1
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert outcomes.keys() == {"passed", "refused"}


def test_backend_specs():
    specs = ["onnxruntime@1.20.1:cuda,optimize=off,a.b=1", "openvino:gpu.1,precision=f32", "wgpu:1,fuse=off,dump=~/d"]
    specs += ["torch:cuda:1,tf32=on", "onnxruntime-web@1.20.1:wasm", "browser", "numpy", "command:sh 'a b' {outputs}"]

    def attempt(rng):
        spec = parse(mistyped(rng.choice(specs), rng))
        adapter_for(spec).remedies()
        assert parse(str(spec)) == spec  # a worker is told its spec as text

    fuzz(attempt, 1000)


def test_shapes():
    fuzz(lambda rng: make_feed(NEGATE, None, {rng.choice(["x", "", "n"]): mistyped("2x3", rng)}), 500)


def test_names_of_axes():
    def attempt(rng):
        proto = model("g (float[a,b] x, int64[a] mask) => (y) { y = Neg(x) }")
        name = mistyped(rng.choice(["2*frames + 1", "past + 1", "batch", "999999999999*n"]), rng)
        proto.graph.input[0].type.tensor_type.shape.dim[1].dim_param = name.encode(errors="ignore")
        make_feed(load_model(proto))

    fuzz(attempt, 500)


def test_hub_addresses(tmp_path, monkeypatch):
    snapshot = tmp_path / "models--owner--name" / "snapshots" / ("a" * 40)
    (snapshot / "onnx").mkdir(parents=True)
    (snapshot / "onnx" / "m.onnx").touch()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))

    def attempt(rng):
        path = hub.download("hf://" + mistyped(f"owner/name@{snapshot.name}/onnx/m.onnx", rng))
        assert path.resolve().is_relative_to(snapshot)

    fuzz(attempt, 500)


def written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def with_a_damaged_member(content, rng):
    """The archive's own checksums stay right."""
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(file, "w") as new:
        for index, name in enumerate(old.namelist()):
            new.writestr(name, old.read(name) if index else damaged(old.read(name), rng))
    return file.getvalue()


@pytest.mark.filterwarnings("ignore")  # NumPy warns of what it finds in a damaged header
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.npy", written(lambda file: np.save(file, X))),
        ("x.npz", written(lambda file: np.savez_compressed(file, x=X))),
        ("x.safetensors", save({"x": X})),
        ("x.pb", numpy_helper.from_array(X, "x").SerializeToString()),
        ("x.pt", (TESTS / "graph/data/tensor.pt").read_bytes()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tensor_files(name, content, tmp_path):
    def attempt(rng):
        damage = with_a_damaged_member if content.startswith(b"PK") and rng.random() < 0.7 else damaged
        (tmp_path / name).unlink(missing_ok=True)
        (tmp_path / name).write_bytes(damage(content, rng))
        assert make_feed(NEGATE, tmp_path / name)[0]["x"].dtype == np.float32

    fuzz(attempt, 300)


def test_a_model_with_weights_large_enough_to_be_skimmed():
    content = model("g (float[1100] x) => (y) { y = Add(x, w) }", w=np.zeros(1100, np.float32)).SerializeToString()
    head, zeros, tail = content.partition(bytes(4400))
    fuzz(
        lambda rng: load_model(rng.choice([damaged(head, rng) + zeros + tail, head + zeros + damaged(tail, rng)])), 500
    )


def test_stored_reports():
    stored = json.loads((TESTS / "report/data/format-1.json").read_bytes())

    def attempt(rng):
        report = ulpine.Report.from_json(json.dumps(edited(stored, rng)))
        assert report.verdict in report.text(nodes=True)
        assert report.verdict in report.to_markdown()
        assert report.verdict in report.to_html()

    fuzz(attempt, 100)


def test_a_stored_report_as_windows_saves_it():
    text = (TESTS / "report/data/format-1.json").read_text(encoding="utf-8")
    clean = ulpine.Report.from_json(text).to_json()
    for encoding in ("utf-8-sig", "utf-16"):
        assert ulpine.Report.from_json(text.replace("\n", "\r\n").encode(encoding)).to_json() == clean


def test_checkpoints(tmp_path):
    path = tmp_path / "run.safetensors"
    trainer(healthy(), checkpoint=path, guard=None).fit(batches(), 2)
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])

    def attempt(rng):
        facts = json.dumps(edited(json.loads(header["__metadata__"]["ulpine"]), rng))
        changed = json.dumps({**header, "__metadata__": {"ulpine": facts}}).encode()
        path.unlink()
        path.write_bytes(
            rng.choice([damaged(content, rng), len(changed).to_bytes(8, "little") + changed + content[end:]])
        )
        assert trainer(healthy(), checkpoint=path, guard=None).step >= 0

    fuzz(attempt, 60)


def test_a_pipe_that_is_cut_anywhere_gives_only_whole_frames():
    frames = [b"", b"a", bytes(300)]
    content = written(lambda pipe: [write_frame(pipe, frame) for frame in frames])
    counts = []
    for length in range(len(content) + 1):
        read = list(read_frames(io.BytesIO(content[:length])))
        assert read == frames[: len(read)]
        counts.append(len(read))
    assert [counts.index(count) for count in (1, 2, 3)] == [8, 17, 325]


def test_mutated_models_through_a_whole_check():
    outcomes = Counter(fuzzing.outcome(fuzzing.mutant(seed)) for seed in range(600 * SCALE))
    assert min(outcomes["refused"], outcomes["sound"], outcomes["undecided"]) > 30
