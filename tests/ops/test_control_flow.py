"""If, Loop and sequences beyond the node tests."""

import numpy as np
import pytest

from tests.support.allowances import call_in
from tests.support.calls import f32
from tests.support.graphs import graph
from ulpine.errors import NoReferenceError
from ulpine.graph.evaluate import evaluate
from ulpine.ops import compute, control_flow


def doubling(trips, condition):
    """Doubles `x` while it is under the captured `limit`, and collects each value."""
    return graph(
        f"""g (int64 n, bool go, float x, float limit) => (float y, float[?] all) {{
            y, all = Loop({trips}, {condition}, x) <body = b (int64 i, bool c, float v) => (bool d, float w, float s) {{
                w = Add(v, v)  d = Less(w, limit)  s = Identity(w)
            }}>
        }}"""
    )


def feed(n=9, go=True, limit=10):
    return {"n": np.array(n), "go": np.array(go), "x": f32(1).reshape(()), "limit": f32(limit).reshape(())}


@pytest.mark.parametrize(
    ("trips", "given", "expected"),
    [("n", feed(), [2, 4, 8, 16]), ("n", feed(n=2), [2, 4]), ('""', feed(), [2, 4, 8, 16]), ("n", feed(go=False), [])],
)
def test_a_loop_ends_by_its_count_or_its_condition(trips, given, expected):
    outputs = evaluate(doubling(trips, "go"), given)
    assert outputs["all"].tolist() == expected
    assert outputs["y"] == [1, *expected][-1]


def test_a_loop_without_a_condition_has_two_readings():
    last, _ = compute(call_in(doubling("n", '""'), feed(n=6)))
    assert (last.value, last.other(()), last.dtype) == (16, 64, np.float32)
    assert last.doubt


def test_an_endless_loop_is_refused(monkeypatch):
    monkeypatch.setattr(control_flow, "MOST_TRIPS", 50)
    with pytest.raises(NoReferenceError, match="after 50 trips"):
        evaluate(doubling('""', "go"), feed(limit=np.inf))


def test_only_the_branch_taken_must_have_a_reference():
    model = graph(
        """g (bool c, float[1] x) => (float[1] y) { y = If(c) <
            then_branch = t () => (float[1] a) { a = Neg(x) },
            else_branch = e () => (float[1] b) { b = RandomNormalLike(x) }>
        }"""
    )
    assert evaluate(model, {"c": np.array(True), "x": f32(2)})["y"] == -2
    with pytest.raises(NoReferenceError, match="draws random numbers"):
        evaluate(model, {"c": np.array(False), "x": f32(2)})


SEQUENCE = """g (float[5] x, int64 at) => (float[?] y) {
    parts = SplitToSequence(x, two)
    fewer = SequenceErase(parts, at)
    first = SequenceAt(parts, at)
    again = SequenceInsert(fewer, first)
    y = ConcatFromSequence<axis=0>(again)
}"""


@pytest.mark.parametrize(("at", "expected"), [(0, [2, 3, 4, 0, 1]), (-2, [0, 1, 4, 2, 3])])
def test_sequences_are_edited_without_changing_their_source(at, expected):
    outputs = evaluate(graph(SEQUENCE, two=np.int64(2)), {"x": f32(0, 1, 2, 3, 4), "at": np.array(at)})
    assert outputs["y"].tolist() == expected


def test_a_position_outside_a_sequence_is_refused():
    with pytest.raises(NoReferenceError, match="index 3 is outside"):
        evaluate(graph(SEQUENCE, two=np.int64(2)), {"x": f32(0, 1, 2, 3, 4), "at": np.array(3)})
