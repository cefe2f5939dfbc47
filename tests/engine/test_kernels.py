"""Each generator on awkward sizes, in `validate` mode, with the divisions that real GPUs get."""

from dataclasses import replace

import numpy as np
import pytest

from tests.engine.support import assert_close, checked_run, kernels, random_feed, run_divided
from tests.support.graphs import graph, normal
from ulpine.engine import Engine
from ulpine.engine.gpu.device import device
from ulpine.engine.plan import Target
from ulpine.engine.tiling import Blocking, Tiling
from ulpine.engine.tuning import is_right

TILINGS = [
    Tiling(64, 64, 8, 8, 8),
    Tiling(64, 48, 8, 4, 12),
    Tiling(32, 32, 16, 4, 4, slices=4, splits=3),
    Tiling(64, 16, 16, 4, 4),
    Tiling(8, 32, 64, 4, 4, slices=16, staged=False),
    Tiling(1, 16, 64, 1, 4, slices=16, splits=2, staged=False),
]


def assert_within_allowance(g, tiling, target=None):
    feed = random_feed(g)
    outputs, plan = run_divided(g, feed, lambda *_: tiling, target)
    assert plan.dispatches[0].kernel == f"product_{tiling}"
    assert is_right(g.nodes[0], {**g.weights, **feed, **outputs})


@pytest.mark.parametrize("tiling", TILINGS, ids=str)
def test_a_convolution_under_each_kind_of_tiling(tiling):
    text = "g (float[2,8,9,7] x) => (float y) { y = Conv<pads=[1,0,1,2], strides=[1,2]>(x, w) }"
    assert_within_allowance(graph(text, w=normal(20, 8, 3, 3)), tiling)


@pytest.mark.parametrize("tiling", TILINGS[2:5], ids=str)
def test_a_product_of_odd_sizes_within_a_browsers_limits(tiling):
    g = graph("g (float[2,1,35,53] a, float[3,53,37] b) => (float y) { y = MatMul(a, b) }")
    assert_within_allowance(g, tiling, Target())


@pytest.mark.parametrize(
    ("shape", "weights", "attrs"),
    [
        ("1,3,11,10", (8, 3, 3, 3), "strides=[2,2], pads=[1,1,1,1]"),
        ("2,8,13", (12, 4, 3), "group=2, dilations=[2]"),
        ("1,4,5,4,6", (5, 4, 2, 3, 2), 'auto_pad="SAME_LOWER"'),
        ("2,8,7,6", (8, 1, 3, 3), "group=8, pads=[1,1,1,1]"),
        ("1,3,9,9", (6, 1, 2, 2), "group=3, strides=[2,1]"),
        ("1,2,12,12", (2, 1, 9, 9), "group=2"),
    ],
)
def test_forms_of_convolution(shape, weights, attrs):
    text = f"g (float[{shape}] x) => (float y) {{ y = Conv<{attrs}>(x, w, b) }}"
    checked_run(graph(text, w=normal(*weights), b=normal(weights[0])))


def test_float16_is_summed_in_float32():
    g = graph("g (float16[9,4096] a, float16[4096,12] b) => (float16 y) { y = MatMul(a, b) }")
    feed = {"a": np.ones((9, 4096), np.float16), "b": np.ones((4096, 12), np.float16)}
    for target in (device(None).target, Target(software=True)):  # a float16 sum of ones would stop at 2048
        assert (checked_run(g, feed, target=target).run(feed)["y"] == 4096).all()


ATTENTION = """g (float[2,3,37,24] q, float[2,3,45,24] k, float[2,3,45,20] v, float[2,1,37,45] mask) => (float y) {{
    keys = Transpose<perm=[0,1,3,2]>(k)
    raw = MatMul(q, keys)
    scores = Add(raw, mask)
    weights = Softmax(scores)
    lost = IsNaN(weights)
    guarded = Where(lost, zero, weights)
    y = MatMul({}, v)
}}"""


@pytest.mark.parametrize(
    ("weights", "blocking"),
    [
        ("weights", Blocking(16, 32, 4, 8, 24, 32)),
        ("guarded", Blocking(32, 16, 4, 4, 24, 32)),
        ("weights", Blocking(16, 16, 4, 4, 24, 32, splits=2)),
        ("guarded", Blocking(16, 16, 4, 4, 24, 32, splits=4)),  # the last share has no key at all
    ],
    ids=str,
)
def test_attention_with_masked_blocks_and_rows(weights, blocking):
    g = graph(ATTENTION.format(weights), zero=np.float32(0))
    feed = random_feed(g)
    feed["mask"][0, 0, 3] = -np.inf
    feed["mask"][0, 0, 4, 7] = np.nan
    feed["mask"][1, 0, :, :33] = -np.inf
    feed["mask"][1, 0, 5, 40] = 500
    outputs, plan = run_divided(g, feed, lambda *_: blocking)
    merging = ["merge_of_splits"] * (blocking.splits > 1)
    assert [dispatch.kernel for dispatch in plan.dispatches] == [f"attention_{blocking}", *merging]
    assert_close(outputs, g, feed)
    assert np.isnan(outputs["y"][0, :, 3:5]).all() == (weights == "weights")


@pytest.mark.parametrize(("shape", "axis"), [("5,3", 1), ("3,197", 1), ("2,5000", 1), ("70,13", 0), ("3,40,6", 1)])
def test_softmax_along_and_across_memory(shape, axis):
    engine = checked_run(graph(f"g (float[{shape}] x) => (float y) {{ y = Softmax<axis={axis}>(x) }}"))
    assert kernels(engine) == ["rows"]


@pytest.mark.parametrize("offset", [0, 1000])
def test_a_group_norm_as_pytorch_exports_it_is_taken_in_parts(offset):
    text = """g (float[2,4,36,33] x) => (float grouped, float y) {
        image = Conv(x, w, b)
        grouped = Reshape(image, shape)
        y = InstanceNormalization(grouped, gain, bias)
    }"""
    weights = {"w": normal(12, 4, 1, 1), "b": normal(12) + offset, "gain": normal(3), "bias": normal(3, seed=1)}
    g = graph(text, shape=np.int64([2, 3, -1]), **weights)
    engine = Engine(g, launch="validate")
    assert is_right(g.nodes[-1], {**g.weights, **engine.run(random_feed(g))})
    assert kernels(engine).count("rows") == 2


def test_a_very_long_sum_is_shared_out():
    engine = checked_run(graph("g (float[70001] x) => (float y) { s = Mul(x, x)\n y = ReduceSum(s) }"))
    assert kernels(engine).count("rows") == 2


def test_more_workgroups_than_one_dimension_holds():
    text = (
        "g (float[301,41] x) => (float y) { p = MatMul(x, w)\n s = Softmax(p)\n t = Concat<axis=0>(s, p)\n y = Neg(t) }"
    )
    engine = checked_run(graph(text, w=normal(41, 30)), target=replace(device(None).target, workgroups=7))
    assert all(x <= 7 and y > 1 for x, y in (dispatch.workgroups for dispatch in engine.plans()[0].dispatches))
