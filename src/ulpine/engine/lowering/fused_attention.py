"""The attention operators of ONNX Runtime's own domain."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence

from ulpine.engine.ir import build
from ulpine.engine.ir import functions as fn
from ulpine.engine.ir.build import pointwise
from ulpine.engine.ir.index import Point, lookup
from ulpine.engine.ir.scalar import Literal, Scalar, inside, position, where
from ulpine.engine.ir.tensor import FLOAT, Tensor
from ulpine.engine.ir.types import BOOL, INT32, UnsupportedError
from ulpine.engine.lowering.attention import attend, merged_heads, split_heads
from ulpine.engine.lowering.gathers import rows_at
from ulpine.engine.lowering.movement import at_position, stacked
from ulpine.engine.lowering.norms import scaled, standardised
from ulpine.engine.lowering.products import matmul
from ulpine.engine.lowering.rotary import counted_from, rotated
from ulpine.engine.lowering.rule import MICROSOFT, Op, rule


def _parts(x: Tensor, widths: Sequence[int]) -> list[Tensor]:
    """The last axis, cut."""
    if sum(widths) != x.shape[-1]:
        raise ValueError(f"parts of widths {list(widths)} do not make up {x.shape[-1]}")
    edges = itertools.pairwise(itertools.accumulate(widths, initial=0))
    return [build.narrow(x, x.rank - 1, start, stop) for start, stop in edges]


def _unpadded(mask: Tensor, shape: tuple[int, int, int, int]) -> Tensor:
    """A key padding mask in any of its forms, as booleans of the given shape: (batch, 1, queries, keys)."""
    batch = shape[0]
    if mask.rank in (2, 3):
        flags = build.broadcast(build.reshape(mask, (mask.shape[0], 1, *(1, *mask.shape[1:])[-2:])), shape)
        return build.view(shape, BOOL, lambda point: flags.at(point) > 0)
    if mask.shape not in ((batch,), (2 * batch,)):
        raise UnsupportedError(f"a key padding mask of shape {mask.shape}")

    def element(point: Point) -> Scalar:
        key = position(point[3])
        before_end = key < mask[point[0]].to("i32")
        return before_end if mask.size == batch else before_end & (key >= mask[point[0] + batch].to("i32"))

    return build.view(shape, BOOL, element)


def attend_with_mask(op: Op, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """The heads' merged result. Input 5 is a bias of the scores, in both operators that come here."""
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    shape = (batch, heads if op.optional(5) else 1, queries, keys)
    given = build.broadcast(op.optional(5) or build.full((), FLOAT, 0), shape)
    kept = mask and build.broadcast(_unpadded(mask, (batch, 1, queries, keys)), shape)
    causal = op.attr("unidirectional") and queries > 1

    def element(point: Point) -> Scalar:
        bias = given.at(point)
        if kept is not None:
            bias = where(kept.at(point), bias, bias + op.attr("mask_filter_value", -10000.0))
        return where(position(point[3] - point[2]) <= keys - queries, bias, -math.inf) if causal else bias

    bias = build.view(shape, FLOAT, element) if causal or mask or op.optional(5) else None
    return merged_heads(attend(op, q, k, v, bias, may_hide_all=bool(op.optional(5))).y)


