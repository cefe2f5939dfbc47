"""The engine's kernels in real Chromium, whose compiler is stricter than wgpu's."""

from dataclasses import replace

import numpy as np
import pytest

from tests.engine.conformance import misses
from tests.engine.support import assert_close, random_feed
from tests.engine.test_arithmetic import CHAINS, SPECIAL, weights
from tests.engine.test_weights import BITS, every_code
from tests.support.graphs import graph, normal
from ulpine.engine.compiler import Compiler
from ulpine.engine.lowering import rules
from ulpine.engine.plan import SIZES, Target
from ulpine.engine.tiling import Tiling
from ulpine.engine.tracing import Tracer
from ulpine.errors import BackendError
from ulpine.graph.cases import case_graphs
from ulpine.graph.evaluate import declared_step, evaluate
from ulpine.ops import records
from ulpine.web.remote import BrowserEngine, Stage

FLOAT = np.finfo(np.float32)
EXTREMES = {
    "lowest": FLOAT.min,
    "largest": FLOAT.max,
    "below": -np.inf,
    "above": np.inf,
    "subnormal": FLOAT.smallest_subnormal,
    "larger_subnormal": FLOAT.tiny / 3,
}
CONSTANTS = {name: np.float32(value) for name, value in EXTREMES.items()}
# Leaves `a` as it is, and puts every extreme constant into the kernel that makes it.
THROUGH_EXTREMES = """
    e1 = Clip(a, lowest, largest)   e2 = Clip(e1, below, above)
    e3 = Add(e2, subnormal)   e = Sub(e3, larger_subnormal)
"""
KINDS = {
    "map": "g (float[1,3,9,9] x) => (float e) {{ a = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(x) {} }}",
    "rows": "g (float[5,197] x) => (float e) {{ a = Softmax(x) {} }}",
    "product": "g (float[37,21] x, float[21,19] w) => (float e) {{ a = MatMul(x, w) {} }}",
    "attention": """g (float[1,2,40,16] q, float[1,2,16,44] k, float[1,2,44,16] v) => (float y) {{
        a = MatMul(q, k) {} p = Softmax(e) y = MatMul(p, v) }}""",
}


@pytest.fixture(scope="module")
def stage():
    return Stage()


def compiled(g, feed, **options):
    return Compiler(Target(), **options).compile(Tracer(g).trace(0, feed, {}).computed)


def with_extremes(kind):
    return graph(KINDS[kind].format(THROUGH_EXTREMES), **CONSTANTS)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_kernel_with_extreme_constants(stage, kind):
    g = with_extremes(kind)
    feed = random_feed(g)
    plan = compiled(g, feed)
    (dispatch,) = plan.dispatches
    assert dispatch.kernel.startswith(kind)
    for spelling in ("0x1.fffffep+127", "0xff800000", "0x7f800000", "0x00000001"):
        assert spelling in dispatch.source
    assert_close(stage.load(plan, Target()).run(feed), g, feed)


def test_a_case_of_every_operator(stage, monkeypatch):
    kinds, missed = set(), []
    load = stage.load

    def noting(plan, target):
        kinds.update(dispatch.kernel for dispatch in plan.dispatches)
        return load(plan, target)

    monkeypatch.setattr(stage, "load", noting)
    for key in sorted(rules()):
        g, feed = next(case_graphs(records()[key], 0))
        outputs = BrowserEngine(g, stage, Target(software=True)).run(feed)
        missed += [f"{key[1]}: {miss}" for miss in misses(g, feed, outputs)]
    assert not missed
    assert {"copy", "procedure"} <= kinds


@pytest.mark.parametrize(
    "tiling",
    [Tiling(64, 64, 8, 8, 8), Tiling(32, 32, 16, 4, 4, slices=4, splits=2), Tiling(1, 16, 64, 1, 4, 16, staged=False)],
    ids=str,
)
def test_each_kind_of_tiling(stage, tiling):
    g = with_extremes("product")
    feed = random_feed(g)
    plan = compiled(g, feed, divide=lambda *_: tiling)
    assert [d.kernel for d in plan.dispatches] == [f"product_{tiling}", *["sum_of_splits"] * (tiling.splits > 1)]
    assert_close(stage.load(plan, Target()).run(feed), g, feed)


def test_extreme_constants_arrive_bit_for_bit(stage):
    outputs = ", ".join(f"float[3] y_{name}" for name in CONSTANTS)
    nodes = " ".join(f"y_{name} = Where(pick, {name}, x)" for name in CONSTANTS)
    g = graph(f"g (bool[3] pick, float[3] x) => ({outputs}) {{ {nodes} }}", **CONSTANTS)
    got = BrowserEngine(g, stage, Target()).run({"pick": np.array([True, False, True]), "x": np.ones(3, np.float32)})
    for name, value in CONSTANTS.items():
        assert got[f"y_{name}"].tobytes() == np.array([value, 1, value], np.float32).tobytes()


