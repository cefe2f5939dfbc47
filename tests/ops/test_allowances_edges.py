"""Right values where runtimes or onnx.reference have gone wrong, and results that the specification leaves open."""

import ml_dtypes
import numpy as np
import pytest

from tests.support.allowances import call_in, exact, on_onnxruntime, rounding_for, score, single
from tests.support.graphs import normal
from ulpine.errors import NoReferenceError
from ulpine.ops import compute


def floats(*values):
    return np.array(values, np.float32)


def test_integers_never_pass_through_floats():
    big = 2**60 + 1
    assert exact("Pow", np.int64([3, -7]), np.int64([39, 21])).tolist() == [3**39, (-7) ** 21]
    assert exact("Div", np.int64([big, -7, 7]), np.int64([1, 2, -2])).tolist() == [big, -3, -3]
    assert exact("CumSum", np.int64([big, 1, 1]), np.int64(0)).tolist() == [big, big + 1, big + 2]
    assert exact("ReduceMean", np.int64([big, big + 2])).tolist() == [big + 1]
    assert exact("MatMul", np.int64([[big, 1]]), np.int64([[1], [1]])).tolist() == [[big + 1]]


def test_only_the_quotient_by_zero_is_open():
    graph, feed = single("Div", np.int32([6, 6]), np.int32([0, 2]))
    assert score(graph, feed, [np.int32([99, 3])]) == 0
    assert score(graph, feed, [np.int32([99, 4])]) > 1


def test_softmax_before_opset_13_flattens():
    np.testing.assert_allclose(exact("Softmax", np.zeros((2, 3, 4), np.float32), axis=1, opset=11), 1 / 12)


def test_a_masked_softmax_is_judged_sharply_beside_a_row_without_a_distribution():
    x = floats([0, 1, -np.inf], [-np.inf, -np.inf, -np.inf])
    graph, feed = single("Softmax", x)
    right = np.nan_to_num(exact("Softmax", x))
    assert score(graph, feed, [right]) <= 1 < score(graph, feed, [right + floats(0, 0, 1e-9)])


def test_reductions_of_nothing_and_over_nothing():
    assert exact("ReduceMax", floats(-np.inf, -np.inf)).tolist() == [-np.inf]
    assert exact("ReduceL1", floats(-1, 2), noop_with_empty_axes=1).tolist() == [1, 2]
    np.testing.assert_allclose(exact("ReduceLogSumExp", floats(100, 100)), 100 + np.log(2))


def test_the_overhang_of_an_average_is_not_counted_but_that_reading_is_known():
    graph, feed = single(
        "AveragePool", floats([[2, 4, 6]]), kernel_shape=[2], strides=[2], ceil_mode=1, count_include_pad=1
    )
    (result,) = compute(call_in(graph, feed))
    assert result.value.tolist() == [[[3, 6]]]
    assert result.other(()).tolist() == [[[3, 3]]]


def test_same_padding_is_never_negative():
    x = np.arange(8, dtype=np.float32).reshape(1, 1, 8)
    assert exact("Conv", x, floats([[1]]), strides=[4], auto_pad="SAME_UPPER").tolist() == [[[0, 4]]]


def test_any_of_equal_maxima_may_be_named():
    graph, feed = single("MaxPool", floats([[5, 1, 5]]), kernel_shape=[3], outputs=2)
    found = [score(graph, feed, [floats([[5]]), np.int64([[[index]]])]) for index in range(3)]
    assert found == [0, np.inf, 0]


def test_nearest_may_go_either_way_only_at_a_tie_that_float32_cannot_settle():
    x = floats(10, 20)
    graph, feed = single(
        "Resize", x, None, None, np.int64([3]), mode="nearest"
    )  # the middle falls on 0.5, by way of 1/3
    assert score(graph, feed, [floats(10, 10, 20)]) == score(graph, feed, [floats(10, 20, 20)]) == 0
    assert score(graph, feed, [floats(20, 20, 20)]) > 1
    halved = single("Resize", x, None, floats(0.5), mode="nearest")
    assert score(*halved, [floats(10)]) == 0 < score(*halved, [floats(20)])


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_a_long_axis_is_resized_with_float32_coordinates(mode):
    graph, feed = single("Resize", normal(1, 1, 4, 3001), None, None, np.int64([1, 1, 5, 4999]), mode=mode)
    (right,) = on_onnxruntime(graph, feed)
    assert score(graph, feed, [right]) <= 1 < score(graph, feed, [right * 1.001])


