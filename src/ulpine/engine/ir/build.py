"""The constructors that lowering rules use. They settle the empty and trivial cases, so that kernels never see them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce

import numpy as np

from ulpine.engine.ir import functions
from ulpine.engine.ir.index import ZERO, Point, confine, ravel, unravel
from ulpine.engine.ir.scalar import Literal, Scalar, inside, where
from ulpine.engine.ir.tensor import (
    FLOAT,
    Constant,
    Contraction,
    Decoded,
    Element,
    Map,
    Reduction,
    Reshaped,
    Shape,
    Softmax,
    Tensor,
    View,
)
from ulpine.engine.ir.types import kind_of
from ulpine.numerics.formats import Array, DType

# A kernel may bind only eight buffers in a browser, so longer lists of operands are combined in rounds.
FAN_IN = 4
_FOLDS: dict[str, tuple[Callable[[Scalar, Scalar], Scalar], float]] = {
    "sum": (operator.add, 0),
    "product": (operator.mul, 1),
    "max": (functions.maximum, -math.inf),
    "min": (functions.minimum, math.inf),
}
MOST_STEPS = 1 << 15  # for all the loops of one thread: lavapipe silently stops looping after 65,535
_LONG_ROW = 1 << 15  # beyond this, one workgroup for each row leaves most of a GPU idle
_CHUNK = 1 << 12


def constant(value: Array) -> Tensor:
    return Constant(value.shape, value.dtype, value)


def view(shape: Iterable[int], dtype: DType, element: Element) -> Tensor:
    """A tensor that is recomputed by each of its readers: for moving data, and for arithmetic that is read once."""
    sizes = tuple(map(int, shape))
    return View(sizes, dtype, element) if all(sizes) else constant(np.empty(sizes, dtype))


def compute(shape: Iterable[int], dtype: DType, element: Element) -> Tensor:
    """A tensor whose element at each point is `element(point)`. That is called many times, and must be pure."""
    sizes = tuple(map(int, shape))
    return Map(sizes, dtype, element) if all(sizes) else constant(np.empty(sizes, dtype))


def full(shape: Iterable[int], dtype: DType, value: float) -> Tensor:
    return view(shape, dtype, lambda _: Literal(kind_of(dtype), value))


def pointwise(formula: Callable[..., Scalar], *operands: Tensor, dtype: DType | None = None) -> Tensor:
    """`formula` of the operands' elements, broadcast. The type is the first operand's unless it is given."""
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    spread = [broadcast(operand, shape) for operand in operands]
    result = operands[0].dtype if dtype is None else dtype
    return compute(shape, result, lambda point: functions.wrapped(formula(*(x.at(point) for x in spread)), result))


def broadcast(x: Tensor, shape: Sequence[int]) -> Tensor:
    if x.shape == tuple(shape):
        return x
    added = len(shape) - x.rank
    if added < 0 or any(size not in (1, wanted) for size, wanted in zip(x.shape, shape[added:], strict=True)):
        raise ValueError(f"shape {x.shape} cannot be broadcast to {tuple(shape)}")

    def element(point: Point) -> Scalar:
        return x.at(tuple([ZERO if size == 1 else i for i, size in zip(point[added:], x.shape, strict=True)]))

    return view(shape, x.dtype, element)


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    back = [list(order).index(axis) for axis in range(x.rank)]
    return view([x.shape[axis] for axis in order], x.dtype, lambda point: x.at(tuple([point[axis] for axis in back])))


def packed(x: Tensor, order: Sequence[int]) -> Tensor:
    """A transposition. Weights are stored in the new order, so that a kernel reads them in sequence."""
    if isinstance(x, Decoded):
        return x.transposed(order)
    return constant(x.value.transpose(order)) if isinstance(x, Constant) else transpose(x, order)


def decoded(formula: Callable[..., Scalar], dtype: DType, parts: Sequence[Array], block: Shape) -> Tensor:
    """`formula` of some codes and their parameters. Along each axis, those have one entry, or one for each `block`."""
    codes, *parameters = map(constant, parts)

    def of_block(parameter: Tensor, point: Point) -> Scalar:
        places = zip(point, block, parameter.shape, strict=True)
        return parameter.at(tuple([ZERO if size == 1 else i // step for i, step, size in places]))

    def element(point: Point) -> Scalar:
        value = formula(codes.at(point), *(of_block(parameter, point) for parameter in parameters))
        return functions.opaque(functions.rounded(value, dtype))

    def transposed(order: Sequence[int]) -> Tensor:
        return decoded(formula, dtype, [part.transpose(order) for part in parts], tuple(block[axis] for axis in order))

    return Decoded(codes.shape, dtype, element, transposed)


def reshape(x: Tensor, shape: Iterable[int]) -> Tensor:
    sizes = tuple(map(int, shape))
    if math.prod(sizes) != x.size or min(sizes, default=0) < 0:
        raise ValueError(f"shape {x.shape} cannot be reshaped to {sizes}")
    if sizes == x.shape:
        return x
    if not x.size:
        return constant(np.empty(sizes, x.dtype))
    original = x.original if isinstance(x, Reshaped) else x
    return Reshaped(sizes, x.dtype, lambda point: original.at(unravel(ravel(point, sizes), original.shape)), original)


def strided(x: Tensor, ranges: Sequence[range]) -> Tensor:
    """The elements at the given positions of each axis."""

    def element(point: Point) -> Scalar:
        return x.at(tuple([i * along.step + along.start for i, along in zip(point, ranges, strict=True)]))

    return view(map(len, ranges), x.dtype, element)


def narrow(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    return strided(x, [range(start, stop) if index == axis else range(size) for index, size in enumerate(x.shape)])


def padded(x: Tensor, point: Point, fill: Scalar | float) -> Scalar:
    """The element at a point that may lie outside the tensor, where it is `fill`."""
    if not x.size:
        return fill if isinstance(fill, Scalar) else Literal(x.kind, fill)
    present = reduce(operator.and_, map(inside, point, x.shape), inside(ZERO, 1))
    return where(present, x.at(tuple(map(confine, point, x.shape))), fill)


def joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    """A view of a few tensors laid end to end."""
    first = parts[0]

    def element(point: Point) -> Scalar:
        value: Scalar | float = 0
        start = 0
        for part in parts:
            shifted = (*point[:axis], point[axis] - start, *point[axis + 1 :])
            value = padded(part, shifted, value) if start else part.at(tuple(map(confine, shifted, part.shape)))
            start += part.shape[axis]
        assert isinstance(value, Scalar)
        return value

    length = sum(part.shape[axis] for part in parts)
    return view((*first.shape[:axis], length, *first.shape[axis + 1 :]), first.dtype, element)


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    if len({(part.shape[:axis], part.shape[axis + 1 :]) for part in parts if part.shape[axis]}) > 1:
        raise ValueError(f"shapes {[part.shape for part in parts]} cannot be joined along axis {axis}")
    parts = [part for part in parts if part.shape[axis]] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    if len(parts) > FAN_IN:
        return concatenate([concatenate(parts[at : at + FAN_IN], axis) for at in range(0, len(parts), FAN_IN)], axis)
    whole = joined(parts, axis)
    return compute(whole.shape, whole.dtype, whole.at)


def fold(how: str, x: Tensor, axes: Iterable[int]) -> Tensor:
    """The "sum", "product", "max" or "min" along `axes`, which remain with a size of one. Floats give float32."""
    combine, identity = _FOLDS[how]
    over = tuple(sorted(axis for axis in {axis % x.rank for axis in axes} if x.shape[axis] != 1))
    shape = tuple(1 if axis in over else size for axis, size in enumerate(x.shape))
    dtype = FLOAT if x.kind == "f32" else x.dtype
    if not x.size:
        return full(shape, dtype, identity)
    if not over:
        return view(shape, dtype, lambda point: functions.opaque(x.at(point)))  # `x` may be a view of squares
    if x.size // math.prod(shape) > _LONG_ROW:
        return reshape(fold(how, fold(how, _chunks(x, over, identity), [-1]), [-2]), shape)
    return Reduction(shape, dtype, x, over, combine, identity)


def softmax(x: Tensor, axes: Iterable[int]) -> Tensor:
    over = tuple(axis % x.rank for axis in axes)
    powers = pointwise(lambda value, top: functions.exp(value - top), x, fold("max", x, over), dtype=FLOAT)
    result = pointwise(operator.truediv, powers, fold("sum", powers, over), dtype=x.dtype)
    return Softmax(x.shape, x.dtype, result.element, scores=x, over=over) if isinstance(result, Map) else result


def _chunks(x: Tensor, over: tuple[int, ...], identity: float) -> Tensor:
    """`x` as (rows, chunks, chunk), with the axes `over` in the last two."""
    length = math.prod(x.shape[axis] for axis in over)
    order = [axis for axis in range(x.rank) if axis not in over] + list(over)
    rows = reshape(transpose(x, order), (x.size // length, length))
    shape = (rows.shape[0], -(-length // _CHUNK), _CHUNK)
    return view(shape, x.dtype, lambda point: padded(rows, (point[0], point[1] * _CHUNK + point[2]), identity))


def contract(left: Tensor, right: Tensor, dtype: DType, *, interleaved: bool = False) -> Tensor:
    """(batch, rows, depth) times (batch, depth, columns), summed in the operands' kind."""
    (batch, rows, depth), columns = left.shape, right.shape[2]
    if right.shape[:2] != (batch, depth):
        raise ValueError(f"matrices of shapes {left.shape[1:]} and {right.shape[1:]} cannot be multiplied")
    shape: Shape = (batch, rows, columns)
    if not left.size or not right.size:
        return full(shape, dtype, 0)

    def product(point: Point) -> Scalar:
        entry, row, column, k = point
        return left[entry, row, k] * right[entry, k, column]

    if depth <= 8 and columns <= 8:  # far smaller than any tile
        return compute(shape, dtype, lambda point: total(product((*point, ZERO + k)) for k in range(depth)))
    if left.kind in ("i64", "u64"):
        return reshape(fold("sum", view((*shape, depth), dtype, product), [3]), shape)
    if depth > MOST_STEPS:
        return _contract_in_parts(left, right, dtype)
    return Contraction(shape, dtype, left, right, interleaved)


def _contract_in_parts(left: Tensor, right: Tensor, dtype: DType) -> Tensor:
    (batch, rows, depth), columns = left.shape, right.shape[2]
    parts = -(-depth // MOST_STEPS)
    share = -(-depth // (64 * parts)) * 64  # whole tiles

    def from_left(p: Point) -> Scalar:
        return padded(left, (p[0] // parts, p[1], p[0] % parts * share + p[2]), 0)

    def from_right(p: Point) -> Scalar:
        return padded(right, (p[0] // parts, p[0] % parts * share + p[1], p[2]), 0)

    a = view((batch * parts, rows, share), left.dtype, from_left)
    b = view((batch * parts, share, columns), right.dtype, from_right)
    sums = reshape(contract(a, b, FLOAT if left.kind == "f32" else dtype), (batch, parts, rows, columns))
    return pointwise(lambda whole: whole, reshape(fold("sum", sums, [1]), (batch, rows, columns)), dtype=dtype)


def total(terms: Iterable[Scalar]) -> Scalar:
    return reduce(operator.add, terms)
