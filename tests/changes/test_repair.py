"""The ranking of lossy layers, and `--repair`."""

from functools import partial

import numpy as np
import onnx
import onnx.version_converter
import pytest

import ulpine
from benchmarks.changes import tools
from tests.support.changes import compared, through, weights
from tests.support.graphs import model, normal

pytestmark = pytest.mark.filterwarnings("ignore")
SAMPLES = [{"x": normal(size, 64, seed=size)} for size in range(2, 10)]


def with_outlier(weight, size):
    weight[0, 0] = size
    return weight


def network():
    """`loud` has the largest error of its own, but hardly reaches the output. `fragile` harms that most."""
    text = """g (float[n,64] x) => (float[n,16] y) {
        first = MatMul(x, w1)\n a = Tanh(first)
        loud = MatMul(a, w2)\n faint = Mul(loud, little)
        fragile = MatMul(a, w3)\n b = Tanh(fragile)\n both = Add(b, faint)
        mean = ReduceMean<axes=[1]>(both)\n centred = Sub(both, mean)
        y = MatMul(centred, w4) }"""
    w1, w2, w3 = (weights(64, 64, seed=seed) for seed in range(3))
    proto = model(
        text,
        17,
        w1=w1,
        w2=with_outlier(w2, 60),
        w3=with_outlier(w3, 15),
        w4=weights(64, 16, seed=4),
        little=np.float32(1e-3),
    )
    onnx.helper.set_model_props(proto, {"labels": "a b"})
    return proto


TOOLS = {
    "dynamic": tools.dynamic,
    "static": partial(tools.static, feeds=SAMPLES, per_channel=False, op_types_to_quantize=["MatMul"]),
    "operators": partial(tools.static, feeds=SAMPLES, operators=True, op_types_to_quantize=["MatMul"]),
}


def snr_of(path, original):
    results = compared(original, path, "onnxruntime", samples=SAMPLES).samples
    return min(result.snr for result in results)


@pytest.mark.parametrize("tool", TOOLS)
def test_the_layer_that_harms_the_output_most_comes_first_and_is_the_one_restored(real, tmp_path, tool):
    changed, target = through(TOOLS[tool], network(), tmp_path), tmp_path / "repaired.onnx"
    result = compared(network(), changed, real("onnxruntime"), samples=SAMPLES, require="snr=24", repair=target)

    order = [layer.original_nodes[0] for layer in result.layers]
    assert order[0] == "fragile"
    assert order.index("loud") > order.index("first")
    assert not result.floors[0].met
    assert result.repair.restored[0].original_nodes == ("fragile",)
    assert len(result.repair.restored) <= 2
    assert (result.exit_code, result.repair.searched + result.repair.held_out) == (0, len(SAMPLES))
    assert result.repair.held_out > 0
    assert snr_of(target, network()) >= 24
    onnx.checker.check_model(repaired := onnx.load(target), full_check=True)
    assert ("labels", "a b") in [(entry.key, entry.value) for entry in repaired.metadata_props]
    report = ulpine.Report((result,))
    assert all('["fragile"' in text for text in (str(report), report.to_markdown()))
    assert "share of the noise" in report.to_html()
    assert ulpine.Report.from_json(report.to_json()).results[0].repair == result.repair


def test_the_list_works_in_the_users_own_quantiser(real, tmp_path):
    changed = through(tools.dynamic, network(), tmp_path)
    settings = {"samples": SAMPLES, "require": "snr=24"}
    repair = compared(network(), changed, real("onnxruntime"), repair=tmp_path / "r.onnx", **settings).repair
    names = [name for layer in repair.restored for name in layer.original_nodes]
    again = through(tools.dynamic, network(), tmp_path, nodes_to_exclude=names)
    assert compared(network(), again, real("onnxruntime"), **settings).exit_code == 0


def test_layers_are_restored_across_opsets(real, tmp_path):
    changed = onnx.version_converter.convert_version(through(tools.four_bits, network(), tmp_path), 21)
    result = compared(
        network(), changed, real("onnxruntime"), samples=SAMPLES, require="snr=19", repair=tmp_path / "r.onnx"
    )
    assert snr_of(result.repair.path, network()) >= 19


def test_an_overflow_is_repaired_though_the_floor_is_met_here(real, tmp_path):
    text = """g (float[n,64] x) => (float[n,16] y) { square = Mul(x, x)\n mean = ReduceMean<axes=[1]>(square)
        root = Sqrt(mean)\n unit = Div(x, root)\n y = MatMul(unit, w) }"""
    original, samples = model(text, 17, w=weights(64, 16, seed=1)), [{"x": 400 * one["x"]} for one in SAMPLES]
    changed, backend = through(tools.float16, original, tmp_path), real("onnxruntime")
    result = compared(original, changed, backend, samples=samples, require="cosine=0.99", repair=tmp_path / "r.onnx")
    assert [layer.original_nodes[0] for layer in result.repair.restored] == ["square", "mean", "root"]
    assert (result.verdict, compared(original, result.repair.path, backend, samples=samples).verdict) == (
        "model-fault",
        "imprecise",
    )


def test_a_floor_out_of_reach_writes_nothing_and_says_how_near_it_came(real, tmp_path):
    changed, target = through(tools.dynamic, network(), tmp_path), tmp_path / "repaired.onnx"
    result = compared(network(), changed, real("onnxruntime"), samples=SAMPLES, require="snr=200", repair=target)
    assert (target.exists(), result.exit_code, "out of reach" in result.repair.words) == (False, 1, True)
    assert 40 < result.repair.floors[0].reached < 200


@pytest.mark.parametrize(
    ("target", "settings", "words"),
    [
        ("changed.onnx", {"require": "snr=20"}, "one of the files to read"),
        ("original.onnx", {"require": "snr=20"}, "one of the files to read"),
        ("new.onnx", {}, "needs a floor"),
        ("new.onnx", {"require": "snr=20", "inputs": SAMPLES[0]}, "at least two"),
    ],
)
def test_a_repair_that_cannot_be_done_is_refused_before_the_work(tmp_path, target, settings, words):
    for name in ("original.onnx", "changed.onnx"):
        onnx.save(network(), tmp_path / name)
    with pytest.raises(ulpine.UsageError, match=words):
        compared(tmp_path / "original.onnx", tmp_path / "changed.onnx", repair=tmp_path / target, **settings)


def test_an_underflow_is_repaired_with_the_node_before_the_one_that_shows_it(real, tmp_path):
    text = "g (float[n,64] x) => (float[n,16] y) { p = MatMul(x, w)\n s = Softmax(p)\n y = Log(s) }"
    original, backend = model(text, 17, w=8 * weights(64, 16, seed=1)), real("onnxruntime")
    changed = through(tools.float16, original, tmp_path)
    result = compared(original, changed, backend, samples=SAMPLES, require="cosine=0.99", repair=tmp_path / "r.onnx")
    assert [layer.original_nodes[0] for layer in result.repair.restored] == ["s", "y"]
    assert compared(original, result.repair.path, backend, samples=SAMPLES).verdict == "imprecise"
