"""A product that is taken a few columns at a time, on many threads, has the value and the bounds of the whole."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.allowances import call_in, on_onnxruntime, score
from tests.support.calls import f32, results
from ulpine.graph.cases import case_graphs
from ulpine.numerics.formats import FLOAT16, FLOAT32, format_of
from ulpine.numerics.rounding import Rounding
from ulpine.ops import compute, records
from ulpine.ops.block_quantized import as_converted
from ulpine.ops.summation import matmul
from ulpine.ops.term import Term, operand

ROUNDINGS = [Rounding.declared(format) for format in (FLOAT16, FLOAT32, format_of(np.dtype(float)))]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("ulpine.ops.blockwise.BLOCK", 16)
    monkeypatch.setattr("ulpine.ops.blockwise._WIDE_ENOUGH", 12)
    monkeypatch.setattr("ulpine.ops.conv._COLUMNS", 16)
    monkeypatch.setattr("ulpine.ops.parallel.CORES", 4)


def assert_alike(blocks, whole, errors):
    np.testing.assert_allclose(blocks.value, whole.value, atol=1e-12 * np.abs(whole.value).max(), strict=True)
    for rounding in ROUNDINGS:
        np.testing.assert_allclose(blocks.allowance(rounding), whole.allowance(rounding), rtol=2e-5)
    np.testing.assert_allclose(blocks.spread(errors), whole.spread(errors), rtol=2e-5)


@pytest.mark.parametrize("size", [1e-30, 1e-12, 1, 1e6, 1e30])
def test_a_plain_matrix_of_any_size(size):
    rng = np.random.default_rng(0)
    a, b = (np.float32(size * rng.standard_normal(shape)) for shape in ((2, 5, 40), (40, 11)))
    wide = [np.float64(a), np.float64(b)]
    errors = [np.abs(x) / 1000 for x in wide]
    (blocks,) = results("MatMul", a, b)
    assert_alike(blocks, matmul(*(Term(x, operand=index) for index, x in enumerate(wide))).result(), errors)
    worst = errors[0] @ np.abs(wide[1])
    squares = np.square(errors[0]) @ np.square(wide[1])
    np.testing.assert_allclose(blocks.spread(errors[:1]), np.minimum(worst, 3 * np.sqrt(squares)), rtol=2e-5)


def dequantised(call):
    """The weights of a MatMulNBits, in the plainest way."""
    depth, width, bits, block = (call.attr(name) for name in ("K", "N", "bits", "block_size"))

    def codes(packed):
        return np.float64(packed.reshape(width, -1, 1) >> np.arange(0, 8, bits) & 2**bits - 1).reshape(width, -1)

    group = call[4] if call.has(4) else np.arange(depth) // block
    zero = (codes(call[3]) if call[3].dtype == np.uint8 else call[3])[:, group] if call.has(3) else 2 ** (bits - 1)
    steps = codes(call[1])[:, :depth] - zero
    value = (steps * call[2][:, group]).T
    return Term(value, (operand(call, 2),), lambda e: np.abs(steps * e[:, group]).T, lambda r: r.u * np.abs(value))


@pytest.mark.parametrize("seed", range(4))
def test_packed_weights(seed):
    rng = np.random.default_rng(seed)
    for graph, feed in case_graphs(records()["com.microsoft", "MatMulNBits"], seed):
        call = call_in(graph, feed)
        if seed == 0:  # zero points that are floats, and rows in any order
            groups = rng.integers(0, call[2].shape[1], call.attr("K"))
            values = [*call.values[:3], rng.uniform(0, 3, call[2].shape).astype(np.float32), groups]
            call = replace(call, values=values, dtypes=[x.dtype for x in values])
        a = as_converted(operand(call, 0), call.attr("accuracy_level"), call.attr("block_size"))
        whole = matmul(a, dequantised(call), operand(call, 5) if call.has(5) else None).result()
        assert_alike(compute(call)[0], whole, [np.abs(call[0]) / 1000, None, call[2] / 1000])


def test_blocks_of_bitsandbytes_weights_may_start_anywhere():
    cases = [case for seed in range(3) for case in case_graphs(records()["com.microsoft", "MatMulBnb4"], seed)]
    assert max(score(*case, on_onnxruntime(*case)) for case in cases) <= 1


def test_threads_do_not_change_a_convolution(monkeypatch):
    calls = [call_in(*case) for case in case_graphs(records()["", "Conv"], 0)]
    threaded = [compute(call)[0].value.tolist() for call in calls]
    monkeypatch.setattr("ulpine.ops.parallel.CORES", 1)
    assert threaded == [compute(call)[0].value.tolist() for call in calls]


def test_matmul_does_not_share_the_attributes_of_gemm():
    (product,) = results("MatMul", f32([1, 0]), f32([1, 2], [3, 4]), transB=1)
    assert product.value.tolist() == [[1, 2]]
