"""Rotary position embeddings."""

from __future__ import annotations

from ulpine.engine.ir import build
from ulpine.engine.ir.index import Point, confine
from ulpine.engine.ir.scalar import Scalar, inside, position, where
from ulpine.engine.ir.tensor import Tensor
from ulpine.engine.ir.types import INT32
from ulpine.engine.lowering.attention import merged_heads, split_heads
from ulpine.engine.lowering.gathers import rows_at
from ulpine.engine.lowering.rule import MICROSOFT, Op, rule


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """`x` is (batch, heads, tokens, width). `cos` and `sin` are (batch, tokens, pairs), and turn its first 2·pairs."""
    batch, _, tokens, width = x.shape
    pairs = cos.shape[-1]
    if 2 * pairs > width:
        raise ValueError(f"{pairs} pairs do not fit in a head of width {width}")
    cos, sin = (build.broadcast(table, (batch, tokens, pairs)) for table in (cos, sin))

    def element(point: Point) -> Scalar:
        place = confine(point[3], 2 * pairs)
        pair, half = (place // 2, place % 2) if interleaved else (place % pairs, place // pairs)
        partner = x[*point[:3], pair * 2 + (1 - half) if interleaved else (1 - half) * pairs + pair]
        angle = point[0], point[2], pair
        turned = x.at(point) * cos.at(angle) + where(inside(half, 1), -partner, partner) * sin.at(angle)
        return where(inside(point[3], 2 * pairs), turned, x.at(point))

    return build.compute(x.shape, x.dtype, element)


def counted_from(first: Tensor, tokens: int) -> Tensor:
    """(batch, tokens) positions, from each sequence's first."""
    firsts = build.reshape(first, (first.size,))
    return build.view((first.size, tokens), INT32, lambda p: firsts[p[0]].to("i32") + position(p[1]))


def _embedded(op: Op, heads: int, tables: list[Tensor]) -> Tensor:
    pairs = op.attr("rotary_embedding_dim", 0) // 2 or tables[0].shape[-1]
    cos, sin = (build.narrow(table, 2, 0, min(pairs, table.shape[2])) for table in tables)
    y = rotated(split_heads(op[0], heads), cos, sin, bool(op.attr("interleaved")))
    return merged_heads(y) if op[0].rank == 3 else y


@rule("RotaryEmbedding")
def rotary_embedding(op: Op) -> Tensor:
    tables = [rows_at(op[index], op[3]) if op.optional(3) else op[index] for index in (1, 2)]
    return _embedded(op, op.attr("num_heads"), tables)


@rule("RotaryEmbedding", domain=MICROSOFT)
def contrib_rotary_embedding(op: Op) -> Tensor:
    op.refuse(["is_packed_batching", *["scale"] * (op.attr("scale", 1.0) != 1)])
    x = op[0]
    positions = op[1] if op[1].rank == 2 else counted_from(build.reshape(op[1], ()), x.shape[-2])
    heads = op.attr("num_heads") or x.shape[-1] // (2 * op[2].shape[1])
    return _embedded(op, heads, [rows_at(op[index], positions) for index in (2, 3)])
