"""Transcendental and special functions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import special

from ulpine.numerics.formats import FLOAT32, Array
from ulpine.numerics.rounding import Rounding
from ulpine.ops.aten.rule import pointwise, rule
from ulpine.ops.curves import EXP, FITTED, LIBRARY, SIGMOID, SQRT, Curve, exp_floor, exp_share, fitted, library, units
from ulpine.ops.term import Bound, Term
from ulpine.ops.transcendental import CURVES

for _op, (_curve, *_) in CURVES.items():
    rule(_op.lower(), "float")(_curve)

for _names, _curve in {
    "sqrt": SQRT,
    "rsqrt": Curve(lambda x: 1 / np.sqrt(x), SQRT.slack),
    "sigmoid": SIGMOID,
    "exp2": Curve(np.exp2, EXP.slack),
    "log2": Curve(np.log2, library),
    "log10": Curve(np.log10, library),
    # Formed as exp(−x²) times a fit, so that the exponent's rounding counts.
    "erfc": Curve(special.erfc, lambda x, y, r: 2 * exp_share(x * x, r) * y + exp_floor(r)),
}.items():
    rule(_names, "float")(_curve)

for _names, _exact in {"atan2": np.arctan2, "hypot": np.hypot}.items():
    rule(_names, "float", slice(2))(pointwise(_exact, lambda r, y, *_: units(LIBRARY, r) * np.abs(y)))


def _special(function: Callable[..., Array], floor: bool) -> Callable[..., Term]:
    """Special functions are series, recurrences and fits of many steps. Each step is exact for an argument that is a
    little off. With `floor`, the function has zeros that come about by cancellation, or is accurate to its range."""

    def slack(r: Rounding, y: Array, *operands: Array) -> Bound:
        share = units(FITTED, r) if r.u >= FLOAT32.u else _DOUBLE_FITS
        error = share * np.abs(y) + (max(fitted(r), share) if floor else 0)
        for index, x in enumerate(operands):
            moved = function(*operands[:index], x * (1 - LIBRARY * r.u), *operands[index + 1 :])
            error = error + np.nan_to_num(np.abs(moved - y), posinf=0)
        return np.asarray(error)

    return pointwise(function, slack)


# Cephes, from which both PyTorch and SciPy take most of these, states errors of up to 2·10⁻¹³ in float64.
_DOUBLE_FITS = 2.0**-41

for _names, _exact in {
    "erfinv": special.erfinv,
    "special_erfcx": special.erfcx,
    "special_ndtri": special.ndtri,
    "i0 special_modified_bessel_i0": special.i0,
    "special_i0e": special.i0e,
    "special_i1 special_modified_bessel_i1": special.i1,
    "special_i1e": special.i1e,
    "special_modified_bessel_k0": special.k0,
    "special_modified_bessel_k1": special.k1,
    "special_scaled_modified_bessel_k0": special.k0e,
    "special_scaled_modified_bessel_k1": special.k1e,
}.items():
    rule(_names, "float")(_special(_exact, floor=False))

for _names, _exact in {
    "lgamma": special.gammaln,
    "digamma": special.digamma,
    "special_bessel_j0": special.j0,
    "special_bessel_j1": special.j1,
    "special_bessel_y0": special.y0,
    "special_bessel_y1": special.y1,
    "special_spherical_bessel_j0": lambda x: special.spherical_jn(0, np.abs(x)),
    "special_airy_ai": lambda x: special.airy(x)[0],
    "igamma": special.gammainc,
    "igammac": special.gammaincc,
}.items():
    rule(_names, "float", slice(2))(_special(_exact, floor=True))


rule("special_zeta", "float", slice(2))(_special(special.zeta, floor=False))
rule("polygamma", "float", slice(1, 2))(lambda n, x: _special(partial(special.polygamma, n), floor=True)(x))


def _polynomial(
    first: Callable[[Array], Any], step: Callable[[int, Array, Array, Array], Array]
) -> Callable[..., Term]:
    """An orthogonal polynomial by its recurrence. Each step rounds at the size of the largest value so far."""

    def values(x: Array, degree: Array) -> tuple[Array, Array]:
        x, degree = np.broadcast_arrays(x, np.trunc(degree))
        before, last = np.ones(x.shape), first(x)
        y, peak = np.where(degree == 0, 1.0, 0.0), np.ones(x.shape)
        for n in range(1, int(degree.max(initial=0)) + 1):
            y, peak = np.where(degree == n, last, y), np.where(degree >= n, np.maximum(peak, np.abs(last)), peak)
            before, last = last, step(n, x, last, before)
        return y, peak

    def slack(r: Rounding, _: Array, x: Array, degree: Array) -> Bound:
        return np.asarray(LIBRARY * r.u * np.square(np.abs(degree) + 1) * values(x, degree)[1])

    return pointwise(lambda x, degree: values(x, degree)[0], slack)


def _chebyshev(kind: str, scale: int, shift: int) -> Callable[..., Term]:
    slope, start = {"t": (1, 0), "u": (2, 0), "v": (2, -1), "w": (2, 1)}[kind]
    return _polynomial(
        lambda x: slope * (scale * x + shift) + start, lambda _, x, p, q: 2 * (scale * x + shift) * p - q
    )


_POLYNOMIALS = {
    **{f"chebyshev_polynomial_{kind}": _chebyshev(kind, 1, 0) for kind in "tuvw"},
    **{f"shifted_chebyshev_polynomial_{kind}": _chebyshev(kind, 2, -1) for kind in "tuvw"},
    "hermite_polynomial_h": _polynomial(lambda x: 2 * x, lambda n, x, p, q: 2 * (x * p - n * q)),
    "hermite_polynomial_he": _polynomial(lambda x: x, lambda n, x, p, q: x * p - n * q),
    "laguerre_polynomial_l": _polynomial(lambda x: 1 - x, lambda n, x, p, q: ((2 * n + 1 - x) * p - n * q) / (n + 1)),
    "legendre_polynomial_p": _polynomial(lambda x: x, lambda n, x, p, q: ((2 * n + 1) * x * p - n * q) / (n + 1)),
}
for _names, _formula in _POLYNOMIALS.items():
    rule(f"special_{_names}", "float", slice(2))(_formula)
