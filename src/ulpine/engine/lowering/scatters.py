"""Writing at indices that are data.

Updates that are combined need no atomics: all that can meet in one element are applied by one thread, in their order.
So the result is the same in every run.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial

from ulpine.engine.ir import build
from ulpine.engine.ir import functions as fn
from ulpine.engine.ir.build import MOST_STEPS
from ulpine.engine.ir.index import Point, lookup, unravel
from ulpine.engine.ir.scalar import Literal, Scalar, checked, position, where
from ulpine.engine.ir.tensor import FLOAT, Procedure, Tensor
from ulpine.engine.ir.thread import Thread
from ulpine.engine.ir.types import INT32, UnsupportedError
from ulpine.engine.lowering.elementwise import as_type
from ulpine.engine.lowering.gathers import element_axis, indexed_sizes, place_of
from ulpine.engine.lowering.movement import replaced
from ulpine.engine.lowering.rule import Op, rule
from ulpine.ops.arguments import axis_of

_COMBINE: dict[str, Callable[[Scalar, Scalar], Scalar]] = {
    "add": operator.add,
    "mul": operator.mul,
    "max": fn.maximum,
    "min": fn.minimum,
}
# Where lines are few, up to this many threads share one. Each reads all its indices, and owns some of its elements.
_MOST_OWNERS, _ENOUGH_THREADS = 16, 1 << 14


def _written(data: Tensor, axis: int, places: Tensor, updates: Tensor) -> Tensor:
    """Of several updates to one element, any may win."""

    def body(thread: Thread) -> None:
        point = unravel(thread.number, updates.shape)
        thread.store(replaced(point, axis, lookup(places.at(point), data.shape[axis])), updates.at(point))

    return Procedure(data.shape, data.dtype, updates.size, body, (places, updates), data)


def _combined(data: Tensor, axis: int, places: Tensor, updates: Tensor, how: str) -> Tensor:
    """Floats give float32."""
    lines = replaced(updates.shape, axis, 1)
    owners = max(min(_MOST_OWNERS, data.shape[axis], _ENOUGH_THREADS // math.prod(lines)), 1)

    def body(first: int, thread: Thread) -> None:
        owner, *line = unravel(thread.number, (owners, *lines))
        with thread.loop(min(MOST_STEPS, updates.shape[axis] - first)) as step:
            point = replaced(line, axis, step + first)
            place = lookup(places.at(point), data.shape[axis])
            with thread.when(position(place % owners).equals(position(owner))):
                target = replaced(point, axis, place)
                thread.store(target, fn.wrapped(_COMBINE[how](thread.load(target), updates.at(point)), data.dtype))

    result, dtype = data, FLOAT if data.kind == "f32" else data.dtype
    for first in range(0, updates.shape[axis], MOST_STEPS):
        result = Procedure(
            data.shape, dtype, owners * math.prod(lines), partial(body, first), (places, updates), result
        )
    return result


def scattered(data: Tensor, axis: int, places: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    """`data` with each update put at its own point, but along `axis` at its entry of `places`."""
    if not updates.size:
        return data
    places = build.broadcast(places, updates.shape)
    if reduction == "none":
        return _written(data, axis, places, updates)
    if reduction == "mean" and data.kind == "f32":
        sums = _combined(data, axis, places, updates, "add")
        counts = _combined(build.full(data.shape, FLOAT, 1), axis, places, build.full(updates.shape, FLOAT, 1), "add")
        return build.pointwise(operator.truediv, sums, counts, dtype=data.dtype)
    if reduction not in _COMBINE or data.kind == "bool":
        raise UnsupportedError(f"the reduction {reduction} of {data.dtype}")
    return as_type(_combined(data, axis, places, updates, reduction), data)


def _places(indices: Tensor, size: int) -> Tensor:
    return build.pointwise(lambda index: place_of(index, size), indices, dtype=INT32)


@rule("ScatterElements", "Scatter")
def scatter_elements(op: Op) -> Tensor:
    data, axis = op[0], element_axis(op)
    if op[1].shape != op[2].shape:
        raise ValueError(f"the indices ask for updates of shape {op[1].shape}, not {op[2].shape}")
    return scattered(data, axis, _places(op[1], data.shape[axis]), op[2], op.attr("reduction", "none"))


@rule("ScatterND")
def scatter_nd(op: Op) -> Tensor:
    data, indices, updates = op.tensors
    sizes, count = indexed_sizes(data, indices), math.prod(indices.shape[:-1])
    tail, tuples = data.shape[len(sizes) :], build.reshape(indices, (count, len(sizes)))
    if updates.shape != indices.shape[:-1] + tail:
        raise ValueError(f"the indices ask for updates of shape {indices.shape[:-1] + tail}, not {updates.shape}")

    def row(point: Point) -> Scalar:
        number: Scalar = Literal("i32", 0)
        for place, size in enumerate(sizes):
            number = number * size + place_of(tuples[point[0], place], size)
        return number

    table, rows = build.reshape(data, (math.prod(sizes), math.prod(tail))), build.compute((count, 1), INT32, row)
    result = scattered(table, 0, rows, build.reshape(updates, (count, math.prod(tail))), op.attr("reduction", "none"))
    return build.reshape(result, data.shape)


@rule("MaxUnpool")
def max_unpool(op: Op) -> Tensor:
    x, kernel = op[0], op.attr("kernel_shape")
    rank = len(kernel)
    strides, pads = op.attr("strides", [1] * rank), op.attr("pads", [0] * 2 * rank)
    lengths = [(n - 1) * strides[i] + kernel[i] - pads[i] - pads[rank + i] for i, n in enumerate(x.shape[2:])]
    shape = op.integers(2) or [*x.shape[:2], *lengths]
    zeros = build.full([math.prod(shape)], x.dtype, 0)
    places, values = (build.reshape(part, [x.size]) for part in (_places(op[1], zeros.size), x))
    return build.reshape(scattered(zeros, 0, places, values), shape)


@rule("TensorScatter")
def tensor_scatter(op: Op) -> Tensor:
    past, update, starts = op[0], op[1], op.optional(2)
    axis = axis_of(op.attr("axis", -2), past.rank)
    room, count = past.shape[axis], update.shape[axis]
    if not count:
        return past

    def element(point: Point) -> Scalar:
        start = Literal("i32", 0) if starts is None else starts[point[0]]
        if op.attr("mode", "linear") == "circular":
            start = checked(start, start >= 0, "a write index is negative")
            start = start - start / room * room
        else:
            start = checked(start, (start >= 0) & (start <= room - count), f"an update leaves an axis of size {room}")
        offset = position(point[axis]) - start.to("i32")
        offset = where(offset < 0, offset + room, offset)
        return where(offset < count, update.at(replaced(point, axis, lookup(offset, count))), past.at(point))

    return build.compute(past.shape, past.dtype, element)
