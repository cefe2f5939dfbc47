"""Sums and sums of products as terms: what they lose to rounding, and how errors pass through them."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import TypeAlias

import numpy as np

from ulpine.numerics.formats import FLOAT32, Array
from ulpine.numerics.rounding import Rounding
from ulpine.ops.term import DIVISION, Bound, Term, both

Axes: TypeAlias = tuple[int, ...]
# Linear in each argument, with weights that are all 1: a matrix product, a convolution. It keeps its operands' type.
Bilinear: TypeAlias = Callable[[Array, Array], Array]

# Errors of separate elements are taken as independent, each uniform within its bound and so with a deviation of
# bound/√3. Three times their root sum square is then over five deviations of their sum.
_SCATTER = 3
# Up to this many terms `Rounding.sum_of` also covers equal terms, whose roundings all fall the same way (K·u·S/2).
SHORT = 48
# A long sum is examined in stretches, lest roundings that lean up in one hide those that lean down in another.
_STRETCHES = 8
# Sizes are multiplied in float32 if their largest lies between the outer two: then no sum of products of squares
# overflows, and sizes 1e18 times smaller are still held. Below the middle one they are scaled up, lest those underflow.
_FAINTEST, _FAINT, _LOUDEST = 1e-20, 2.0**-4, 1e7


def count(x: Array, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def largest_partial(sizes: Array, signed: Array) -> Array:
    """From Σ|x| and Σx, the sum of all terms of one sign: no partial sum in any order is larger."""
    return np.asarray((sizes + np.abs(signed)) / 2)


def _flushed(r: Rounding) -> float:
    """What each term of a sum may lose by being flushed to zero."""
    return min(r.accumulator.tiny, FLOAT32.tiny)


def sum_slack(x: Array, axes: Axes, r: Rounding) -> Array:
    """The error of summing `x` over `axes`, which are kept with length 1, in any order."""
    size = np.abs(x)
    whole = np.asarray(size.sum(axes, keepdims=True))
    terms = count(x, axes)
    slack = r.sum_of(terms) * largest_partial(whole, x.sum(axes, keepdims=True)) + terms * _flushed(r)
    if terms > SHORT and x.size:
        rows = np.moveaxis(size, axes, range(-len(axes), 0)).reshape(-1, terms)
        starts = np.arange(_STRETCHES) * terms // _STRETCHES
        for lost in losses(rows, whole.reshape(-1, 1), r):
            slack += np.abs(np.add.reduceat(lost, starts, axis=1)).sum(1).reshape(whole.shape)
    return np.asarray(slack)


def losses(sizes: Array, whole: Array, r: Rounding) -> list[Array]:
    """What each term loses when it joins a partial sum in the binade of `whole`, and in the one below.

    A partial sum lies on its format's grid, so adding a term rounds that term to the same grid. Mostly those roundings
    cancel, which `Rounding.sum_of` counts on. They do not where terms are equal or too small to register, and then
    their sum shows it. Such a term loses no more on any finer grid, so smaller partial sums are covered too.
    """
    anchor = np.ldexp(2.0 ** (53 - r.accumulator.bits), np.frexp(whole)[1] - 1)  # its float64 ULP is that grid's step
    lost = []
    for binade in (anchor, anchor / 2):
        rounded = sizes + binade
        rounded -= binade
        rounded -= sizes
        lost.append(rounded)
    return lost


def scattered(worst: Bound, squares: Bound) -> Array:
    """The bound on a sum of errors, from the sum of their bounds and the sum of their bounds' squares."""
    return np.asarray(np.fmin(worst, _SCATTER * np.sqrt(squares)))


def summed_error(error: Array, axes: Axes) -> Array:
    return scattered(error.sum(axes, keepdims=True), np.square(error).sum(axes, keepdims=True))


def total(x: Term, axes: Axes) -> Term:
    """The sum over `axes`, which are kept with length 1.

    Errors pass through at their worst: a plain sum is often taken of like terms, whose errors are alike too.
    """
    return Term(
        np.asarray(x.value.sum(axes, keepdims=True)),
        (x,),
        lambda error: error.sum(axes, keepdims=True),
        lambda r: sum_slack(x.value, axes, r),
    )


