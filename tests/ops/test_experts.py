"""Mixtures of experts. Their seeded cases run on ONNX Runtime in test_exact_on_runtimes.py."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.allowances import call_in, on_onnxruntime, rounding_for, score, single
from tests.support.graphs import normal
from ulpine.graph.cases import case_graphs
from ulpine.numerics.compare import distance
from ulpine.ops import compute, records

MS = {"domain": "com.microsoft"}
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 2, **MS}


def mixture(logits, dtype=np.float32):
    operands = normal(2, 8), np.array(logits), normal(3, 16, 8, seed=1), None, normal(3, 8, 16, seed=2)
    return single(
        "MoE", *(x if x is None else x.astype(dtype) for x in operands), k=1, normalize_routing_weights=1, **MS
    )


def quantized(bits, *more, **attrs):
    rng, operands = np.random.default_rng(0), [normal(5, 64), normal(5, 4, seed=1)]
    for width in (128, 64):
        scales = rng.uniform(0.3, 0.6, (4, width, 2)) / 2**bits
        operands += [rng.integers(0, 256, (4, width, 8 * bits), np.uint8), np.float32(scales), None]
    attrs = {"expert_weight_bits": bits, "block_size": 32, "normalize_routing_weights": 1, **SWIGLU, **attrs}
    graph, given = single("QMoE", *operands, *more, **attrs)
    feed = {name: given.pop(name) for name in ("x0", "x1")}
    return replace(graph, inputs=graph.inputs[:2], weights=given), feed


@pytest.mark.parametrize("gap", [0, 1e-7])
def test_a_token_may_take_either_side_of_a_tie_but_no_other_expert(gap):
    model = mixture([[0, gap, -1], [0, 1, -1]])

    def sent_to(first, second):
        return on_onnxruntime(*mixture(np.eye(3)[[first, second]]))

    assert max(score(*model, sent_to(0, 1)), score(*model, sent_to(1, 1))) <= 1
    assert min(score(*model, sent_to(2, 1)), score(*model, sent_to(0, 0))) > 1
    assert score(*model, [np.where(np.arange(8) < 4, sent_to(0, 1)[0], sent_to(1, 1)[0])]) > 1
    (result,) = compute(call_in(*model))
    high, low = (result.choose([np.full((2, 8), number)]) for number in (1e300, -1e300))
    assert (high != low).any(1).tolist() == [True, False]


def test_an_error_of_the_logits_opens_only_the_tokens_that_it_can_reroute():
    (result,) = compute(call_in(*mixture([[0, 0.01, -1], [0, 1, -1]])))
    assert np.isinf(result.spread([None, np.full((2, 3), 0.01)])).all(1).tolist() == [True, False]


@pytest.mark.parametrize("op", ["MoE", "QMoE"])
def test_allowances_are_sharp_and_spread_covers_errors(op):
    rng = np.random.default_rng(0)
    for graph, feed in case_graphs(records()["com.microsoft", op], 0):
        call = call_in(graph, feed)
        (result,) = compute(call)
        share = 1e-4 if result.dtype == np.float32 else 0.03
        assert (share * np.abs(result.value) > result.allowance(rounding_for(call, result))).any()
        errors = [1e-6 * np.abs(call[index]) for index in range(2)]
        moved = [call[index] + error * rng.uniform(-1, 1, error.shape) for index, error in enumerate(errors)]
        (other,) = compute(replace(call, values=[*moved, *call.values[2:]]))
        assert (distance(other.value, result.value) <= result.spread(errors) * 1.001).all()


@pytest.mark.parametrize(
    "model",
    [
        quantized(2),
        quantized(8),
        quantized(4, accuracy_level=4),
        *(quantized(4, *[None] * 6, np.abs(normal(5, 4)), normalize_routing_weights=flag) for flag in (0, 1)),
    ],
)
def test_other_forms_on_onnxruntime(model):
    (got,) = on_onnxruntime(*model)
    assert score(*model, [got]) <= 1 < score(*model, [got * np.float32(1.3)])


def test_weights_that_are_normalised_unasked_are_a_second_reading():
    (result,) = compute(call_in(*quantized(4, normalize_routing_weights=0)))
    outputs = on_onnxruntime(*quantized(4))
    assert result.doubt
    np.testing.assert_allclose(result.other(outputs), outputs[0], atol=1e-4)


def test_the_three_layouts_of_swiglu_agree():
    x, logits, gate, linear, last = normal(4, 8), normal(4, 3), *(normal(3, 8, 8, seed=seed) for seed in range(3))
    interleaved = single("MoE", x, logits, np.stack([gate, linear], 2).reshape(3, 16, 8), None, last, **SWIGLU)
    halves = single("MoE", x, logits, np.concatenate([gate, linear], 1), None, last, **SWIGLU | {"swiglu_fusion": 2})
    apart = single("MoE", x, logits, gate, None, last, None, linear, **SWIGLU | {"swiglu_fusion": 0})
    outputs = on_onnxruntime(*interleaved)
    assert max(score(*model, outputs) for model in (interleaved, halves, apart)) <= 1
