"""Exponentials, logarithms, and the circular and hyperbolic functions."""

from __future__ import annotations

import numpy as np

from ulpine.numerics.formats import FLOAT32, Array
from ulpine.numerics.rounding import Rounding
from ulpine.ops.curves import ERF, EXP, LOG, TANH, Curve, exp_share, fitted, library, log_slack, on_shader
from ulpine.ops.record import Call, Result, operator
from ulpine.ops.samples import pointwise_cases
from ulpine.ops.term import Bound


def wave_floor(x: Array, r: Rounding) -> Bound:
    """The absolute error of a sine or cosine."""
    if not r.lenient:
        return 0.0
    # Reducing the argument by a rounded π moves it by 2u·|x| at most.
    reduction = 2 * min(r.u, FLOAT32.u) * (1 + np.abs(x))
    if not r.shader:
        return np.asarray(reduction)
    # WGSL grants 2⁻¹¹ (2⁻⁷ in float16) on [−π, π] and promises nothing outside, where drivers reduce the argument.
    return np.asarray(2 * reduction + (2.0**-11 if r.u <= FLOAT32.u else 2.0**-7))


def _wave(x: Array, y: Array, r: Rounding) -> Bound:
    return library(x, y, r) + wave_floor(x, r)


def _tangent(x: Array, y: Array, r: Rounding) -> Bound:
    # sin/cos, each off by the floor.
    floor = wave_floor(x, r)
    return np.asarray(library(x, y, r) + floor * (1 + np.abs(y)) / np.maximum(np.abs(np.cos(x)) - floor, 0))


def _inverse_sine(x: Array, y: Array, r: Rounding) -> Bound:
    # WGSL defines both by atan2, at 4096 ULP, or 6.8·10⁻⁵ absolute (3.9·10⁻³ in float16).
    granted = _atan_grant(y, r) + (6.81e-5 if r.u <= FLOAT32.u else 3.91e-3) if on_shader(r) else 0.0
    return library(x, y, r) + fitted(r) + granted


def _atan_grant(y: Array, r: Rounding) -> Array:
    return np.asarray(2 * r.u * (4096 if r.u <= FLOAT32.u else 5) * np.abs(y))


def _inverse_tangent(x: Array, y: Array, r: Rounding) -> Bound:
    return library(x, y, r) + (_atan_grant(y, r) if on_shader(r) else 0.0)


def _hyperbolic(x: Array, y: Array, r: Rounding) -> Bound:
    # (eˣ ± e⁻ˣ)/2 carries the exponentials' errors, whatever the sign between them.
    return library(x, y, r) + (exp_share(x, r) * np.cosh(x) if r.lenient else 0.0)


def _by_logarithm(x: Array, y: Array, r: Rounding) -> Bound:
    # As the logarithm of a rounded number near 1, these are accurate in absolute terms only.
    return log_slack(x, y, r) + fitted(r)


def _inverse_cosh(x: Array, y: Array, r: Rounding) -> Bound:
    # log(x + √(x² − 1)): just above 1 the root magnifies the rounding of x².
    root = np.sqrt(np.maximum(x * x - 1, r.u))
    return _by_logarithm(x, y, r) + (r.u * x / root if r.lenient else 0.0)


def _inverse_sinh(x: Array, y: Array, r: Rounding) -> Bound:
    # WGSL defines it as log(x + √(x² + 1)), where a negative x cancels the root.
    cancelled = 20 * r.u * np.square(np.minimum(x, 0)) if on_shader(r) else 0.0
    return _by_logarithm(x, y, r) + cancelled


SIN = Curve(np.sin, _wave)
COS = Curve(np.cos, _wave)

# Each operator's curve, the interval from which its cases are drawn, and their opset.
CURVES = {
    "Exp": (EXP, -10, 10, 21),
    "Log": (LOG, 0.01, 10, 21),
    "Tanh": (TANH, -5, 5, 21),
    "Erf": (ERF, -4, 4, 21),
    "Sin": (SIN, -10, 10, 21),
    "Cos": (COS, -10, 10, 21),
    "Tan": (Curve(np.tan, _tangent), -1.5, 1.5, 21),
    "Asin": (Curve(np.arcsin, _inverse_sine), -1, 1, 21),
    "Acos": (Curve(np.arccos, _inverse_sine), -1, 1, 21),
    "Atan": (Curve(np.arctan, _inverse_tangent), -10, 10, 21),
    "Sinh": (Curve(np.sinh, _hyperbolic), -8, 8, 21),
    "Cosh": (Curve(np.cosh, _hyperbolic), -8, 8, 21),
    "Asinh": (Curve(np.arcsinh, _inverse_sinh), -10, 10, 21),
    "Acosh": (Curve(np.arccosh, _inverse_cosh), 1, 10, 21),
    "Atanh": (Curve(np.arctanh, _by_logarithm), -0.99, 0.99, 21),
    # These two exist to be accurate near zero, so they get no absolute term.
    "Expm1": (Curve(np.expm1, lambda x, y, r: exp_share(x, r) * np.abs(y)), -3, 3, 29),
    "Log1p": (Curve(np.log1p, library), -0.9, 3, 29),
}


def transcendental(call: Call) -> Result:
    x = call[0]
    curve = CURVES[call.node.op][0]
    if x.dtype.kind in "iu":  # Erf took integers up to opset 12
        return Result(curve.function(x).astype(x.dtype))
    return curve.result(x)


for _op, (_, _low, _high, _opset) in CURVES.items():
    operator(_op, cases=pointwise_cases(_low, _high, _opset))(transcendental)
