"""Operators that only move data. Nearly all are views, and cost nothing until something reads them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

import numpy as np

from ulpine.engine.ir import build
from ulpine.engine.ir.build import FAN_IN
from ulpine.engine.ir.index import Point, lookup
from ulpine.engine.ir.scalar import Scalar, checked, position, where
from ulpine.engine.ir.tensor import Tensor
from ulpine.engine.lowering.rule import Op, rule
from ulpine.numerics.formats import Array
from ulpine.ops.arguments import axis_of

T = TypeVar("T")


@rule("Identity")
def identity(op: Op) -> Tensor:
    return op[0]


@rule("Shape")
def shape(op: Op) -> Tensor:
    return build.constant(np.array(op[0].shape[op.attr("start", 0) : op.attr("end")], np.int64))


@rule("Size")
def size(op: Op) -> Tensor:
    return build.constant(np.array(op[0].size, np.int64))


@rule("Reshape")
def reshape(op: Op) -> Tensor:
    x, sizes = op[0], op.integers(1, "shape")
    if not op.attr("allowzero"):
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    if -1 in sizes:
        sizes[sizes.index(-1)] = x.size // -math.prod(sizes)
    return build.reshape(x, sizes)


@rule("Flatten")
def flatten(op: Op) -> Tensor:
    x, axis = op[0], op.attr("axis", 1)
    return build.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@rule("Squeeze")
def squeeze(op: Op) -> Tensor:
    x = op[0]
    axes = [axis_of(axis, x.rank) for axis in op.integers(1, "axes")]
    return build.reshape(x, [n for axis, n in enumerate(x.shape) if (axis not in axes if axes else n != 1)])


@rule("Unsqueeze")
def unsqueeze(op: Op) -> Tensor:
    sizes, axes = list(op[0].shape), op.integers(1, "axes")
    for axis in sorted(axis_of(axis, len(sizes) + len(axes)) for axis in axes):
        sizes.insert(axis, 1)
    return build.reshape(op[0], sizes)


@rule("Transpose")
def transpose(op: Op) -> Tensor:
    order = op.attr("perm") or range(op[0].rank)[::-1]
    if sorted(order) != list(range(op[0].rank)):
        raise ValueError(f"{order} is not an order of {op[0].rank} axes")
    return build.packed(op[0], order)


@rule("DepthToSpace")
def depth_to_space(op: Op) -> Tensor:
    (batch, depth, height, width), n = op[0].shape, op.attr("blocksize")
    if op.attr("mode", "DCR") == "DCR":
        split, order = (n, n, depth // n**2), (0, 3, 4, 1, 5, 2)
    else:
        split, order = (depth // n**2, n, n), (0, 1, 4, 2, 5, 3)
    blocks = build.transpose(build.reshape(op[0], (batch, *split, height, width)), order)
    return build.reshape(blocks, (batch, depth // n**2, height * n, width * n))


@rule("SpaceToDepth")
def space_to_depth(op: Op) -> Tensor:
    (batch, depth, height, width), n = op[0].shape, op.attr("blocksize")
    order = (0, 3, 5, 1, 2, 4) if op.attr("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    blocks = build.transpose(build.reshape(op[0], (batch, depth, height // n, n, width // n, n)), order)
    return build.reshape(blocks, (batch, depth * n**2, height // n, width // n))


@rule("Expand")
def expand(op: Op) -> Tensor:
    return build.broadcast(op[0], np.broadcast_shapes(op[0].shape, tuple(op.integers(1))))


@rule("Tile")
def tile(op: Op) -> Tensor:
    x = op[0]
    sizes = [size * times for size, times in zip(x.shape, op.integers(1), strict=True)]
    if min(sizes, default=0) < 0:
        raise ValueError("a number of repeats is negative")
    return build.view(sizes, x.dtype, lambda point: x[[i % size for i, size in zip(point, x.shape, strict=True)]])


@rule("Slice")
def slice_(op: Op) -> Tensor:
    x, starts, ends = op[0], op.integers(1, "starts"), op.integers(2, "ends")
    axes, steps = op.integers(3, "axes") or range(len(starts)), op.integers(4) or [1] * len(starts)
    ranges = [range(size) for size in x.shape]
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        ranges[axis] = sliced(ranges[axis], start, end, step)
    return build.strided(x, ranges)


def sliced(whole: range, start: int, end: int, step: int) -> range:
    # Unlike Python, ONNX clamps a start before the first element to that element, even when going backwards.
    return whole[max(start, -len(whole)) : end : step]


@rule("Split")
def split(op: Op) -> list[Tensor]:
    x, count = op[0], len(op.node.outputs)
    axis = axis_of(op.attr("axis", 0), x.rank)
    sizes = op.integers(1, "split") or [-(-x.shape[axis] // count)] * count
    if op.integers(1, "split") and (sum(sizes) != x.shape[axis] or min(sizes) < 0):
        raise ValueError(f"parts of sizes {sizes} do not make up an axis of size {x.shape[axis]}")
    edges = [min(edge, x.shape[axis]) for edge in itertools.accumulate(sizes, initial=0)]
    return [build.narrow(x, axis, start, stop) for start, stop in itertools.pairwise(edges)]


@rule("Concat")
def concat(op: Op) -> Tensor:
    # Exporters join an empty placeholder of any other shape, such as a cache before the first token.
    parts = [part for part in op.tensors if part.size] or op.tensors
    return build.concatenate(parts, axis_of(op.attr("axis", 1), parts[0].rank))


@rule("Pad")
def pad(op: Op) -> Tensor:
    x, pads, mode = op[0], op.integers(1, "pads") or op.integers(1, "paddings"), op.attr("mode", "constant")
    axes = [axis_of(axis, x.rank) for axis in op.integers(3)] if op.optional(3) else range(x.rank)
    widths = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    if mode != "constant":
        return taken(x, {axis: _copied(x.shape[axis], *width, mode) for axis, width in widths.items() if any(width)})
    sizes = [size + sum(widths.get(axis, ())) for axis, size in enumerate(x.shape)]
    if min(sizes, default=0) < 0:
        raise ValueError(f"the pads {pads} remove more than a tensor of shape {x.shape} has")
    given = op.optional(2)
    fill = build.reshape(given, ()) if given and given.size else build.full((), x.dtype, op.attr("value", 0))

    def element(point: Point) -> Scalar:
        return build.padded(x, tuple(i - widths.get(axis, (0,))[0] for axis, i in enumerate(point)), fill[()])

    return build.view(sizes, x.dtype, element)


def _copied(size: int, before: int, after: int, mode: str) -> Array:
    """The position that each element of a padded axis copies. A negative width crops, and does so first."""
    if mode not in ("reflect", "edge", "wrap"):
        raise ValueError(f"the mode {mode!r} is not known")
    kept = np.arange(max(-before, 0), size + min(after, 0))
    return np.asarray(np.pad(kept, (max(before, 0), max(after, 0)), mode))  # type: ignore[call-overload]


@rule("ReverseSequence")
def reverse_sequence(op: Op) -> Tensor:
    x, time = op[0], op.attr("time_axis", 0)
    steps = x.shape[time]

    def element(point: Point) -> Scalar:
        given, step = op[1][point[1 - time]], position(point[time])
        length = checked(given, (given >= 0) & (given <= steps), f"a length is outside 0 to {steps}").to("i32")
        return x.at(replaced(point, time, lookup(where(step < length, length - 1 - step, step), steps)))

    return build.compute(x.shape, x.dtype, element)


def replaced(items: Sequence[T], axis: int, item: T) -> tuple[T, ...]:
    """A point or a shape with another entry for one axis."""
    return (*items[:axis], item, *items[axis + 1 :])


def at_position(x: Tensor, axis: int, place: int) -> Tensor:
    """The slice at one position of an axis, which is dropped."""
    return build.reshape(build.narrow(x, axis, place, place + 1), x.shape[:axis] + x.shape[axis + 1 :])


def stacked(parts: Sequence[Tensor], axis: int) -> Tensor:
    axis = axis_of(axis, parts[0].rank + 1)
    return build.concatenate([build.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis)


def flipped(x: Tensor, axes: Collection[int]) -> Tensor:
    return build.strided(x, [range(size)[:: -1 if axis in axes else 1] for axis, size in enumerate(x.shape)])


def as_rows(x: Tensor, axis: int) -> Tensor:
    """A matrix with a row for each line of `x` along `axis`."""
    others = [other for other in range(x.rank) if other != axis]
    return build.reshape(build.transpose(x, [*others, axis]), (math.prod(replaced(x.shape, axis, 1)), x.shape[axis]))


def from_rows(rows: Tensor, shape: Sequence[int], axis: int) -> Tensor:
    """The inverse of `as_rows` for a tensor of this shape. The rows may have changed in length."""
    last = len(shape) - 1
    spread = build.reshape(rows, (*shape[:axis], *shape[axis + 1 :], rows.shape[1]))
    return build.transpose(spread, [*range(axis), last, *range(axis, last)])


def taken(x: Tensor, positions: Mapping[int, Array]) -> Tensor:
    """`x` at the given positions of some axes."""
    if len(positions) > FAN_IN:
        first, *others = positions.items()
        return taken(taken(x, dict([first])), dict(others))
    tables = {axis: build.constant(places.astype(np.int32)) for axis, places in positions.items()}

    def element(point: Point) -> Scalar:
        return x[[lookup(tables[axis][i], x.shape[axis]) if axis in tables else i for axis, i in enumerate(point)]]

    sizes = [tables[axis].size if axis in tables else size for axis, size in enumerate(x.shape)]
    return build.compute(sizes, x.dtype, element)
