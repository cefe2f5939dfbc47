"""Normalisation. A variance is always taken about the mean, in a second pass, so that a large mean costs nothing."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

from ulpine.engine.ir import build, elementary
from ulpine.engine.ir import functions as fn
from ulpine.engine.ir.build import fold, pointwise
from ulpine.engine.ir.scalar import Scalar, where
from ulpine.engine.ir.tensor import FLOAT, Reshaped, Tensor
from ulpine.engine.lowering.casts import cast_to
from ulpine.engine.lowering.pools import pooled
from ulpine.engine.lowering.products import along_channels
from ulpine.engine.lowering.reductions import mean, p_norm, squares
from ulpine.engine.lowering.rule import Op, rule
from ulpine.numerics.formats import DType
from ulpine.ops.arguments import axis_of

_LONG = 4096  # beyond so many elements, statistics are taken in parts, which spreads few of them over the whole device
_LEAST_PART = 16


class Standardised(NamedTuple):
    """All in float32."""

    values: Tensor  # with zero mean and unit variance
    mean: Tensor
    variance: Tensor
    inverse: Tensor  # of the deviation


def standardised(x: Tensor, axes: Collection[int], epsilon: float, *, centred: bool = True) -> Standardised:
    if centred and (inner := _part(x, axes)):
        return _standardised_in_parts(x, inner, [axis for axis in axes if axis not in inner], epsilon)
    centre = mean(x, axes) if centred else build.full((), FLOAT, 0)
    deviations = pointwise(operator.sub, x, centre, dtype=FLOAT) if centred else x
    variance = mean(squares(deviations), axes)
    inverse = _inverse_deviation(variance, epsilon)
    return Standardised(pointwise(operator.mul, deviations, inverse, dtype=FLOAT), centre, variance, inverse)


def _inverse_deviation(variance: Tensor, epsilon: float) -> Tensor:
    return pointwise(lambda value: 1 / fn.sqrt(value + epsilon), variance)


def _part(x: Tensor, axes: Collection[int]) -> list[int]:
    """The last few of the axes, if it pays to take statistics along them first."""
    ordered = sorted(axes)
    lengths = [math.prod(x.shape[axis] for axis in ordered[start:]) for start in range(len(ordered))]
    starts = [start for start, length in enumerate(lengths) if _LEAST_PART <= length < lengths[0]]
    return ordered[starts[-1] :] if starts and lengths[0] > _LONG else []


def _standardised_in_parts(x: Tensor, inner: Collection[int], outer: Collection[int], epsilon: float) -> Standardised:
    """The variance of the whole is the mean variance within its parts, plus the variance of their means."""
    parts = standardised(x, inner, epsilon)
    centre = mean(parts.mean, outer)
    between = squares(pointwise(operator.sub, parts.mean, centre))
    variance = mean(pointwise(operator.add, parts.variance, between), outer)
    inverse = _inverse_deviation(variance, epsilon)
    values = pointwise(lambda value, whole, factor: (value - whole) * factor, x, centre, inverse, dtype=FLOAT)
    return Standardised(values, centre, variance, inverse)


def scaled(dtype: DType, x: Tensor, scale: Tensor, *bias: Tensor) -> Tensor:
    return pointwise(lambda y, gain, *offset: sum(offset, y * gain), x, scale, *bias, dtype=dtype)


def _trailing(op: Op) -> range:
    return range(axis_of(op.attr("axis", -1), op[0].rank), op[0].rank)


@rule("LayerNormalization")
def layer_normalization(op: Op) -> list[Tensor]:
    norm, stash = standardised(op[0], _trailing(op), op.attr("epsilon", 1e-5)), op.dtype("stash_type", FLOAT)
    statistics = [cast_to(norm.mean, stash), cast_to(norm.inverse, stash)] if any(op.wanted[1:]) else []
    return [scaled(op[0].dtype, norm.values, *op.tensors[1:]), *statistics]


@rule("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(op: Op) -> list[Tensor]:
    norm = standardised(op[0], _trailing(op), op.attr("epsilon", 1e-5), centred=False)
    return [scaled(op[1].dtype, norm.values, op[1]), norm.inverse]


def group_normalised(x: Tensor, groups: int, epsilon: float, weights: Sequence[Tensor], dtype: DType) -> Tensor:
    """The `weights` are a scale and a bias for each channel, or for each group."""
    # PyTorch exports a group norm as an instance norm of a reshaped image, whose own axes tell how it lies in memory.
    image = x.original.shape if isinstance(x, Reshaped) and groups == x.shape[1] else ()
    is_image = len(image) > x.rank and image[0] == x.shape[0] and image[1] % groups == 0
    batch, channels, *plane = image if is_image else x.shape
    grouped = build.reshape(x, (batch, groups, channels // groups, *plane))
    norm = standardised(grouped, range(2, grouped.rank), epsilon)
    spread = (build.reshape(w, (groups, w.size // groups, *[1] * len(plane))) for w in weights)
    return build.reshape(scaled(dtype, norm.values, *spread), x.shape)


@rule("InstanceNormalization", "GroupNormalization")
def group_normalization(op: Op) -> Tensor:
    x = op[0]
    return group_normalised(x, op.attr("num_groups", x.shape[1]), op.attr("epsilon", 1e-5), op.tensors[1:], x.dtype)


@rule("BatchNormalization")
def batch_normalization(op: Op) -> list[Tensor]:
    x, epsilon, momentum = op[0], op.attr("epsilon", 1e-5), op.attr("momentum", 0.9)
    spatial = op.attr("spatial", 1)  # 0, up to opset 8, keeps statistics for each position too
    vectors = [along_channels(v, x.rank) if spatial else build.reshape(v, x.shape[1:]) for v in op.tensors[1:]]

    def inferred(x: Scalar, scale: Scalar, bias: Scalar, centre: Scalar, variance: Scalar) -> Scalar:
        return (x - centre) * (scale / fn.sqrt(variance + epsilon)) + bias

    def updated(old: Tensor, new: Tensor) -> Tensor:
        return pointwise(lambda a, b: a * momentum + b * (1 - momentum), old, build.reshape(new, old.shape))

    if not (op.attr("training_mode") if op.opset >= 14 else any(op.node.outputs[1:])):
        return [pointwise(inferred, x, *vectors)]
    norm = standardised(x, [0, *range(2, x.rank)] if spatial else [0], epsilon)
    return [scaled(x.dtype, norm.values, *vectors[:2]), updated(op[3], norm.mean), updated(op[4], norm.variance)]


@rule("MeanVarianceNormalization")
def mean_variance_normalization(op: Op) -> Tensor:
    x, epsilon = op[0], op.attr("epsilon", 1e-9)
    norm = standardised(x, {axis_of(axis, x.rank) for axis in op.attr("axes", [0, 2, 3]) or range(x.rank)}, 0)
    return pointwise(lambda value, centre, v: (value - centre) / (fn.sqrt(v) + epsilon), x, norm.mean, norm.variance)


@rule("LpNormalization")
def lp_normalization(op: Op) -> Tensor:
    x = op[0]
    norm = p_norm(x, op.attr("p", 2), partial(fold, "sum", axes=[axis_of(op.attr("axis", -1), x.rank)]))
    return pointwise(lambda value, size: value / where(size.equals(0), 1, size), x, norm)


@rule("LRN")
def local_response_normalization(op: Op) -> Tensor:
    x, width, squared = op[0], op.attr("size"), squares(op[0])
    gain, bias, beta = op.attr("alpha", 1e-4) / width, op.attr("bias", 1.0), op.attr("beta", 0.75)
    before = (width - 1) // 2
    neighbours = build.view(
        (*x.shape, width), FLOAT, lambda p: build.padded(squared, (p[0], p[1] + p[-1] - before, *p[2:-1]), 0)
    )
    return pointwise(
        lambda value, total: value / elementary.power(total * gain + bias, beta), x, pooled(neighbours, x.rank)
    )
