"""Reductions over axes, and softmax."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection
from functools import partial

from ulpine.engine.ir import build, elementary
from ulpine.engine.ir import functions as fn
from ulpine.engine.ir.build import fold, pointwise
from ulpine.engine.ir.scalar import Scalar, where
from ulpine.engine.ir.tensor import FLOAT, Tensor
from ulpine.engine.ir.types import INT32, INT64, UnsupportedError, kind_of
from ulpine.engine.lowering.rule import Op, rule
from ulpine.numerics.formats import DType
from ulpine.ops.arguments import axis_of


def mapped(formula: Callable[[Scalar], Scalar], x: Tensor, dtype: DType | None = None) -> Tensor:
    """A view of the terms of a sum. By default, floats give float32."""
    if dtype is None:
        dtype = FLOAT if x.kind == "f32" else x.dtype
    return build.view(x.shape, dtype, lambda point: formula(x.at(point)))


def _converted(x: Tensor, dtype: DType) -> Tensor:
    return mapped(partial(fn.converted, kind=kind_of(dtype)), x, dtype)


def squares(x: Tensor) -> Tensor:
    return mapped(lambda value: value * value, x)


def mean(x: Tensor, axes: Collection[int]) -> Tensor:
    count = math.prod(x.shape[axis] for axis in axes)
    if x.kind == "f32":
        return pointwise(lambda total: total / count, fold("sum", x, axes))
    wide = x if x.dtype.itemsize == 8 else _converted(x, INT64)  # the sum may overflow where the mean does not
    return pointwise(lambda total: total / max(count, 1), fold("sum", wide, axes))


def p_norm(x: Tensor, p: float, add_up: Callable[[Tensor], Tensor]) -> Tensor:
    if p == 1:
        return add_up(mapped(fn.absolute, x))
    if p == 2:
        return pointwise(fn.sqrt, add_up(squares(x)))
    powers = pointwise(lambda value: elementary.power(fn.absolute(value), p), x, dtype=FLOAT)
    return pointwise(lambda total: elementary.power(total, 1 / p), add_up(powers))


def _logarithm_of_sum(shifted: Tensor, axes: Collection[int]) -> Tensor:
    """log Σ exp, of terms whose largest is 0. That term's 1 is set apart, lest it absorb the rest."""
    rest = fold("sum", mapped(lambda x: where(x.equals(0) & ~fn.is_nan(x), 0, elementary.exp(x)), shifted), axes)
    peaks = fold("sum", mapped(lambda x: x.equals(0).to("i32"), shifted, INT32), axes)
    return pointwise(lambda total, count: elementary.log1p(total + (count - 1).to("f32")), rest, peaks)


def _log_sum_exp(x: Tensor, axes: Collection[int]) -> Tensor:
    top = fold("max", x, axes)
    logarithm = _logarithm_of_sum(pointwise(operator.sub, x, top, dtype=FLOAT), axes)
    return pointwise(lambda peak, rest: where(fn.is_infinite(peak), peak, peak + rest), top, logarithm)


_REDUCTIONS: dict[str, Callable[[Tensor, Collection[int]], Tensor]] = {
    "ReduceSum": partial(fold, "sum"),
    "ReduceProd": partial(fold, "product"),
    "ReduceMax": partial(fold, "max"),
    "ReduceMin": partial(fold, "min"),
    "ReduceMean": mean,
    "ReduceSumSquare": lambda x, axes: fold("sum", squares(x), axes),
    "ReduceL1": lambda x, axes: p_norm(x, 1, partial(fold, "sum", axes=axes)),
}
_OF_FLOATS: dict[str, Callable[[Tensor, Collection[int]], Tensor]] = {
    "ReduceL2": lambda x, axes: p_norm(x, 2, partial(fold, "sum", axes=axes)),
    "ReduceLogSum": lambda x, axes: pointwise(elementary.log, fold("sum", x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


def reduced_axes(op: Op) -> set[int]:
    rank = op[0].rank
    axes = {axis_of(axis, rank) for axis in op.integers(1, "axes")} if rank else set()
    return axes if axes or op.attr("noop_with_empty_axes") else set(range(rank))


@rule(*_REDUCTIONS, *_OF_FLOATS)
def reduction(op: Op) -> Tensor:
    x = op[0]
    if op.node.op in _OF_FLOATS and x.kind != "f32":
        raise UnsupportedError("a real function of integers, whose truncation float32 could tip")
    axes = reduced_axes(op)
    if x.kind == "bool":
        identity = op.node.op == "ReduceMin"
        flips = fold("max", mapped(lambda value: (value ^ identity).to("i32"), x, INT32), axes)
        result = pointwise(lambda flip: (flip > 0) ^ identity, flips, dtype=x.dtype)
    else:
        result = (_REDUCTIONS | _OF_FLOATS)[op.node.op](x, axes)
    if result.dtype != x.dtype or x.dtype.itemsize < 4:
        result = pointwise(lambda value: value.to(x.kind), result, dtype=x.dtype)
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return result if op.attr("keepdims", 1) else build.reshape(result, kept)


def softmax_axes(op: Op) -> range:
    axis = axis_of(op.attr("axis", -1 if op.opset >= 13 else 1), op[0].rank)
    return range(axis, axis + 1 if op.opset >= 13 else op[0].rank)


@rule("Softmax", "LogSoftmax")
def softmax(op: Op) -> Tensor:
    x, axes = op[0], softmax_axes(op)
    if op.node.op == "Softmax":
        return build.softmax(x, axes)
    shifted = pointwise(operator.sub, x, fold("max", x, axes), dtype=FLOAT)
    return pointwise(operator.sub, shifted, _logarithm_of_sum(shifted, axes), dtype=x.dtype)
