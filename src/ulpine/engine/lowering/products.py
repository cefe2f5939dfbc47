"""Matrix products and convolutions."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ulpine.engine.ir import build
from ulpine.engine.ir.build import packed
from ulpine.engine.ir.index import Point, unravel
from ulpine.engine.ir.scalar import Scalar
from ulpine.engine.ir.tensor import Tensor
from ulpine.engine.lowering.rule import Op, rule
from ulpine.numerics.formats import DType
from ulpine.ops.sliding import Axis, sliding_axes

_UNROLLED_TAPS = 49  # a depthwise filter up to this size is written out as one formula


def matmul(a: Tensor, b: Tensor, dtype: DType) -> Tensor:
    """The product by NumPy's rules."""
    left = build.reshape(a, (1, *a.shape)) if a.rank == 1 else a
    right = build.reshape(b, (*b.shape, 1)) if b.rank == 1 else b
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    (rows, depth), columns = left.shape[-2:], right.shape[-1]
    count = math.prod(batch)
    if math.prod(right.shape[:-2]) == 1:  # one matrix for the whole batch makes it one tall product
        left, right = build.reshape(left, (1, count * rows, depth)), build.reshape(right, (1, *right.shape[-2:]))
    else:
        left, right = (
            build.reshape(build.broadcast(x, batch + x.shape[-2:]), (count, *x.shape[-2:])) for x in (left, right)
        )
    shape = batch + (rows,) * (a.rank > 1) + (columns,) * (b.rank > 1)
    return build.reshape(build.contract(left, right, dtype), shape)


def swapping_last(rank: int) -> list[int]:
    """The order of axes that transposes each matrix of a batch."""
    return [*range(rank)[:-2], *range(rank)[-2:][::-1]]


@rule("MatMul")
def mat_mul(op: Op) -> Tensor:
    return matmul(op[0], op[1], op[0].dtype)


@rule("Gemm")
def gemm(op: Op) -> Tensor:
    a = build.transpose(op[0], swapping_last(op[0].rank)) if op.attr("transA") else op[0]
    b = packed(op[1], swapping_last(op[1].rank)) if op.attr("transB") else op[1]
    alpha, beta, c = op.attr("alpha", 1.0), op.attr("beta", 1.0), op.optional(2)

    def scaled(x: Scalar, factor: float) -> Scalar:
        return x if factor == 1 else (x.to("f32") * factor).to(x.kind)

    product = matmul(a, b, a.dtype)
    if c is None or beta == 0:
        return product if alpha == 1 else build.pointwise(lambda p: scaled(p, alpha), product)
    return build.pointwise(lambda p, c: scaled(p, alpha) + scaled(c, beta), product, build.broadcast(c, product.shape))


def windows(x: Tensor, axes: Sequence[Axis], fill: float) -> Tensor:
    """A view of what each tap of a sliding window reads: (batch, channel, *places, *taps)."""
    rank = len(axes)

    def element(point: Point) -> Scalar:
        pairs = zip(axes, point[2 : 2 + rank], point[2 + rank :], strict=True)
        spot = [place * axis.stride + tap * axis.dilation - axis.before for axis, place, tap in pairs]
        return build.padded(x, (*point[:2], *spot), fill)

    return build.view((*x.shape[:2], *(a.places for a in axes), *(a.kernel for a in axes)), x.dtype, element)


def convolve(x: Tensor, weights: Tensor, axes: Sequence[Axis], groups: int, dtype: DType) -> Tensor:
    """(batch, channels, ...) with (filters, channels of a group, ...), as a product of windows and filters."""
    (filters, channels), kernel = weights.shape[:2], weights.shape[2:]
    if x.shape[1] != channels * groups or filters % groups:
        raise ValueError(f"weights of shape {weights.shape} in {groups} groups do not fit an input of {x.shape}")
    rank, places = len(axes), tuple(axis.places for axis in axes)
    taps, patches = math.prod(kernel), windows(x, axes, 0)
    if channels == 1 and groups > 1 and taps <= _UNROLLED_TAPS:
        return _depthwise(patches, weights, dtype)
    # Channels come last in the depth, where they are neighbours in memory. An image has too few for that.
    inner = [*range(1, 1 + rank), 0] if channels % 4 == 0 else list(range(1 + rank))
    inner_shape = [weights.shape[1 + axis] for axis in inner]

    def patch(point: Point) -> Scalar:
        group, row, k = point
        batch, *place = unravel(row, (x.shape[0], *places))
        digits = unravel(k, inner_shape)
        channel, *tap = (digits[inner.index(axis)] for axis in range(1 + rank))
        return patches.at((batch, group * channels + channel, *place, *tap))

    left = build.view((groups, x.shape[0] * math.prod(places), channels * taps), x.dtype, patch)
    by_depth = packed(weights, [*(1 + axis for axis in inner), 0])
    right = build.transpose(build.reshape(by_depth, (channels * taps, groups, filters // groups)), (1, 0, 2))
    product = build.transpose(build.contract(left, right, dtype, interleaved=True), (1, 0, 2))
    return build.transpose(build.reshape(product, (x.shape[0], *places, filters)), (0, 1 + rank, *range(1, 1 + rank)))


def _depthwise(patches: Tensor, weights: Tensor, dtype: DType) -> Tensor:
    filters, kernel = weights.shape[0], weights.shape[2:]
    by_tap = packed(weights, [*range(1, weights.rank), 0])
    repeats = filters // patches.shape[1]

    def element(point: Point) -> Scalar:
        batch, channel, *place = point
        taps = np.ndindex(*kernel)
        return build.total(patches[batch, channel // repeats, *place, *t] * by_tap[0, *t, channel] for t in taps)

    return build.compute((patches.shape[0], filters, *patches.shape[2 : weights.rank]), dtype, element)


def along_channels(x: Tensor, rank: int) -> Tensor:
    """One value for each channel, shaped to broadcast against a tensor of this rank."""
    return build.reshape(x, (x.size, *[1] * (rank - 2)))


@rule("Conv")
def conv(op: Op) -> Tensor:
    x, weights, bias = op[0], op[1], op.optional(2)
    axes = sliding_axes(op.node.attrs, x.shape[2:], weights.shape[2:])
    result = convolve(x, weights, axes, op.attr("group", 1), x.dtype)
    return result if bias is None else build.pointwise(lambda y, b: y + b, result, along_channels(bias, x.rank))
