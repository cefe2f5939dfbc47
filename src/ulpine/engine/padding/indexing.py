"""Gathers and scatters of padded tensors."""

from __future__ import annotations

from collections.abc import Sequence

from ulpine.engine.ir import build
from ulpine.engine.ir import functions as fn
from ulpine.engine.ir.index import Point, lookup
from ulpine.engine.ir.scalar import Scalar, inside, position, where
from ulpine.engine.ir.tensor import Tensor
from ulpine.engine.ir.types import UnsupportedError
from ulpine.engine.lowering import block_quantized, gathers, scatters
from ulpine.engine.padding.rule import Padded, is_open, pads, same
from ulpine.engine.padding.sizes import Size
from ulpine.ops.arguments import axis_of


def _from_front(p: Padded, indices: Tensor, axes: Sequence[int]) -> Tensor:
    """Indices into these axes of the first operand, one after another along their last axis if there are several.

    None counts from the end of an open axis. One that lies in its padding is moved past that, where it is an error.
    """
    x = p.op[0]
    opened = [(place, axis) for place, axis in enumerate(axes) if is_open([p.of(x)[axis]])]

    def element(point: Point) -> Scalar:
        value = index = indices.at(point)
        for place, axis in opened:
            size = p.scalar(p.of(x)[axis], index.kind)
            found = where((index >= -size) & (index < size), where(index < 0, index + size, index), x.shape[axis])
            value = where(inside(point[-1] - place, 1), found, value) if len(axes) > 1 else found
        return value

    return build.view(indices.shape, indices.dtype, element) if opened else indices


@pads(gathers.gather, block_quantized.gather_block_quantized)
def gather(p: Padded) -> Tensor:
    x, indices = p.op[0], p.op[1]
    if p.op.node.domain:
        p.require_fixed(x, *p.op.operands[2:])
    axis = axis_of(p.op.attr("axis", p.op.attr("gather_axis", 0)), x.rank)
    (y,) = p.lowered(x, _from_front(p, p.masked(indices, 0), [axis]))
    after = y.shape[axis + indices.rank :] if p.op.node.domain else p.of(x)[axis + 1 :]  # packed codes are unpacked
    return p.sized(y, (*p.of(x)[:axis], *p.of(indices), *after))


@pads(gathers.gather_elements)
def gather_elements(p: Padded) -> Tensor:
    x, indices, axis = p.op[0], p.op[1], gathers.element_axis(p.op)
    if any(i > n for other, (i, n) in enumerate(zip(p.of(indices), p.of(x), strict=True)) if other != axis):
        raise ValueError("the indices exceed the data")
    return p.sized(p.lowered(x, _from_front(p, p.masked(indices, 0), [axis]))[0], p.of(indices))


@pads(gathers.gather_nd)
def gather_nd(p: Padded) -> Tensor:
    x, indices, first = p.op[0], p.op[1], p.op.attr("batch_dims", 0)
    p.require_fixed(p.of(indices)[-1:])
    same(p.of(x)[:first], p.of(indices)[:first])
    last = first + indices.shape[-1]
    (y,) = p.lowered(x, _from_front(p, p.masked(indices, 0), range(first, last)))
    return p.sized(y, (*p.of(indices)[:-1], *p.of(x)[last:]))


def _repeating(p: Padded, x: Tensor, rank: int) -> Tensor:
    """A view whose padding, along the first axes, repeats the last real entry."""

    def element(point: Point) -> Scalar:
        places = list(point)
        for axis, extent in enumerate(p.of(x)[:rank]):
            if isinstance(extent, Size):
                places[axis] = lookup(fn.minimum(position(point[axis]), p.scalar(extent - 1)), x.shape[axis])
        return x[places]

    return build.view(x.shape, x.dtype, element)


@pads(scatters.scatter_nd)
def scatter_nd(p: Padded) -> Tensor:
    """An update in the padding repeats a real one, which changes nothing."""
    x, indices, updates = p.op.tensors
    if p.op.attr("reduction", "none") != "none":
        raise UnsupportedError("padded updates that are combined")
    p.require_fixed(p.of(indices)[-1:])
    listed, depth = indices.rank - 1, indices.shape[-1]
    same(p.of(updates), (*p.of(indices)[:-1], *p.of(x)[depth:]))
    places = _from_front(p, _repeating(p, indices, listed), range(depth))
    return p.sized(p.lowered(x, places, _repeating(p, updates, listed))[0], p.of(x))
