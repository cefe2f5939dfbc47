"""Running sums and products along an axis."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from ulpine.engine.ir import build, elementary
from ulpine.engine.ir import functions as fn
from ulpine.engine.ir.index import Point, unravel
from ulpine.engine.ir.scalar import Literal, Scalar, where
from ulpine.engine.ir.tensor import FLOAT, Procedure, Tensor
from ulpine.engine.ir.thread import Thread
from ulpine.engine.lowering.movement import as_rows, flipped, from_rows
from ulpine.engine.lowering.rule import Op, rule
from ulpine.ops.arguments import axis_of

_BLOCK = 64  # elements that one thread runs through


def running(rows: Tensor, combine: Callable[[Scalar, Scalar], Scalar], identity: float) -> Tensor:
    """The inclusive scan of each row: within blocks, and then over the blocks' totals. Floats give float32."""
    count, length = rows.shape
    width = min(length, _BLOCK)
    blocks, dtype = -(-length // width), FLOAT if rows.kind == "f32" else rows.dtype

    def body(thread: Thread) -> None:
        row, block = unravel(thread.number, (count, blocks))
        total = thread.cell(Literal(rows.kind, identity))
        with thread.loop(width) as step:
            total.set(combine(total.get(), build.padded(rows, (row, block * width + step), identity)))
            thread.store((row, block, step), total.get())

    local = Procedure((count, blocks, width), dtype, count * blocks, body, (rows,))
    if blocks == 1:
        return build.reshape(local, rows.shape)
    totals = running(build.view((count, blocks), dtype, lambda point: local[*point, width - 1]), combine, identity)

    def element(point: Point) -> Scalar:
        row, block, step = point[0], point[1] // width, point[1] % width
        return combine(build.padded(totals, (row, block - 1), identity), local[row, block, step])

    return build.compute(rows.shape, dtype, element)


def _log_add_exp(a: Scalar, b: Scalar) -> Scalar:
    top = fn.maximum(a, b)
    return where(fn.is_infinite(top), top, top + elementary.log1p(elementary.exp(-fn.absolute(a - b))))


_SCANS: dict[str, tuple[Callable[[Scalar, Scalar], Scalar], float]] = {
    "CumSum": (operator.add, 0),
    "CumProd": (operator.mul, 1),
    "LogCumSumExp": (_log_add_exp, -math.inf),
}


@rule(*_SCANS)
def cumulative(op: Op) -> Tensor:
    x, (combine, identity) = op[0], _SCANS[op.node.op]
    if not x.size:
        return x
    (given,) = op.integers(1, "axis") or [0]
    axis, backwards, shift = axis_of(given, x.rank), [1] * op.attr("reverse", 0), op.attr("exclusive", 0)
    totals = running(flipped(as_rows(x, axis), backwards), combine, identity)
    shifted = build.view(totals.shape, totals.dtype, lambda p: build.padded(totals, (p[0], p[1] - shift), identity))
    return build.pointwise(lambda total: total, from_rows(flipped(shifted, backwards), x.shape, axis), dtype=x.dtype)
