"""Arithmetic, comparisons and selections, element by element."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ulpine.numerics.formats import Array
from ulpine.numerics.rounding import Rounding
from ulpine.ops.aten.rule import literal, number, open_choice, pointwise, rule, wide
from ulpine.ops.curves import power_share
from ulpine.ops.term import DIVISION, Bound, Term, both, underflow

_BOTH = slice(2)

_PREDICATES: dict[str, Any] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "logical_and": np.logical_and,
    "logical_or": np.logical_or,
    "logical_xor": np.logical_xor,
    "logical_not": np.logical_not,
    "isnan": np.isnan,
    "isinf": np.isinf,
    "isposinf": lambda x: x == np.inf,
    "isneginf": lambda x: x == -np.inf,
    "signbit": np.signbit,
}
for _names, _function in _PREDICATES.items():
    rule(_names, "compared", _BOTH)(pointwise(_function))

_EXACT: dict[str, Any] = {
    "maximum max.other": np.maximum,
    "minimum min.other": np.minimum,
    "clamp_min": np.maximum,
    "clamp_max": np.minimum,
    "fmax": np.fmax,
    "fmin": np.fmin,
    "relu": lambda x: np.maximum(x, 0),
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "round.default": np.round,
    "sign": lambda x: x if x.dtype == bool else np.sign(np.where(x == x, x, 0)),
    "bitwise_and __and__": np.bitwise_and,
    "bitwise_or __or__": np.bitwise_or,
    "bitwise_xor __xor__": np.bitwise_xor,
    "bitwise_not": np.invert,
    "bitwise_left_shift __lshift__": np.left_shift,
    "bitwise_right_shift __rshift__": np.right_shift,
    "gcd": np.gcd,
    "lcm": np.lcm,
    "fmod": np.fmod,
}
for _names, _function in _EXACT.items():
    rule(_names, "promoted", _BOTH)(pointwise(_function))

rule("copysign", "float", _BOTH)(pointwise(np.copysign))


def _is_whole(x: Term) -> bool:
    return x.value.dtype.kind in "iub"


def _array(x: Term) -> Term:
    """NumPy makes a scalar of the sum of two arrays without axes."""
    return x if isinstance(x.value, np.ndarray) else replace(x, value=np.asarray(x.value))


def _complex_slack(r: Rounding, y: Array, *_: Array) -> Bound:
    return np.asarray(2 * DIVISION * r.u * np.abs(y))


@rule("add", "promoted", _BOTH)
def add(a: Term, b: Term, alpha: Any = 1) -> Term:
    if _is_whole(a):
        return pointwise(lambda x, y: x + y * np.asarray(alpha).astype(y.dtype))(a, b)
    return _array(a + (b if alpha == 1 else b * number(alpha)))


@rule("sub", "promoted", _BOTH)
def sub(a: Term, b: Term, alpha: Any = 1) -> Term:
    return _array(a - b) if alpha == 1 and not _is_whole(a) else add(a, b, -alpha)


rule("rsub", "promoted", _BOTH)(lambda a, b, alpha=1: sub(b, a, alpha))


@rule("mul", "promoted", _BOTH)
def mul(a: Term, b: Term) -> Term:
    if _is_whole(a):
        return pointwise(np.multiply)(a, b)
    product = _array(a * b)
    return replace(product, slack=lambda r: _complex_slack(r, product.value)) if a.value.dtype.kind == "c" else product


@rule("neg", "promoted")
def negated(x: Term) -> Term:
    return Term(np.asarray(-x.value), (x,), both)


@rule("abs")
def absolute(x: Term) -> Term:
    y = np.asarray(np.abs(x.value))
    return Term(y, (x,), both, (lambda r: _complex_slack(r, y)) if x.value.dtype.kind == "c" else None)


@rule("div true_divide", "float", _BOTH)
def divide(a: Term, b: Term) -> Term:
    return _array(a / b)


def _step(function: Callable[..., Array], roundings: float) -> Callable[..., Term]:
    """x plus a change that takes these roundings, as optimisers are made of. The number counts as one of them."""

    def slack(r: Rounding, y: Array, x: Array, *_: Array) -> Bound:
        return np.asarray(roundings * r.u * np.abs(y - x) + roundings * underflow(r))

    return pointwise(function, slack)


@rule("addcmul", "promoted", slice(3))
def add_product(x: Term, a: Term, b: Term, value: Any) -> Term:
    return add(x, mul(a, b), value) if _is_whole(x) else _step(lambda s, p, q: s + p * q * value, 3)(x, a, b)


@rule("addcdiv", "promoted", slice(3))
def add_quotient(x: Term, a: Term, b: Term, value: Any) -> Term:
    return _step(lambda s, p, q: s + p / q * value, 2 + DIVISION)(x, a, b)


@rule("lerp", "promoted", slice(3))
def blend(start: Term, end: Term, weight: Term) -> Term:
    """Kernels go from the nearer end."""

    def slack(r: Rounding, y: Array, a: Array, b: Array, w: Array) -> Bound:
        return np.asarray(3 * r.u * np.minimum(np.abs(w), np.abs(1 - w) + 0.5) * np.abs(b - a) + 2 * underflow(r))

    return pointwise(lambda a, b, w: a + w * (b - a), slack)(start, end, weight)


rule("reciprocal", "float")(lambda x: divide(number(1), x))


@rule("div.Tensor_mode div.Scalar_mode", "promoted", _BOTH)
def divide_and_round(a: Term, b: Term, rounding_mode: str = "floor") -> Term:
    if not _is_whole(a):
        return pointwise(np.floor if rounding_mode == "floor" else np.trunc)(divide(a, b))
    return pointwise(np.floor_divide if rounding_mode == "floor" else lambda x, y: (x - np.fmod(x, y)) // y)(a, b)


rule("floor_divide", "promoted", _BOTH)(divide_and_round)
# As a − b·⌊a/b⌋, which vector kernels use, it is rounded at the size of a.
rule("remainder", "promoted", _BOTH)(pointwise(np.remainder, lambda r, y, a, b: 2 * r.u * (np.abs(a) + np.abs(b))))


def _power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind not in "iu":
        return np.asarray(base**exponent)
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, base ** np.abs(exponent))


@rule("pow", "promoted", _BOTH)
def power(base: Term, exponent: Term) -> Term:
    if not exponent.value.ndim and exponent.value == 2 and not exponent.parents and exponent.operand is None:
        return mul(base, base)
    return pointwise(_power, lambda r, y, x, n: power_share(x, n, r) * np.abs(y))(base, exponent)


@rule("clamp", "promoted", slice(3))
def clamp(x: Term, low: Term | None = None, high: Term | None = None) -> Term:
    x = pointwise(np.maximum)(x, low) if low else x
    return pointwise(np.minimum)(x, high) if high else x


@rule("where", "promoted", slice(1, 3))
def where(condition: Term, a: Term, b: Term) -> Term:
    a, b = wide(a), wide(b)

    def carry(in_doubt: Array | None, of_a: Array | None, of_b: Array | None) -> Array:
        error = np.where(condition.value, both(of_a), both(of_b))
        return (
            error if in_doubt is None else np.where(in_doubt, both(np.abs(a.value - 1.0 * b.value), of_a, of_b), error)
        )

    return Term(np.where(condition.value, a.value, b.value), (condition, a, b), carry)


@rule("masked_fill", "like")
def masked_fill(x: Term, mask: Term, value: Any) -> Term:
    return where(mask, value if isinstance(value, Term) else literal(value), x)


@rule("threshold_backward", "promoted", _BOTH)
def threshold_backward(gradient: Term, x: Term, threshold: float) -> Term:
    return where(pointwise(np.less_equal)(x, number(threshold)), number(0), gradient)


@rule("frexp", "held")
def fraction_and_exponent(x: Term) -> list[Term]:
    return [Term(np.asarray(part)) for part in np.frexp(x.value.astype(np.float64))]


rule("nextafter", "held")(lambda x, towards: Term(np.asarray(np.nextafter(x.value, towards.value))))


@rule("isin", "compared", _BOTH)
def is_in(elements: Term, members: Term, assume_unique: bool = False, invert: bool = False) -> Term:
    return Term(np.asarray(np.isin(elements.value, members.value, invert=invert)))


def truncated(x: Term, dtype: np.dtype[Any]) -> Term:
    """Floats as integers. C leaves the result undefined beyond the type's range."""
    y, limits = pointwise(lambda values: values.astype(dtype))(x), np.iinfo(dtype)
    beyond = ~((x.value > limits.min - 1) & (x.value < limits.max + 1))
    return open_choice(y, lambda got: np.where(beyond, got, y.value)) if beyond.any() else y
