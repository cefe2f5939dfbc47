"""Many samples: the cheap pass, the effect, and floors."""

import math
import weakref
from dataclasses import replace

import numpy as np
import pytest

import ulpine
from tests.support.backends import Stepped, faulty, fused, named, narrow_step
from tests.support.graphs import graph, model, normal
from ulpine.backends.runner import BackendRunner, SeriesFeed
from ulpine.errors import BackendError
from ulpine.explain.agreement import measure
from ulpine.graph.evaluate import declared_step
from ulpine.numerics.formats import BFLOAT16
from ulpine.targets.onnx.loading import Loader

MODEL = model(
    """g (float[1,n,32] x) => (float[1,12] logits) {
        a = MatMul(x, w)  b = Relu(a)  c = ReduceMean<keepdims=0>(b, axes)  logits = MatMul(c, v)
    }""",
    w=normal(32, 32),
    v=normal(32, 12, seed=1),
    axes=np.array([1]),
)
MARK = np.float32(0.123456)


def samples(count=50, marked=(), rows=lambda index: 16):
    made = [normal(1, rows(index), 32, seed=index + 10) for index in range(count)]
    for index in marked:
        made[index].flat[0] = MARK
    return made


def on_marked(edit, chosen=None):
    """A backend whose first product is faulty only on the marked samples."""

    def fault(compute, operands):
        y = np.array(compute(operands))
        return edit(y) if operands[0].flat[0] == MARK else y

    return faulty(chosen or named("a"), fault)


def judged(report):
    return [index for index, sample in enumerate(report.results[0].samples) if sample.verdict]


def test_most_healthy_samples_get_only_the_cheap_pass(real):
    stages = []
    report = ulpine.check(MODEL, real("onnxruntime"), samples=samples(), progress=lambda *told: stages.append(told))
    (result,) = report.results
    assert (report.verdict, len(result.samples), len(judged(report)) <= 3) == ("sound", 50, True)
    assert max(result.samples, key=lambda sample: sample.error).verdict == "sound"
    assert str(report).splitlines()[1].startswith("  Against float64, top-1 is unchanged on all 50; lowest cosine")
    assert f"{50 - len(judged(report))} more by the cheap pass (the outputs and 3 of 3" in result.tried[-1]
    assert ("running the samples", 49, 50) in stages
    assert ulpine.Report.from_json(report.to_json()) == report


@pytest.mark.parametrize("seed", range(4))
def test_a_fault_of_the_claimed_size_in_one_sample_is_found_and_named(seed):
    index = int(np.random.default_rng(seed).integers(1, 50))
    claimed = ulpine.check(MODEL, on_marked(lambda y: y), samples=samples()).results[0].sensitivity

    def lowest_element(y):  # which the Relu keeps from the outputs
        y.flat[y.argmin()] -= claimed * np.abs(y).max()
        return y

    (finding,) = ulpine.check(MODEL, on_marked(lowest_element), samples=samples(marked=[index])).findings
    assert (finding.verdict, finding.nodes, finding.sample) == ("wrong", ["a"], f"sample {index}")


def test_inherited_error_does_not_cover_a_fault_in_low_precision():
    body = "  ".join(f"m{i} = MatMul(t{i}, w)  t{i + 1} = Sin(m{i})" for i in range(8))
    w = (normal(32, 32) / 2).astype(np.float16)
    start, deep = (model(f"g (float16[64,32] t0) => (float16[64,32] {y}) {{ {body} }}", w=w) for y in ("t7", "t8"))
    given = [normal(64, 32, seed=seed).astype(np.float16) for seed in range(20)]
    marked = ulpine.Session(start, "numpy").run(given[13])["t7"]

    def fault(compute, operands):
        return compute(operands) * np.float16(1.02 if np.array_equal(operands[0], marked) else 1)

    report = ulpine.check(deep, faulty(named("m7"), fault), samples=given)
    assert min(sample.error for sample in report.results[0].samples) > 0.05
    assert [(finding.nodes, finding.sample) for finding in report.findings] == [(["m7"], "sample 13")]


