"""`choose` takes any hint, and moves only the elements that the specification leaves open."""

import ml_dtypes
import numpy as np
import pytest

from tests.support.allowances import call_in, name_of
from tests.support.calls import accepts, f32, i64, results
from ulpine.graph.cases import case_graphs
from ulpine.ops import compute, records

NAN = np.nan
FLOAT8_ZERO = np.zeros((), ml_dtypes.float8_e4m3fn)
BY_THREE = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
# An operator, its operands and attributes, and the places that are open in its last output.
OPEN = [
    ("ArgMax", [f32(1, NAN, 2, 3, 4, 5).reshape(2, 3)], {"axis": 1}, [0]),
    ("Hardmax", [f32(1, NAN, 3, 4).reshape(2, 2)], {}, [0, 1]),
    ("TopK", [f32(1, NAN, 2, 3, 4, 5).reshape(2, 3), i64(1)], {"outputs": 2}, [0]),
    ("Softmax", [f32(-np.inf, -np.inf, 1, 2).reshape(2, 2)], {}, [0, 1]),
    ("ScatterElements", [f32(0, 0, 0), i64(0, 0, 1), f32(1, 2, 3)], {}, [0]),
    ("ScatterElements", [f32(0, 0, 0), i64(0, 1), f32(NAN, 3)], {"reduction": "max"}, []),
    ("MaxPool", [f32(1, 1, 2, 3).reshape(1, 1, 4)], {"kernel_shape": [2], "strides": [2], "outputs": 2}, [0]),
    ("Resize", [f32(1, 2), None, f32(3)], BY_THREE, [3]),
    ("Cast", [np.array([1 + 2**-11 + 2**-40, 1 + 2**-11])], {"to": 10}, [0]),
    ("QuantizeLinear", [f32(51, 50), np.float32(3), FLOAT8_ZERO], {}, [0]),
    ("Range", [np.float32(0), np.float32(0.3), np.float32(0.1)], {}, []),
]


def filled_with(found, number):
    return [np.full(np.shape(result.value), number) for result in found]


def hints(found):
    yield from (filled_with(found, number) for number in (1e300, -1e300, np.inf, -np.inf, NAN, 2**62, -(2**62), 0))
    yield from ([], [None] * len(found), [np.zeros((9, 3))] * len(found), [[np.zeros(1)]] * len(found))


def assert_takes_any_hint(found):
    with np.errstate(all="ignore"):
        for result in (result for result in found if result.choose):
            for hint in hints(found):
                assert result.choose(hint).ndim == result.value.ndim


@pytest.mark.parametrize(("op", "operands", "attrs", "places"), OPEN, ids=[case[0] for case in OPEN])
def test_huge_hints_move_exactly_the_open_elements(op, operands, attrs, places):
    found = results(op, *operands, **attrs)
    assert_takes_any_hint(found)
    choose = found[-1].choose or (lambda _: found[-1].value)
    high, low = (choose(filled_with(found, number)) for number in (1e300, -1e300))
    assert np.flatnonzero(high != low).tolist() == places


def test_the_choices_of_every_case_take_any_hint():
    choosing = set()
    for record in records().values():
        for graph, feed in case_graphs(record, 0):
            found = compute(call_in(graph, feed))
            assert_takes_any_hint(found)
            choosing |= {name_of(record) for result in found if result.choose}
    assert {"NonMaxSuppression", "RandomNormal", "com.microsoft.DynamicQuantizeLSTM"} <= choosing


def test_an_absurd_dynamic_scale_moves_no_code():
    found = results("DynamicQuantizeLinear", f32(-1, 0.3, 2), outputs=3)
    for number in (1e300, -1e300, 0):
        assert np.array_equal(found[0].choose(filled_with(found, number)), found[0].value)


def test_a_hint_from_slightly_other_operands_still_makes_the_choice():
    (scattered,) = results("ScatterElements", f32(0, 0), i64(0, 0, 0), f32(1, 2, 3))
    assert scattered.choose([f32(2.001, 0.001)]).tolist() == [2, 0]
    (best,) = results("TopK", f32(1, 4, 2, 3), i64(3), sorted=0)
    assert best.choose([f32(3.001, 1.999, 4.001)]).tolist() == [3, 2, 4]


def test_one_unreadable_text_leaves_the_others_open():
    (result,) = results("Cast", f32(0.5, 2), to=8)
    assert result.choose([np.array(["0.500", "two"], object)]).tolist() == ["0.500", "2.0"]


def test_aligned_corners_settle_an_exact_tie():
    operands, attrs = (f32(1, 2, 3), None, None, i64(5)), {"coordinate_transformation_mode": "align_corners"}
    assert accepts(f32(1, 1, 2, 2, 3), "Resize", *operands, **attrs)
    assert not accepts(f32(1, 2, 2, 3, 3), "Resize", *operands, **attrs)
