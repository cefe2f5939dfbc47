"""Elementwise arithmetic, on floats and on integers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial, reduce

import numpy as np
from numpy.random import Generator

from ulpine.numerics.formats import Array, converted, format_of, is_float
from ulpine.numerics.rounding import Rounding
from ulpine.ops.curves import SQRT, power_share, units
from ulpine.ops.record import Call, Case, Result, operator
from ulpine.ops.samples import FLOATS, INTEGERS, any_shape, normal, pick, pointwise_cases, size, uniform
from ulpine.ops.term import DIVISION, correctly_rounded
from ulpine.ops.undefined import open_where, selected


def _broadcastable(rng: Generator, shape: list[int]) -> list[int]:
    return [pick(rng, (1, length)) for length in shape[size(rng, 0, len(shape)) :]]


def _pair_cases(rng: Generator) -> Iterator[Case]:
    for dtype in (*FLOATS, *INTEGERS):
        shape = any_shape(rng)
        second = normal(rng, _broadcastable(rng, shape), dtype)
        second = np.where(np.abs(second) < 0.01, dtype(3), second)  # it may be a divisor
        yield Case([normal(rng, shape, dtype), second], constant=pick(rng, ((), (1,))))


def _signed_cases(rng: Generator) -> Iterator[Case]:
    for dtype in (*FLOATS, np.int32):
        yield Case([normal(rng, any_shape(rng), dtype)])


def _list_cases(rng: Generator, dtypes: tuple[type, ...] = FLOATS) -> Iterator[Case]:
    for dtype in dtypes:
        shape = any_shape(rng)
        others = [normal(rng, _broadcastable(rng, shape), dtype) for _ in range(size(rng, 1, 3))]
        yield Case([normal(rng, shape, dtype), *others])


def comparable(x: Array) -> Array:
    """An operand for selecting among its values, which rounds nothing. NumPy is slow or lacking on narrow floats."""
    return converted(x, np.float32) if is_float(x.dtype) and x.dtype.itemsize < 4 else x


def _wide(ufunc: np.ufunc, a: Array, b: Array) -> Array:
    """The ufunc in float64, with no widened copy of either operand."""
    return np.asarray(ufunc(comparable(a), comparable(b), dtype=np.float64))


_RING = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}


@operator(*_RING, cases=_pair_cases)
def ring(call: Call) -> Result:
    a, b = call.values
    ufunc = _RING[call.node.op]
    return Result(_wide(ufunc, a, b), correctly_rounded) if is_float(a.dtype) else Result(ufunc(a, b))


def truncated_quotient(a: Array, b: Array) -> Array:
    """Integer division toward zero."""
    return np.asarray((a - np.fmod(a, b)) // b)


@operator("Div", cases=_pair_cases)
def divide(call: Call) -> Result:
    a, b = call.values
    if not is_float(a.dtype):
        return open_where(Result(truncated_quotient(a, b)), b == 0)
    y = _wide(np.divide, a, b)
    return Result(y, lambda r: units(DIVISION, r) * np.abs(y))


@operator("Reciprocal", cases=pointwise_cases(0.05, 20))
def reciprocal(call: Call) -> Result:
    y = 1 / call[0]
    return Result(y, lambda r: units(DIVISION, r) * np.abs(y))


@operator("Sqrt", cases=pointwise_cases(0, 100))
def square_root(call: Call) -> Result:
    return SQRT.result(call[0])


def _mod_cases(rng: Generator) -> Iterator[Case]:
    for case in _pair_cases(rng):
        floats = is_float(np.asarray(case.inputs[0]).dtype)
        yield Case(case.inputs, {"fmod": 1 if floats else size(rng, 0, 1)})


@operator("Mod", cases=_mod_cases)
def modulo(call: Call) -> Result:
    a, b = call[0], call[1]
    y = np.asarray(np.fmod(a, b) if call.attr("fmod", 0) else np.mod(a, b))
    if not is_float(a.dtype):
        return open_where(Result(y), b == 0)

    def slack(r: Rounding) -> Array | float:
        if not r.lenient:
            return 0.0
        # As a − b·trunc(a/b), the product is rounded, and a quotient within rounding of an integer may land on it.
        quotient = np.abs(a / b)
        at_edge = np.abs(quotient - np.rint(quotient)) < DIVISION * r.u * quotient
        return np.asarray(2 * r.u * np.abs(a) + np.where(at_edge & (y != 0), np.abs(b), 0))

    return Result(y, slack)


def _power_cases(rng: Generator) -> Iterator[Case]:
    shape = any_shape(rng)
    for dtype in FLOATS:
        yield Case([uniform(rng, shape, 0.1, 4, dtype), uniform(rng, _broadcastable(rng, shape), -3, 3, dtype)])
        yield Case([normal(rng, shape, dtype), np.asarray(size(rng, 2, 4), dtype)], constant=(1,))
    yield Case([normal(rng, shape, np.int32), uniform(rng, shape, 0, 5, np.int32)])


@operator("Pow", cases=_power_cases)
def power(call: Call) -> Result:
    base, exponent = call[0], call[1]
    if is_float(base.dtype):
        squared = exponent.ndim == 0 and exponent == 2
        y = np.asarray(np.square(base) if squared else np.power(base, exponent.astype(np.float64)))
        return Result(y, lambda r: power_share(base, exponent, r) * np.abs(y))
    whole = np.isfinite(exponent) & (exponent == np.floor(exponent)) & (exponent >= 0)
    exact = np.power(base, np.where(whole, exponent, 0).astype(base.dtype))
    real = np.power(base.astype(np.float64), exponent.astype(np.float64))
    undefined = ~(np.abs(real) <= np.iinfo(base.dtype).max)
    return open_where(Result(np.where(whole, exact, np.trunc(real).astype(base.dtype))), undefined)


@operator("Sum", "Mean", cases=_list_cases)
def sum_or_mean(call: Call) -> Result:
    terms = [call[index] for index in range(len(call.values))]
    y = np.asarray(reduce(np.add, terms))
    if not is_float(y.dtype):
        return Result(y)
    divisor = len(terms) if call.node.op == "Mean" else 1
    steps = max(len(terms) - 2, 0) + (DIVISION + 1 if divisor > 1 else 0)  # all partial sums but the last, a quotient
    return Result(y / divisor, lambda r: steps * r.u / divisor * reduce(np.add, map(np.abs, terms)))


@operator("Min", "Max", cases=partial(_list_cases, dtypes=(*FLOATS, *INTEGERS)))
def extreme(call: Call) -> Result:
    return selected(reduce(np.minimum if call.node.op == "Min" else np.maximum, map(comparable, call.values)))


def _clip_cases(rng: Generator) -> Iterator[Case]:
    for dtype in (*FLOATS, np.int32):
        low, high = (np.asarray(limit) for limit in np.sort(normal(rng, [2], dtype)))
        yield Case([normal(rng, any_shape(rng), dtype), pick(rng, (low, None)), high], constant=pick(rng, ((), (1, 2))))
    yield Case([normal(rng, any_shape(rng))], {"min": -0.5, "max": 0.75}, opset=10)


@operator("Clip", cases=_clip_cases)
def clip(call: Call) -> Result:
    y = comparable(call.values[0])
    declared = call.dtypes[0] or y.dtype
    for index, name, ufunc, sign in ((1, "min", np.maximum, -1), (2, "max", np.minimum, 1)):
        if call.has(index):
            y = ufunc(y, comparable(call.values[index]).reshape(()))
        elif is_float(declared):  # the default is the end of the type's finite range
            y = ufunc(y, np.asarray(call.attr(name, sign * format_of(declared).largest), declared).astype(y.dtype))
    return selected(y)


def _halves_cases(rng: Generator) -> Iterator[Case]:
    for dtype in FLOATS:
        x = normal(rng, any_shape(rng), dtype, 4)
        yield Case([np.where(rng.random(x.shape) < 0.3, np.rint(2 * x) / 2, x)])


_EXACT: dict[str, Callable[[Array], Array]] = {
    "Abs": np.abs,
    "Neg": np.negative,
    "Sign": np.sign,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.rint,
}


@operator("Abs", "Neg", "Sign", cases=_signed_cases)
@operator("Floor", "Ceil", "Round", cases=_halves_cases)
def exact(call: Call) -> Result:
    y = _EXACT[call.node.op](comparable(call.values[0]))
    return selected(y) if call.node.op == "Sign" else Result(y)
