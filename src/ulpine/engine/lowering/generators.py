"""Operators whose elements follow from their position."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ulpine.engine.ir import build, elementary
from ulpine.engine.ir import functions as fn
from ulpine.engine.ir.index import Point
from ulpine.engine.ir.scalar import Literal, Scalar, position, where
from ulpine.engine.ir.tensor import FLOAT, Tensor
from ulpine.engine.ir.types import kind_of
from ulpine.engine.lowering.rule import Op, rule
from ulpine.ops.arguments import axis_of


def _sizes(op: Op) -> list[int]:
    sizes = op.integers(0)
    if min(sizes, default=0) < 0:
        raise ValueError(f"the shape {sizes} has a negative size")
    return sizes


@rule("ConstantOfShape")
def constant_of_shape(op: Op) -> Tensor:
    return filled(op, _sizes(op))


def filled(op: Op, shape: Sequence[int]) -> Tensor:
    value = op.attr("value", np.zeros(1, np.float32))
    return build.full(shape, value.dtype, value.item())


@rule("Range")
def arange(op: Op) -> Tensor:
    kind = op[0].kind
    start, limit, delta = (op.contents(x).item() for x in op.tensors)
    count = math.ceil(np.float32(limit - start) / np.float32(delta)) if kind == "f32" else -((start - limit) // delta)
    return build.compute([max(count, 0)], op[0].dtype, lambda point: position(point[0]).to(kind) * delta + start)


@rule("EyeLike")
def eye_like(op: Op) -> Tensor:
    dtype, diagonal = op.dtype("dtype", op[0].dtype), op.attr("k", 0)
    return build.compute(op[0].shape, dtype, lambda p: position(p[1] - p[0]).equals(diagonal).to(kind_of(dtype)))


@rule("Trilu")
def trilu(op: Op) -> Tensor:
    x, given = op[0], op.optional(1)

    def element(point: Point) -> Scalar:
        diagonal = Literal("i32", 0) if given is None else build.reshape(given, ())[()]
        offset = position(point[-1] - point[-2]).to(diagonal.kind)
        return where(offset >= diagonal if op.attr("upper", 1) else offset <= diagonal, x.at(point), 0)

    return build.compute(x.shape, x.dtype, element)


@rule("OneHot")
def one_hot(op: Op) -> Tensor:
    indices, (depth,), values = op[0], op.integers(1), op[2]
    axis = axis_of(op.attr("axis", -1), indices.rank + 1)

    def element(point: Point) -> Scalar:
        index = fn.converted(indices.at(point[:axis] + point[axis + 1 :]), "i64")
        place = position(point[axis]).to("i64")
        hot = index.equals(place) | index.equals(place - depth) if op.opset >= 11 else index.equals(place)
        return where(hot, values[1], values[0])

    return build.compute((*indices.shape[:axis], depth, *indices.shape[axis:]), values.dtype, element)


@rule("HannWindow", "HammingWindow", "BlackmanWindow")
def window(op: Op) -> Tensor:
    (length,), dtype = _sizes(op), op.dtype("output_datatype", FLOAT)
    hamming = (25 / 46, -21 / 46) if op.opset < 29 else (op.attr("alpha", 0.54), -op.attr("beta", 0.46))
    level, *waves = {"HannWindow": (0.5, -0.5), "HammingWindow": hamming}.get(op.node.op, (0.42, -0.5, 0.08))
    period = length if op.attr("periodic", 1) else length - 1

    def element(point: Point) -> Scalar:
        angle = position(point[0]).to("f32") * (2 * math.pi / period if period else math.nan)
        value = level + build.total(weight * elementary.cos(angle * k) for k, weight in enumerate(waves, 1))
        return value.to(kind_of(dtype))

    return build.compute([length], dtype, element)
