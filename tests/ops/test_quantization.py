"""Quantised results are exact, but for one code at a tie."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from tests.support.allowances import call_in, exact, on_onnxruntime, rounding_for, score, single
from tests.support.calls import accepts, f32, results
from tests.support.graphs import normal
from ulpine.graph.cases import case_graphs
from ulpine.numerics.formats import is_float
from ulpine.ops import compute, records

MODULES = ("quantize", "integer_products", "quantized_layers", "block_quantized")
QUANTIZED = [record for record in records().values() if record.reference.__module__.endswith(MODULES)]


def cases(record, seeds):
    return (case for seed in range(seeds) for case in case_graphs(record, seed))


def test_only_a_near_tie_may_flip():
    operands = f32(0.25, 0.2501, 30.05), np.float32(0.1), np.uint8(0)
    for got, right in (([2, 3, 255], True), ([3, 3, 255], True), ([2, 2, 255], False), ([2, 3, 254], False)):
        assert accepts(np.uint8(got), "QuantizeLinear", *operands) == right


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("zero", [np.int8(0), np.uint8(128), np.uint8(101)])
def test_an_exact_tie_goes_to_the_even_code(dtype, zero):
    steps = np.arange(-20, 20) + 0.5
    model = single("QuantizeLinear", (steps / 4).astype(dtype), dtype(0.25), zero)
    assert score(*model, on_onnxruntime(*model)) == 0
    for rounded in (np.floor(steps), np.ceil(steps), np.trunc(steps + np.copysign(0.5, steps))):
        assert score(*model, [(rounded + zero).astype(zero.dtype)]) > 1


def test_ties_are_settled_only_in_the_channels_that_scale_exactly():
    operands = f32(2.5, 7.5)[None], f32(1, 3), np.uint8([0, 0])
    assert accepts(np.uint8([[2, 3]]), "QuantizeLinear", *operands)
    assert not accepts(np.uint8([[3, 2]]), "QuantizeLinear", *operands)


def test_an_exact_tie_of_float8_goes_to_the_even_code():
    e4m3 = ml_dtypes.float8_e4m3fn
    for scale, is_open in ((2, False), (3, True)):
        operands = f32(17 * scale), np.float32(scale), np.zeros((), e4m3)
        assert accepts(np.array([16], e4m3), "QuantizeLinear", *operands)
        assert accepts(np.array([18], e4m3), "QuantizeLinear", *operands) == is_open


def test_an_exact_dynamic_tie_goes_to_the_even_code():
    model = single("DynamicQuantizeLinear", f32(-2.5, 0.5, 1.5, 252.5), outputs=3)
    codes, scale, zero = on_onnxruntime(*model)
    assert score(*model, [codes, scale, zero]) == 0
    assert score(*model, [codes + np.uint8([0, 1, 0, 0]), scale, zero]) > 1
    assert score(*model, [codes + 1, scale, np.asarray(zero + 1)]) > 1


@pytest.mark.parametrize(("op", "axes"), [("QLinearMatMul", ()), ("QLinearConv", (1, 1))])
def test_an_exact_tie_of_an_integer_product_goes_to_the_even_code(op, axes):
    a, one, zero = np.arange(1, 40, 2, dtype=np.uint8).reshape(-1, 1, *axes), np.float32(1), np.uint8(0)
    model = single(op, a, one, zero, np.ones((1, 1, *axes), np.uint8), one, zero, np.float32(2), np.uint8(4))
    assert score(*model, on_onnxruntime(*model)) == 0
    assert score(*model, [(a + 1) // 2 + 4]) > 1


def test_truncation_shows_even_in_float16():
    x, scale = np.abs(normal(200, dtype=np.float16)), np.float16(0.02)
    assert accepts(np.uint8(np.rint(x / scale)), "QuantizeLinear", x, scale, np.uint8(0))
    assert not accepts(np.uint8(x / scale), "QuantizeLinear", x, scale, np.uint8(0))


@pytest.mark.parametrize("record", QUANTIZED, ids=lambda record: record.domain + record.op)
def test_allowances_are_sharp(record):
    """Few codes have any slack, and a float result cannot be a thousandth off."""
    open_codes = []
    for graph, feed in cases(record, 4):
        call = call_in(graph, feed)
        result = compute(call)[0]
        allowance = np.broadcast_to(result.allowance(rounding_for(call, result)), result.value.shape)
        if not is_float(result.dtype):
            assert allowance.max() <= 1
            open_codes.extend(allowance.ravel())
        elif call.attr("accuracy_level") != 4:
            assert not (np.abs(result.value) * 1e-3 <= allowance).all()
    assert sum(open_codes) <= 0.02 * len(open_codes)


@pytest.mark.parametrize("record", QUANTIZED, ids=lambda record: record.domain + record.op)
def test_spread_covers_one_element_that_is_off(record):
    for graph, feed in cases(record, 2):
        call = call_in(graph, feed)
        operand = next(index for index, name in enumerate(call.node.inputs) if name in feed)
        if record.op == "GatherBlockQuantized":
            operand = 2  # its scales: an index has no small error
        moved, error = call.values[operand].copy(), np.zeros(call.values[operand].shape)
        moved.flat[0] = moved.flat[0] + 0.05 if is_float(moved.dtype) else moved.flat[0] ^ 1
        error.flat[0] = 0.0501 if is_float(moved.dtype) else 1
        values = [moved if index == operand else value for index, value in enumerate(call.values)]
        errors = [error if index == operand else None for index in range(len(values))]
        for before, after in zip(compute(call), compute(replace(call, values=values)), strict=True):
            if before.spread:
                bound = before.spread(errors) + before.allowance(rounding_for(call, before))
                assert (np.abs(np.float64(after.value) - before.value) <= bound * (1 + 1e-6)).all()


def test_integer_products_are_exact_where_float32_is_not():
    rng = np.random.default_rng(0)
    a, b = rng.integers(200, 256, (3, 4001), np.uint8), rng.integers(200, 256, (4001, 5), np.uint8)
    rows, columns = np.uint8([1, 2, 3]), np.uint8([1, 2, 3, 4, 5])
    expected = (np.int64(a) - rows[:, None]) @ (np.int64(b) - columns)
    assert np.array_equal(exact("MatMulInteger", a, b, rows, columns), expected)
    assert not accepts(np.int32(np.float32(expected)), "MatMulInteger", a, b, rows, columns)


def test_dynamic_codes_are_judged_under_the_backends_own_zero_point():
    x, scale = f32(-1, 0.3, 1), np.float32(2 / 255)
    for codes, zero, right in (([0, 165, 254], 127, True), ([0, 166, 255], 128, True), ([0, 165, 255], 128, False)):
        outputs = [np.uint8(codes), np.array(scale), np.array(zero, np.uint8)]
        assert accepts(outputs, "DynamicQuantizeLinear", x) == right
    assert not accepts([np.uint8([2, 168, 255]), np.array(scale), np.array(130, np.uint8)], "DynamicQuantizeLinear", x)


@pytest.mark.parametrize("op", ["DynamicQuantizeLinear", "DynamicQuantizeMatMul"])
def test_symmetric_ranges_raise_no_alarm(op):
    """They put the zero point and both extreme codes on ties."""
    weights = [np.uint8(np.arange(200).reshape(50, 4)), np.float32(0.1)]
    for seed, limit in enumerate(np.linspace(0.1, 1, 30, dtype=np.float32)):
        x = np.clip(normal(2, 50, seed=seed), -limit, limit)
        model = single(op, x, *weights, domain="com.microsoft") if "MatMul" in op else single(op, x, outputs=3)
        assert score(*model, on_onnxruntime(*model)) <= 1


def test_dequantize_may_scale_the_zero_point_apart_only_when_lenient():
    codes, scale, zero = np.arange(256, dtype=np.uint8), np.float32(0.0123), np.uint8(200)
    model, apart = single("DequantizeLinear", codes, scale, zero), [codes * scale - zero * scale]
    assert score(*model, apart) <= 1 < score(*model, apart, lenient=False)


def test_dequantize_has_the_type_of_its_scale():
    (result,) = results("DequantizeLinear", np.int8([1]), np.float16(0.5))
    assert result.dtype == np.float16


def test_int8_activations_are_allowed_seven_deviations():
    a, packed = normal(64, 512), np.random.default_rng(0).integers(0, 256, (256, 16, 16), np.uint8)
    attrs = {"K": 512, "N": 256, "block_size": 32, "accuracy_level": 4, "domain": "com.microsoft"}
    call = call_in(*single("MatMulNBits", a, packed, np.ones((256, 16), np.float32), **attrs))
    blocks = np.float64(a).reshape(64, 16, 32)
    step = np.abs(blocks).max(-1, keepdims=True) / 127
    (result,) = compute(call)
    (coarse,) = compute(replace(call, values=[(np.rint(blocks / step) * step).reshape(a.shape), *call.values[1:]]))
    shares = (coarse.value - result.value) / result.allowance(rounding_for(call, result))
    assert 7 < 1 / shares.std() < 8


def test_a_quantised_lstm_is_judged_sharply_at_its_last_step():
    rng = np.random.default_rng(0)
    weights = [rng.integers(-60, 60, (1, size, 256), np.int8) for size in (16, 64)]
    parameters = [f32(0.01), np.int8([0])] * 2
    operands = [normal(40, 3, 16), *weights, *[None] * 5, *parameters]
    model = single("DynamicQuantizeLSTM", *operands, domain="com.microsoft", outputs=3, hidden_size=64)
    outputs = on_onnxruntime(*model)
    assert score(*model, outputs) <= 1
    outputs[0][-1] *= np.float32(1.001)
    assert score(*model, outputs) > 1