@rule("Attention", domain=MICROSOFT)
def projected_attention(op: Op) -> list[Tensor]:
    op.refuse(["do_rotary", "past_present_share_buffer"])
    projected = matmul(op[0], op[1], op[0].dtype)
    if bias := op.optional(2):
        projected = pointwise(operator.add, projected, bias)
    widths = op.attr("qkv_hidden_sizes") or [projected.shape[-1] // 3] * 3
    q, k, v = (split_heads(part, op.attr("num_heads")) for part in _parts(projected, widths))
    if past := op.optional(4):
        k, v = (build.concatenate([at_position(past, 0, index), new], 2) for index, new in enumerate((k, v)))
    y = attend_with_mask(op, q, k, v, op.optional(3))
    return [y, stacked([k, v], 0)] if op.wants(1) else [y]


def _unpacked(op: Op) -> list[Tensor]:
    """Q, K and V of MultiHeadAttention, each (batch, heads, tokens, width)."""
    parts = []
    for x in filter(None, op.operands[:3]):
        if x.rank == 5:
            parts += [build.transpose(at_position(x, 3, index), (0, 2, 1, 3)) for index in range(x.shape[3])]
        else:
            parts.append(split_heads(x, op.attr("num_heads")))
    return parts


@rule("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(op: Op) -> list[Tensor]:
    op.refuse(operands=[8, 9])
    parts, heads = _unpacked(op), op.attr("num_heads")
    if op.optional(3):
        biases = _parts(op[3], [heads * part.shape[3] for part in parts])
        cached = op.optional(1) and op[1].rank == 4  # such keys and values have had their bias
        for index in range(1 if cached else 3):
            bias = build.reshape(biases[index], (heads, 1, parts[index].shape[3]))
            parts[index] = pointwise(operator.add, parts[index], bias)
    q, k, v = parts
    if q.shape[2] not in (1, k.shape[2]):
        op.refuse(["unidirectional"])
    if op.optional(6):
        k, v = build.concatenate([op[6], k], 2), build.concatenate([op[7], v], 2)
    return [attend_with_mask(op, q, k, v, op.optional(4)), k, v]


def _grouped_heads(op: Op, positions: Tensor) -> list[Tensor]:
    """The new Q, K and V of GroupQueryAttention, normalised and rotated as the node asks."""
    counts = [op.attr("num_heads"), op.attr("kv_num_heads"), op.attr("kv_num_heads")]
    width = op[0].shape[-1] // sum(counts)
    given = [op[0], op[1], op[2]] if op.optional(1) else _parts(op[0], [count * width for count in counts])
    parts = [split_heads(part, count) for part, count in zip(given, counts, strict=True)]
    # As views, the tables' rows cost no dispatch of their own in each layer for each token.
    tables = [rows_at(op[index], positions, as_view=True) for index in (7, 8)] if op.attr("do_rotary") else []
    for index, name in enumerate(("q_norm_epsilon", "k_norm_epsilon")):
        if weight := op.optional(14 + index):
            norm = standardised(parts[index], [3], op.attr(name, op.attr("qk_norm_epsilon", 1e-6)), centred=False)
            parts[index] = scaled(op[0].dtype, norm.values, weight)
        if tables:
            parts[index] = rotated(parts[index], tables[0], tables[1], bool(op.attr("rotary_interleaved")))
    return parts


def _appended(cache: Tensor | None, new: Tensor, pasts: Tensor, lengths: Tensor, capacity: int) -> Tensor:
    """The cache with `new` after each sequence's past. Beyond its length it is zero, which a weight of 0 can hide."""
    batch, heads, tokens, width = new.shape

    def element(point: Point) -> Scalar:
        place = position(point[2])
        token = place - pasts[point[0]]
        value = new[point[0], point[1], lookup(token, tokens), point[3]]
        if cache is not None:
            value = where(token < 0, build.padded(cache, point, 0), value)
        return where(place < lengths[point[0]], value, 0)

    return build.compute((batch, heads, capacity, width), new.dtype, element)


def _grouped_bias(op: Op, pasts: Tensor, lengths: Tensor, keys: int, sinks: Tensor | None) -> Tensor:
    """−∞ for a key that a query does not see. The `sinks` are the scores of one more key."""
    (batch, tokens), given = op[0].shape[:2], op.optional(10)
    leading = (batch, op.attr("num_heads") if given or sinks else 1, tokens)
    given = given and build.broadcast(given, (*leading, given.shape[-1]))
    window = op.attr("local_window_size", -1)

    def element(point: Point) -> Scalar:
        behind = pasts[point[0]] + position(point[2] - point[3])
        visible = position(point[3]) < lengths[point[0]]
        if op.attr("causal", 1):
            visible &= behind >= 0
        if window >= 0:
            visible &= behind < window
        bias = where(visible, build.padded(given, point, 0) if given else Literal("f32", 0), -math.inf)
        return where(inside(point[3], keys), bias, sinks[point[1]]) if sinks else bias

    return build.view((*leading, keys + bool(sinks)), FLOAT, element)


@rule("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(op: Op) -> list[Tensor]:
    tokens, (keys,) = op[0].shape[1], op.integers(6)
    return grouped(op, keys, Literal("i32", tokens), first_prompt=tokens == keys)


def grouped(op: Op, keys: int, count: Scalar, first_prompt: bool) -> list[Tensor]:
    """`count` of the tokens are new. In a `first_prompt`, the shorter prompts of the batch are padded on the right."""
    op.refuse(["sliding_window_cache", "qk_output"], [12, 13, 16])
    if op.optional(3) and op[3].dtype != op[0].dtype:
        raise UnsupportedError("a quantised cache")
    batch, tokens = op[0].shape[:2]
    last = build.reshape(op[5], (batch,))
    lengths = build.view((batch,), INT32, lambda p: last.at(p).to("i32") + 1)
    pasts = build.view((batch,), INT32, lambda p: fn.maximum(lengths.at(p) - count, 0))
    pasts = build.full((batch,), INT32, 0) if first_prompt else pasts
    positions = op.optional(9) or counted_from(pasts, tokens)
    if op.optional(9) and first_prompt:  # then only the first position is read
        positions = counted_from(build.narrow(build.reshape(positions, (positions.size,)), 0, 0, 1), tokens)
    q, *new = _grouped_heads(op, positions)
    capacity = max(keys, op[3].shape[2] if op.optional(3) else 0)
    caches = [_appended(op.optional(3 + index), x, pasts, lengths, capacity) for index, x in enumerate(new)]
    sinks = op.optional(11) or (build.full((q.shape[1],), FLOAT, 0) if op.attr("smooth_softmax") == 1 else None)
    bias = _grouped_bias(op, pasts, lengths, keys, sinks)
    k, v = (_lengthened(build.narrow(cache, 2, 0, keys), bias.shape[3]) for cache in caches)
    window_in_padding = first_prompt and op.attr("local_window_size", -1) >= 0
    y = attend(op, q, k, v, bias, may_hide_all=bool(op.optional(10)) or window_in_padding).y
    return [merged_heads(y), *caches]


def _lengthened(x: Tensor, tokens: int) -> Tensor:
    return build.view((*x.shape[:2], tokens, x.shape[3]), x.dtype, lambda point: build.padded(x, point, 0))
