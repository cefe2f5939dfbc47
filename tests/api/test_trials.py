"""The feeds that a check makes of its own accord."""

from dataclasses import replace

import numpy as np
import pytest

import ulpine
from tests.support.graphs import model, normal
from ulpine.errors import BackendError, CrashError

DENSE = model(
    "g (float[batch,seq,8] x) => (float[batch,seq,4] y) { a = MatMul(x, w)  b = Tanh(a)  y = Neg(b) }", w=normal(8, 4)
)
BRANCHES = """y = If(c) <then_branch = t () => (float[] p) { p = Tanh(x) },
                         else_branch = e () => (float[] q) { q = Sigmoid(x) }>"""
UNKNOWN_SHAPES = "s = com.microsoft.Gelu(x)"  # onnx infers nothing beyond it


class Tampered:
    """ONNX Runtime, with `fault(outputs, feed)` applied to each run. It keeps the feeds of whole runs."""

    spec = "tampered"

    def __init__(self, inner, fault=lambda outputs, feed: None):
        self.inner, self.fault, self.feeds = inner, fault, []

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def remedies(self):
        return []

    def run(self, graph, feed, repeat=1):
        self.feeds.append(feed)
        run = self.inner.run(graph, feed, repeat)
        outputs = [{name: np.array(value) for name, value in one.items()} for one in run.outputs]
        for one in outputs:
            self.fault(one, feed)
        return replace(run, outputs=outputs)


def doubling(name, when=lambda value: True):
    def fault(outputs, feed):
        if name in outputs and when(outputs[name]):
            outputs[name] = outputs[name] * 2

    return fault


@pytest.fixture
def checked(real):
    def check(network, fault=None, **options):
        backend = real("onnxruntime")
        report = ulpine.check(network, Tampered(backend, fault) if fault else backend, **options)
        assert ulpine.Report.from_json(report.to_json()).results[0].tried == report.results[0].tried
        return report.results[0]

    return check


def names(phrases):
    return [phrase.partition(" (")[0] for phrase in phrases]


@pytest.mark.parametrize(
    ("when", "sample"),
    [
        (lambda y: y.shape[0] > 1, "batch=3 seq=37"),
        (lambda y: y.shape[1] % 2 and y.shape[1] > 1, "batch=3 seq=37"),
        (lambda y: y.size == 4, "batch=1 seq=1"),
        (lambda y: y.shape[0] > 1 and y.shape[1] == 1, "batch=3 seq=1"),
    ],
)
def test_a_fault_at_other_sizes_is_found_once_with_one_repro(checked, tmp_path, when, sample):
    result = checked(DENSE, doubling("y", when), out=tmp_path)
    (finding,) = result.findings
    assert (finding.verdict, finding.nodes, finding.sample) == ("wrong", ["y"], sample)
    assert [str(path) for path in tmp_path.iterdir()] == [finding.repro]
    assert [node.status for node in result.nodes] == ["sound", "sound", "wrong"]


def test_what_the_user_fixed_stays_fixed(checked):
    assert names(checked(DENSE, shapes={"batch": 2}).tried) == ["seq=37", "seq=1"]
    assert checked(DENSE, shapes={"x": (1, 5, 8)}).tried == checked(DENSE, inputs=normal(1, 5, 8)).tried == ()


def test_one_query_is_tried_beside_several_keys(checked):
    network = model("g (float[1,2,q,8] x, float[1,2,kv,8] k) => (float[1,2,q,8] y) { y = Attention(x, k, k) }", 23)
    assert names(checked(network).tried) == ["q=37 kv=19", "q=1 kv=1", "q=1 kv=19", "q=37 kv=1"]


def test_the_model_has_run_another_size_and_other_values_before(real):
    backend, x = Tampered(real("onnxruntime")), normal(1, 5, 8)
    ulpine.check(DENSE, backend, inputs=x)
    size, values = next(feed.earlier for feed in backend.feeds if getattr(feed, "earlier", ()))
    assert size["x"].shape != x.shape == values["x"].shape
    assert not np.array_equal(values["x"], x)


@pytest.mark.parametrize(
    ("body", "tried"),
    [
        ("y = Conv(x, w)", ["n=3 h=37 w=43", "n=1 h=5 w=5"]),
        ("y = SpaceToDepth<blocksize=8>(x)  z = DepthToSpace<blocksize=8>(y)  u = Add(z, x)", ["n=3 h=40 w=56"]),
        ("t = Transpose<perm=[0,1,3,2]>(x)  y = Concat<axis=1>(x, t)", ["n=3 h=19 w=19", "n=1 h=1 w=1"]),
        (f"{UNKNOWN_SHAPES}  y = Conv(s, w)", ["n=3 h=37 w=43", "n=1 h=5 w=5"]),
    ],
)
def test_only_sizes_that_the_model_accepts_are_tried(checked, body, tried):
    result = checked(
        model(f"g (float[n,3,h,w] x) => (float[] y) {{ {body.replace(' w)', ' k)')} }}", k=normal(2, 3, 5, 5))
    )
    assert (result.verdict, result.judged) == ("sound", len(result.nodes))
    assert names(result.tried)[: len(tried)] == tried


def test_a_short_position_table_gets_a_short_length(checked):
    text = """g (int64[1,n] ids) => (float[] y) {
        n = Shape<start=1>(ids)  m = Squeeze(n)  r = Range(zero, m, one)  y = Gather(table, r) }"""
    result = checked(model(text, table=normal(32, 4), zero=np.int64(0), one=np.int64(1)))
    assert (result.verdict, names(result.tried)) == ("sound", ["n=19", "n=1"])