def test_chains_are_computed_as_written(stage):
    for chain in CHAINS.values():
        g = graph(f"g (float[16] x) => (float y) {{ {chain} }}", **weights())
        with np.errstate(all="ignore"):
            expected = evaluate(g, {"x": SPECIAL}, declared_step)["y"]
        got = BrowserEngine(g, stage, Target()).run({"x": SPECIAL})["y"]
        np.testing.assert_allclose(got, expected, rtol=1e-6, atol=1e-37, err_msg=chain)


@pytest.mark.parametrize("width", [8, 7])
def test_packed_weights_are_decoded_exactly(stage, width):
    for name in BITS:
        g, feed, expected = every_code(name, width)
        np.testing.assert_array_equal(BrowserEngine(g, stage, Target()).run(feed)["y"], expected, err_msg=name)


def test_a_rejected_shader_is_reported_with_its_node_and_line(stage):
    g = graph("g (float[8] x) => (float[8] pooled) { pooled = Max(x, lowest) }", lowest=CONSTANTS["lowest"])
    plan = compiled(g, random_feed(g))
    (dispatch,) = plan.dispatches
    source = dispatch.source.replace("0x1.fffffep+127f", "3.40282347e+38f")  # which wgpu accepts
    number, line = next(entry for entry in enumerate(source.splitlines(), 1) if "e+38f" in entry[1])
    with pytest.raises(BackendError) as failure:
        stage.load(replace(plan, dispatches=(replace(dispatch, source=source),)), Target())
    assert str(failure.value).startswith(f"node pooled: the browser rejected the kernel map at line {number}: ")
    assert str(failure.value).endswith(line.strip())


def test_a_dispatch_that_webgpu_refuses_is_an_error_and_not_stale_numbers(stage):
    g = graph("g (float[8] x) => (float[8] y) { y = Neg(x) }")
    plan = compiled(g, random_feed(g))
    beyond = replace(plan, dispatches=(replace(plan.dispatches[0], workgroups=(70000, 1)),))
    with pytest.raises(BackendError, match=r"WebGPU failed: .*70000"):
        stage.load(beyond, Target()).run(random_feed(g))


def test_a_failed_check_names_its_node_and_the_next_run_is_clean(stage):
    table = normal(5, 4)
    g = graph("g (int64[2] ids) => (float[2,4] rows) { rows = Gather(table, ids) }", table=table)
    engine = BrowserEngine(g, stage, Target())
    with pytest.raises(BackendError, match="node rows"):
        engine.run({"ids": np.array([1, 5])})
    np.testing.assert_array_equal(engine.run({"ids": np.array([-1, 2])})["rows"], table[[-1, 2]])


def test_host_nodes_between_plans_and_a_change_of_shape(stage):
    g = graph("g (float[n] x) => (int64 y) { r = Relu(x)  found = NonZero(r)  y = Neg(found) }")
    engine = BrowserEngine(g, stage, Target())
    for size in (40, 72, 52):
        feed = {"x": normal(size)}
        assert_close(engine.run(feed), g, feed)
        assert engine.on_host == ("found",)


def test_a_kernel_that_serves_several_shapes_reads_its_sizes(stage):
    g, compiler = graph("g (float[n] x) => (float y) { y = Neg(x) }"), Compiler(Target())
    for size in (40, 72):
        feed = {"x": normal(size)}
        plan = compiler.compile(Tracer(g).trace(0, feed, {}).computed)
    assert plan.dispatches[0].bindings[-1].buffer == SIZES
    assert_close(stage.load(plan, Target()).run(feed), g, feed)


def test_products_that_share_a_kernel_and_attention_whose_keys_are_shared_out(stage):
    text = """g (float[8,16] x, float[300,16] memory) => (float y) {
        k = MatMul(memory, wk)   v = MatMul(memory, wv)   keys = Transpose(k)
        scores = MatMul(x, keys)   p = Softmax(scores)   y = MatMul(p, v) }"""
    g = graph(text, wk=normal(16, 16) / 8, wv=normal(16, 16, seed=1))
    feed = random_feed(g)
    plan = compiled(g, feed)
    assert [dispatch.kernel.split("_")[0] for dispatch in plan.dispatches] == ["product", "attention", "merge"]
    assert_close(stage.load(plan, Target()).run(feed), g, feed)
