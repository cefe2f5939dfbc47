"""Backends that crash, hang, refuse or lose precision. The run goes on, and each is called by its name."""

import json
import threading
from contextlib import closing
from pathlib import Path

import onnx
import psutil
import pytest

import ulpine
from tests.support.backends import Stepped, narrow_step
from ulpine.backends import open_backend
from ulpine.checkup.trial import status_of
from ulpine.errors import BackendError, CrashError, HangError
from ulpine.graph.evaluate import declared_step
from ulpine.numerics.formats import BFLOAT16


class Assailed:
    """A real backend whose worker freezes at an AveragePool, and dies at a MaxPool."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def remedies(self):
        return ()

    def run(self, graph, feed, repeat=1):
        self.inner._timeout = 60
        self.inner.run(graph, feed)  # starts a new worker, if the last one is gone
        worker, op = psutil.Process(self.inner._worker.pid), graph.nodes[0].op
        self.inner._timeout = 1 if op == "AveragePool" else 60
        if op in ("MaxPool", "AveragePool"):
            worker.suspend()
        if op == "MaxPool":
            threading.Timer(0.2, worker.kill).start()
        return self.inner.run(graph, feed, repeat)


class Refusing(Stepped):
    def __init__(self, error, *ops):
        super().__init__(lambda call, graph: declared_step(call))
        self.error, self.ops, self.refusals = error, ops, 0

    def run(self, graph, feed, repeat=1):
        if not self.ops or graph.nodes[0].op in self.ops:
            self.refusals += 1
            raise self.error
        return super().run(graph, feed, repeat)

    def script(self, graph=None):
        return ""


def unsound(checkup):
    return {outcome.case: outcome.status for outcome in checkup.outcomes if outcome.status != "sound"}


def test_the_run_goes_on_after_a_crash_and_a_hang(tmp_path):
    with closing(open_backend("onnxruntime")) as backend:
        checkup = ulpine.doctor(Assailed(backend), only="layers", out=tmp_path)
    assert unsound(checkup) == {"MaxPool2d": "crashed", "AvgPool2d": "hung"}
    assert checkup.outcomes[-1].case == "SiLU"
    assert (checkup.verdict, checkup.exit_code) == ("undecided", 3)
    assert all(Path(finding.repro, "model.onnx").is_file() for finding in checkup.findings)
    assert "crashed MaxPool" in checkup.paste()


def test_a_lack_of_support_is_no_fault(tmp_path):
    checkup = ulpine.doctor(Refusing(BackendError("Resize is not supported"), "Resize"), only="layers", out=tmp_path)
    assert set(unsound(checkup).values()) == {"unsupported"}
    assert (checkup.verdict, checkup.exit_code, checkup.findings) == ("sound", 0, [])
    assert not list(tmp_path.iterdir())
    assert "2 cases: bilinear interpolation, nearest interpolation" in checkup.text()
    listed = [result for result in json.loads(checkup.to_json())["results"] if result["status"] == "unsupported"]
    assert [(result["verdict"], result["exit_code"]) for result in listed] == [("undecided", 0)] * 2


def test_a_shader_that_does_not_compile_is_a_failure():
    checkup = ulpine.doctor(Refusing(BackendError("kernel failed to compile\n```\n\x1b[2J"), "Tanh"), only="layers")
    assert (unsound(checkup), checkup.exit_code) == ({"Tanh": "failed"}, 3)
    assert "\x1b" not in checkup.text(details=True)
    assert checkup.paste().splitlines().count("```") == 1


def test_a_warning_in_the_log_does_not_excuse_a_failure():
    assert status_of(BackendError("exited with status 101\nwarning: AVX-512 is not supported\npanicked")) == "failed"
    assert status_of(BackendError("exited with status 1\nwarning: no home\nunsupported: Tanh")) == "unsupported"


def test_a_crash_that_the_judge_works_around_is_still_reported(tmp_path):
    class OneOutput(Refusing):
        def run(self, graph, feed, repeat=1):
            if len(graph.outputs) > 1:
                raise self.error
            return Stepped.run(self, graph, feed, repeat)

    checkup = ulpine.doctor(OneOutput(CrashError("killed")), only="layers", out=tmp_path)
    assert unsound(checkup) == {"GELU": "crashed", "SiLU": "crashed"}
    assert len(onnx.load(Path(checkup.findings[-1].repro, "model.onnx")).graph.output) == 2


def test_a_backend_that_supports_nothing_does_not_pass():
    checkup = ulpine.doctor(Refusing(BackendError("unsupported")), only="layers")
    assert (checkup.verdict, checkup.exit_code) == ("undecided", 3)


def test_a_backend_that_always_hangs_is_given_up():
    backend = Refusing(HangError("no answer"))
    checkup = ulpine.doctor(backend, only="layers")
    assert backend.refusals == 5
    assert list(unsound(checkup).values()) == ["hung"] * 5 + ["undecided"] * 12


def test_a_backend_that_does_not_start_is_reported():
    class Broken(Stepped):
        def identity(self):
            raise BackendError("the driver crashed")

    checkup = ulpine.doctor(Broken(None), only="layers")
    assert (unsound(checkup), checkup.exit_code) == ({"start": "failed"}, 3)
    assert "the driver crashed" in checkup.text(details=True)


@pytest.mark.parametrize(("allow", "code"), [((), 1), ("bf16", 0)])
def test_a_narrow_format_is_one_finding_and_can_be_allowed(allow, code):
    narrow = narrow_step(BFLOAT16, products_only=True)
    checkup = ulpine.doctor(Stepped(lambda call, graph: narrow(call)), only="layers", allow=allow)
    assert (checkup.verdict, checkup.exit_code) == ("imprecise", code)
    assert "1 distinct finding" in checkup.text()
