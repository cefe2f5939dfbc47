"""Operators that make or move data, at the edges that the node tests leave out."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.allowances import call_in, exact, single
from tests.support.calls import accepts, f32, i64, results
from tests.support.graphs import normal
from ulpine.errors import NoReferenceError
from ulpine.ops import compute

MAX, MIN = 2**63 - 1, -(2**63)
FIVE = f32(0, 1, 2, 3, 4)


@pytest.mark.parametrize(
    ("start", "end", "step", "expected"),
    [
        (4, MAX, -1, []),
        (MAX, MIN, -1, [4, 3, 2, 1, 0]),
        (-9, MIN, -1, [0]),
        (-1, MIN, MIN, [4]),
        (MIN, MAX, MAX, [0]),
        (3, -9, -2, [3, 1]),
        (9, 20, 1, []),
    ],
)
def test_slice_clamps_as_specified(start, end, step, expected):
    assert exact("Slice", FIVE, i64(start), i64(end), i64(0), i64(step)).tolist() == expected


def test_pad_crops_first_and_knows_the_other_order():
    (result,) = results("Pad", FIVE, i64(-2, 2), mode="wrap")
    assert result.value.tolist() == [2, 3, 4, 2, 3]
    assert result.other(()).tolist() == [2, 3, 4, 0, 1]
    assert exact("Pad", FIVE, i64(1, -2), np.float32(7)).tolist() == [7, 0, 1, 2]


@pytest.mark.parametrize(
    ("op", "operands"),
    [
        ("Reshape", [i64(3, 8)]),
        ("Transpose", []),
        ("Slice", [i64(1), i64(3)]),
        ("Unsqueeze", [i64(0)]),
        ("Expand", [i64(2, 4, 6)]),
        ("Identity", []),
        ("Dropout", []),
    ],
)
def test_data_is_neither_copied_nor_widened(op, operands):
    x = normal(4, 6)
    assert np.shares_memory(exact(op, x, *operands), x)


@pytest.mark.parametrize(
    ("op", "operands", "wide", "attrs"),
    [
        ("Concat", [f32(1), f32(0)], 1, {"axis": 0}),
        ("Where", [np.array([False]), f32(1), f32(0)], 2, {}),
        ("Pad", [f32(1), i64(0, 1), np.float32(0)], 2, {}),
        ("ScatterND", [f32(1), i64(0)[None], f32(0)], 2, {}),
        ("ScatterElements", [f32(1), i64(0), f32(0)], 2, {}),
    ],
)
def test_an_operand_held_in_float64_is_not_narrowed(op, operands, wide, attrs):
    call = call_in(*single(op, *operands, **attrs))
    values = list(call.values)
    values[wide] = np.full(values[wide].shape, 0.1)
    (result,) = compute(replace(call, values=values))
    assert (result.value[-1], result.value.dtype, result.dtype) == (0.1, np.float64, np.float32)


@pytest.mark.parametrize(
    ("op", "operands"),
    [
        ("Gather", [i64(5)]),
        ("GatherElements", [i64(-6)]),
        ("GatherND", [i64(5)[None]]),
        ("ScatterElements", [i64(5), f32(1)]),
        ("ScatterND", [i64(-6)[None], f32(1)]),
    ],
)
def test_an_index_out_of_range_is_named(op, operands):
    with pytest.raises(NoReferenceError, match=r"index -?[56] is outside an axis of size 5"):
        exact(op, FIVE, *operands)


@pytest.mark.parametrize(
    ("op", "operands"),
    [
        ("Expand", [f32(1), i64(2**20, 2**20)]),
        ("ConstantOfShape", [i64(2**40)]),
        ("Tile", [FIVE, i64(2**40)]),
        ("Pad", [FIVE, i64(0, 2**40)]),
        ("Range", [np.int64(0), np.int64(MAX), np.int64(1)]),
        ("Range", [np.float32(0), np.float32(1), np.float32(1e-20)]),
        ("OneHot", [i64(1), np.int64(2**40), f32(0, 1)]),
    ],
)
def test_a_huge_result_is_refused(op, operands):
    with pytest.raises(NoReferenceError, match="beyond the limit"):
        exact(op, *operands)


@pytest.mark.parametrize(
    ("op", "operands", "attrs"),
    [
        ("Reshape", [FIVE, i64(2, 2)], {}),
        ("Reshape", [FIVE, i64(-2)], {}),
        ("Split", [FIVE, i64(4)], {}),
        ("Slice", [FIVE, i64(0), i64(1), i64(0), i64(0)], {}),
        ("Gather", [FIVE, i64(0)], {"axis": 1}),
        ("Range", [np.int64(0), np.int64(1), np.int64(0)], {}),
        ("Range", [np.float32(0), np.float32("nan"), np.float32(1)], {}),
        ("ConstantOfShape", [i64(-1)], {}),
        ("Pad", [FIVE, i64(1, 1)], {"mode": "mean"}),
    ],
)
def test_nonsense_is_refused(op, operands, attrs):
    with pytest.raises(NoReferenceError, match=f"{op} does not accept"):
        exact(op, *operands, **attrs)


def test_scalars_and_empty_tensors_stay_arrays():
    assert exact("Gather", FIVE, np.int64(-1)).shape == ()
    assert exact("Gather", np.array(["a", "b"], object), np.int64(1)).shape == ()
    assert exact("GatherND", normal(3, 2), i64().reshape(0, 1)).shape == (0, 2)
    assert exact("Flatten", normal(0, 3, 2)).shape == (0, 6)
    assert exact("Pad", normal(0, 2), i64(1, 0, 0, 0)).tolist() == [[0, 0]]


def test_integer_range_is_exact_beyond_53_bits():
    assert exact("Range", *i64(2**60, 2**60 + 5, 2)).tolist() == [2**60, 2**60 + 2, 2**60 + 4]


def test_float_range_is_open_only_where_rounding_reaches():
    tenths = f32(0, 0.3, 0.1)
    assert accepts(f32(0, 0.1, 0.2), "Range", *tenths)
    assert len(results("Range", *tenths)[0].choose([f32(0, 0.1, 0.2, 0.3)])) == 4
    assert results("Range", *f32(0, 8192, 1))[0].choose is None
    positions = np.arange(8192, dtype=np.float32)
    positions[-1] += 0.01
    assert not accepts(positions, "Range", *f32(0, 8192, 1))


def test_any_of_repeated_updates_may_win():
    operands = f32(0, 0), i64(0, 0), f32(1, 2)
    assert accepts(f32(1, 0), "ScatterElements", *operands)
    assert accepts(f32(2, 0), "ScatterElements", *operands)
    for wrong in (f32(0, 0), f32(3, 0), f32(2, 1)):
        assert not accepts(wrong, "ScatterElements", *operands)


def test_scatter_add_counts_every_update():
    operands = f32(1), np.zeros(100, np.int64), np.full(100, 0.1, np.float32)
    assert accepts(np.cumsum([1, *operands[2]], dtype=np.float32)[-1:], "ScatterElements", *operands, reduction="add")
    assert not accepts(f32(10.9), "ScatterElements", *operands, reduction="add")


def test_a_comparison_can_flip_only_within_the_error():
    (result,) = results("Equal", f32(1, 1, 1), f32(1, 1.05, 2))
    assert result.spread([np.full(3, 0.1), None]).tolist() == [1, 1, 0]
    assert result.spread([np.zeros(3), None]).tolist() == [0, 0, 0]


def test_where_carries_the_error_of_the_branch_taken():
    (result,) = results("Where", np.array([True, False, True]), f32(1, 1, 1), f32(5, -np.inf, 5))
    assert result.spread([np.array([0, 0, 1.0]), np.full(3, 0.5), None]).tolist() == [0.5, 0, 4]
