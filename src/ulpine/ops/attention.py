"""Scaled dot-product attention."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.random import Generator

from ulpine.numerics.formats import Array, format_of
from ulpine.numerics.rounding import Rounding
from ulpine.ops.arguments import type_attr
from ulpine.ops.curves import TANH
from ulpine.ops.record import Call, Case, Result, operator
from ulpine.ops.samples import FLOATS, normal, pick, size
from ulpine.ops.softmax import softmax
from ulpine.ops.summation import SHORT, matmul
from ulpine.ops.term import Term, both, concatenated, constant, operand


def split_heads(x: Term, heads: int) -> Term:
    """(batch, tokens, heads·width) as (batch, heads, tokens, width); four axes stay as they are."""
    if x.value.ndim == 4:
        return x
    batch, tokens, hidden = x.value.shape
    return x.reshape(batch, tokens, heads, hidden // heads).transpose(0, 2, 1, 3)


def merged_heads(x: Term) -> Term:
    batch, heads, tokens, width = x.value.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, tokens, heads * width)


def with_past(call: Call, index: int, x: Term) -> Term:
    return concatenated([operand(call, index), x], 2) if call.has(index) else x


def key_distances(queries: int, keys: int, offset: Array | int) -> Array:
    """How far each key lies behind each query, if `offset` keys precede the first query: (batch, 1, queries, keys)."""
    return np.asarray(np.reshape(offset, (-1, 1, 1, 1)) + np.arange(queries)[:, None] - np.arange(keys))


@dataclass(frozen=True)
class Attended:
    """The stages of attention, each (batch, heads, queries, ...)."""

    scores: Term
    capped: Term
    masked: Term
    shares: Term
    y: Term


def attend(
    call: Call, q: Term, k: Term, v: Term, biases: Sequence[Term], visible: Array, sink: Term | None = None
) -> Attended:
    """`sink` is one more score in each row, which takes its share of the softmax and has no value."""
    batch, heads, queries, width = q.value.shape
    groups, keys = k.value.shape[1:3]
    # The heads that share a key stand one below another. The scale may be split over Q and K, which rounds both.
    root = (call.attr("scale") or width**-0.5) ** 0.5
    stacked = q.reshape(batch, groups, heads // groups * queries, width)
    scores = matmul(stacked.scaled(root), k.scaled(root).transpose(0, 1, 3, 2)).reshape(batch, heads, queries, keys)
    cap = call.attr("softcap", 0.0)
    masked = capped = TANH(scores.scaled(1 / cap)).scaled(cap) if cap > 0 else scores
    for bias in biases:
        masked = masked + bias
    masked = masked.where(visible, -np.inf)
    logits = concatenated([masked, sink.broadcast((batch, heads, queries, 1))], -1) if sink else masked
    shares = _softmax_in_own_type(call, logits)[..., :keys]
    y = _blend(shares.reshape(batch, groups, heads // groups * queries, keys), v)
    return Attended(scores, capped, masked, shares, y.reshape(batch, heads, queries, v.value.shape[3]))


def _softmax_in_own_type(call: Call, logits: Term) -> Term:
    shares = softmax(logits, (3,), empty_is_zero=True)
    if not call.attr("softmax_precision"):
        return shares
    named = format_of(type_attr(call, "softmax_precision"))

    def slack(r: Rounding) -> Array | float:
        narrow = replace(r, step=named) if named.bits < r.step.bits else r
        alone = softmax(constant(logits.value, rounded=True), (3,), empty_is_zero=True)
        return alone.bound(narrow, ()) + narrow.u * shares.value

    return replace(shares, slack=slack)


def _blend(shares: Term, v: Term) -> Term:
    """shares·v. Where tokens repeat (padding, silence), so do the terms and the shares' errors, which then add up."""
    y = matmul(shares, v)
    keys = v.value.shape[2]

    def slack(r: Rounding) -> Array | float:
        own = y.slack(r) if y.slack else 0.0
        repeats = (v.value[:, :, 1:] == v.value[:, :, :-1]).sum(2, keepdims=True)
        return own if keys <= SHORT else own + repeats * r.accumulator.u * (shares.value @ np.abs(v.value))

    def carry(of_shares: Array | None, of_v: Array | None) -> Array | float:
        return both(
            None if of_shares is None else of_shares @ np.abs(v.value), None if of_v is None else shares.value @ of_v
        )

    return replace(y, carry=carry, slack=slack)


