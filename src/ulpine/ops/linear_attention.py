"""Linear attention, and the causal convolution that feeds it. Both carry a state from one call to the next."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from numpy.random import Generator

from ulpine.ops.activations import swish
from ulpine.ops.arguments import bounded
from ulpine.ops.attention import split_heads
from ulpine.ops.conv import channel_bias, convolve
from ulpine.ops.curves import EXP
from ulpine.ops.record import Call, Case, Result, operator
from ulpine.ops.recurrence import recurrence
from ulpine.ops.samples import FLOATS, normal, pick, size, uniform
from ulpine.ops.summation import matmul, products
from ulpine.ops.term import Term, concatenated, constant, operand
from ulpine.ops.undefined import refuse

_RULES = ("linear", "gated", "delta", "gated_delta")


def _linear_cases(rng: Generator, opset: int) -> Iterator[Case]:
    for dtype in FLOATS:
        batch, tokens, groups, rule = size(rng, 1, 2), size(rng, 1, 12), size(rng, 1, 3), pick(rng, _RULES)
        heads = groups * size(rng, 1, 2)
        operands = [
            *(normal(rng, [batch, tokens, count * 8], dtype, 0.3) for count in (heads, groups, groups)),
            normal(rng, [batch, groups, 8, 8], dtype),
            uniform(rng, [batch, tokens, groups * pick(rng, (1, 8))], -1, 0, dtype) if "gated" in rule else None,
            uniform(rng, [batch, tokens, groups], 0, 1, dtype) if "delta" in rule else None,
        ]
        attrs = {"q_num_heads": heads, "kv_num_heads": groups, "update_rule": rule}
        yield Case(operands, attrs, outputs=2, opset=opset)


def _by_token(x: Term, given: int, heads: int) -> Term:
    """(batch, tokens, given·width) as (tokens, batch, heads, width), neighbouring heads sharing what was given."""
    return split_heads(x, given).transpose(2, 0, 1, 3)[:, :, np.arange(heads) * given // heads]


def _states(call: Call, k: Term, v: Term, initial: Term) -> Term:
    """The state (batch, heads, key width, value width) after each token."""
    rule, heads = call.attr("update_rule", "gated_delta"), v.value.shape[2]
    parts = {"k": k, "v": v}
    if "gated" in rule:
        parts["decay"] = EXP(_by_token(operand(call, 4), heads, heads))
    if "delta" in rule:
        parts["rate"] = _by_token(operand(call, 5), call.tensor(5).shape[2], heads)
    ends = dict(zip(parts, np.cumsum([part.value.shape[3] for part in parts.values()]), strict=True))

    def step(_: int, state: Term, inputs: Term, __: Sequence[Term]) -> Term:
        rows = {name: inputs[..., None, end - parts[name].value.shape[3] : end] for name, end in ends.items()}
        if "decay" in rows:
            state = state * rows["decay"].transpose(0, 1, 3, 2)
        update = rows["rate"] * (rows["v"] - matmul(rows["k"], state)) if "rate" in rows else rows["v"]
        return state + rows["k"].transpose(0, 1, 3, 2) * update

    bounded([len(v.value), *initial.value.shape])
    return recurrence(step, initial, concatenated(list(parts.values()), 3), [])


@operator("LinearAttention", cases=partial(_linear_cases, opset=29))
@operator("LinearAttention", domain="com.microsoft", cases=partial(_linear_cases, opset=21))
def linear_attention(call: Call) -> list[Result]:
    refuse(call, ("state_window",))
    query_heads, key_heads = call.attr("q_num_heads"), call.attr("kv_num_heads")
    state_heads = call.attr("v_num_heads", 0) or key_heads
    heads = max(query_heads, state_heads)
    q = _by_token(operand(call, 0), query_heads, heads)
    tokens, batch, _, width = q.value.shape
    k = _by_token(operand(call, 1), call.tensor(1).shape[2] // width, state_heads)
    v = _by_token(operand(call, 2), state_heads, state_heads)
    depth = v.value.shape[3]
    initial = operand(call, 3) if call.has(3) else constant(np.zeros((batch, state_heads, width, depth)))
    states = _states(call, k, v, initial)
    # The queries that share a state stand one below another.
    y = matmul(q.reshape(tokens, batch, state_heads, heads // state_heads, width), states)
    y = y.scaled(call.attr("scale") or width**-0.5).reshape(tokens, batch, heads * depth).transpose(1, 0, 2)
    kept = call.dtypes[3 if call.has(3) else 0]
    return [y.result(), (states[-1] if tokens else initial).result(kept), states.transpose(1, 0, 2, 3, 4).result(kept)]


def _causal_cases(rng: Generator, opset: int) -> Iterator[Case]:
    for dtype in FLOATS:
        channels, taps = size(rng, 1, 9), size(rng, 2, 4)
        shapes = ([2, channels, size(rng, 1, 9)], [channels, 1, taps], [channels], [2, channels, taps - 1])
        attrs = {"activation": pick(rng, ("none", "silu"))}
        yield Case([normal(rng, shape, dtype) for shape in shapes], attrs, (1, 2), outputs=2, opset=opset)


@operator("CausalConvWithState", cases=partial(_causal_cases, opset=29))
@operator("CausalConvWithState", domain="com.microsoft", cases=partial(_causal_cases, opset=21))
def causal_conv(call: Call) -> list[Result]:
    refuse(call, ("state_window", "channels_last", "state_length"))
    x, w, dilation = operand(call, 0), operand(call, 1), call.attr("dilation", 1)
    (batch, channels, length), taps = x.value.shape, w.value.shape[2]
    past = operand(call, 3) if call.has(3) else constant(np.zeros((batch, channels, (taps - 1) * dilation)))
    history = concatenated([past, x], 2)
    bilinear = partial(convolve, attrs={"group": channels, "dilations": [dilation]})
    y = products(bilinear, history, w, taps, channel_bias(call, 2))
    y = y if call.attr("activation", "none") == "none" else swish(1)(y)
    return [y.result(), Result(history.value[:, :, length:])]
