"""Operators that order elements. Ties go to the lower index, and a NaN ranks above everything."""

from __future__ import annotations

import math

from ulpine.engine.ir import build
from ulpine.engine.ir.index import Index, Point, confine, lookup, unravel
from ulpine.engine.ir.scalar import Function, Literal, Scalar, inside, position, where
from ulpine.engine.ir.tensor import Procedure, Tensor
from ulpine.engine.ir.thread import Thread
from ulpine.engine.ir.types import INT32, INT64
from ulpine.engine.lowering.movement import as_rows, flipped, from_rows
from ulpine.engine.lowering.rule import Op, rule
from ulpine.ops.arguments import axis_of

_RIVALS = 64  # how many candidates one thread compares
_RUNS = 8  # how many sorted runs are merged in one pass
_key = Function(
    "ordering_key",
    "x",
    """
    let size = bitcast<i32>(x) & 0x7fffffff;
    return select(select(size, -size, bitcast<i32>(x) < 0), 0x7fffffff, size > 0x7f800000);
    """,
    "i32",
)


def ordering_keys(x: Tensor) -> Tensor:
    """Integers in the order of the elements. Comparing them is exact, whatever a driver does with NaN or subnormals."""
    return build.view(x.shape, INT32, lambda point: _key(x.at(point))) if x.kind == "f32" else x


def _beats(a: Scalar, b: Scalar, largest: bool) -> Scalar:
    return a > b if largest else a < b


def _positions(shape: tuple[int, ...]) -> Tensor:
    return build.view(shape, INT32, lambda point: position(point[1]))


def leaders(keys: Tensor, largest: bool = True) -> Tensor:
    """For each row, the position of its first extreme key: (rows, 1). It is found by a tournament."""
    if not keys.shape[1]:
        raise ValueError("an empty axis has no extreme element")
    candidates = _positions(keys.shape)
    while candidates.shape[1] > 1 and keys.size:
        candidates = _winners(keys, candidates, largest)
    return build.narrow(candidates, 1, 0, 1)


def _winners(keys: Tensor, candidates: Tensor, largest: bool) -> Tensor:
    count, entries = candidates.shape
    shape = (count, -(-entries // _RIVALS))

    def body(thread: Thread) -> None:
        row, heat = unravel(thread.number, shape)

        def entrant(step: Index | int) -> tuple[Scalar, Scalar]:
            place = candidates[row, confine(heat * _RIVALS + step, entries)]
            return place, keys[row, lookup(place, keys.shape[1])]

        leader, best = map(thread.cell, entrant(0))
        with thread.loop(min(entries, _RIVALS)) as step:
            place, key = entrant(step)
            with thread.when(inside(heat * _RIVALS + step, entries) & _beats(key, best.get(), largest)):
                leader.set(place)
                best.set(key)
        thread.store((row, heat), leader.get())

    return Procedure(shape, INT32, math.prod(shape), body, (keys, candidates))


@rule("ArgMax", "ArgMin")
def arg_extreme(op: Op) -> Tensor:
    x, last = op[0], op.attr("select_last_index", 0)
    axis = axis_of(op.attr("axis", 0), x.rank)
    found = leaders(flipped(as_rows(ordering_keys(x), axis), [1] * last), op.node.op == "ArgMax")
    places = build.pointwise(lambda place: (x.shape[axis] - 1 - place if last else place).to("i64"), found, dtype=INT64)
    return build.reshape(places, (*x.shape[:axis], *[1] * op.attr("keepdims", 1), *x.shape[axis + 1 :]))


@rule("Hardmax")
def hardmax(op: Op) -> Tensor:
    x = op[0]
    axis = axis_of(op.attr("axis", -1 if op.opset >= 13 else 1), x.rank)
    if not x.size:
        return x
    if op.opset < 13:  # the axis and all that follow it are one
        x = build.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    keys = as_rows(ordering_keys(x), axis)
    hot = build.pointwise(lambda a, b: a.equals(b).to("f32"), _positions(keys.shape), leaders(keys), dtype=x.dtype)
    return build.reshape(from_rows(hot, x.shape, axis), op[0].shape)


def _merged(keys: Tensor, order: Tensor, width: int, largest: bool) -> Tensor:
    """One pass of a merge sort. Each element finds, by binary search, how many precede it in each run of its group."""
    length = keys.shape[1]

    def body(thread: Thread) -> None:
        row, slot = unravel(thread.number, keys.shape)
        mine = order[row, slot]
        key, start = keys[row, lookup(mine, length)], slot // (width * _RUNS) * (width * _RUNS)
        rank = thread.cell(position(start))
        with thread.loop(min(_RUNS, -(-length // width))) as run:
            ahead, stride = thread.cell(Literal("i32", 0)), thread.cell(Literal("i32", width))
            with thread.loop(width.bit_length()):
                tried = ahead.get() + stride.get()
                probe = position(start + run * width) + tried - 1
                other = order[row, lookup(probe, length)]
                rival = keys[row, lookup(other, length)]
                precedes = _beats(rival, key, largest) | (rival.equals(key) & (other < mine))
                ahead.set(where((tried <= width) & (probe < length) & precedes, tried, ahead.get()))
                stride.set(stride.get() / 2)
            rank.set(rank.get() + ahead.get())
        thread.store((row, lookup(rank.get(), length)), mine)

    return Procedure(keys.shape, INT32, keys.size, body, (keys, order))


def sorted_order(keys: Tensor, largest: bool) -> Tensor:
    """For each row, its positions in the order of their keys."""
    order, width = _positions(keys.shape), 1
    while width < keys.shape[1] and keys.size:
        order, width = _merged(keys, order, width, largest), width * _RUNS
    return order


@rule("TopK")
def top_k(op: Op) -> list[Tensor]:
    x, (k,), largest = op[0], op.integers(1, "k"), bool(op.attr("largest", 1))
    axis = axis_of(op.attr("axis", -1), x.rank)
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"k is {k}, and the axis has {x.shape[axis]} elements")
    rows = as_rows(x, axis)
    order = (leaders if k == 1 else sorted_order)(ordering_keys(rows), largest)

    def value(point: Point) -> Scalar:
        return rows[point[0], lookup(order.at(point), rows.shape[1])]

    values = build.compute((rows.shape[0], k), x.dtype, value)
    indices = build.compute(values.shape, INT64, lambda point: order.at(point).to("i64"))
    return [from_rows(result, x.shape, axis) for result in (values, indices)]