def test_large_convolutions_are_computed_in_blocks():
    for x, w, groups in (
        (normal(1, 40, 90, 50), normal(4, 40, 5, 5), 1),
        (normal(1, 70, 40, 40), normal(70, 1, 3, 3), 70),
    ):
        graph, feed = single("Conv", x, w, group=groups, pads=[1, 2, 2, 1])
        assert score(graph, feed, on_onnxruntime(graph, feed)) <= 1


UNARY = [
    "Relu",
    "Sigmoid",
    "Gelu",
    "Sqrt",
    "Log",
    "Tan",
    "Softplus",
    "HardSwish",
    "Elu",
    "Clip",
    "ReduceSum",
    "ReduceL2",
]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (2, 3)])
def test_any_shape_and_float_type_has_a_result_and_an_allowance(shape, dtype):
    x = np.full(shape, 0.75, dtype)
    nodes = [single(op, x) for op in UNARY] + [single(op, x, x) for op in ("Add", "Div", "Pow", "Max", "Mean", "PRelu")]
    if shape:
        nodes += [
            single("Softmax", x),
            single("CumSum", x, np.int64(0)),
            single("MatMul", x, np.ones(shape[-1:], dtype)),
        ]
        nodes += [single("LayerNormalization", x, np.ones(shape[-1:], dtype))]
    for graph, feed in nodes:
        call = call_in(graph, feed)
        result = compute(call)[0]
        assert result.dtype == dtype
        allowance = result.allowance(rounding_for(call, result))
        assert np.isfinite(allowance).all()
        assert np.shape(allowance) in ((), result.value.shape)


def test_skip_group_norm_is_the_group_norm_of_a_sum():
    x, skip, gamma, beta, bias = normal(2, 3, 5, 4), normal(2, 4, seed=1), *normal(3, 4, seed=2)
    summed = (x + skip[:, None, None] + bias).transpose(0, 3, 1, 2).copy()
    (right,) = on_onnxruntime(*single("GroupNormalization", summed, gamma, beta, num_groups=2))
    graph, feed = single("SkipGroupNorm", x, gamma, beta, skip, bias, domain="com.microsoft", groups=2, activation=0)
    assert score(graph, feed, [right.transpose(0, 2, 3, 1)]) <= 1


def test_a_float64_norm_may_work_in_its_stash_type():
    x, scale = normal(3, 50), normal(50, seed=1)
    (narrow,) = on_onnxruntime(*single("LayerNormalization", x, scale))
    wide = ("LayerNormalization", x.astype(np.float64), scale.astype(np.float64))
    assert score(*single(*wide), [narrow]) <= 1 < score(*single(*wide, stash_type=11), [narrow])


def test_grouped_attention_reads_only_the_live_part_of_a_shared_cache():
    cache = normal(2, 1, 20, 16, seed=3)
    cache[1, :, 5:] = np.nan
    operands = [normal(2, 1, 32), normal(2, 1, 16, seed=1), normal(2, 1, 16, seed=2), cache, cache]
    attrs = {"domain": "com.microsoft", "num_heads": 2, "kv_num_heads": 1, "outputs": 3}
    graph, feed = single("GroupQueryAttention", *operands, np.int32([9, 4]), np.int32([10]), **attrs)
    y, *present = on_onnxruntime(graph, feed)
    assert score(graph, feed, [y, *present]) <= 1 < score(graph, feed, [y * 1.001, *present])


def test_a_form_that_is_not_known_is_refused_and_not_guessed():
    call = call_in(
        *single("Attention", normal(1, 2, 8), normal(8, 24), domain="com.microsoft", num_heads=1, do_rotary=1)
    )
    with pytest.raises(NoReferenceError, match="do_rotary"):
        compute(call)
    with pytest.raises(NoReferenceError, match="do not fit"):
        compute(call_in(*single("Conv", normal(1, 3, 5), normal(2, 4, 3))))
