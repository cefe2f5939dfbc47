"""Narrow weights take no more room on the GPU than in the model, and are decoded exactly."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from tests.engine.support import assert_close, checked_run, random_feed
from tests.support.graphs import graph, normal
from ulpine.engine import Engine
from ulpine.engine.gpu.device import device
from ulpine.engine.plan import ALIGNMENT, Target
from ulpine.graph.evaluate import declared_step, evaluate
from ulpine.web.bundle import bundle
from ulpine.web.plans import compile_whole

ONE = np.float32(1)
RNG = np.random.default_rng(0)
FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
BITS = {
    **dict.fromkeys(["float16", "bfloat16", "int16", "uint16"], 16),
    **dict.fromkeys(["int8", "uint8", *FLOAT8], 8),
    **dict.fromkeys(["int4", "uint4", "float4_e2m1fn"], 4),
    **dict.fromkeys(["int2", "uint2"], 2),
}


def weight_bytes(engine):
    return sum(buffer.nbytes for plan in engine.plans() for buffer in plan.buffers if buffer.contents is not None)


def every_code(name, width):
    """A graph that copies every value of the type out of its weights, its feed, and those values."""
    codes = np.resize(np.arange(1 << BITS[name]), (-(-max(1 << BITS[name], 1024) // width), width))
    weights = codes.astype(np.uint16 if BITS[name] == 16 else np.uint8).view(getattr(ml_dtypes, name, name))
    g = graph("g (bool[1] c) => (float y) { wide = Cast<to=1>(w)  y = Where(c, wide, one) }", 25, w=weights, one=ONE)
    with np.errstate(invalid="ignore"):
        return g, {"c": np.array([True])}, weights.astype(np.float32)


@pytest.mark.parametrize("width", [8, 7], ids=["in fours", "singly"])
@pytest.mark.parametrize("name", BITS)
def test_every_code_is_decoded_exactly(name, width):
    g, feed, expected = every_code(name, width)
    engine = Engine(g, launch="validate", target=Target())
    np.testing.assert_array_equal(engine.run(feed)["y"], expected)
    assert 0 <= weight_bytes(engine) - expected.size * BITS[name] / 8 < 32


def codes(name, *shape):
    limits = ml_dtypes.iinfo(dtype := getattr(ml_dtypes, name, name))
    return RNG.integers(limits.min, limits.max + 1, shape).astype(dtype)


def scales(*shape):
    return RNG.uniform(0.01, 0.02, shape).astype(np.float32)


# The nodes, their weights, and how many bytes those take in the model.
LAYERS = {
    "one scale": ("d = DequantizeLinear(w, s)  y = MatMul(x, d)", {"w": codes("int8", 64, 36), "s": scales()}, 2304),
    "a scale for each row, transposed by Gemm": (
        "d = DequantizeLinear<axis=0>(w, s, z)  y = Gemm<transB=1>(x, d)",
        {"w": codes("uint8", 35, 64), "s": scales(35), "z": codes("uint8", 35)},
        2240 + 140 + 35,
    ),
    "blocks of 4 bits, transposed by a node": (
        "d = DequantizeLinear<axis=-1, block_size=24>(w, s, z)  t = Transpose(d)  y = MatMul(x, t)",
        {"w": codes("int4", 36, 64), "s": scales(36, 3), "z": codes("int4", 36, 3)},
        1152 + 432 + 54,
    ),
    "a convolution": (
        "d = DequantizeLinear<axis=0>(w, s)  image = Reshape(x, shape)  y = Conv(image, d)",
        {"w": codes("int8", 24, 8, 3, 3), "s": scales(24), "shape": np.int64([1, 8, 8, 5])},
        1728 + 96,
    ),
    "float16 behind a Cast": ("d = Cast<to=1>(w)  y = MatMul(x, d)", {"w": normal(64, 36, dtype=np.float16)}, 4608),
    "an integer product": (
        'q = Cast<to=3>(x)  y = MatMulInteger(q, w, "", z)',
        {"w": codes("int8", 64, 36), "z": codes("int8", 36)},
        2304 + 36,
    ),
}


@pytest.mark.parametrize("target", [None, Target()], ids=["native", "browser"])
@pytest.mark.parametrize(("nodes", "weights", "nbytes"), LAYERS.values(), ids=LAYERS)
def test_a_layer_keeps_its_weights_packed(nodes, weights, nbytes, target):
    engine = checked_run(graph(f"g (float[5,64] x) => (float y) {{ {nodes} }}", **weights), target=target)
    assert 0 <= weight_bytes(engine) - nbytes < 3 * 32


def test_weights_that_are_dequantised_to_float16_are_rounded_to_it():
    text = "g (float[1] x) => (float y) { d = DequantizeLinear(w, s)  wide = Cast<to=1>(d)  y = Mul(wide, x) }"
    g, feed = graph(text, w=codes("int8", 1024), s=np.float16(0.0123)), {"x": np.ones(1, np.float32)}
    np.testing.assert_array_equal(Engine(g).run(feed)["y"], evaluate(g, feed, declared_step)["y"])


def test_packed_weights_past_the_binding_limit_are_split():
    g = graph("g (float[5,64] x) => (float y) { d = Cast<to=1>(w)  y = MatMul(x, d) }", w=codes("int4", 64, 99))
    engine = checked_run(g, target=replace(device(None).target, binding_bytes=2048))
    assert sum(buffer.contents is not None for buffer in engine.plans()[0].buffers) == 2


def test_decoded_weights_reach_the_host_and_the_caller_and_pass_no_other_host_node():
    text = """g (float[5,64] x) => (float y, float e, int64 found) {
        d = DequantizeLinear(w, s)  e = DequantizeLinear(v, s)  found = NonZero(e)  y = MatMul(x, d) }"""
    g = graph(text, w=codes("int8", 64, 36), v=codes("int8", 1024), s=scales())
    engine, feed = Engine(g), random_feed(g)
    for _ in range(2):
        assert_close(engine.run(feed), g, feed)
    assert "d" not in {transfer.name for plan in engine.plans() for transfer in plan.outputs}


@pytest.mark.parametrize(("nodes", "weights", "nbytes"), LAYERS.values(), ids=LAYERS)
def test_an_export_keeps_its_weights_packed(nodes, weights, nbytes):
    g = graph(f"g (float[5,64] x) => (float y) {{ {nodes} }}", **weights)
    files = bundle("", [], compile_whole(g, random_feed(g)).plans)
    assert 0 <= sum(len(data) for name, data in files.items() if name.startswith("weights")) - nbytes < 3 * ALIGNMENT
