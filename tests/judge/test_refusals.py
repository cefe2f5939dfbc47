"""A model that does not run: the nodes to blame, in few runs, and never an innocent one."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.judge.test_groups import deep
from tests.judge.test_repro import run_script
from tests.support import backends
from tests.support.backends import Stepped, faulty, fused, named
from tests.support.graphs import graph, normal
from tests.support.judging import around, blamed, judge
from ulpine.errors import BackendError, CrashError, HangError, NoReferenceError
from ulpine.graph.evaluate import declared_step


def raising(error):
    def fault(*_):
        raise error

    return fault


@pytest.mark.parametrize("label", ["m0", "t17", "x40"])
def test_the_node_that_crashes_is_found_by_halving(label):
    result = judge(deep(40), faulty(named(label), backends.crash))
    assert blamed(result, "undecided") == [[label]]
    assert (result.findings[0].cause, result.backend_runs <= 12) == ("planted crash", True)


def test_a_node_that_the_message_names_is_tried_first():
    result = judge(deep(40), faulty(named("t17"), raising(BackendError("no kernel for node 't17' (Tanh)."))))
    assert (blamed(result, "undecided"), result.backend_runs) == ([["t17"]], 4)


def test_a_fusion_that_crashes_is_named_while_its_nodes_are_judged():
    result = judge(deep(40), faulty(fused("m17", "t17"), backends.crash))
    assert (blamed(result, "undecided"), result.judged) == ([["m17", "t17"]], 120)


@pytest.mark.parametrize("message", ["no licence", "no licence for MatMul"])
def test_a_backend_that_runs_nothing_has_no_node_blamed(message):
    assert blamed(judge(deep(10), Stepped(raising(BackendError(message)))), "undecided") == [[]]


def test_a_refusal_of_a_piece_is_not_taken_for_the_crash():
    def step(call, g):
        labels = {node.label for node in g.nodes}
        if labels & {"t2", "t7"}:
            raise CrashError("segmentation fault") if "t7" in labels else BackendError("refused")
        return declared_step(call)

    assert blamed(judge(deep(10), Stepped(step)), "undecided") == [["t7"]]


def test_a_hang_is_not_waited_for_again():
    result = judge(deep(10), faulty(named("t3"), raising(HangError("no answer"))))
    assert (blamed(result, "undecided"), result.backend_runs) == ([[]], 2)


def test_a_real_refusal_gets_a_small_repro(real, tmp_path):
    """ONNX Runtime has no Atan in float64."""
    model = around("d = Cast<to=11>(a)\n t = Atan(d)\n b = Cast<to=1>(t)", width=64)
    (finding,) = judge(model, real("onnxruntime"), out=tmp_path).findings
    assert (finding.verdict, finding.nodes) == ("undecided", ["t"])
    assert [node.op_type for node in onnx.load(Path(finding.repro, "model.onnx")).graph.node] == ["Atan"]
    assert np.load(Path(finding.repro, "inputs.npz"))["d"].size <= 256
    shown = run_script(finding.repro)
    assert (shown.returncode, "NOT_IMPLEMENTED" in shown.stderr) == (1, True)


def test_an_index_out_of_range_is_laid_on_the_inputs(real, tmp_path):
    model = graph("g (int64[2] i) => (float[2,4] y) { j = Abs(i)\n e = Gather(w, j)\n y = Tanh(e) }", w=normal(5, 4))
    (finding,) = judge(model, real("onnxruntime"), {"i": np.int64([1, 7])}, out=tmp_path).findings
    assert (finding.nodes, finding.repro) == (["e"], None)
    assert "index 7 is outside" in finding.evidence[-1]


def test_a_wrong_shape_is_named_although_it_is_a_later_node_that_fails():
    inner = faulty(named("t3"), backends.editing(lambda y: y[:, 1:]))

    def step(call, g):
        try:
            return inner.step(call, g)
        except NoReferenceError as error:
            raise BackendError(str(error)) from None

    result = judge(deep(10), Stepped(step))
    assert (result.verdict, blamed(result), result.judged) == ("wrong", [["t3"]], 11)
    assert len(result.findings) == 1