def mean(x: Term, axes: Axes) -> Term:
    """The mean over `axes`, which are kept with length 1."""
    terms = np.float64(count(x.value, axes))
    value = np.asarray(x.value.sum(axes, keepdims=True) / terms)
    return Term(
        value,
        (x,),
        lambda error: error.sum(axes, keepdims=True) / terms,
        cache(lambda r: sum_slack(x.value, axes, r) / terms + division_slack(value, r)),  # a norm asks more than once
    )


def division_slack(mean: Array, r: Rounding) -> Array:
    """Dividing a sum by its count: in the accumulator's format, or after both were rounded to the step's."""
    return np.asarray((DIVISION * r.accumulator.u + 2 * r.u) * np.abs(mean))


def products(bilinear: Bilinear, a: Term, b: Term, terms: int, bias: Term | None = None) -> Term:
    """`bilinear(a, b) + bias`, where each element sums at most `terms` products."""
    value = np.asarray(bilinear(a.value, b.value))
    if bias is not None:
        value += bias.value

    def slack(r: Rounding) -> Array:
        (sizes,) = _of_sizes(bilinear, a.value, b.value, wide=r.accumulator.bits > FLOAT32.bits)
        return product_slack(sizes, value, terms, bias, r)

    def carry(of_a: Array | None, of_b: Array | None, of_bias: Array | None = None) -> Bound:
        pairs = [(x, y) for x, y in ((of_a, b.value), (a.value, of_b)) if x is not None and y is not None]
        if not pairs:
            return both(of_bias)
        worst, squares = zip(*(_of_sizes(bilinear, x, y, powers=2) for x, y in pairs), strict=True)
        return both(scattered(both(*worst), both(*squares)), of_bias)

    return Term(value, (a, b) if bias is None else (a, b, bias), carry, slack)


def product_slack(sizes: Array, value: Array, terms: int, bias: Term | None, r: Rounding) -> Array:
    """The error of sums of products, from the sums of the products' `sizes`, which it overwrites."""
    share = r.sum_of(terms) / 2  # of the two parts of `largest_partial`, which is taken in place here
    floor: Bound = terms * _flushed(r)
    error = sizes
    error += np.abs(value)
    error *= share
    if bias is not None:
        floor = floor + share * np.abs(bias.value)  # the accumulator may start from the bias
        if r.u > r.accumulator.u:  # or the sum is stored in the narrow format before the bias is added
            error += r.u * np.abs(value - bias.value)
    error += floor
    return error


def narrow_sizes(x: Array) -> tuple[Array, float] | None:
    """|x| in float32 over a power of two, and that power; None if float32 is too small for its squares and their sums.

    A bound needs few digits, and float32 is twice as fast.
    """
    sizes = np.asarray(np.abs(x, dtype=np.float32))
    peak = float(sizes.max(initial=0))
    if not _FAINTEST < peak < _LOUDEST:
        return None
    scale = 2.0 ** math.frexp(peak)[1] if peak < _FAINT else 1.0
    if scale != 1:
        sizes /= np.float32(scale)
    return sizes, scale


def _of_sizes(bilinear: Bilinear, a: Array, b: Array, powers: int = 1, *, wide: bool = False) -> list[Array]:
    """`bilinear(|a|, |b|)` in float64, and if there are two `powers`, `bilinear(a², b²)`."""
    narrow = [] if wide else [sizes for x in (a, b) if (sizes := narrow_sizes(x))]
    (x, of_x), (y, of_y) = narrow if len(narrow) == 2 else ((np.abs(a), 1.0), (np.abs(b), 1.0))
    found = [np.asarray(np.multiply(bilinear(x, y), of_x * of_y, dtype=np.float64))]
    if powers == 2:
        found.append(np.asarray(np.multiply(bilinear(x * x, y * y), (of_x * of_y) ** 2, dtype=np.float64)))
    return found


def matmul(a: Term, b: Term, bias: Term | None = None) -> Term:
    return products(matrix_product, a, b, a.value.shape[-1], bias)


def matrix_product(a: Array, b: Array) -> Array:
    if b.ndim == 2 and a.ndim > 2:  # one large call to BLAS instead of one for each batch
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return np.asarray(rows @ b).reshape(*a.shape[:-1], b.shape[1])
    return np.asarray(a @ b)
