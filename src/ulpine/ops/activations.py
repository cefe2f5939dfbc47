"""Activation functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np
from numpy.random import Generator

from ulpine.numerics.formats import FLOAT32, Array, is_float
from ulpine.numerics.rounding import Rounding
from ulpine.ops.arithmetic import comparable
from ulpine.ops.curves import (
    LIBRARY,
    SIGMOID,
    TANH,
    Curve,
    erf_floor,
    fitted,
    log_slack,
    sigmoid,
    sigmoid_floor,
    tanh_floor,
    units,
)
from ulpine.ops.record import Call, Case, Result, operator
from ulpine.ops.samples import FLOATS, any_shape, normal, pointwise_cases, sizes
from ulpine.ops.term import DIVISION, Bound, correctly_rounded, operand, underflow
from ulpine.ops.undefined import selected


def leaky_relu(alpha: float) -> Curve:
    # The slope is rounded to the operand's type.
    return Curve(lambda x: np.where(x < 0, alpha * x, x), lambda x, y, r: np.where(x < 0, r.u * np.abs(y), 0))


def hard_sigmoid(alpha: float, beta: float) -> Curve:
    def slack(x: Array, _: Array, r: Rounding) -> Array:
        # As α·x + β or (x + β/α)·α: rounded constants, a sum and a product. Far outside the ramp the result is exact.
        error = 4 * max(r.u, FLOAT32.u) * (np.abs(alpha * x) + abs(beta))
        return np.where(np.abs(alpha * x + beta - 0.5) <= 0.5 + np.minimum(error, 1), error, 0)

    return Curve(lambda x: np.clip(alpha * x + beta, 0, 1), slack)


def exponential_linear(scale: float, width: float = 1, slope: float = 1) -> Curve:
    """slope·x above zero, and scale·(exp(x/width) − 1) below."""

    def function(x: Array) -> Array:
        return np.where(x > 0, slope * x, scale * np.expm1(x / width))

    def slack(x: Array, y: Array, r: Rounding) -> Array:
        # Subtracting 1 from a rounded exponential is accurate in absolute terms only.
        below = (units(LIBRARY, r) + 4 * r.u) * np.abs(y) + abs(scale) * fitted(r)
        return np.where(x > 0, 2 * r.u * np.abs(y), below)

    return Curve(function, slack)


def _gated(
    gate: Callable[[Array], Array], floor: Callable[[Rounding], float], steep: Callable[[Array], Bound]
) -> Curve:
    """x·gate(x), for a gate that rises from 0 to 1.

    `floor` is the gate's absolute error under a lenient formula. `steep` bounds |x·gate′/gate|, by which the lower tail
    magnifies the rounding of the gate's argument.
    """

    def slack(x: Array, y: Array, r: Rounding) -> Array:
        share = units(LIBRARY + DIVISION, r) + 2 * r.u
        if r.lenient:  # the floor far exceeds what the argument's rounding adds
            return np.asarray(share * np.abs(y) + floor(r) * np.abs(x) + 2 * underflow(r))
        return np.asarray((share + 4 * r.u * steep(np.minimum(x, 0))) * np.abs(y) + 2 * underflow(r))

    return Curve(lambda x: x * gate(x), slack)


def swish(alpha: float) -> Curve:
    return _gated(lambda x: sigmoid(alpha * x), sigmoid_floor, lambda x: np.abs(alpha * x))


def _normal_distribution(x: Array) -> Array:
    from scipy import special

    return np.asarray(special.ndtr(x))


def _softplus(x: Array) -> Array:
    return np.asarray(np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))))


def _softplus_slack(x: Array, y: Array, r: Rounding) -> Array:
    error = log_slack(x, y, r) + units(LIBRARY, r) * y
    if r.lenient:
        # log(1 + eˣ) rounds the sum to 1's precision. oneDNN takes n·ln 2 + log(2⁻ⁿ + eʳ), where two terms of x's size
        # cancel, each rounded twice, until exp underflows.
        error += fitted(r) + 4 * min(r.u, FLOAT32.u) * np.clip(-x, 0, -math.log(FLOAT32.tiny))
    return np.asarray(error)


def _hard_swish_slack(x: Array, y: Array, r: Rounding) -> Array:
    # The ramp's error, then a product that may come before the division by 6.
    return np.asarray(np.abs(x) * _RAMP.slack(x, y, r) + 3 * r.u * np.abs(y) + underflow(r))


_RAMP = hard_sigmoid(1 / 6, 0.5)
# The specification writes Gelu's constants in float32, for every type.
_CONSTANTS = FLOAT32.u

GELU = _gated(_normal_distribution, lambda r: erf_floor(r) / 2 + _CONSTANTS, np.square)
# (1 + tanh z)/2 is sigmoid(2z), which keeps its lower tail.
GELU_TANH = _gated(
    lambda x: sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)),
    lambda r: tanh_floor(r) / 2 + _CONSTANTS,
    lambda x: np.abs(x) * (2 + x * x / 4),
)
SOFTPLUS = Curve(_softplus, _softplus_slack)
SOFTSIGN = Curve(lambda x: x / (1 + np.abs(x)), lambda x, y, r: (units(DIVISION, r) + r.u) * np.abs(y))
MISH = _gated(lambda x: np.tanh(_softplus(x)), lambda r: tanh_floor(r) + fitted(r), np.abs)
HARD_SWISH = Curve(lambda x: x * _RAMP.function(x), _hard_swish_slack)


def gelu(approximate: str) -> Curve:
    return GELU_TANH if approximate == "tanh" else GELU


def clipped(low: float, high: float) -> Curve:
    return Curve(lambda x: np.clip(x, low, high), lambda x, y, r: 0.0)


def _affine(alpha: float, beta: float) -> Curve:
    return Curve(lambda x: alpha * x + beta, lambda x, y, r: 2 * r.u * (np.abs(alpha * x) + abs(beta)))


def _scaled_tanh(alpha: float, beta: float) -> Curve:
    return Curve(
        lambda x: alpha * np.tanh(beta * x),
        lambda x, y, r: (units(LIBRARY, r) + 3 * r.u) * np.abs(y) + abs(alpha) * tanh_floor(r),
    )


def _thresholded(alpha: float) -> Curve:
    return Curve(lambda x: np.where(x > alpha, x, 0), lambda x, y, r: 0.0)


# How to make each activation, and its parameters' defaults in the order in which they are passed.
_NAMED: dict[str, tuple[Callable[..., Curve], dict[str, float]]] = {
    "Relu": (lambda: clipped(0, np.inf), {}),
    "Tanh": (lambda: TANH, {}),
    "Sigmoid": (lambda: SIGMOID, {}),
    "Softplus": (lambda: SOFTPLUS, {}),
    "Softsign": (lambda: SOFTSIGN, {}),
    "Mish": (lambda: MISH, {}),
    "HardSwish": (lambda: HARD_SWISH, {}),
    "Swish": (swish, {"alpha": 1}),
    "LeakyRelu": (leaky_relu, {"alpha": 0.01}),
    "ThresholdedRelu": (_thresholded, {"alpha": 1}),
    "Elu": (exponential_linear, {"alpha": 1}),
    "Celu": (lambda alpha: exponential_linear(alpha, width=alpha), {"alpha": 1}),
    "Selu": (lambda a, gamma: exponential_linear(a * gamma, slope=gamma), {"alpha": 1.6732632, "gamma": 1.050701}),
    "HardSigmoid": (hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "Clip": (clipped, {"min": -np.inf, "max": np.inf}),
    "Affine": (_affine, {"alpha": 1, "beta": 0}),
    "ScaledTanh": (_scaled_tanh, {"alpha": 1, "beta": 1}),
}


def named_activation(name: str, *sources: Iterator[float]) -> Curve:
    """An activation inside another operator. It takes each parameter it has from the next of `sources`."""
    make, defaults = {known.lower(): entry for known, entry in _NAMED.items()}[str(name).lower()]
    return make(*(next(source, float(np.float32(v))) for source, v in zip(sources, defaults.values(), strict=False)))


@operator("Sigmoid", "Softplus", "Softsign", "Mish", "HardSwish", cases=pointwise_cases())
@operator("LeakyRelu", "ThresholdedRelu", "Elu", "Celu", cases=pointwise_cases(alpha=(0.1, 2)))
@operator("Swish", cases=pointwise_cases(opset=24, alpha=(0.5, 2)))
@operator("Selu", cases=pointwise_cases(alpha=(0.5, 2), gamma=(0.5, 2)))
@operator("HardSigmoid", cases=pointwise_cases(alpha=(0.1, 0.5), beta=(0.2, 0.8)))
def activation(call: Call) -> Result:
    make, defaults = _NAMED[call.node.op]
    return make(*(call.attr(name, float(np.float32(value))) for name, value in defaults.items())).result(call[0])


def _gate_cases(rng: Generator) -> Iterator[Case]:
    for dtype in FLOATS:
        shape = any_shape(rng)
        yield Case([normal(rng, shape, dtype, 3), normal(rng, shape, dtype)], opset=29)


@operator("SwiGLU", "GeGLU", cases=_gate_cases)
def gated_linear(call: Call) -> Result:
    gate = swish(call.attr("alpha", 1.0)) if call.node.op == "SwiGLU" else gelu(call.attr("approximate", "none"))
    return (gate(operand(call, 0)) * operand(call, 1)).result()


def _gelu_cases(rng: Generator) -> Iterator[Case]:
    for dtype in FLOATS:
        for approximate in ("none", "tanh"):
            yield Case([normal(rng, any_shape(rng), dtype, 3)], {"approximate": approximate})


@operator("Gelu", cases=_gelu_cases)
def gaussian_linear(call: Call) -> Result:
    return gelu(call.attr("approximate", "none")).result(call[0])


@operator("Relu", cases=pointwise_cases())
def relu(call: Call) -> Result:
    return selected(np.maximum(comparable(call.values[0]), 0))


def _prelu_cases(rng: Generator) -> Iterator[Case]:
    for dtype in FLOATS:
        shape = sizes(rng, 4, 2, 6)
        for slopes in ([shape[1], 1, 1], shape[-1:], [1]):
            yield Case([normal(rng, shape, dtype), normal(rng, slopes, dtype)], constant=(1,))


@operator("PRelu", cases=_prelu_cases)
def parametric_relu(call: Call) -> Result:
    x = call[0]
    return Result(np.where(x < 0, call[1] * x, x), correctly_rounded if is_float(x.dtype) else None)


@operator("Shrink", cases=pointwise_cases(lambd=(0, 2), bias=(0, 2)))
def shrink(call: Call) -> Result:
    x, bias = call[0], call.attr("bias", 0.0)
    y = np.where(np.abs(x) > call.attr("lambd", 0.5), x - np.sign(x) * bias, 0)
    return Result(y, lambda r: r.u * abs(bias)) if is_float(x.dtype) else Result(y.astype(x.dtype))