def test_sizes_at_which_the_model_makes_nan_are_no_finding(checked):
    text = """g (float[2,n] x) => (float[] y) {
        m = ReduceMean(x, axes)  d = Sub(x, m)  s = ReduceL2(d, axes)  y = Div(d, s) }"""
    result = checked(model(text, axes=np.int64([1])))
    assert result.verdict == "sound"
    assert names(result.tried) == ["n=37", "n=2"]
    assert names(result.untried) == ["n=1"]


def test_sizes_that_contradict_the_declared_outputs_are_not_tried(checked):
    result = checked(model("g (float[n,4] x) => (float[1,4] y) { y = Relu(x) }"))
    assert result.tried == ()
    assert "declares y as [1, 4]" in result.untried[0]


@pytest.mark.parametrize(("error", "verdict"), [(BackendError, "sound"), (CrashError, "undecided")])
def test_a_backend_may_refuse_a_batch_but_not_crash_on_it(checked, error, verdict):
    def fault(outputs, feed):
        if any(value.ndim == 3 and len(value) > 1 for value in outputs.values()):
            raise error("one at a time")

    result = checked(DENSE, fault)
    assert result.verdict == verdict
    if verdict == "sound":
        assert result.untried[0] == "batch=3 seq=37 (awkward sizes): the backend fails on it: one at a time"
        assert "batch=1 seq=37" in names(result.tried)


@pytest.mark.parametrize("before", ["s = Relu(x)", UNKNOWN_SHAPES])
def test_sizes_are_found_where_the_usual_ones_are_rejected(checked, before):
    network = model(f"g (float[1,1,n] x) => (float[] y) {{ {before}  y = Conv(s, w) }}", w=normal(2, 1, 100))
    result = checked(network)
    assert result.verdict == "sound"
    assert result.inputs[0].startswith("x float32[1, 1, 512]")


def test_where_none_are_found_the_report_tells_what_to_give(checked):
    result = checked(model("g (float[1,n] x) => (float[] y) { y = Reshape(x, s) }", s=np.int64([7, 13])))
    assert result.verdict == "undecided"
    assert result.notes[-1].endswith("--shape n=32")


@pytest.mark.parametrize(
    ("inputs", "condition", "sample"),
    [
        ("bool c", "", "c=False"),
        ("int64 sr", "c = Equal(sr, rate)", "sr=8000"),
        ("float[n] z", "n = Size(z)  c = Less(n, limit)", "n=100"),
    ],
)
def test_a_branch_that_a_flag_or_a_size_steers_is_tried(checked, inputs, condition, sample):
    text = f"g (float[4] x, {inputs}) => (float[4] y) {{ {condition} {BRANCHES} }}"
    result = checked(model(text, rate=np.int64(16_000), limit=np.int64(100)), doubling("q"))
    assert [(f.verdict, f.places[0].op, f.sample) for f in result.findings] == [("wrong", "Sigmoid", sample)]
    assert result.untried == ()


def test_a_branch_that_the_data_steers_is_named_and_forced_if_thorough(checked):
    text = f"g (float[64] x) => (float[64] y) {{ m = ReduceMax<keepdims=0>(x)  c = Less(m, top) {BRANCHES} }}"
    network = model(text, top=np.float32(1e6))
    result = checked(network, doubling("q"))
    assert (result.verdict, [phrase.partition(":")[0] for phrase in result.untried]) == (
        "sound",
        ["the else branch of y"],
    )
    (finding,) = checked(network, doubling("q"), thorough=True).findings
    assert (finding.verdict, finding.sample) == ("wrong", "the else branch of y, forced")


def test_the_users_own_flag_is_left_alone(checked):
    result = checked(model(f"g (float[4] x, bool c) => (float[4] y) {{ {BRANCHES} }}"), inputs={"c": np.array(True)})
    assert (result.tried, len(result.untried)) == ((), 1)


def test_thorough_tries_zero_trips(checked):
    text = """g (float[3] x, int64 steps) => (float[3] y) {
        y = Loop(steps, go, x) <body = b (int64 i, bool c, float[3] a) => (bool d, float[3] z) {
            d = Identity(c) z = Tanh(a) }> }"""

    def fault(outputs, feed):
        if feed.get("steps") == 0:
            outputs["y"] = 0 * outputs["y"]

    assert checked(model(text, go=True), fault).verdict == "sound"
    result = checked(model(text, go=True), fault, thorough=True)
    assert names(result.tried) == ["steps=0", "steps=1"]
    assert [(finding.verdict, finding.sample) for finding in result.findings] == [("wrong", "steps=0")]


def test_thorough_tries_the_ends_of_a_table_and_negative_indices(checked):
    network = model("g (int64[4] ids) => (float[4,2] y) { y = Gather(table, ids) }", table=normal(50, 2))
    result = checked(network, thorough=True)
    assert (result.verdict, names(result.tried)) == ("sound", ["ids=0,49,1", "ids=-1,-50"])


@pytest.mark.parametrize(("threshold", "verdict"), [(4, "wrong"), (1e9, "sound")])
def test_nodes_that_computed_nothing_get_larger_values_or_are_named(checked, threshold, verdict):
    text = "g (float[32] x) => (float[] y) { kept = Greater(x, top)  c = Compress(x, kept)  y = Tanh(c) }"
    result = checked(model(text, top=np.float32(threshold)), doubling("y"))
    assert result.verdict == verdict
    assert any("computed nothing" in phrase for phrase in result.untried) == (verdict == "sound")


def test_a_dump_gets_the_main_feed_alone(real):
    backend = Tampered(real("onnxruntime"))
    backend.spec = "dump:tensors.npz"
    (result,) = ulpine.check(DENSE, backend).results
    assert result.tried == ()
    assert backend.feeds
    assert not any(getattr(feed, "earlier", ()) for feed in backend.feeds)
