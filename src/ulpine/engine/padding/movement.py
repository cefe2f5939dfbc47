"""Padded tensors that are reshaped, cut, joined or generated."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ulpine.engine.ir import build
from ulpine.engine.ir.build import FAN_IN
from ulpine.engine.ir.index import Index, Point, confine, lookup
from ulpine.engine.ir.scalar import Scalar, position, where
from ulpine.engine.ir.tensor import Tensor
from ulpine.engine.ir.types import UnsupportedError
from ulpine.engine.lowering import generators, movement
from ulpine.engine.lowering.movement import replaced
from ulpine.engine.padding.rule import Padded, broadcast, is_open, is_same, pads, same
from ulpine.engine.padding.shapes import integers
from ulpine.engine.padding.sizes import Extent, Size, product
from ulpine.ops.arguments import axis_of


def _runs(extents: Sequence[Extent]) -> list[Extent]:
    """The open sizes, each between the products of the fixed sizes on either side of it."""
    runs: list[Extent] = [1]
    for extent in extents:
        runs[-1:] = [runs[-1], extent, 1] if isinstance(extent, Size) else [runs[-1] * extent]
    return runs


def reshaped(p: Padded, x: Tensor, extents: Sequence[Extent]) -> Tensor:
    old, new = p.of(x), p.padding.settled(extents)
    shape = p.padding.capacities(new)
    if is_same(_runs(old), _runs(new)):
        return p.sized(build.reshape(x, shape), new)
    if product(old) != product(new):
        raise ValueError("the numbers of elements differ")
    # An open axis is merged or split, so the elements must close ranks.
    kept = next(n for n in itertools.count() if n == min(len(old), len(new)) or not is_same([old[~n]], [new[~n]]))

    def element(point: Point) -> Scalar:
        flat = p.scalar(0)
        for index, extent in zip(point[: len(new) - kept], new, strict=False):
            flat = flat * p.scalar(extent) + position(index)
        digits = []
        for axis in reversed(range(len(old) - kept)):
            rest = flat / p.scalar(old[axis])
            digits.append(lookup(flat - rest * p.scalar(old[axis]), x.shape[axis]))
            flat = rest
        return x.at((*reversed(digits), *point[len(new) - kept :]))

    return p.sized(build.compute(shape, x.dtype, element), new)


@pads(movement.reshape)
def reshape(p: Padded) -> Tensor:
    old, sizes = p.of(p.op[0]), integers(p, 1, "shape")
    if not p.op.attr("allowzero"):
        sizes = [size or old[axis] for axis, size in enumerate(sizes)]
    if -1 in sizes:
        others = [size for size in sizes if size != -1]
        if not product(others):
            raise ValueError("a size cannot be inferred beside a zero")
        rest = product(old) // product(others)
        cancels = sum(isinstance(size, Size) for size in old) <= sum(isinstance(size, Size) for size in others)
        sizes[sizes.index(-1)] = p.padding.tape.pinned(rest) if cancels else rest
    return reshaped(p, p.op[0], sizes)


@pads(movement.flatten)
def flatten(p: Padded) -> Tensor:
    old, axis = p.of(p.op[0]), p.op.attr("axis", 1)
    return reshaped(p, p.op[0], [product(old[:axis]), product(old[axis:])])


@pads(movement.squeeze)
def squeeze(p: Padded) -> Tensor:
    old = p.of(p.op[0])
    axes = [axis_of(axis, len(old)) for axis in p.op.integers(1, "axes")]
    return reshaped(p, p.op[0], [n for axis, n in enumerate(old) if (axis not in axes if axes else n != 1)])


@pads(movement.unsqueeze)
def unsqueeze(p: Padded) -> Tensor:
    sizes, axes = list(p.of(p.op[0])), p.op.integers(1, "axes")
    for axis in sorted(axis_of(axis, len(sizes) + len(axes)) for axis in axes):
        sizes.insert(axis, 1)
    return reshaped(p, p.op[0], sizes)


@pads(movement.transpose)
def transpose(p: Padded) -> Tensor:
    old = p.of(p.op[0])
    return p.sized(p.lowered()[0], [old[axis] for axis in p.op.attr("perm") or range(len(old))[::-1]])


@pads(movement.expand)
def expand(p: Padded) -> Tensor:
    extents = broadcast(p.of(p.op[0]), p.padding.settled(integers(p, 1)))
    return p.sized(build.broadcast(p.op[0], p.padding.capacities(extents)), extents)


@pads(movement.tile)
def tile(p: Padded) -> Tensor:
    """Only where no open axis is repeated, and an open count repeats a single element."""
    x, pairs = p.op[0], list(zip(p.of(p.op[0]), p.padding.settled(integers(p, 1)), strict=True))
    if any(is_open(pair) and 1 not in pair for pair in pairs):
        raise UnsupportedError("repeats of an open axis")
    extents = [size * times for size, times in pairs]
    repeated = build.view(
        p.padding.capacities(extents), x.dtype, lambda point: x[[i % n for i, n in zip(point, x.shape, strict=True)]]
    )
    return p.sized(repeated, extents)


@pads(generators.constant_of_shape)
def constant_of_shape(p: Padded) -> Tensor:
    p.require_fixed(p.op[0])
    extents = integers(p, 0)
    return p.sized(generators.filled(p.op, p.padding.capacities(extents)), extents)


@pads(generators.arange)
def arange(p: Padded) -> Tensor:
    x = p.op[0]
    (start,), (limit,), (step,) = integers(p, 0), integers(p, 1), p.op.integers(2)
    extents = [max(-((start - limit) // step), 0) if step != 1 else max(limit - start, 0)]
    shape = p.padding.capacities(extents)
    counted = build.compute(shape, x.dtype, lambda at: position(at[0]).to(x.kind) * step + p.scalar(start, x.kind))
    return p.sized(counted, extents)


def _shifted(p: Padded, index: Index, offset: Extent, capacity: int) -> Index:
    if isinstance(offset, Size):
        return lookup(position(index) + p.scalar(offset), capacity)
    return confine(index + offset, capacity)


@pads(movement.slice_)
def slice_(p: Padded) -> Tensor:
    x, starts, ends = p.op[0], integers(p, 1, "starts"), integers(p, 2, "ends")
    axes, steps = p.op.integers(3, "axes") or range(len(starts)), p.op.integers(4) or [1] * len(starts)
    extents, offsets, ranges = list(p.of(x)), dict[int, Extent](), [range(size) for size in x.shape]
    if len({axis_of(axis, x.rank) for axis in axes}) < len(axes):
        raise ValueError("an axis is sliced twice")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = extents[axis]
        if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
            ranges[axis] = movement.sliced(ranges[axis], start, end, step)
            extents[axis] = len(ranges[axis])
        elif step == 1:
            first, last = (max(edge + size, 0) if edge < 0 else min(edge, size) for edge in (start, end))
            offsets[axis % x.rank], extents[axis] = first, max(last - first, 0)
        else:
            raise UnsupportedError("steps along an open axis")
    cut = build.strided(x, ranges)

    def element(point: Point) -> Scalar:
        return cut[[_shifted(p, i, offsets[a], x.shape[a]) if a in offsets else i for a, i in enumerate(point)]]

    return p.sized(build.view(p.padding.capacities(extents), x.dtype, element), extents)


@pads(movement.split)
def split(p: Padded) -> list[Tensor]:
    old = p.of(p.op[0])
    axis = axis_of(p.op.attr("axis", 0), len(old))
    p.require_fixed(old[axis : axis + 1])
    return [p.sized(part, replaced(old, axis, part.shape[axis])) for part in p.lowered()]


def concatenated(p: Padded, parts: Sequence[Tensor], axis: int) -> Tensor:
    parts = [part for part in parts if part.size] or parts
    axis = axis_of(axis, parts[0].rank)
    lengths = [p.of(part)[axis] for part in parts]
    starts: list[Extent] = list(itertools.accumulate(lengths, initial=0))
    extents = replaced(same(*(replaced(p.of(part), axis, 0) for part in parts)), axis, starts[-1])
    if len(parts) == 1 or not is_open(lengths):
        return p.sized(build.concatenate(parts, axis), extents)
    if len(parts) > FAN_IN:
        return concatenated(p, [concatenated(p, parts[:FAN_IN], axis), *parts[FAN_IN:]], axis)

    def element(point: Point) -> Scalar:
        value, *others = (
            part.at(replaced(point, axis, _shifted(p, point[axis], -start, part.shape[axis])))
            for part, start in zip(parts, starts, strict=False)
        )
        for other, start in zip(others, starts[1:], strict=False):
            value = where(position(point[axis]) < p.scalar(start), value, other)
        return value

    return p.sized(build.compute(p.padding.capacities(extents), parts[0].dtype, element), extents)


@pads(movement.concat)
def concat(p: Padded) -> Tensor:
    return concatenated(p, p.op.tensors, p.op.attr("axis", 1))
