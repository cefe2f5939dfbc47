"""Softmax with a mask, and flash attention."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ulpine.numerics.formats import FLOAT16, Array
from ulpine.numerics.rounding import Rounding
from ulpine.ops.curves import TANH, power_share
from ulpine.ops.ggml.arithmetic import as_read
from ulpine.ops.ggml.blocks import unpacked
from ulpine.ops.ggml.pointwise import repeated, with_float16_error
from ulpine.ops.ggml.table import kernel_of, operator
from ulpine.ops.record import Call, Result
from ulpine.ops.softmax import softmax
from ulpine.ops.summation import matmul
from ulpine.ops.term import Term, concatenated, constant, operand
from ulpine.ops.traits import Trait
from ulpine.ops.undefined import has_nan, open_where


def _slopes(heads: int, max_bias: float) -> Term:
    """ALiBi's factor on each head's mask."""
    head, whole = np.arange(heads), 2 ** (heads.bit_length() - 1)
    base = np.where(head < whole, 2 ** (-max_bias / whole), 2 ** (-max_bias / 2 / whole))[:, None, None]
    power = np.where(head < whole, head + 1, 2 * (head - whole) + 1)[:, None, None]
    slopes = base**power
    return Term(slopes, slack=lambda r: 2 * power_share(base, power, r) * slopes)


def _weights(call: Call, scores: Term, mask: Array | None, sinks: Term | None, *, empty_is_zero: bool) -> Term:
    """A sink is one more score of each head, whose weight is dropped."""
    shape = scores.value.shape
    if mask is not None:
        mask = repeated(mask[:, :, : shape[2]], shape)
        bias = constant(np.where(np.isneginf(mask), 0, mask))
        if call.attr("max_bias", 0) > 0:
            bias = bias * _slopes(shape[1], call.attr("max_bias"))
        scores = (scores + bias).where(~np.isneginf(mask), -np.inf)
    if sinks is None:
        return softmax(scores, (3,), empty_is_zero=empty_is_zero)
    column = sinks.reshape(shape[1], 1, 1).broadcast((*shape[:3], 1))
    return softmax(concatenated([scores, column], 3), (3,))[..., :-1]


@operator("SOFT_MAX", sources=3, parameters="scale:f max_bias:f", traits=Trait.PROBABILITY)
def soft_max(call: Call) -> Result:
    sinks = operand(call, 2) if call.has(2) else None
    scores = operand(call, 0).scaled(call.attr("scale", 1.0))
    result = _weights(call, scores, call.optional(1), sinks, empty_is_zero=False).result()
    return open_where(result, np.isnan(result.value)) if has_nan(result.value) else result


@operator(
    "FLASH_ATTN_EXT",
    sources=5,
    parameters="scale:f max_bias:f logit_softcap:f precision:i most_keys:i",
    traits=Trait.COMPOUND,
)
def flash_attention(call: Call) -> Result:
    arithmetic, q = kernel_of(call).arithmetic, call.tensor(0)
    mask = call.tensor(3)[:, :, : q.shape[2]] if call.has(3) else None
    if call.tensor(1).shape[:3] != call.tensor(2).shape[:3] or q.shape[1] % call.tensor(1).shape[1]:
        raise ValueError("its keys, values and heads do not fit each other")
    if mask is not None and mask.shape[2:] != (q.shape[2], call.tensor(1).shape[2]):
        raise ValueError("its mask does not fit its keys")
    # Most of a cache is masked for every query.
    live = slice(None) if mask is None else np.flatnonzero((unpacked(mask) != -np.inf).any((0, 1, 2)))
    keys, values = (constant(_for_each_head(unpacked(call.tensor(i)[:, :, live]), q)) for i in (1, 2))
    queries = Term(as_read(q, arithmetic.activations)[0], operand=0)
    if arithmetic.steps == "float16":  # scaled before it is rounded, and each product rounded too
        queries = with_float16_error(queries, 2)
    scores = matmul(queries, keys.transpose(0, 1, 3, 2)).scaled(call.attr("scale", 1.0))
    if cap := call.attr("logit_softcap", 0):
        scores = TANH(scores.scaled(1 / cap)).scaled(cap)
    sinks = operand(call, 4) if call.has(4) else None
    weights = _weights(call, scores, None if mask is None else unpacked(mask[..., live]), sinks, empty_is_zero=True)
    y = matmul(weights, values)
    if arithmetic.steps:
        y = _summed_in_float16(y, weights.value, values.value)
    return y.transpose(0, 2, 1, 3).result(np.dtype(np.float32))


def _for_each_head(x: Array, q: Array) -> Array:
    return np.repeat(np.repeat(x, q.shape[0] // x.shape[0], 0), q.shape[1] // x.shape[1], 1)


def _summed_in_float16(y: Term, weights: Array, values: Array) -> Term:
    """Each key that is not masked rounds the running sum. A weight may be rounded too, and a new peak rescales it."""

    def slack(r: Rounding) -> Array:
        counts = np.count_nonzero(weights, 3, keepdims=True)
        half = replace(r, accumulator=FLOAT16)
        share = np.array([half.sum_of(2 * count) for count in range(counts.max(initial=0) + 1)])[counts]
        floor = FLOAT16.tiny * (share + FLOAT16.u * np.abs(values).sum(2, keepdims=True) * (counts > 1))
        return np.asarray(share * (weights @ np.abs(values) + np.abs(y.value)) / 2 + floor)

    return Term(y.value, (y,), lambda error: error, slack)