def test_a_fault_of_the_untouched_model_alone_is_found():
    def step(call, network):
        is_fused = fused("a", "b")(call.node, network) and call.values[0].max() > 500
        return [(value * np.float32(1.01) if is_fused else value, dtype) for value, dtype in declared_step(call)]

    given = samples()
    given[33] *= 100
    assert [(f.verdict, f.sample) for f in ulpine.check(MODEL, Stepped(step), samples=given).findings] == [
        ("wrong", "sample 33")
    ]


def test_a_worse_sample_does_not_cover_a_faulty_one():
    given = samples(marked=[20])
    given[7] *= np.float32(1e38)  # which overflows, through no fault of the backend
    with np.errstate(all="ignore"):
        report = ulpine.check(MODEL, on_marked(lambda y: y * np.float32(1.001)), samples=given)
    assert ("wrong", "sample 20") in [(finding.verdict, finding.sample) for finding in report.findings]


def test_a_nan_that_float64_makes_too_is_the_models_fault():
    given = [np.abs(normal(64, seed=seed)) for seed in range(20)]
    given[11] *= 0
    network = model("g (float[64] x) => (float[64] y) { s = ReduceSum(x)  y = Div(x, s) }")
    assert [(f.verdict, f.sample) for f in ulpine.check(network, "numpy", samples=given).findings] == [
        ("model-fault", "sample 11")
    ]


def test_a_faulty_majority_is_found_without_judging_it_all():
    report = ulpine.check(MODEL, on_marked(lambda y: y * np.float32(1.001)), samples=samples(marked=range(5, 50)))
    assert (report.verdict, len(judged(report)) <= 10) == ("wrong", True)


def test_each_shape_is_judged():
    report = ulpine.check(MODEL, "numpy", samples=samples(30, rows=lambda index: {11: 3, 12: 3, 25: 7}.get(index, 16)))
    assert {0, 25} <= set(judged(report))
    assert {11, 12} & set(judged(report))


@pytest.mark.parametrize("crashes", [False, True])
def test_what_only_the_cheap_pass_saw_is_no_pass(crashes):
    class Forgetful(Stepped):
        def run(self, network, feed, repeat=1):
            run = super().run(network, feed, repeat)
            if not isinstance(feed, SeriesFeed) or feed["x"].flat[0] != MARK:
                return run
            if crashes:
                raise BackendError("out of memory")
            return replace(run, outputs=[{name: -value for name, value in run.outputs[0].items()}])

    report = ulpine.check(MODEL, Forgetful(lambda call, _: declared_step(call)), samples=samples(20, marked=[9]))
    assert (report.exit_code, [finding.sample for finding in report.findings]) == (3, ["sample 9"])


def test_one_wrong_expected_output_among_many_is_found():
    given, session = samples(20), ulpine.Session(MODEL, "numpy")
    expected = [session.run(x)["logits"] * (1.01 if index == 13 else 1) for index, x in enumerate(given)]
    report = ulpine.check(MODEL, "numpy", samples=given, expected=expected)
    assert [(finding.kind, finding.sample) for finding in report.findings] == [("expected", "sample 13")]


def test_files_are_not_kept_in_memory(tmp_path, monkeypatch):
    for index, x in enumerate(samples(60)):
        np.save(tmp_path / f"{index}.npy", x)
    (tmp_path / "30.npy").write_text("rubbish")
    alive, counts, load = weakref.WeakSet(), [], Loader.__call__

    def watched(self, sample):
        alive.add((loaded := load(self, sample)).made)
        counts.append(len(alive))
        return loaded

    monkeypatch.setattr(Loader, "__call__", watched)
    report = ulpine.check(MODEL, "numpy", samples=tmp_path, require="top1=0.5")
    assert (report.exit_code, [finding.sample for finding in report.findings]) == (3, ["30.npy"])
    assert len(counts) >= 59
    assert max(counts) <= 10


