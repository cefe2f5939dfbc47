"""Sums, scans, softmax and statistics."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from ulpine.numerics.formats import Array
from ulpine.numerics.rounding import Rounding
from ulpine.ops import softmax, summation
from ulpine.ops.aten.pointwise import absolute, mul, power
from ulpine.ops.aten.rule import Dims, axes_of, number, pointwise, rule
from ulpine.ops.curves import SQRT, exp_share, log_slack
from ulpine.ops.norms import variance
from ulpine.ops.summation import Axes, count, largest_partial
from ulpine.ops.term import Bound, Term


def squeezed(y: Term, axes: Axes, keepdim: bool) -> Term:
    return y if keepdim else y.moved(lambda a: np.asarray(np.squeeze(a, axes)))


def _reduction(names: str, typing: Any, reduce: Callable[[Term, Axes], Term]) -> None:
    def formula(x: Term, dim: Dims = None, keepdim: bool = False) -> Term:
        axes = axes_of(x, dim)
        return squeezed(reduce(x, axes), axes, keepdim)

    rule(names, typing)(formula)


def _exactly(function: Callable[..., Any]) -> Callable[[Term, Axes], Term]:
    """A reduction that rounds nothing, and moves no further than its operands do."""

    def reduce(x: Term, axes: Axes) -> Term:
        y = np.asarray(function(x.value, axis=axes, keepdims=True))
        return Term(y, (x,), lambda error: error.max(axes, keepdims=True, initial=0))

    return reduce


def total(x: Term, axes: Axes) -> Term:
    if x.value.dtype.kind == "c":
        sizes = summation.total(absolute(x), axes)
        return Term(np.asarray(x.value.sum(axes, keepdims=True)), (sizes,), lambda e: 2 * e, lambda _: 0.0)
    if x.value.dtype.kind != "f":
        return _exactly(np.sum)(x, axes)
    y, long = summation.total(x, axes), [axis for axis in axes if x.value.shape[axis] > 1]

    def rows() -> list[Array]:
        sums = np.moveaxis(x.value.sum(long[-1], keepdims=True), long, range(len(long)))
        return [sums.reshape(-1, *y.value.shape)]

    return in_stages(y, rows) if len(long) > 1 else y


def in_stages(y: Term, parts: Callable[[], Iterable[Array]]) -> Term:
    """A sum whose parts a kernel of 16 bits may add up in 16 bits, as the CPU's do over a batch.

    `parts` gives them in order, in stacks. Each part and each running sum is rounded. A thread that starts midway has
    other running sums, which the random walk of the parts stands for.
    """

    def slack(r: Rounding) -> Bound:
        own = y.slack(r) if y.slack else 0.0
        if r.u <= r.accumulator.u:
            return own
        running, sizes, squares, walk, stages = np.zeros(y.value.shape), 0.0, 0.0, 0.0, 0
        for stack in parts():
            sums = running + stack.cumsum(0)
            running, stages = sums[-1], stages + len(stack)
            sizes = sizes + (np.abs(sums) + np.abs(stack)).sum(0)
            squares, walk = squares + np.square(sums).sum(0), walk + np.square(stack).sum(0)
        usual = summation.scattered(np.inf, squares + stages * walk)
        return np.asarray(own + r.u * (np.maximum(sizes, usual) if r.in_step else usual))

    return replace(y, slack=slack)


def _product(x: Term, multiply: Callable[[Array], Array], factors: int) -> Term:
    y = np.asarray(multiply(x.value))
    if y.dtype.kind != "f":
        return Term(y)
    return Term(y, (x,), lambda e: multiply(np.abs(x.value) + e) - np.abs(y), lambda r: factors * r.u * np.abs(y))


_reduction("sum", "summed", total)
_reduction("mean", "float", summation.mean)
_reduction("prod", "summed", lambda x, axes: _product(x, lambda a: a.prod(axes, keepdims=True), count(x.value, axes)))
_reduction("amax max.default", "wide", _exactly(np.max))
_reduction("amin min.default", "wide", _exactly(np.min))
_reduction("logsumexp", "float", softmax.log_sum_exp)


def _truth(function: Callable[..., Any]) -> Callable[..., Term]:
    def formula(x: Term, dim: Dims = None, keepdim: bool = False) -> Term:
        axes = () if dim == [] else axes_of(x, dim)  # unlike a sum, these take an empty list at its word
        return squeezed(_exactly(function)(pointwise(lambda a: a != 0)(x), axes), axes, keepdim)

    return formula


rule("all _is_all_true")(_truth(np.all))
rule("any _is_any_true")(_truth(np.any))
rule("count_nonzero")(lambda x, dim=None: Term(np.asarray((x.value != 0).sum(axes_of(x, dim)))))
rule("_softmax softmax")(lambda x, dim, *_: softmax.softmax(x, axes_of(x, dim)))
rule("_safe_softmax")(lambda x, dim, *_: softmax.softmax(x, axes_of(x, dim), empty_is_zero=True))
rule("_log_softmax log_softmax")(lambda x, dim, *_: softmax.log_softmax(x, axes_of(x, dim)))


def _scan(function: np.ufunc, x: Term, dim: int) -> Callable[[Array], Array]:
    return lambda a: np.asarray(function.accumulate(a, dim) if x.value.ndim else a)


def _length(x: Term, dim: int) -> int:
    return count(x.value, axes_of(x, dim))


@rule("cumsum", "summed")
def cumulative_sum(x: Term, dim: int) -> Term:
    scan = _scan(np.add, x, dim)
    y = scan(x.value)

    def slack(r: Rounding) -> Array:
        # A GPU keeps the partial sums of its scan in the result's type.
        share = r.sum_of(_length(x, dim)) * max(r.u / r.accumulator.u, 1)
        return np.asarray(share * largest_partial(scan(np.abs(x.value)), y))

    return Term(y, (x,), scan, slack if y.dtype.kind == "f" else None)


rule("cumprod", "summed")(lambda x, dim: _product(x, _scan(np.multiply, x, dim), _length(x, dim)))


@rule("logcumsumexp _logcumsumexp")
def cumulative_log_sum(x: Term, dim: int) -> Term:
    y, peak = _scan(np.logaddexp, x, dim)(x.value), _scan(np.maximum, x, dim)

    def slack(r: Rounding) -> Array:
        size = peak(np.abs(np.where(np.isfinite(y), y, 0))) + 1
        return np.asarray(math.sqrt(_length(x, dim)) * (exp_share(np.ones(()), r) + log_slack(size, size, r)))

    return Term(y, (x,), peak, slack)


@rule("var_mean.correction")
def variance_and_mean(x: Term, dim: Dims = None, correction: float | None = None, keepdim: bool = False) -> list[Term]:
    axes = axes_of(x, dim)
    terms, centre = np.float64(count(x.value, axes)), summation.mean(x, axes)
    spread = mul(variance(x, centre, axes), number(terms / max(terms - (1 if correction is None else correction), 0)))
    return [squeezed(spread, axes, keepdim), squeezed(centre, axes, keepdim)]


@rule("std_mean.correction")
def deviation_and_mean(*args: Any, **kwargs: Any) -> list[Term]:
    spread, centre = variance_and_mean(*args, **kwargs)
    return [SQRT(spread), centre]


rule("var.correction")(lambda *args, **kwargs: variance_and_mean(*args, **kwargs)[0])
rule("std.correction")(lambda *args, **kwargs: deviation_and_mean(*args, **kwargs)[0])


@rule("linalg_vector_norm norm")
def vector_norm(x: Term, order: float | None = 2, dim: Dims = None, keepdim: bool = False) -> Term:
    axes, sizes = axes_of(x, dim), absolute(x)
    if order in (2, None):
        y = SQRT(total(mul(sizes, sizes), axes))
    elif order == 0:
        y = total(pointwise(lambda a: 1.0 * (a != 0))(sizes), axes)
    elif order in (math.inf, -math.inf):
        y = _exactly(np.max if order == math.inf else np.min)(sizes, axes)
    else:
        y = total(sizes, axes) if order == 1 else power(total(power(sizes, number(order)), axes), number(1 / order))
    return squeezed(y, axes, keepdim)
