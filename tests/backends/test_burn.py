"""Burn. The tests that build it are run by `make test-burn`."""

from pathlib import Path

import numpy as np
import onnx.parser
import pytest

import ulpine
from ulpine.errors import UsageError

EVERY_KIND = """<ir_version: 9, opset_import: ["": 18]>
kinds (float[1, 3, 4, 4] x, int64[2] i, float s, bool[2] b) => (float[1, 2, 4, 2] y, int64[4] shape, float r, bool[2] n)
<float[2, 3, 1, 1] w = {1, 2, 3, 4, 5, 6}>
{ c = Conv(x, w)  y = Gather<axis = 3>(c, i)  shape = Shape(c)  r = Neg(s)  n = Not(b) }"""
SHARED_TRANSPOSE = """<ir_version: 9, opset_import: ["": 18]>
shared (float[8, 12] x) => (float[12, 8] y) { t = Transpose<perm = [1, 0]>(x)  a = Abs(t)  y = Add(a, t) }"""


@pytest.mark.parametrize(
    ("spec", "message"),
    [("burn:tpu", "no backend 'tpu'"), ("burn@0.17.1", "from 0.21.0 on"), ("burn,fast=1", "no option 'fast'")],
)
def test_a_bad_spec_is_refused(spec, message):
    with pytest.raises(UsageError, match=message):
        ulpine.check(onnx.parser.parse_model(EVERY_KIND), spec)


def test_a_missing_cargo_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    with pytest.raises(UsageError, match="cargo, which is not installed"):
        ulpine.check(onnx.parser.parse_model(EVERY_KIND), "burn")


@pytest.mark.burn
@pytest.mark.parametrize("spec", ["burn", "burn@0.21.0"])
def test_tensors_shapes_and_scalars_pass_through(spec):
    (result,) = ulpine.check(onnx.parser.parse_model(EVERY_KIND), spec, inputs={"i": np.array([3, 1])}).results
    assert (result.verdict, result.judged) == ("sound", 5)


@pytest.mark.burn
def test_a_reported_fault_is_traced_to_its_node():
    """Issue 5552 of Burn."""
    report = ulpine.check(onnx.parser.parse_model(SHARED_TRANSPOSE), "burn@0.21.0:ndarray")
    assert report.verdict == "wrong"
    assert "Abs" in [place.op for place in report.findings[0].places]
