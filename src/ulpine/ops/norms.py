"""Normalisation by mean and variance."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.random import Generator

from ulpine.numerics.formats import Array, DType, format_of
from ulpine.numerics.rounding import Rounding
from ulpine.ops.arguments import axis_of, type_attr
from ulpine.ops.conv import channel_bias
from ulpine.ops.curves import units
from ulpine.ops.record import Call, Case, Result, operator
from ulpine.ops.samples import FLOATS, any_shape, normal, pick, size, sizes, uniform
from ulpine.ops.summation import Axes, count, division_slack, mean, sum_slack
from ulpine.ops.term import DIVISION, Bound, Term, both, constant, operand, optional_operand, underflow

EPSILON = float(np.float32(1e-5))


def variance(x: Term, centre: Term | None, axes: Axes) -> Term:
    """The mean square of x about its mean `centre`, or about zero."""
    deviations = x.value if centre is None else x.value - centre.value
    terms = np.float64(count(x.value, axes))
    value = np.asarray(np.square(deviations).sum(axes, keepdims=True) / terms)

    def slack(r: Rounding) -> Array:
        # Each deviation is rounded, which counts twice, and so is its square.
        error = sum_slack(np.square(deviations), axes, r) / terms + 3 * r.u * value + division_slack(value, r)
        if centre is not None:
            off = centre.bound(r, ()) + r.u * np.abs(centre.value)
            error += off * off  # deviations sum to zero, so a wrong mean counts in the second order only
            if r.lenient:  # E[x²] − E[x]², in the accumulator's format. It is no better than Welford's update.
                wide = replace(r, step=r.accumulator, result=r.accumulator)
                squares = sum_slack(np.square(x.value), axes, wide) / terms + division_slack(centre.value**2, wide)
                error += squares + 2 * np.abs(centre.value) * centre.bound(wide, ())
        return np.asarray(error + underflow(r))

    def carry(error: Array) -> Array:
        return np.asarray((error * (2 * np.abs(deviations) + error)).sum(axes, keepdims=True) / terms)

    return Term(value, (x,), carry, slack)


def inverse_deviation(variance: Term, epsilon: float) -> Term:
    y = np.asarray(1 / np.sqrt(variance.value + epsilon))

    def carry(error: Array) -> Array:
        # A variance below zero makes NaN, which no rounding excuses.
        larger = 1 / np.sqrt(np.maximum(variance.value - error, 0) + epsilon)
        return np.asarray(np.maximum(larger - y, y - 1 / np.sqrt(variance.value + error + epsilon)))

    # A rounded ε and a sum, which count half each, then a root and a quotient.
    return Term(y, (variance,), carry, lambda r: (r.u + units(4 + DIVISION, r)) * y + underflow(r) * y**3 / 2)


def affine(x: Term, centre: Term | None, inverse: Term, scale: Term | None, bias: Term | None) -> Term:
    """(x − centre)·inverse·scale + bias, in that order or folded to x·a + b."""
    middle, gain, offset = centre or constant(0), scale or constant(1), bias or constant(0)
    y = np.asarray((x.value - middle.value) * inverse.value)
    if scale:
        y = y * scale.value
    if bias:
        y = y + bias.value

    def slack(r: Rounding) -> Bound:
        # A difference and two products. Folded, x·a and b are made apart, in three roundings each, and then cancel.
        reach = 4 * np.abs(x.value - middle.value) + 6 * np.abs(middle.value)
        return np.asarray(reach * (r.u * inverse.value) * np.abs(gain.value) + r.u * np.abs(offset.value))

    def carry(*errors: Array | None) -> Bound:
        of_x, of_centre, of_inverse, of_scale, of_bias = errors
        deviations = np.abs(x.value - middle.value)
        error = both(of_x, of_centre) * (inverse.value + both(of_inverse)) + deviations * both(of_inverse)
        scaled = None if of_scale is None else of_scale * (deviations * inverse.value + error)
        return both(error * np.abs(gain.value), scaled, of_bias)

    return Term(y, (x, middle, inverse, gain, offset), carry, slack)


@dataclass(frozen=True)
class Normalised:
    y: Term
    centre: Term
    variance: Term
    inverse: Term


def normalise(
    x: Term, axes: Axes, epsilon: float, scale: Term | None, bias: Term | None = None, *, centred: bool = True
) -> Normalised:
    centre = mean(x, axes) if centred else None
    spread = variance(x, centre, axes)
    inverse = inverse_deviation(spread, epsilon)
    y = affine(x, centre, inverse, scale, bias)
    return Normalised(y, centre or constant(np.zeros_like(spread.value)), spread, inverse)


def _trailing(call: Call) -> Axes:
    rank = call.values[0].ndim
    return tuple(range(axis_of(call.attr("axis", -1), rank), rank))


def _stash(call: Call) -> DType:
    return type_attr(call, "stash_type", np.float32)


def _stashed(call: Call, y: Term) -> Result:
    """The node normalises in its stash type, by default float32, even if its operands are wider."""
    stash = format_of(_stash(call))

    def slack(r: Rounding) -> Bound:
        if stash.bits >= r.step.bits:
            return y.bound(r, ())
        narrow = Rounding.declared(stash, lenient=r.lenient, shader=r.shader)
        return y.bound(narrow, [stash.u * np.abs(call[0])]) + stash.u * np.abs(y.value)

    return replace(y.result(), slack=slack)


def _layer_cases(rng: Generator, weights: int, opset: int) -> Iterator[Case]:
    for dtype in (np.float32, *FLOATS):
        shape = any_shape(rng)
        axis = pick(rng, (-1, size(rng, 0, len(shape) - 1)))
        operands = [
            normal(rng, shape, dtype, 2) + dtype(0.5),
            *(normal(rng, shape[axis:], dtype) for _ in range(weights)),
        ]
        attrs = {"axis": axis, "epsilon": pick(rng, (1e-5, 1e-2))}
        yield Case(operands, attrs, tuple(range(1, 1 + weights)), opset=opset)


@operator("LayerNormalization", cases=lambda rng: _layer_cases(rng, size(rng, 1, 2), 21))
def layer_norm(call: Call) -> list[Result]:
    epsilon = call.attr("epsilon", EPSILON)
    norm = normalise(operand(call, 0), _trailing(call), epsilon, operand(call, 1), optional_operand(call, 2))
    return [_stashed(call, norm.y), norm.centre.result(_stash(call)), norm.inverse.result(_stash(call))]


@operator("RMSNormalization", cases=partial(_layer_cases, weights=1, opset=23))
# ONNX Runtime's older name for it lives in the standard domain too.
@operator("SimplifiedLayerNormalization", cases=partial(_layer_cases, weights=1, opset=21))
def rms_norm(call: Call) -> list[Result]:
    norm = normalise(operand(call, 0), _trailing(call), call.attr("epsilon", EPSILON), operand(call, 1), centred=False)
    return [replace(_stashed(call, norm.y), dtype=call.dtypes[1]), norm.inverse.result(_stash(call))]


def _image(rng: Generator, channels: int, dtype: type) -> list[Array]:
    """An input with a scale and a bias for each channel."""
    x = normal(rng, [size(rng, 1, 3), channels, *sizes(rng, size(rng, 1, 3), 3, 8)], dtype, 2) + dtype(0.5)
    return [x, normal(rng, [channels], dtype), normal(rng, [channels], dtype)]


def _instance_cases(rng: Generator) -> Iterator[Case]:
    for dtype in FLOATS:
        yield Case(_image(rng, size(rng, 1, 9), dtype), {"epsilon": pick(rng, (1e-5, 1e-2))}, (1, 2))


@operator("InstanceNormalization", cases=_instance_cases)
def instance_norm(call: Call) -> Result:
    x = operand(call, 0)
    spatial = tuple(range(2, x.value.ndim))
    return normalise(x, spatial, call.attr("epsilon", EPSILON), channel_bias(call, 1), channel_bias(call, 2)).y.result()


def group_normalised(x: Term, groups: int, epsilon: float, scale: Term, bias: Term) -> Term:
    """`scale` and `bias` have a value for each channel, or, as in opset 18, for each group."""
    shape = x.value.shape
    grouped = x.reshape(shape[0], groups, shape[1] // groups, int(np.prod(shape[2:])))
    norm = normalise(grouped, (2, 3), epsilon, scale.reshape(groups, -1, 1), bias.reshape(groups, -1, 1))
    return norm.y.reshape(*shape)


def _group_cases(rng: Generator) -> Iterator[Case]:
    for dtype in FLOATS:
        groups = size(rng, 1, 4)
        yield Case(_image(rng, groups * size(rng, 1, 4), dtype), {"num_groups": groups}, (1, 2))


@operator("GroupNormalization", cases=_group_cases)
def group_norm(call: Call) -> Result:
    x, scale, bias = (operand(call, index) for index in range(3))
    return _stashed(call, group_normalised(x, call.attr("num_groups"), call.attr("epsilon", EPSILON), scale, bias))


def _batch_cases(rng: Generator) -> Iterator[Case]:
    for dtype, training in ((np.float32, 0), (np.float16, 0), (np.float32, 1)):
        channels = size(rng, 1, 18)
        statistics = [normal(rng, [channels], dtype), uniform(rng, [channels], 0.1, 3, dtype)]
        attrs = {"epsilon": pick(rng, (1e-5, 1e-2)), "training_mode": training}
        yield Case(_image(rng, channels, dtype) + statistics, attrs, (1, 2, 3, 4), outputs=1 + 2 * training)


@operator("BatchNormalization", cases=_batch_cases)
def batch_norm(call: Call) -> list[Result]:
    x, epsilon = operand(call, 0), call.attr("epsilon", EPSILON)
    spatial = call.attr("spatial", 1)  # 0, up to opset 8, keeps statistics for each position too
    shape = (-1, *[1] * (x.value.ndim - 2)) if spatial else x.value.shape[1:]
    scale, bias, old_mean, old_variance = (operand(call, index).reshape(*shape) for index in range(1, 5))
    if not (call.attr("training_mode", 0) if call.opset >= 14 else any(call.node.outputs[1:])):
        return [affine(x, old_mean, inverse_deviation(old_variance, epsilon), scale, bias).result()]
    norm = normalise(x, (0, *range(2, x.value.ndim)) if spatial else (0,), epsilon, scale, bias)
    momentum = call.attr("momentum", float(np.float32(0.9)))
    running = [
        (old.scaled(momentum) + new.scaled(1 - momentum)).reshape(*call.values[3].shape).result(call.dtypes[3])
        for old, new in ((old_mean, norm.centre), (old_variance, norm.variance))
    ]
    return [norm.y.result(), *running]
