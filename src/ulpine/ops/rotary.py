"""Rotary position embeddings."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.random import Generator

from ulpine.errors import NoReferenceError
from ulpine.numerics.formats import Array
from ulpine.ops.attention import merged_heads, split_heads
from ulpine.ops.record import Call, Case, Result, operator
from ulpine.ops.samples import FLOATS, normal, pick, size, uniform
from ulpine.ops.term import Term, concatenated, joined, looked_up, operand


def rotated(x: Term, cos: Term, sin: Term, *, interleaved: bool) -> Term:
    """x is (batch, heads, tokens, width). cos and sin are (batch, tokens, pairs), and turn x's first 2·pairs."""
    pairs = cos.value.shape[-1]
    cos, sin = cos[:, None], sin[:, None]
    halves = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    real, imaginary = (x[..., half] for half in halves)
    turned = joined(
        [real * cos - imaginary * sin, real * sin + imaginary * cos], partial(np.stack, axis=-1 if interleaved else -2)
    )
    return concatenated([turned.reshape(*x.value.shape[:-1], 2 * pairs), x[..., 2 * pairs :]], -1)


def angle_tables(call: Call, first: int, positions: Array) -> list[Term]:
    """The rows at `positions` of the operands `first` and `first + 1`."""
    return [looked_up(call, index, positions) for index in (first, first + 1)]


def draw_tables(rng: Generator, pairs: int, dtype: type) -> list[Array]:
    angles = uniform(rng, [40, pairs], -3, 3)
    return [np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)]


def _rotary_cases(rng: Generator) -> Iterator[Case]:
    for dtype in FLOATS:
        batch, heads, tokens, pairs = size(rng, 1, 2), size(rng, 1, 3), size(rng, 1, 6), pick(rng, (4, 8))
        x = normal(rng, pick(rng, ([batch, heads, tokens, 16], [batch, tokens, heads * 16])), dtype)
        attrs = {"interleaved": size(rng, 0, 1), "num_heads": heads, "rotary_embedding_dim": 2 * pairs}
        yield Case([x, *draw_tables(rng, pairs, dtype), rng.integers(0, 40, (batch, tokens))], attrs, opset=23)


def _embedded(call: Call, heads: int, tables: list[Term]) -> Result:
    x = operand(call, 0)
    pairs = call.attr("rotary_embedding_dim", 0) // 2 or None
    cos, sin = (table[..., :pairs] for table in tables)
    y = rotated(split_heads(x, heads), cos, sin, interleaved=bool(call.attr("interleaved", 0)))
    return (merged_heads(y) if x.value.ndim == 3 else y).result()


@operator("RotaryEmbedding", cases=_rotary_cases)
def rotary_embedding(call: Call) -> Result:
    tables = angle_tables(call, 1, call[3]) if call.has(3) else [operand(call, 1), operand(call, 2)]
    return _embedded(call, call.attr("num_heads", 0), tables)


def _contrib_cases(rng: Generator) -> Iterator[Case]:
    for case in _rotary_cases(rng):
        x, cos, sin, positions = case.inputs
        yield replace(case, inputs=[x, pick(rng, (positions, np.array([3], np.int64))), cos, sin], opset=21)


@operator("RotaryEmbedding", domain="com.microsoft", cases=_contrib_cases)
def contrib_rotary_embedding(call: Call) -> Result:
    if call.attr("is_packed_batching", 0) or call.attr("scale", 1.0) != 1:
        raise NoReferenceError("RotaryEmbedding with packed batches or a scale is not known")
    shape, positions = call.tensor(0).shape, call[1]
    if positions.ndim < 2:  # the first token's position
        positions = positions.reshape(1, 1) + np.arange(shape[-2])
    heads = call.attr("num_heads", 0) or shape[-1] // (2 * call.tensor(2).shape[1])
    return _embedded(call, heads, angle_tables(call, 2, positions))
