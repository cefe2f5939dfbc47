import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd

import ulpine
from ulpine.targets.pytorch import compiled

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def _fresh():
    torch._dynamo.reset()


@pytest.fixture
def uncut(monkeypatch):
    """A planted fault is not Inductor's, so that there is nothing to cut down."""
    monkeypatch.setattr(compiled, "cut_down", lambda *_: None)


def backend(forward=lambda ys: ys, backward=lambda ys: ys):
    """A compiler whose code passes its results through these functions."""

    def compiler(change):
        return lambda graph, _: torch._functorch.aot_autograd.make_boxed_func(lambda *xs: change(list(graph(*xs))))

    return aot_autograd(fw_compiler=compiler(forward), bw_compiler=compiler(backward))


def scaled(ys):
    return [ys[0] * 1.001, *ys[1:]]


def layers():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4))


@pytest.mark.parametrize("autocast", [False, True])
def test_a_healthy_region_is_sound_and_stays_compiled(autocast):
    calls = []
    model = torch.compile(layers(), backend=backend(forward=lambda ys: calls.append(1) or ys))
    with ulpine.audit() as audit:
        for _ in range(2):
            with torch.autocast("cpu", enabled=autocast):
                y = model(torch.randn(6, 8))
            y.float().square().sum().backward()
    (result,) = audit.report.results
    assert (result.verdict, len(calls)) == ("sound", 2), audit.report
    assert {"2 compiled calls", "2 compiled backward calls"} <= set(result.tried)
    assert "1" in {node.place.module for node in result.nodes}


@pytest.mark.parametrize(("planted", "what"), [("forward", "result 0"), ("backward", "a gradient")])
def test_a_region_that_was_compiled_before_the_audit_is_judged(uncut, planted, what):
    function = torch.compile(lambda x: (x.sin() * 3).cumsum(0), backend=backend(**{planted: scaled}))
    x = torch.randn(40, requires_grad=True)
    function(x).sum().backward()
    with ulpine.audit() as audit:
        function(x).sum().backward()
    (finding,) = audit.report.findings
    assert finding.verdict == "wrong"
    assert f"gets {what} wrong" in finding.cause
    assert "factor of 1.001" in finding.cause


def test_a_later_call_and_a_mutated_input_are_judged(uncut):
    def shift(history):
        history[1:] = history[:-1] * 2

    calls = iter([lambda ys: ys, scaled])
    function = torch.compile(shift, backend=backend(forward=lambda ys: next(calls)(ys)))
    verdicts = []
    for _ in range(2):
        with ulpine.audit() as audit:
            function(torch.randn(5, 8))
        verdicts.append(audit.report.verdict)
    assert verdicts == ["sound", "wrong"]
    assert "input 0" in audit.report.findings[0].cause


def test_a_storage_may_be_read_as_several_types(uncut):
    def function(x, turns):
        turned = torch.view_as_real(torch.view_as_complex(x * 2) * turns.conj())
        return turned, (x.view(torch.int32) & -256).view(torch.float32)

    verdicts = []
    for change in (lambda ys: ys, scaled, lambda ys: [ys[0].double(), *ys[1:]]):
        torch._dynamo.reset()
        with ulpine.audit() as audit:
            turns = torch.polar(torch.ones(9), torch.randn(9))
            torch.compile(function, backend=lambda graph, _, c=change: lambda *xs: c(graph(*xs)))(
                torch.randn(9, 2), turns
            )
        verdicts.append([finding.kind for finding in audit.report.findings])
    assert verdicts == [[], ["group"], ["type"]]


def test_a_nan_inside_a_region_is_found_at_its_line():
    def function(x):
        y = x.log()
        return y * 2

    with ulpine.audit() as audit:
        torch.compile(function, backend=backend())(torch.randn(20, requires_grad=True)).sum().backward()
    (finding,) = audit.report.findings
    assert (finding.verdict, finding.places[0].op) == ("model-fault", "aten.log")
    assert finding.places[0].source.endswith(f":{function.__code__.co_firstlineno + 1}")


@pytest.mark.inductor
def test_inductors_own_draws_are_no_alarm_and_are_left_alone():
    function, x = torch.compile(lambda x: nn.functional.dropout(x.exp())), torch.randn(64)
    plain = torch.manual_seed(1) and (function(x), torch.rand(2))
    with ulpine.audit() as audit:
        watched = torch.manual_seed(1) and (function(x), torch.rand(2))
    assert all(map(torch.equal, plain, watched))
    assert audit.report.verdict == "undecided"


@pytest.mark.inductor
@pytest.mark.skipif(not torch.__version__.startswith(("2.13.", "2.14.")), reason="the fault is that of these releases")
def test_a_real_fault_is_cut_down(tmp_path):
    def attend(q, k, v):
        return ((q.cos() @ k.transpose(-2, -1) / 4.0).softmax(-2) @ v).tanh()

    with ulpine.audit(out=tmp_path) as audit:
        torch.compile(attend)(torch.randn(2, 3, 5, 16), torch.randn(2, 3, 7, 16), torch.randn(2, 3, 7, 16))
    (finding,) = audit.report.findings
    ops = {place.op for place in finding.places}
    assert "aten._softmax" in ops
    assert ops.isdisjoint({"aten.cos", "aten.tanh"})
    assert "pattern_matcher" in finding.workaround
    run = subprocess.run([sys.executable, Path(finding.repro, "repro.py")], capture_output=True, text=True)
    assert (run.returncode, "are wrong" in run.stdout) == (1, True), run.stderr
