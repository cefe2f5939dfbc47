"""Scaled dot-product attention, in float32 throughout and in the form that becomes one kernel."""

from __future__ import annotations

import math
import operator
from functools import reduce
from typing import NamedTuple

import numpy as np

from ulpine.engine.ir import build
from ulpine.engine.ir import functions as fn
from ulpine.engine.ir.build import pointwise
from ulpine.engine.ir.index import ZERO, Point
from ulpine.engine.ir.scalar import TRUE, Literal, Scalar, position, where
from ulpine.engine.ir.tensor import FLOAT, Tensor
from ulpine.engine.lowering.elementwise import as_type
from ulpine.engine.lowering.products import matmul
from ulpine.engine.lowering.rule import Op, rule


def split_heads(x: Tensor, heads: int | None) -> Tensor:
    """(batch, tokens, heads·width) as (batch, heads, tokens, width); four axes stay as they are."""
    if x.rank == 4:
        return x
    if not heads:
        raise ValueError("the number of heads is missing")
    return build.transpose(build.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def merged_heads(x: Tensor) -> Tensor:
    batch, heads, tokens, width = x.shape
    return build.reshape(build.transpose(x, (0, 2, 1, 3)), (batch, tokens, heads * width))


def _shared(x: Tensor, heads: int) -> Tensor:
    """Keys or values, repeated for each head of their group."""
    if heads % x.shape[1]:
        raise ValueError(f"{heads} heads cannot share {x.shape[1]} heads of keys or values")
    return build.view(
        (x.shape[0], heads, *x.shape[2:]), x.dtype, lambda p: x[p[0], p[1] // (heads // x.shape[1]), *p[2:]]
    )


def _is_hidden(bias: Scalar) -> Scalar:
    return fn.is_infinite(bias) & (bias < 0)


def bias_of(op: Op, queries: int, keys: int, cached: Scalar) -> Tensor | None:
    """What is added to the scores: −∞ for a key that a query does not see. `cached` of the keys are of the past."""
    mask, past, lengths = op.optional(3), op.optional(4), op.optional(6)
    left, right = op.attr("left_window_size", -1), 0 if op.attr("is_causal") else op.attr("right_window_size", -1)
    if mask is None and lengths is None and max(left, right) < 0:
        return None
    leading = np.broadcast_shapes((lengths.size if lengths else 1, 1, queries), mask.shape[:-1] if mask else ())

    def given(point: Point) -> Scalar:
        if mask is None:
            return Literal("f32", 0)
        # A mask may be shorter than the keys, of which it then hides the rest.
        at = tuple(ZERO if size == 1 else i for i, size in zip(point[4 - mask.rank : 3], mask.shape, strict=False))
        if mask.kind == "bool":
            return where(build.padded(mask, (*at, point[3]), False), 0, -math.inf)
        return build.padded(mask, (*at, point[3]), -math.inf).to("f32")

    def element(point: Point) -> Scalar:
        behind = position(point[2] - point[3]) + cached
        visible: list[Scalar] = [TRUE]
        if lengths is not None:
            length = lengths[point[0]].to("i32")
            behind = behind if past else behind + (length - queries)
            visible.append(position(point[3]) < length)
        visible += [distance <= limit for distance, limit in ((behind, left), (-behind, right)) if limit >= 0]
        return where(reduce(operator.and_, visible), given(point), -math.inf)

    return build.view((*leading, keys), FLOAT, element)


class Attended(NamedTuple):
    """The stages of attention. All but `y` are float32."""

    scores: Tensor
    capped: Tensor
    masked: Tensor
    shares: Tensor
    y: Tensor


def attend(op: Op, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, may_hide_all: bool) -> Attended:
    """Of (batch, heads, tokens, width) each. A `bias` of −∞ hides a key, and a query that sees none gets zeros."""
    heads, width = q.shape[1], q.shape[3]
    scale, cap = op.attr("scale") or width**-0.5, op.attr("softcap", 0)
    scores = pointwise(lambda x: x * scale, matmul(q, build.transpose(_shared(k, heads), (0, 1, 3, 2)), FLOAT))
    masked = capped = pointwise(lambda x: fn.tanh(x / cap) * cap, scores) if cap > 0 else scores
    if bias is not None:
        masked = pointwise(lambda x, b: where(_is_hidden(b), b, x + b), capped, bias)
    shares = build.softmax(masked, [3])
    y = matmul(shares, _shared(v, heads), q.dtype)
    if bias is not None and may_hide_all:
        most = build.fold("max", bias, [3])
        y, shares = (pointwise(lambda x, b: where(_is_hidden(b), 0, x), part, most) for part in (y, shares))
    return Attended(scores, capped, masked, shares, y)


def hides_whole_rows(op: Op) -> bool:
    """Whether a query may see no key."""
    return bool(op.optional(3) or op.optional(6)) or op.attr("left_window_size", -1) >= 0


@rule("Attention")
def attention(op: Op) -> list[Tensor]:
    q = split_heads(op[0], op.attr("q_num_heads"))
    k, v = (split_heads(op[index], op.attr("kv_num_heads")) for index in (1, 2))
    if op.optional(4):
        k, v = build.concatenate([op[4], k], 2), build.concatenate([op[5], v], 2)
    cached = Literal("i32", op[4].shape[2] if op.optional(4) else 0)
    stages = attend(op, q, k, v, bias_of(op, q.shape[2], k.shape[2], cached), hides_whole_rows(op))
    y = merged_heads(stages.y) if op[0].rank == 3 else stages.y
    return [y, k, v, as_type(stages[:4][op.attr("qk_matmul_output_mode", 0)], q)]
