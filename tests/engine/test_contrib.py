"""Forms of ONNX Runtime's operators that published models use, and that their records' cases do not draw."""

from dataclasses import replace

import numpy as np
import pytest

from tests.engine.conformance import misses, run_on_gpu
from tests.support.graphs import normal
from ulpine.engine import Engine
from ulpine.graph.cases import case_graphs
from ulpine.ops import records
from ulpine.ops.record import Case

RNG = np.random.default_rng(0)
HEADS = {"num_heads": 4, "kv_num_heads": 2}
TABLES = [np.cos(normal(20, 4)), np.sin(normal(20, 4))]


def one_node(op, case):
    record = replace(records()["com.microsoft", op], cases=lambda _: [case])
    return next(case_graphs(record, 0))


def grouped(tokens, cached, lengths, *rest):
    new = [normal(2, tokens, heads * 8, seed=seed) for seed, heads in enumerate((4, 2, 2))]
    caches = [normal(2, 2, cached, 8, seed=seed) for seed in (3, 4)]
    for cache in caches:
        for entry, length in zip(cache, lengths, strict=True):
            entry[:, max(length - tokens, 0) :] = (
                np.nan
            )  # a buffer that is shared with the present holds anything there
    return [*new, *caches, np.int32(lengths) - 1, np.array(max(lengths), np.int32), *rest]


def four_bits(dtype, zeros):
    weights = RNG.integers(0, 256, (12, 3, 16), np.uint8)
    return [normal(5, 96, dtype=dtype), weights, normal(12 * 3, dtype=dtype), zeros]


NBITS = {"K": 96, "N": 12, "bits": 4, "block_size": 32}
CASES = {
    "a padded first prompt": ("GroupQueryAttention", grouped(5, 0, [5, 3], *TABLES), {**HEADS, "do_rotary": 1}),
    "a step in a shared buffer": ("GroupQueryAttention", grouped(1, 16, [7, 11], *TABLES), {**HEADS, "do_rotary": 1}),
    "positions, a bias and sinks": (
        "GroupQueryAttention",
        grouped(1, 16, [7, 11], *TABLES, np.int64([[3], [9]]), normal(2, 1, 1, 11), normal(4)),
        {**HEADS, "do_rotary": 1},
    ),
    "packed heads": ("MultiHeadAttention", [normal(2, 5, 4, 3, 8)], {"num_heads": 4}),
    "cached cross-attention": (
        "MultiHeadAttention",
        [normal(2, 1, 32), normal(2, 4, 9, 8), normal(2, 4, 9, 8, seed=1), normal(96)],
        {"num_heads": 4},
    ),
    "starts and ends": (
        "Attention",
        [normal(2, 6, 8), normal(8, 40) / 3, normal(40), np.int32([6, 4, 1, 0])],
        {"num_heads": 2, "qkv_hidden_sizes": [16, 16, 8]},
    ),
    "a mask for each query": (
        "Attention",
        [normal(2, 6, 8), normal(8, 24) / 3, None, np.tril(np.ones((2, 6, 6), np.int32))],
        {"num_heads": 2},
    ),
    "float16 with packed zeros": ("MatMulNBits", four_bits(np.float16, RNG.integers(0, 256, 24, np.uint8)), NBITS),
    "real zeros": ("MatMulNBits", four_bits(np.float32, normal(36) + 8), NBITS),
    "a residual": (
        "FusedConv",
        [normal(1, 4, 5, 5), normal(8, 4, 1, 1), normal(8), normal(1, 8, 5, 5)],
        {"activation": "Relu"},
    ),
    "a transposed batch": ("FusedMatMul", [normal(9, 2, 3, 12), normal(2, 3, 12, 10)], {"transBatchA": 1}),
}


@pytest.mark.parametrize(("op", "operands", "attrs"), CASES.values(), ids=CASES)
def test_a_form_is_within_its_strict_allowance(op, operands, attrs):
    graph, feed = one_node(op, Case(operands, attrs, outputs=3 if op == "GroupQueryAttention" else 1))
    assert list(misses(graph, feed, run_on_gpu(graph, feed))) == []


def test_four_bit_weights_take_four_bits_each_on_the_device():
    graph, feed = one_node("MatMulNBits", Case(four_bits(np.float32, None), NBITS, constant=(1, 2)))
    engine = Engine(graph)
    assert list(misses(graph, feed, engine.run(feed))) == []
    assert max(buffer.nbytes for buffer in engine.plans()[0].buffers if buffer.contents is not None) == 96 * 12 // 2


def test_padding_whose_window_holds_no_key_gets_no_nan():
    """Any value is permitted there, but a NaN would reach the model's outputs and be laid on the model."""
    graph, feed = one_node("GroupQueryAttention", Case(grouped(5, 0, [5, 2]), {**HEADS, "local_window_size": 1}))
    outputs = run_on_gpu(graph, feed)
    assert list(misses(graph, feed, outputs)) == []
    assert all(np.isfinite(value).all() for value in outputs.values())
