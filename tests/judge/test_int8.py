"""Runtimes that quantise the activations of a product whose weights are quantised."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support import backends
from tests.support.backends import Stepped, faulty, fused, named
from tests.support.graphs import graph
from tests.support.judging import OPENVINO, blamed, judge
from ulpine.graph.evaluate import declared_step

CODES = np.random.default_rng(0).integers(0, 256, (64, 64), np.uint8)
NBITS = "com.microsoft.MatMulNBits<K=64, N=64, bits=8, block_size=32>"
WEIGHTS = {"q": CODES.reshape(64, 2, 32), "s": np.full((64, 2), 0.002, np.float32)}
PARAMETERS = {"one": np.float32(0.02), "zero": np.uint8(100), "wide": np.float32(0.3)}


def packed():
    body = f"m = {NBITS}(x, q, s)\n t = Tanh(m)\n y = {NBITS}(t, q, s)"
    return graph(f"g (float[8,64] x) => (float[8,64] y) {{ {body} }}", **WEIGHTS)


def dequantised():
    body = "w = DequantizeLinear(q, s)\n m = MatMul(x, w)\n t = Tanh(m)\n y = Neg(t)"
    signed = CODES.view(np.int8)
    return graph(f"g (float[8,64] x) => (float[8,64] y) {{ {body} }}", q=signed, s=np.full(64, 0.002, np.float32))


def of_codes():
    body = "m = QLinearMatMul(x, one, zero, q, one, zero, wide, zero)"
    return graph(f"g (uint8[8,64] x) => (uint8[8,64] m) {{ {body} }}", q=CODES, **PARAMETERS)


def looped():
    body = f"b (int64 i, bool c, float[8,64] a) => (bool d, float[8,64] m) {{ d = Identity(c)\n m = {NBITS}(a, q, s) }}"
    text = f"g (float[8,64] x) => (float[8,64] y) {{ y = Loop<body = {body}>(n, go, x) }}"
    return graph(text, n=np.int64(2), go=np.bool_(True), **WEIGHTS)


def rounding_to(steps):
    """Each group of 32 activations gets a scale of its own, as in OpenVINO."""

    def step(call):
        if call.node.op != "MatMulNBits":
            return declared_step(call)
        groups = call.values[0].reshape(-1, 32)
        scale = np.maximum(np.abs(groups).max(-1, keepdims=True), 1e-30) / steps
        x = (np.rint(groups / scale) * scale).reshape(call.values[0].shape)
        return declared_step(replace(call, values=[x, *call.values[1:]]))

    return step


INT8 = Stepped(lambda call, graph: rounding_to(127)(call))


def summary(result):
    return [(finding.verdict, finding.kind, finding.nodes) for finding in result.findings]


def test_an_operator_on_packed_weights_is_imprecise():
    assert summary(judge(packed(), INT8)) == [("imprecise", "int8", ["m", "y"])]


def test_so_is_one_in_a_loop():
    assert summary(judge(looped(), INT8)) == [("imprecise", "int8", ["y"])]


def test_fewer_bits_than_eight_are_wrong():
    assert judge(packed(), Stepped(lambda call, graph: rounding_to(7)(call))).verdict == "wrong"


@pytest.mark.parametrize("fault", [backends.scaled, backends.dropping(5, -1), backends.one_element])
def test_a_fault_within_that_rounding_is_not_excused(fault):
    assert blamed(judge(packed(), faulty(named("m"), fault, rounding_to(127)))) == [["m"]]


@pytest.mark.parametrize("channel", range(6))
def test_the_probes_reach_every_channel_of_a_single_row(channel):
    x = np.linspace(1, 200, 64, dtype=np.float32)[None] ** 2
    model = graph(f"g (float[1,64] x) => (float[1,64] m) {{ m = {NBITS}(x, q, s) }}", **WEIGHTS)
    assert blamed(judge(model, faulty(named("m"), backends.dropping(channel, -1)), {"x": x})) == [["m"]]


def test_they_reach_small_negative_values_beside_an_outlier():
    x = np.tile(np.float32([300, *np.linspace(-1, 1, 63)]), (8, 1))
    backend = faulty(named("m"), lambda compute, operands: compute([np.maximum(operands[0], 0), *operands[1:]]))
    assert blamed(judge(packed(), backend, {"x": x})) == [["m"]]


def test_a_truncating_quantiser_is_not_excused():
    fault = backends.editing(lambda y: y - (np.arange(y.size).reshape(y.shape) % 2 & (y > 0)))
    assert blamed(judge(of_codes(), faulty(named("m"), fault))) == [["m"]]


def test_a_faulty_fusion_of_such_a_product_is_still_found():
    backend = faulty(fused("m", "t"), backends.editing(np.negative), rounding_to(127))
    assert blamed(judge(packed(), backend, allow=frozenset({"int8"}))) == [["m", "t"]]


def test_onnxruntime_does_it_behind_a_dequantiser(real):
    result = judge(dequantised(), real("onnxruntime"))
    assert summary(result) == [("imprecise", "int8", ["m"])]
    assert "accuracy_level=1" in result.findings[0].workaround


@pytest.mark.parametrize("build", [packed, dequantised, of_codes])
def test_openvino_does_it_where_the_processor_has_vnni(build, real):
    assert {finding.kind for finding in judge(build(), real(OPENVINO)).findings} <= {"int8"}
    assert judge(build(), real(f"{OPENVINO},DYNAMIC_QUANTIZATION_GROUP_SIZE=0")).verdict == "sound"