def _attention_cases(rng: Generator) -> Iterator[Case]:
    for dtype in (np.float32, *FLOATS):
        batch, groups, queries, keys = size(rng, 1, 2), size(rng, 1, 2), size(rng, 1, 6), size(rng, 1, 30)
        heads, width, past = groups * size(rng, 1, 2), pick(rng, (8, 16)), pick(rng, (0, 5))
        attrs: dict[str, Any] = {"is_causal": size(rng, 0, 1), "softcap": pick(rng, (0.0, 0.0, 3.0))}
        keys = queries if attrs["is_causal"] else keys
        shapes = [[batch, heads, queries, width], *[[batch, groups, keys, width]] * 2]
        if rng.random() < 0.5:
            attrs |= {"q_num_heads": heads, "kv_num_heads": groups}
            shapes = [[n, tokens, h * w] for n, h, tokens, w in shapes]
        allowed = (rng.random((queries, past + keys)) < 0.7) | (np.arange(past + keys) == 0)
        mask = pick(rng, (None, allowed, normal(rng, allowed.shape, dtype)))
        cache = [normal(rng, [batch, groups, past, width], dtype) for _ in range(2 if past else 0)]
        operands = [*(normal(rng, shape, dtype) for shape in shapes), mask, *cache]
        yield Case(operands, attrs, outputs=3 if past else 1, opset=23)


def _earlier_keys(call: Call, queries: int) -> Array | int:
    """How many keys precede the first query: those of the past, or the other used places of a cache."""
    if call.has(4):
        return int(call.values[4].shape[2])
    return call[6] - queries if call.has(6) else 0


def _masks(call: Call, queries: int, keys: int) -> tuple[list[Term], Array]:
    """What is added to the scores, and which keys each query sees."""
    behind = key_distances(queries, keys, _earlier_keys(call, queries))
    visible = behind >= 0 if call.attr("is_causal", 0) else np.ones_like(behind, bool)
    for name, distance in (("left_window_size", behind), ("right_window_size", -behind)):
        if call.attr(name, -1) >= 0:
            visible = visible & (distance <= call.attr(name))
    if call.has(6):
        visible = visible & (np.arange(keys) < call[6].reshape(-1, 1, 1, 1))
    if not call.has(3):
        return [], visible
    *leading, given = call.values[3].shape

    def padded(mask: Array) -> Array:
        return np.pad(mask, [*[(0, 0)] * len(leading), (0, keys - given)])

    if call.values[3].dtype == bool:
        return [], visible & padded(call[3])
    return [operand(call, 3).moved(padded)], visible & (np.arange(keys) < given)


@operator("Attention", cases=_attention_cases)
def attention(call: Call) -> list[Result]:
    q = split_heads(operand(call, 0), call.attr("q_num_heads"))
    k, v = (with_past(call, 3 + i, split_heads(operand(call, i), call.attr("kv_num_heads"))) for i in (1, 2))
    stages = attend(call, q, k, v, *_masks(call, q.value.shape[2], k.value.shape[2]))
    y = merged_heads(stages.y) if call.values[0].ndim == 3 else stages.y
    shown = (stages.scores, stages.capped, stages.masked, stages.shares)[call.attr("qk_matmul_output_mode", 0)]
    return [y.result(), Result(k.value), Result(v.value, dtype=call.dtypes[2]), shown.result()]
