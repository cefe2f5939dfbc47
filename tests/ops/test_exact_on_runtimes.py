"""The records that move, compare, convert or draw data, against real runtimes on seeded random cases."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.allowances import COMPUTING, RUNTIMES, Refused, name_of, on_onnxruntime, on_openvino, score, single
from tests.support.graphs import normal
from ulpine.graph.cases import case_graphs
from ulpine.ops import records

OTHERS = {name_of(r): r for r in records().values() if r.cases and name_of(r) not in COMPUTING}
SEEDS = {"onnxruntime": 8, "openvino": 2}
TRUNCATING = ("QLinearAdd", "QLinearMul", "QLinearSigmoid", "QLinearConcat", "QLinearAveragePool", "QLinearSoftmax")


def is_known_fault(runtime, node, feed):
    """Each of these is shown below without the records."""
    if runtime == "onnxruntime":
        return node.op == "Bernoulli"
    if node.op == "Normalizer":
        return node.attrs["norm"] == "MAX"
    if node.op == "BitShift":
        return node.attrs["direction"] == "LEFT" and feed["x0"].dtype == np.uint8
    return node.op in (*TRUNCATING, "RandomNormal", "RandomNormalLike", "DynamicQuantizeMatMul")


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("name", OTHERS)
def test_healthy_runtimes_are_within_the_allowance(name, runtime):
    for seed in range(SEEDS[runtime]):
        for index, (graph, feed) in enumerate(case_graphs(OTHERS[name], seed)):
            if is_known_fault(runtime, graph.nodes[0], feed):
                continue
            try:
                outputs = RUNTIMES[runtime](graph, feed)
            except Refused:
                if runtime == "onnxruntime":  # it has a kernel for every case, so none goes untested
                    raise
            else:
                assert score(graph, feed, outputs) <= 1, f"seed {seed}, case {index}"


def test_onnxruntime_inverts_bernoulli():
    assert on_onnxruntime(*single("Bernoulli", np.zeros(100, np.float32)))[0].mean() > 0.9


def test_openvino_normalises_by_the_largest_magnitude():
    model = single("Normalizer", np.float32([[-4, 2]]), domain="ai.onnx.ml")
    assert on_onnxruntime(*model)[0].tolist() == [[-2, 1]]
    assert on_openvino(*model)[0].tolist() == [[-1, 0.5]]


def test_openvino_saturates_a_left_shift():
    assert on_openvino(*single("BitShift", np.uint8([129]), np.uint8([1]), direction="LEFT"))[0].tolist() == [255]


def test_openvino_draws_no_lower_tail_without_a_seed():
    assert on_openvino(*single("RandomNormal", shape=[10_000]))[0].min() > -1.3


def test_openvino_truncates_and_wraps_in_qlinear_operators():
    one, zero = np.float32(1), np.uint8(0)
    operands = np.uint8([1, 200]), one, zero, np.uint8([1, 100]), np.float32(0.75), zero, one, zero
    model = single("QLinearAdd", *operands, domain="com.microsoft")  # 1.75 and 275
    assert on_onnxruntime(*model)[0].tolist() == [2, 255]
    assert on_openvino(*model)[0].tolist() == [1, 19]


def test_openvino_adds_an_odd_zero_point_before_it_breaks_a_tie():
    graph, weights = single("QuantizeLinear", np.float32([0.5, 1.5]), np.float32(1), np.uint8(1))
    feed = {"x0": weights.pop("x0")}
    graph = replace(graph, inputs=graph.inputs[:1], weights=weights)
    assert on_onnxruntime(graph, feed)[0].tolist() == [1, 3]
    assert on_openvino(graph, feed)[0].tolist() == [2, 2]


def test_openvino_leaves_the_dynamic_operand_unquantised():
    a, b = normal(4, 9), np.arange(18, dtype=np.uint8).reshape(9, 2)
    model = single("DynamicQuantizeMatMul", a, b, np.float32(1), np.uint8(0), domain="com.microsoft")
    np.testing.assert_allclose(on_openvino(*model)[0], np.float64(a) @ b, atol=1e-4)
