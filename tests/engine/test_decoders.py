"""Generating tokens, with a cache that grows and stays on the GPU."""

import gc

import numpy as np
import pytest

from benchmarks.engine_llamas import FORMS, Sizes, caches, empty_cache, llama
from tests.support.graphs import model, normal
from ulpine import Session
from ulpine.engine.compiler import Compiler
from ulpine.engine.device_array import DeviceArray
from ulpine.engine.gpu import shelf
from ulpine.engine.padding import capacities
from ulpine.errors import UsageError

TINY = Sizes(layers=2, heads=4, kv_heads=2, inner=96, vocabulary=50, width=16, positions=64)
# As PyTorch exports a decoder: the cache is a Concat, and the mask and the positions are made from its length.
EXPORTED = """g (int64[B,T] input_ids, int64[B,S] attention_mask, float[B,1,P,8] past)
    => (float[B,1,T,8] logits, float[B,1,S,8] present) {
    s = Shape(past)  cached = Gather(s, two)  t = Shape(input_ids)  new = Gather(t, one)  all = Add(cached, new)
    places = Range(cached, all, one)  keys = Range(zero, all, one)  column = Unsqueeze(places, second)
    causal = LessOrEqual(keys, column)  given = Cast<to=9>(attention_mask)  spread = Unsqueeze(given, middle)
    seen = And(causal, spread)
    word = Gather(words, input_ids)  place = Gather(positions, places)  x = Add(word, place)  q = Unsqueeze(x, second)
    present = Concat<axis=-2>(past, q)  k = Transpose<perm=[0,1,3,2]>(present)
    a = MatMul(q, k)  b = Where(seen, a, lowest)  p = Softmax(b)  bad = IsNaN(p)  w = Where(bad, nothing, p)
    logits = MatMul(w, present) }"""


def exported():
    integers = {"zero": 0, "one": 1, "two": 2, "second": [1], "middle": [1, 2]}
    floats = {"words": normal(50, 8), "positions": normal(64, 8), "lowest": -np.inf, "nothing": 0}
    weights = {name: np.asarray(x, np.int64) for name, x in integers.items()}
    return model(EXPORTED, **weights, **{name: np.asarray(x, np.float32) for name, x in floats.items()})


@pytest.fixture
def counts(monkeypatch):
    """How many plans have been made, and how many arrays have been read from the GPU."""
    counts = {"compile": 0, "read": 0}

    def counting(function):
        def counted(*arguments):
            counts[function.__name__] += 1
            return function(*arguments)

        return counted

    monkeypatch.setattr(Compiler, "compile", counting(Compiler.compile))
    monkeypatch.setattr(shelf._Place, "read", counting(shelf._Place.read))
    return counts


def generate(proto, on, cache, fed_back, batch, steps):
    """The logits of each step, and the last cache."""
    session, rng, length, logits = Session(proto, on), np.random.default_rng(0), 0, []
    for count in steps:
        length += count
        feed = {"input_ids": rng.integers(0, 50, (batch, count)), "attention_mask": np.ones((batch, length), np.int64)}
        outputs = session.run(feed | cache, keep=fed_back)
        assert session.on_cpu == ()
        cache = {input_: outputs[output] for output, input_ in fed_back.items()}
        logits.append(outputs["logits"])
    return [*logits, *cache.values()]


@pytest.mark.parametrize(("form", "batch"), [*((form, 1) for form in FORMS), ("int4", 3), ("exported", 2)])
def test_tokens_need_no_new_plan_and_their_cache_stays_on_the_gpu(form, batch, counts, monkeypatch):
    monkeypatch.setattr(capacities, "_LEAST_CACHE", 16)
    if form == "exported":
        case = exported(), {"past": np.zeros((batch, 1, 0, 8), np.float32)}, {"present": "past"}
    else:
        case = llama(TINY, form), empty_cache(TINY, form, batch), caches(TINY)
    proto, cache, fed_back = case
    steps = [5, *[1] * 16, *[3, 4] * (batch == 1)]
    got = generate(proto, "wgpu", cache, fed_back, batch, steps)
    # The prompt, two capacities of the cache, and several tokens at once. The cache moves only to a new capacity.
    assert counts == {"compile": 3 + (batch == 1), "read": 2 * len(fed_back)}
    for ours, theirs in zip(got, generate(proto, "onnxruntime", cache, fed_back, batch, steps), strict=True):
        np.testing.assert_allclose(np.asarray(ours), theirs, atol=0.03 if form == "float16" else 1e-4, strict=True)


ADDING = model("g (float[N] x, float[1] c) => (float[N] y, int64[1,M] z) { y = Add(x, c)  z = NonZero(y) }")
ONE = np.ones(1, np.float32)


@pytest.mark.parametrize("on", ["wgpu", "wgpu,launch=validate"])
def test_a_kept_array_never_changes_and_outlives_its_session(on):
    session, arrays = Session(ADDING, on), [np.float32([0, 1, 2])]
    for _ in range(7):
        outputs = session.run({"x": arrays[-1], "c": [1.0]}, keep=["y", "z"])
        assert isinstance(outputs["y"], DeviceArray)
        assert outputs["z"].tolist() == [[0, 1, 2]]  # the host computes it, from the kept array
        arrays.append(outputs["y"])
    del session
    gc.collect()
    assert [np.asarray(array)[0] for array in arrays] == list(range(8))
    for other in ("wgpu", "onnxruntime"):
        assert Session(ADDING, other).run({"x": arrays[2], "c": ONE})["y"].tolist() == [3, 4, 5]


def test_a_kept_array_is_checked_as_any_other_and_only_outputs_can_be_kept():
    session = Session(ADDING)
    kept = session.run({"x": normal(3), "c": ONE}, keep="y")["y"]
    with pytest.raises(UsageError, match="'c'"):
        session.run({"x": kept, "c": kept})
    with pytest.raises(UsageError, match="no output 'x' to keep"):
        session.run({"x": kept, "c": ONE}, keep=["x"])
