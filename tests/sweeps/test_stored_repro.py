"""data/repro-1 is a repro by Ulpine 0.1.0, without its script, and must never be written again."""

import json
import shutil
from pathlib import Path

import numpy as np

import ulpine
from tests.support.backends import faulty, named, scaled
from ulpine.sweeps.models import find_models

SAMPLE = Path(__file__).parent / "data" / "repro-1"


def test_a_sweep_knows_a_stored_repro(tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "repro")
    assert find_models([str(tmp_path)]) == {str(folder / "model.onnx"): folder / "inputs.npz"}
    (tmp_path / "mine.onnx").touch()
    assert list(find_models([str(tmp_path)])) == [str(tmp_path / "mine.onnx")]


def test_a_stored_repro_can_be_checked_and_a_new_one_has_all_that_it_has(tmp_path):
    files = {"model": SAMPLE / "model.onnx", "inputs": SAMPLE / "inputs.npz"}
    assert ulpine.check(on="numpy", expected=SAMPLE / "expected.npz", **files).verdict == "sound"

    (finding,) = ulpine.check(on=faulty(named("y"), scaled), out=tmp_path, **files).findings
    new = Path(finding.repro)
    assert {file.name for file in new.iterdir()} >= {"repro.py", *(file.name for file in SAMPLE.iterdir())}
    before, now = (json.loads((folder / "repro.json").read_bytes()) for folder in (SAMPLE, new))
    assert now["format"] == before["format"]
    assert {key: type(now[key]) for key in before} == {key: type(value) for key, value in before.items()}
    for name in ("expected.npz", "allowance.npz"):
        with np.load(SAMPLE / name) as old, np.load(new / name) as fresh:
            assert (fresh.files, fresh["y"].dtype) == (old.files, old["y"].dtype)