def test_a_changed_top1_leads_the_report():
    report = ulpine.check(
        MODEL, on_marked(lambda y: y * (np.arange(32) == 1).astype(np.float32)), samples=samples(marked=[9])
    )
    assert "top-1 changed on 1 of 50: sample 9;" in str(report).splitlines()[1]
    assert "100%" not in str(report)
    assert all("top-1 changed on 1 of 50" in text for text in (report.to_markdown(), report.to_html()))
    assert 'class="own wrong"' in report.to_html().partition('class="series"')[2].partition("</svg>")[0]


@pytest.mark.parametrize(
    ("backend", "require", "verdict", "code"),
    [
        ("numpy", "snr=100", "sound", 0),
        ("numpy", ["top1=100%", "SNR >= 200 dB"], "sound", 1),
        (Stepped(lambda call, _: narrow_step(BFLOAT16)(call)), None, "imprecise", 1),
        (Stepped(lambda call, _: narrow_step(BFLOAT16)(call)), {"cosine": 0.999}, "imprecise", 0),
        (Stepped(lambda call, _: narrow_step(BFLOAT16)(call)), "cosine=0.999,snr=90", "imprecise", 1),
        (on_marked(lambda y: y * np.float32(1.001)), "cosine=0.9", "wrong", 1),
    ],
)
def test_floors_decide_the_exit_code(backend, require, verdict, code):
    report = ulpine.check(MODEL, backend, samples=samples(2, marked=[1]), require=require)
    assert (report.verdict, report.exit_code) == (verdict, code)
    assert ("NOT met" in str(report)) == bool(code and require and verdict != "wrong")


def test_a_floor_that_cannot_be_measured_is_no_pass():
    scalar = model("g (float[4] x) => (float y) { y = ReduceSum<keepdims=0>(x) }")
    assert ulpine.check(scalar, "numpy", require="top1=1").exit_code == 3
    for request in ("top1=99", "accuracy=1", "snr", "cosine=nan"):
        with pytest.raises(ulpine.UsageError, match="cannot be required"):
            ulpine.check(scalar, "numpy", require=request)


def test_the_figures_are_those_of_their_definitions():
    right = np.array([[3.0, 4.0, -np.inf], [0.0, 1.0, -np.inf]])
    mine = np.array([[4.0, 3.0, -np.inf], [0.0, 1.0, -np.inf]], np.float16)
    found = measure("", {"logits": mine, "present.0.key": -right}, {"logits": right, "present.0.key": right})
    assert (found.rows, found.changed, found.error) == (2, 1, 0.25)
    assert (found.cosine, found.snr) == pytest.approx((25 / 26, 10 * math.log10(26 / 2)))
    mine[1, 0] = np.nan
    assert (measure("", {"y": mine}, {"y": right}).snr, measure("", {}, {"y": right}).cosine) == (-math.inf, -1)


def test_a_nan_item_of_a_batch_is_named_and_logits_are_always_shown():
    others = [f"o{index}" for index in range(6)]
    network = model(
        f"g (float[4,12] x) => (float[4,12] logits, {', '.join(f'float[4,1,12] {name}' for name in others)}) {{"
        f"logits = Neg(x)  s = Sqrt(x)  {' '.join(f'{name} = Unsqueeze(s, one)' for name in others)} }}",
        one=np.array([1]),
    )
    x = np.abs(normal(4, 12))
    x[2, 5] = -1
    text = str(ulpine.check(network, "numpy", inputs=x))
    assert all(words in text for words in ("logits float32[4, 12]", "only in item 2 of the batch", "first of 4 rows"))


def test_series_keep_their_builds_apart(real):
    backend, x = real("onnxruntime"), normal(3)
    runners = [
        BackendRunner(backend, graph(f"g (float[n] x) => (float[n] y) {{ y = {op}(x) }}")) for op in ("Neg", "Abs")
    ]
    for size in (3, 2, 3):
        assert [run({"x": x[:size]})["y"].tolist() for run in runners] == [(-x[:size]).tolist(), abs(x[:size]).tolist()]
        with pytest.raises(BackendError):
            runners[0]({"x": x.astype(np.int8)})
