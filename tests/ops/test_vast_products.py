"""A product that is taken a few columns at a time has the value and the bounds of the whole."""

import numpy as np
import pytest

from tests.support.calls import f32, results
from ulpine.graph.cases import case_graphs
from ulpine.graph.evaluate import call_of, typed
from ulpine.numerics.formats import FLOAT32
from ulpine.numerics.rounding import Rounding
from ulpine.ops import compute, records


@pytest.mark.parametrize("op", ["MatMul", "Gemm"])
@pytest.mark.parametrize("seed", range(8))
def test_blocks_change_nothing(op, seed, monkeypatch):
    for graph, feed in case_graphs(records()["", op], seed):
        call = call_of(graph.nodes[0], {name: typed(value) for name, value in {**graph.weights, **feed}.items()})
        (whole,) = compute(call)
        with monkeypatch.context() as patch:
            patch.setattr("ulpine.ops.matmul.VAST", 16)
            (blocks,) = compute(call)
        rounding = Rounding.declared(FLOAT32)
        np.testing.assert_allclose(blocks.value, whole.value, atol=1e-12, strict=True)
        np.testing.assert_allclose(blocks.allowance(rounding), whole.allowance(rounding), rtol=1e-4)
        if whole.spread:
            errors = [np.abs(value, dtype=np.float64) / 1000 for value in call.values]
            np.testing.assert_allclose(blocks.spread(errors), whole.spread(errors), rtol=1e-4)


def test_matmul_does_not_share_the_attributes_of_gemm():
    (product,) = results("MatMul", f32([1, 0]), f32([1, 2], [3, 4]), transB=1)
    assert product.value.tolist() == [[1, 2]]
