"""Attention and rotary embeddings on padded tensors. A key in the padding is hidden, and its value is made zero."""

from __future__ import annotations

import math
from dataclasses import replace

from ulpine.engine.ir import build
from ulpine.engine.ir.tensor import FLOAT, Tensor
from ulpine.engine.ir.types import UnsupportedError
from ulpine.engine.lowering import attention, fused_attention, rotary
from ulpine.engine.padding.movement import concatenated
from ulpine.engine.padding.rule import Extents, Padded, broadcast, pads, same
from ulpine.engine.padding.shapes import integers
from ulpine.engine.padding.sizes import Extent


def _batch_and_tokens(p: Padded, x: Tensor) -> Extents:
    """Of (batch, tokens, heads·width) or (batch, heads, tokens, width), whose other axes must be fixed."""
    if x.rank not in (3, 4):
        raise UnsupportedError("packed heads")
    batch, *heads, tokens, width = p.of(x)
    p.require_fixed((*heads, width))
    return batch, tokens


def _split_heads(p: Padded, x: Tensor, count: int | None) -> Tensor:
    (batch, tokens), y = _batch_and_tokens(p, x), attention.split_heads(x, count)
    return p.sized(y, (batch, y.shape[1], tokens, y.shape[3]))


def _like_the_queries(p: Padded, y: Tensor) -> Tensor:
    batch, tokens = _batch_and_tokens(p, p.op[0])
    return p.sized(y, (batch, *y.shape[1:-2], tokens, y.shape[-1]))


def _keys_and_values(p: Padded, heads: int | None, past: int) -> list[Tensor]:
    """With the cache, whose operands start at `past`, in front."""
    parts = [_split_heads(p, p.op[index], heads) for index in (1, 2)]
    if p.op.optional(past):
        parts = [concatenated(p, [p.op[past + index], new], 2) for index, new in enumerate(parts)]
    same(*(_batch_and_tokens(p, part) for part in parts))
    same(p.of(p.op[0])[:1], p.of(parts[0])[:1])
    return parts


def _require_fitting(p: Padded, mask: Tensor | None, heads: int, keys: Extent) -> None:
    if mask is not None:
        batch, tokens = _batch_and_tokens(p, p.op[0])
        same(p.of(mask)[-1:], [keys])
        same((batch, heads, tokens), broadcast((batch, heads, tokens), p.of(mask)[:-1]))


def _hiding(p: Padded, bias: Tensor | None, keys: Extent) -> Tensor:
    """The bias of the scores, with −∞ for the keys in the padding."""
    bias = bias or build.full(p.padding.capacities((1, 1, 1, keys)), FLOAT, 0)
    return p.masked(p.sized(bias, (*bias.shape[:-1], keys)), -math.inf, [-1])


@pads(attention.attention)
def standard_attention(p: Padded) -> list[Tensor]:
    op = p.op
    op.refuse(operands=[6])
    q, (k, v) = _split_heads(p, op[0], op.attr("q_num_heads")), _keys_and_values(p, op.attr("kv_num_heads"), 4)
    keys, past = p.of(k)[2], p.of(op[4])[2] if op.optional(4) else 0
    _require_fitting(p, op.optional(3), q.shape[1], keys)
    bias = _hiding(p, attention.bias_of(op, q.shape[2], k.shape[2], p.scalar(past)), keys)
    y = attention.attend(op, q, k, p.masked(v, 0, [2]), bias, attention.hides_whole_rows(op)).y
    return [_like_the_queries(p, attention.merged_heads(y) if op[0].rank == 3 else y), k, v]


@pads(fused_attention.multi_head_attention)
def multi_head_attention(p: Padded) -> list[Tensor]:
    op, heads = p.op, p.op.attr("num_heads")
    op.refuse(operands=[3, 4, 8, 9])
    if not op.optional(2):
        raise UnsupportedError("packed heads")
    q, (k, v) = _split_heads(p, op[0], heads), _keys_and_values(p, heads, 6)
    tokens, keys = p.of(q)[2], p.of(k)[2]
    if op.attr("unidirectional") and tokens != 1:
        same([tokens], [keys], p.of(op[1])[-2:-1])
    _require_fitting(p, op.optional(5), heads, keys)
    hidden = replace(op, operands=[q, k, v, None, None, _hiding(p, op.optional(5), keys)])
    y = fused_attention.attend_with_mask(hidden, q, k, p.masked(v, 0, [2]), None)
    return [_like_the_queries(p, y), k, v]


@pads(fused_attention.group_query_attention)
def group_query_attention(p: Padded) -> list[Tensor]:
    """The operator hides what lies past each sequence's length by itself."""
    op = p.op
    (total,) = p.padding.settled(integers(p, 6))
    batch, tokens = same(*(_batch_and_tokens(p, x) for x in op.operands[:3] if x))
    past: Extent = 0
    if op.optional(3):
        cached_batch, past = same(_batch_and_tokens(p, op[3]), _batch_and_tokens(p, op[4]))
        same([batch], [cached_batch])
    same([batch], [extent for extent in p.of(op[5]) if extent != 1] or [1])
    if op.optional(9) and tokens != total:
        same((batch, tokens), p.of(op[9]))
    _require_fitting(p, op.optional(10), op.attr("num_heads"), total)
    p.require_fixed(*op.operands[7:9], *op.operands[11:])
    # The lengths and positions in the padding must lie within the tables, and a cache is zero past its end.
    operands = [p.masked(x, 0) if x and index in (3, 4, 5, 9) else x for index, x in enumerate(op.operands)]
    present = max(total, past)
    keys = min(p.padding.capacities((total, present)))
    y, *caches = fused_attention.grouped(replace(op, operands=operands), keys, p.scalar(tokens), tokens == total)
    return [_like_the_queries(p, y), *(p.sized(x, (batch, x.shape[1], present, x.shape[3])) for x in caches)]


@pads(rotary.rotary_embedding, rotary.contrib_rotary_embedding)
def rotary_embedding(p: Padded) -> Tensor:
    op, operands = p.op, list(p.op.operands)
    places, index = _batch_and_tokens(p, op[0]), 1 if op.node.domain else 3
    if positions := op.optional(index):
        operands[index] = p.masked(positions, 0)
        p.require_fixed(*(x for x in op.tensors[1:] if x is not positions))
        same(places, broadcast(places, p.of(positions)))
    else:
        p.require_fixed(p.of(op[1])[-1:], p.of(op[2])[-1:])
        same(places, broadcast(places, p.of(op[1])[:-1], p.of(op[2])[:-1]))
    return p.sized(p.lowered(*operands)[0], p.of(op[0]))
