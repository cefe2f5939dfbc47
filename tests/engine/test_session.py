"""The engine's interface: plans for shapes, ownership, profiles, dumps and tuning."""

import gc
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import psutil
import pytest

from tests.engine.support import assert_close, kernels, random_feed
from tests.support.graphs import graph, normal
from ulpine.engine import Engine, adapters, compiler, stretches, tuning
from ulpine.engine.gpu.memory import Working
from ulpine.engine.gpu.player import Player
from ulpine.engine.plan import Target

LAYER = graph("g (float[N,16] x) => (float y) { p = MatMul(x, w)\n y = Softmax(p) }", w=normal(16, 12))
FEED = {"x": normal(9, 16)}


def test_a_growing_sequence_stops_compiling_and_shares_its_weights():
    engine, sources = Engine(LAYER, pad=False), []
    for length in range(33, 63):
        feed = {"x": normal(length, 16)}
        assert_close(engine.run(feed), LAYER, feed)
        sources.append({dispatch.source for dispatch in engine.plans()[0].dispatches})
    assert len(set().union(*sources)) <= 12  # of 60 dispatches
    assert len({id(b.contents) for plan in engine.plans() for b in plan.buffers if b.contents is not None}) == 1


def test_a_shape_that_comes_back_is_not_compiled_again_and_all_share_their_working_memory(monkeypatch):
    engine, feeds = Engine(LAYER, pad=False), [{"x": normal(length, 16)} for length in range(33, 53)]
    before = working_buffers()
    for feed in feeds:
        engine.run(feed)
    monkeypatch.delattr(compiler.Compiler, "compile")
    for feed in feeds:
        for _ in range(6):  # the later runs are recorded ahead
            assert_close(engine.run(feed), LAYER, feed)
    assert_close(engine.run(feeds[0]), LAYER, feeds[0])
    assert working_buffers() - before <= 6  # each of the 20 plans needs two


def working_buffers():
    gc.collect()
    return sum(type(thing) is Working for thing in gc.get_objects())


def test_plans_with_large_constants_of_their_own_are_dropped(monkeypatch):
    monkeypatch.setattr(stretches, "_RETIRED_BYTES", 110_000)
    text = "g (float[N,100] x) => (float y) { s = Shape(x)\n c = ConstantOfShape(s)\n y = Add(x, c) }"
    engine = Engine(graph(text), pad=False)
    for length in range(100, 120):
        engine.run({"x": normal(length, 100)})
    assert len(engine.plans()) == 8 + 2 + 1  # those that are ready, two of 45 KB, and the one that has just left


def test_the_caller_owns_the_results_and_threads_may_share_an_engine():
    engine = Engine(LAYER)
    feeds = [{"x": normal(16, 9, seed=seed).T} for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(engine.run, feeds))
    for feed, outputs in zip(feeds, results, strict=True):
        assert outputs["y"].flags.writeable
        assert_close(outputs, LAYER, feed)


def test_a_large_input_arrives_whole():
    g = graph("g (float[3,333337] x) => (float y) { y = Neg(x) }")
    feed = random_feed(g)
    np.testing.assert_array_equal(Engine(g).run(feed)["y"], -feed["x"])


def test_an_interrupted_run_does_not_spoil_the_next(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    engine = Engine(LAYER)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Player, "_collect", interrupt)
        engine.run(FEED)
    assert_close(engine.run(FEED), LAYER, FEED)


def test_a_profile_names_every_node():
    times = Engine(LAYER).profile(FEED)
    assert [time.nodes for time in times] == [("p",), ("y",)]
    assert all(time.seconds > 0 for time in times)


def test_a_dumped_shader_keeps_a_nodes_name_as_text(tmp_path):
    nodes = (replace(LAYER.nodes[0], label="../a\nb"), LAYER.nodes[1])
    Engine(replace(LAYER, nodes=nodes), dump=tmp_path).run(FEED)
    first, _ = sorted(tmp_path.iterdir())
    assert first.read_text().startswith("// node '../a\\nb'\n@group(0)")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The tuner's file, in a folder of the test's own. The second candidate is made to look the fastest."""
    monkeypatch.setattr(tuning, "user_cache_path", lambda _: tmp_path / "cache")
    monkeypatch.setattr(tuning, "_WARM_UP_SECONDS", (0, 0))
    measure = Player.time

    def rigged(player, values):
        return measure(player, values)[0], [1 if "8x8" in d.kernel else 2 for d in player.plan.dispatches]

    monkeypatch.setattr(Player, "time", rigged)
    return tuning.cache_file(adapters()[0])


def tuned_kernel():
    engine = Engine(LAYER, tune=True, target=Target(software=True))
    assert_close(engine.run(FEED), LAYER, FEED)
    return engine.plans()[0].dispatches[0].kernel


def test_the_fastest_candidate_wins_and_is_remembered(cache, monkeypatch):
    assert "8x8" in tuned_kernel()
    monkeypatch.delattr(Player, "time")
    assert "8x8" in tuned_kernel()


def test_a_fast_candidate_that_is_slightly_wrong_is_refused(cache, monkeypatch):
    write = compiler.contraction

    def faulty(group, setting, tiling):
        kernels = write(group, setting, tiling)
        spoiled = [
            replace(k, blank=k.blank.replace(", sum0_0);\n    }", ", sum0_0 * 1.0001);\n    }")) for k in kernels
        ]
        assert spoiled != kernels
        return spoiled if tiling.thread_rows == 8 else kernels

    monkeypatch.setattr(compiler, "contraction", faulty)
    assert "4x8" in tuned_kernel()


def test_split_products_of_one_operand_can_win(cache, monkeypatch):
    """The second waits for the first, so they share no kernel. With their results exposed for vetting, they could."""
    text = "g (float[16,256] x) => (float y) { a = MatMul(x, w)\n s = Sigmoid(a)\n b = MatMul(x, v)\n y = Mul(s, b) }"
    gated = graph(text, w=normal(256, 32), v=normal(256, 32, seed=1))
    monkeypatch.setattr(
        Player, "time", lambda p, _: ({}, [0 if "splits" in d.kernel else 1 for d in p.plan.dispatches])
    )
    engine, feed = Engine(gated, tune=True, target=Target(cores=128)), random_feed(gated)
    assert_close(engine.run(feed), gated, feed)
    assert kernels(engine) == ["product", "sum"] * 2


@pytest.mark.parametrize("damage", [b"\xff{", b"[1]", b""])
def test_a_damaged_cache_is_replaced(cache, damage):
    cache.parent.mkdir(parents=True)
    cache.write_bytes(damage)
    assert tuned_kernel().removeprefix("product_") in json.loads(cache.read_text()).values()


def test_tuning_needs_no_writable_cache(cache):
    cache.parents[1].write_text("a file where the folder should be")
    assert "8x8" in tuned_kernel()


def test_a_dropped_engine_gives_its_memory_back():
    def use():
        engine = Engine(graph("g (float[4000000] x) => (float y) { y = Add(x, w) }", w=weights))
        for _ in range(6):
            engine.run({"x": weights})

    def resident():
        gc.collect()
        return psutil.Process().memory_info().rss

    weights = normal(4_000_000)
    use()
    before = resident()
    for _ in range(8):
        use()
    assert resident() - before < 16 * weights.nbytes  # each engine holds five times the weights
