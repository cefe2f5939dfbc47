"""Reading at indices that are data."""

from __future__ import annotations

from collections.abc import Sequence

from ulpine.engine.ir import build
from ulpine.engine.ir.index import Index, Point, lookup
from ulpine.engine.ir.scalar import Scalar, checked, where
from ulpine.engine.ir.tensor import Constant, Tensor
from ulpine.engine.lowering.movement import at_position, replaced
from ulpine.engine.lowering.rule import Op, rule
from ulpine.ops.arguments import axis_of


def _if_in_range(value: Scalar, index: Scalar, size: int) -> Scalar:
    if not size:
        raise ValueError("an index into an empty axis")
    return checked(value, (index >= -size) & (index < size), f"an index is outside an axis of size {size}")


def _from_front(index: Scalar, size: int) -> Scalar:
    return where(index < 0, index + size, index).to("i32")


def place_of(index: Scalar, size: int) -> Scalar:
    """An index from the user's data, which may count from the end. One that is out of range fails the run."""
    return _if_in_range(_from_front(index, size), index, size)


def gathered(x: Tensor, point: Sequence[Index | Scalar]) -> Scalar:
    """The element at a point some of whose coordinates are indices from the user's data.

    The checks hang on the element, because a position vanishes where it makes no difference, as in an axis of one.
    """
    pairs = list(zip(point, x.shape, strict=True))
    value = x[[i if isinstance(i, Index) else lookup(_from_front(i, size), size) for i, size in pairs]]
    for index, size in pairs:
        value = value if isinstance(index, Index) else _if_in_range(value, index, size)
    return value


@rule("Gather")
def gather(op: Op) -> Tensor:
    return rows_at(op[0], op[1], axis_of(op.attr("axis", 0), op[0].rank))


def rows_at(x: Tensor, indices: Tensor, axis: int = 0, *, as_view: bool = False) -> Tensor:
    sizes = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if isinstance(indices, Constant) and indices.size == 1:
        index = indices.value.item()
        if not -x.shape[axis] <= index < x.shape[axis]:
            raise ValueError(f"index {index} is outside an axis of size {x.shape[axis]}")
        return build.reshape(at_position(x, axis, index % x.shape[axis]), sizes)

    def element(point: Point) -> Scalar:
        index = indices.at(point[axis : axis + indices.rank])
        return gathered(x, (*point[:axis], index, *point[axis + indices.rank :]))

    return (build.view if as_view else build.compute)(sizes, x.dtype, element)


def element_axis(op: Op) -> int:
    """The axis of GatherElements or ScatterElements, whose indices must not exceed the data along any other."""
    data, indices = op[0].shape, op[1].shape
    axis = axis_of(op.attr("axis", 0), len(data))
    if len(indices) != len(data) or any(i > n for i, n in zip(replaced(indices, axis, 0), data, strict=True)):
        raise ValueError(f"indices of shape {indices} do not fit data of shape {data}")
    return axis


@rule("GatherElements")
def gather_elements(op: Op) -> Tensor:
    x, indices, axis = op[0], op[1], element_axis(op)
    return build.compute(indices.shape, x.dtype, lambda p: gathered(x, (*p[:axis], indices.at(p), *p[axis + 1 :])))


def indexed_sizes(data: Tensor, indices: Tensor, batch_axes: int = 0) -> Sequence[int]:
    """The sizes of the axes that each tuple of GatherND or ScatterND addresses."""
    sizes = data.shape[batch_axes : batch_axes + indices.shape[-1]]
    if len(sizes) != indices.shape[-1] or indices.shape[:batch_axes] != data.shape[:batch_axes]:
        raise ValueError(f"indices of shape {indices.shape} do not fit data of shape {data.shape}")
    return sizes


@rule("GatherND")
def gather_nd(op: Op) -> Tensor:
    x, indices, batch_axes = op[0], op[1], op.attr("batch_dims", 0)
    sizes, listed = indexed_sizes(x, indices, batch_axes), indices.rank - 1

    def element(point: Point) -> Scalar:
        found = [indices[*point[:listed], place] for place in range(len(sizes))]
        return gathered(x, (*point[:batch_axes], *found, *point[listed:]))

    return build.compute(indices.shape[:-1] + x.shape[batch_axes + len(sizes) :], x.dtype, element)
