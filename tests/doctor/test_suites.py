"""The cases themselves, and what they find in real runtimes."""

import json
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest

import ulpine
from tests.support.backends import faulty, named, scaled
from ulpine.checkup.lanes import Lanes
from ulpine.checkup.repros import write_case
from ulpine.checkup.rounds import run_cases
from ulpine.checkup.suites import cases_of
from ulpine.checkup.suites.operators import FAMILIES
from ulpine.checkup.trial import try_case
from ulpine.graph.proto import to_proto
from ulpine.judge.options import Options
from ulpine.judge.results import Finding

ONNXRUNTIME_FAULTS = {
    "padding: Conv SAME_UPPER with a stride above its size": "wrong",
    "large means: GroupNormalization": "imprecise",
    "fused MatMul: Transpose and a vector": "wrong",
    "fused norms: by the fourth moment": "wrong",
    "rewrites: integer (1 / a) · b": "wrong",
    "Bernoulli: with seeds": "wrong",
    "Bernoulli: without seeds": "wrong",
}


@cache
def by_name(suite, seed=0):
    cases = cases_of(suite, seed)
    assert len({case.name for case in cases}) == len(cases)
    return {case.name: case for case in cases}


def run_script(folder):
    return subprocess.run([sys.executable, Path(folder, "repro.py")], capture_output=True, text=True)


def test_a_seed_changes_the_values_and_not_the_shapes():
    first, second = by_name("operators", 0), by_name("operators", 1)
    assert list(first) == list(second)
    changed = 0
    for name, case in first.items():
        pairs = list(zip(case.piece.operands.values(), second[name].piece.operands.values(), strict=True))
        assert all((a.shape, a.dtype) == (b.shape, b.dtype) for a, b in pairs), name
        changed += any(a.tobytes() != b.tobytes() for a, b in pairs)
    assert changed > 0.8 * len(first)


@pytest.mark.parametrize("family", FAMILIES, ids=lambda f: f.__name__)
def test_the_aimed_cases_are_valid_models(family):
    for case in family(np.random.default_rng(0)):
        model = onnx.shape_inference.infer_shapes(to_proto(case.piece.graph), check_type=True, strict_mode=True)
        assert all(output.type.tensor_type.elem_type for output in model.graph.output), case.name


def test_onnxruntime_raises_no_alarm_but_for_its_real_faults(real):
    """A later release may mend any of these."""
    checkup = ulpine.doctor(real("onnxruntime"), only=["layers", "operators", "random"])
    alarms = {outcome.case: outcome.status for outcome in checkup.outcomes if outcome.faults}
    assert alarms.items() <= ONNXRUNTIME_FAULTS.items()
    assert sum(outcome.status == "sound" for outcome in checkup.outcomes) > 750
    assert len(checkup.text().splitlines()) <= 40


def test_the_real_faults_of_one_release_of_onnxruntime_are_found(real):
    cases = {(s, n): case for s in ("operators", "random") for n, case in by_name(s).items() if n in ONNXRUNTIME_FAULTS}
    outcomes = {one.case: one for one in run_cases(cases, Lanes([real("onnxruntime@1.32.0")]), Options(), 60)}
    assert {name: outcome.status for name, outcome in outcomes.items()} == ONNXRUNTIME_FAULTS
    (fusion,) = outcomes["fused MatMul: Transpose and a vector"].faults
    assert [place.op for place in fusion.places] == ["Transpose", "MatMul"]
    assert "optimize=basic" in fusion.workaround


def test_openvinos_faults_and_its_crash_show_in_their_repros(real, tmp_path):
    expected = {
        "empty tensors: Gather": "crashed",
        "slices and indices: ReduceL1 over no axes": "wrong",
        "Det: case 1": "unsupported",
        "broadcasts: Sub from a scalar": "sound",
    }
    cases = {("operators", name): by_name("operators")[name] for name in expected}
    outcomes = run_cases(cases, Lanes([real("openvino,precision=f32")]), Options(out=tmp_path), 60)
    assert {outcome.case: outcome.status for outcome in outcomes} == expected
    crash, wrong = (run_script(finding.repro) for outcome in outcomes for finding in outcome.faults)
    assert crash.returncode not in (0, 1)
    assert (wrong.returncode, "elements are wrong" in wrong.stdout) == (1, True)


@pytest.mark.parametrize(("name", "code"), [("Bernoulli: with seeds", 1), ("RandomNormal: with seeds", 0)])
def test_the_repro_of_a_distribution_tests_the_distribution(real, tmp_path, name, code):
    backend, finding = real("onnxruntime"), Finding("wrong", "distribution", (), "a cause")
    folder = write_case(tmp_path, by_name("random")[name], finding, backend, backend.identity())
    script = run_script(folder)
    assert (script.returncode, "FAIL" in script.stdout, "pass" in script.stdout) == (code, bool(code), True)
    facts = {"format": 1, "backend": "onnxruntime", "verdict": "wrong", "nodes": [], "cause": "a cause"}
    assert json.loads((folder / "repro.json").read_bytes()) == facts


def test_a_repro_that_cannot_be_finished_leaves_no_folder(real, tmp_path, monkeypatch):
    backend, finding = real("onnxruntime"), Finding("wrong", "distribution", (), "a cause")
    monkeypatch.setattr("ulpine.checkup.repros.write_npz", lambda path, tensors: (path / "missing").touch())
    with pytest.raises(OSError, match="missing"):
        write_case(tmp_path, by_name("random")["Bernoulli: with seeds"], finding, backend, backend.identity())
    assert not any(tmp_path.iterdir())


def test_the_residual_stack_differs_hugely_and_is_sound(real):
    outcome = try_case("deep", by_name("deep")["10 residual blocks"], real("openvino,precision=f32"), Options())
    growth = outcome.growth
    assert outcome.status == "sound"
    assert len(growth.layers) == 10
    assert growth.last > 1e7
    assert growth.layers[-1].relative < 1e-4
    assert 20 < growth.average < 45
    assert growth.total == pytest.approx(growth.last / growth.first)
    assert growth.last == pytest.approx(outcome.result.outputs[0].max_abs, rel=0.5)
    assert "the model's own values grow" in growth.statement
    assert "no fault" in growth.statement


def test_growth_from_a_fault_is_told_apart():
    outcome = try_case("deep", by_name("deep")["30-layer MLP"], faulty(named("MatMul_7"), scaled), Options(repeat=1))
    assert outcome.status == "wrong"
    assert outcome.growth.largest_step_at == "layer_7"
    assert [layer.name for layer in outcome.growth.layers if layer.status != "sound"] == ["layer_7"]
    assert "a fault at MatMul_7 (MatMul) in layer_7" in outcome.growth.statement
