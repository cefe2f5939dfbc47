"""The benchmark's own parts: its figures mean nothing unless its healthy devices are right and its faults are real."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.random_graphs import scores
from benchmarks.random_graphs.emulator import Emulator, bf16
from benchmarks.random_graphs.faults import Fault, Planter
from benchmarks.random_graphs.models import random_model
from benchmarks.random_graphs.planted import Planted
from benchmarks.random_graphs.trials import Record, Runner, Trial
from tests.support.graphs import graph, normal
from ulpine.backends.protocol import Feed
from ulpine.graph.cut import expose
from ulpine.graph.load import load_model

PLAIN = Emulator("float32")
LAYER = "g (float[n,8] x) => (float[n,8] y) { [mul] m = MatMul(x, w) [add] a = Add(m, m) [tanh] y = Tanh(a) }"


@pytest.fixture(params=["emulated", "onnxruntime"])
def host(request, real):
    return PLAIN if request.param == "emulated" else real(request.param)


def y_of(backend, model, feed):
    return backend.run(model, feed).outputs[0]["y"]


def test_the_emulator_agrees_with_a_real_runtime(real):
    for seed in range(40):
        model = random_model(seed)
        loaded, feed = load_model(model.proto), model.feed(seed)
        assert 8 <= len(loaded.nodes) <= 60
        ours, theirs = (backend.run(loaded, feed).outputs[0] for backend in (PLAIN, real("onnxruntime")))
        for name, y in theirs.items():
            assert np.abs(ours[name] - y).max() < 1e-4 * np.abs(y).max(), seed


def test_a_fused_tensor_is_rounded_only_once_it_is_an_output():
    model, feed = graph(LAYER, w=normal(8, 8) / 8), {"x": normal(5, 8, seed=1)}
    device = Emulator("bf16", stores=bf16)
    assert np.array_equal(y_of(device, model, feed), bf16(y_of(PLAIN, model, feed)))
    assert not np.array_equal(y_of(device, expose(model), feed), y_of(device, model, feed))


def test_a_fusion_fault_needs_its_whole_group_unexposed(host):
    model, feed = graph(LAYER, w=normal(8, 8)), {"x": normal(5, 8, seed=1)}
    faulty, right = Planted(host, Fault("factor", ("add", "tanh"), 0.5)), y_of(host, model, feed)
    assert np.allclose(y_of(faulty, model, feed), 1.5 * right)
    assert np.allclose(y_of(faulty, expose(model), feed), right)


def test_a_state_fault_needs_an_earlier_run(host):
    model, feed = graph(LAYER, w=normal(8, 8)), {"x": normal(5, 8, seed=1)}
    other, smaller, right = {"x": normal(5, 8, seed=2)}, {"x": normal(2, 8)}, y_of(host, model, feed)
    stale, short = Planted(host, Fault("stale-input", ("mul",))), Planted(host, Fault("stale-size", ("tanh",)))
    for faulty in (stale, short):
        assert np.allclose(y_of(faulty, model, feed), right)
        assert faulty.run(model, Feed(feed, [smaller, other])).earlier == 2
    assert np.allclose(y_of(stale, model, Feed(feed, [smaller, other])), y_of(host, model, other))
    assert np.allclose(y_of(short, model, Feed(feed, [smaller])), right * (np.arange(5) < 2)[:, None])


@pytest.mark.parametrize("form", ["float32", "float16", "qdq", "dynamic"])
def test_drawn_faults_run_on_a_real_runtime(real, form):
    changed = 0
    for seed in range(4):
        model = random_model(seed, form)
        loaded, feed = load_model(model.proto), model.feed(seed)
        planter = Planter(model, loaded, np.random.default_rng(seed))
        right = real("onnxruntime").run(loaded, feed).outputs[0]
        for fault in (planter.fusion_fault(0.1), planter.node_fault([0.1])):
            wrong = Planted(real("onnxruntime"), fault).run(loaded, feed).outputs[0]
            changed += any(not np.array_equal(wrong[name], right[name]) for name in right)
    assert changed >= 6


def test_a_trial_is_classed_by_what_the_judge_says():
    with Runner() as runner:
        assert [runner.run(Trial("tf32", 1, family))[0].outcome for family in ("healthy", "node")] == ["right"] * 2


def test_the_smallest_size_seen_needs_every_larger_one_seen():
    found = Record(Trial("bf16", 0, "fusion"), "", 8, "right")
    records = [replace(found, fault=Fault("factor", ("a", "b"), size)) for size in (0.01, 0.03, 0.05, 0.1)]
    records += [replace(records[1], outcome="below sensitivity"), replace(records[3], outcome="not reached")]
    assert scores.figures("bf16", records)["smallest_seen"] == 0.05


@pytest.mark.parametrize("trial", ["bf16/2030/healthy", "float16/2079/healthy"])
def test_a_few_values_that_fit_two_formats_do_not_add_the_second(trial):
    with Runner() as runner:
        assert runner.run(Trial.parse(trial))[0].outcome == "right"


def test_many_flips_at_exact_ties_may_add_up():
    with Runner() as runner:
        assert runner.run(Trial.parse("float16/3585/healthy"))[0].outcome == "right"


@pytest.mark.parametrize("seed", [1231, 1489])
def test_truncating_tf32_is_proved_at_a_product_with_one_result(seed):
    with Runner() as runner:
        record, _ = runner.run(Trial.parse(f"tf32/{seed}/healthy"))
    assert record.outcome == "right"
